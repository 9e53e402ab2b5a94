"""Files that are either whole or absent."""

import io
import os
import uuid
from pathlib import Path

import polars as pl


def write_atomically(path: Path, content: bytes, scratch: Path | None = None) -> None:
    """Write through a temporary file in `scratch`, by default beside `path`."""
    temporary = (scratch or path.parent) / f".{path.name}.{uuid.uuid4().hex}.tmp"
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def frame_bytes(frame: pl.DataFrame) -> bytes:
    """A frame as Arrow IPC. A cache holds no parquet, so nothing in it can be taken for data."""
    buffer = io.BytesIO()
    frame.rechunk().write_ipc(buffer, compression="lz4", compat_level=pl.CompatLevel.oldest())
    return buffer.getvalue()


def read_frame(path: Path) -> pl.DataFrame:
    return pl.read_ipc(io.BytesIO(path.read_bytes()))
