"""Files that are either whole or absent, and the bytes of frames and archives."""

import io
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import polars as pl
import pyarrow as pa

from meds_lightning.cache.access import OWNER, Access
from meds_lightning.errors import CacheError, SettingError

Content = bytes | list[bytes | memoryview]
"""A file's bytes. In pieces, they need not be copied together first."""


def pieces_of(content: Content) -> list[bytes | memoryview]:
    return content if isinstance(content, list) else [content]


@contextmanager
def atomic_file(
    path: Path,
    access: Access,
    scratch: Path | None = None,
    *,
    durable: bool = True,
    interim_name: str | None = None,
) -> Iterator[BinaryIO]:
    """A file to write, which appears at `path` once the block has ended without an error.

    Until then it lies in `scratch`, or else beside `path`, under `interim_name` or a hidden one.
    Unless it is `durable`, a power cut may leave it damaged, so whoever reads it after one must
    check it.
    """
    name = interim_name or f".{path.name}.{uuid.uuid4().hex}.tmp"
    temporary = (scratch or path.parent) / name
    try:
        with access.create(temporary) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(
    path: Path,
    content: Content,
    access: Access = OWNER,
    scratch: Path | None = None,
    *,
    durable: bool = True,
) -> None:
    with atomic_file(path, access, scratch, durable=durable) as file:
        file.writelines(pieces_of(content))


def check_replaceable(argument: str, path: Path, what: str, is_one: Callable[[Path], bool]) -> None:
    """Refuse to write `what` over anything but an earlier one, or an empty file."""
    if not path.exists():
        return
    if path.is_file() and (path.stat().st_size == 0 or is_one(path)):
        return
    raise SettingError(
        f"{argument}={str(path)!r} exists and is not {what}, so it is left alone. Choose another "
        "path, or move what is there."
    )


def opens_with(mark: str, path: Path) -> bool:
    """Whether `path` is a text file of ours, which has this mark among its first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark.encode() in file.read(64)


def frame_bytes(frame: pl.DataFrame, compressed: bool = True) -> bytes:
    """A frame as Arrow IPC. A cache holds no parquet, so nothing in it can be taken for data."""
    frame = frame.rechunk()
    level = pl.CompatLevel.oldest()
    if not compressed:
        return _one_batch(frame.to_arrow(compat_level=level))
    buffer = io.BytesIO()
    frame.write_ipc(buffer, compression="lz4", compat_level=level)
    return buffer.getvalue()


def mappable_bytes(frame: pl.DataFrame) -> bytes:
    """In polars' own layout and in one batch, so that `map_frame` copies nothing, not even text."""
    columns = {}
    for column in frame.rechunk():
        # In its own layout, polars exports a slice of empty lists of text as an invalid array.
        is_empty = column.dtype == pl.List and not column.list.len().sum()
        level = pl.CompatLevel.oldest() if is_empty else pl.CompatLevel.newest()
        columns[column.name] = column.to_frame().to_arrow(compat_level=level)[0]
    return _one_batch(pa.table(columns))


def _one_batch(table: pa.Table) -> bytes:
    """Not through polars, which cuts a long frame into batches."""
    buffer = io.BytesIO()
    with pa.ipc.new_file(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def read_frame(path: Path) -> pl.DataFrame:
    return pl.read_ipc(io.BytesIO(path.read_bytes()))


def map_bytes(path: Path) -> pa.Buffer:
    """A file's bytes, read-only. They keep it mapped, and hold no file descriptor."""
    try:
        with pa.memory_map(str(path)) as file:
            return file.read_buffer()
    except OSError as error:
        if "Memory mapping file failed" not in str(error):  # Arrow's error has no number.
            raise
        raise CacheError(
            f"{path} cannot be mapped into memory ({error}). Some network and bucket mounts cannot "
            "map files: pass a cache_dir, and any output folder, on a local disk. If it is local, "
            "raise the limit of `ulimit -v`."
        ) from error


def map_frame(path: Path) -> pl.DataFrame:
    """Of a file that is not compressed, only the numbers that are looked at are read."""
    return cast(pl.DataFrame, pl.from_arrow(pa.ipc.open_file(map_bytes(path)).read_all()))


def write_archive(files: Mapping[str, bytes]) -> bytes:
    """A zip archive that is the same to the byte whenever its files are."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # Such an entry carries no date.
    return buffer.getvalue()


def read_archive(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def is_archive_with(name: str, path: Path) -> bool:
    """Whether `path` is an archive that has a file of this name."""
    if path.is_file():
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return name in archive.namelist()
    return False
