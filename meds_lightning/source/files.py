"""Finding and opening the user's files. A path is never a pattern."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from meds_lightning.errors import DataError, MissingPathError

PARQUET = (".parquet", ".pq", ".parq")
CSV = (".csv",)


def find_files(root: Path, suffixes: Collection[str], argument: str) -> list[Path]:
    """`root` if it is a file, or else the visible files below it, by sorted path."""
    if not root.exists():
        raise MissingPathError(f"{argument} is {root}, which does not exist. Check the path.")
    if not root.is_dir():
        return [root]

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed ({error.strerror}). Check it.")

    found: list[Path] = []
    visited = set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in visited:  # A link to a folder that was seen.
            folders.clear()
            continue
        visited.add(real)
        # Writers keep unfinished output in folders such as `_temporary`.
        folders[:] = sorted(name for name in folders if not name.startswith((".", "_")))
        paths = [Path(folder, name) for name in names if not name.startswith(".")]
        if broken := [path for path in paths if not path.exists()]:
            raise MissingPathError(f"{broken[0]} is a link to nothing. Restore it or remove it.")
        found += [path for path in paths if path.suffix.lower() in suffixes]
    return sorted(found)


@contextmanager
def open_parquet(path: Path, dictionaries: list[str] | None = None) -> Iterator[pq.ParquetFile]:
    """Opens with pyarrow, which unlike polars never looks at the columns that nobody asks for."""
    try:
        with pa.OSFile(str(path)) as file:
            yield pq.ParquetFile(
                file,
                read_dictionary=dictionaries,
                pre_buffer=False,
                buffer_size=1 << 20,  # Or a whole column of a row group is read at once.
                coerce_int96_timestamp_unit="us",  # Spark's times would overflow after 2262.
            )
    except FileNotFoundError as error:
        raise MissingPathError(f"{path} does not exist. Check the path.") from error
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise DataError(
            f"{path} is not a readable parquet file ({error}). "
            "If it is truncated, copy or write it again. If it is not data, move it away."
        ) from error


def read_table(path: Path) -> pa.Table:
    """A small parquet or CSV file. Every column of a CSV file is text, so nothing is guessed."""
    if path.suffix.lower() not in CSV:
        with open_parquet(path) as file:
            return file.read()
    try:
        frame = pl.read_csv(path.read_bytes(), infer_schema=False)
        cells = (pl.col(pl.String).str.strip_chars().replace("", None),)
        frame = frame.with_columns(cells).rename(lambda name: name.strip().lower())
    except pl.exceptions.PolarsError as error:
        raise DataError(
            f"{path} is not a readable CSV file ({str(error).splitlines()[0]}). "
            "Save it as UTF-8, with commas between the columns and their names in the first line."
        ) from error
    filled = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
    return filled.to_arrow(compat_level=pl.CompatLevel.oldest())
