"""A table saved as text. The names that it must have settle its separator and its header."""

import csv
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from pathlib import Path

import polars as pl
import pyarrow as pa

from meds_lightning.errors import DataError, MissingPathError

SEPARATOR = b"separator"
"""In the metadata of the table's schema."""

_SEPARATORS = ",\t;|"
_MAX_LINES_ABOVE = 100
_BATCH_ROWS = 10_000


def read_text_table(path: Path, share_found: Callable[[list[str]], float]) -> pa.Table:
    """Every column as text, under its name in lower case. An empty cell is null.

    `share_found` says how many of the required names some cells have, from 0 to 1. If no line has
    them all, the result has the names of the best one and no rows.
    """
    text = io.StringIO(_decoded(path))
    above, separator, names = _find_header(list(islice(text, _MAX_LINES_ABOVE)), share_found)
    frame = _as_frame([], len(names))
    if share_found(names) == 1:
        text.seek(0)
        rows = _rows(path, islice(text, above, None), separator, above)
        names = next(rows)
        batches = iter(lambda: list(islice(rows, _BATCH_ROWS)), [])
        frames = [_as_frame(batch, len(names)) for batch in batches]
        frame = pl.concat([_as_frame([], len(names)), *frames], rechunk=True)
    table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
    table = table.rename_columns([name.strip().lower() for name in names])
    return table.replace_schema_metadata({SEPARATOR: separator})


def read_header(path: Path, share_found: Callable[[list[str]], float]) -> list[str]:
    """The cells of the line that `read_text_table` would take for the header, in any encoding."""
    lines = _decoded(path, 1 << 16, errors="replace").splitlines()
    return _find_header(lines[:_MAX_LINES_ABOVE], share_found)[2]


def _decoded(path: Path, size: int = -1, errors: str = "strict") -> str:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            return file.read(size)
    except FileNotFoundError as error:
        raise MissingPathError(f"{path} does not exist. Check the path.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(
            f"{path} cannot be read ({error}). Check that it is whole, and is what its suffix says."
        ) from error
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text ({error}). Save it as UTF-8: in Excel, as 'CSV UTF-8'."
        ) from error


def _find_header(
    lines: list[str], share_found: Callable[[list[str]], float]
) -> tuple[int, str, list[str]]:
    """The number of lines above the header, its separator and its cells."""
    candidates = []
    for above, line in enumerate(lines):
        for separator in _SEPARATORS:
            start = line[: csv.field_size_limit()]
            cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True), [])
            candidates.append((above, separator, cells))

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[float, bool]:
        cells = candidate[2]
        return share_found(cells), sum(bool(cell.strip()) for cell in cells) > 1

    return max(candidates, key=merit, default=(0, ",", []))


def _rows(path: Path, lines: Iterator[str], separator: str, above: int) -> Iterator[list[str]]:
    """The header and then the rows, none of which has more cells."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    n_read = 0
    try:
        header = next(reader)
        yield header
        n_read = reader.line_num
        for row in reader:
            if len(row) > len(header) and "".join(row[len(header) :]).strip():
                raise DataError(
                    f"Line {above + n_read + 1} of {path} has {len(row)} cells, and the header has "
                    f"{len(header)}. Put a cell that holds {separator!r} in double quotes, and "
                    "check for decimal commas."
                )
            if row != header:  # As where files were pasted together.
                yield row
            n_read = reader.line_num
    except csv.Error as error:
        raise DataError(
            f"Line {above + n_read + 1} of {path} cannot be read ({error}). A cell that starts "
            "with a double quote must end with one, and any within it must be doubled."
        ) from error


def _as_frame(rows: list[list[str]], width: int) -> pl.DataFrame:
    """Short rows are filled up with nulls, and empty ones are left out."""
    if not width:
        return pl.DataFrame()
    columns = islice(zip_longest([""] * width, *rows), width)
    cells = pl.DataFrame({str(n): pl.Series(c, dtype=pl.String) for n, c in enumerate(columns)})
    cells = cells.select(pl.all().str.strip_chars().replace("", None))
    return cells.filter(pl.any_horizontal(pl.all().is_not_null()))
