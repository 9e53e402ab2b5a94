"""Delimited text and parquet as a matrix of values, apart from any labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import types

from meds_lightning.arrays import Array
from meds_lightning.errors import DataError
from meds_lightning.signals.delimited import DelimitedText
from meds_lightning.signals.headers import Edge, counts_time, number
from meds_lightning.source.files import open_parquet


@dataclass(frozen=True)
class Table:
    values: Array
    """[rows, columns]"""
    header: Sequence[str] | None
    index: Sequence[str] | None
    left_out: tuple[str, ...] = ()
    """What else was skipped, besides a header and an index."""


@dataclass(frozen=True)
class TableReader:
    """`header` and `index_column` are None where the file is to tell."""

    time_axis: int
    header: bool | None
    index_column: bool | None

    def text(self, path: Path) -> Table:
        text = DelimitedText(path)
        top, *below = (cells for _, cells in islice(text.rows(), 2))
        second = below[0] if below else []
        if len(top) == len(second) - 1 and self.header is not False:
            top = ["", *top]  # R writes no name above the row names.
        corner, skip = (top[0], 1) if len(top) > 1 and _is_name(top[0]) else (None, 0)
        edge = Edge(path, "header", corner, top[skip:], second[skip:])
        header = top if edge.holds_labels(self.header, self.time_axis == 1) else None

        def body() -> Iterator[tuple[int, list[str]]]:
            for line, cells in islice(text.rows(), header is not None, None):
                if len(cells) != len(top):
                    raise DataError(
                        f"Line {line} of {path} has {len(cells)} cell(s), and the first has "
                        f"{len(top)}. Give every row the same number, with one kind of separator, "
                        "and start any title above the table with #."
                    )
                yield line, cells

        def read(first: int) -> Array:
            rows = [_numbers(path, line, cells, first) for line, cells in body()]
            return np.array(rows).reshape(len(rows), len(top) - first)

        table = self._table(path, header, [cells[:2] for _, cells in body()], read)
        return replace(table, left_out=text.left_out)

    def parquet(self, path: Path) -> Table:
        with open_parquet(path) as file:
            whole = file.read()
        described = (whole.schema.pandas_metadata or {}).get("index_columns", ())
        stored_index = [name for name in described if name in whole.column_names]
        table = whole.drop_columns(stored_index)
        names, columns = table.column_names, table.columns
        if self.time_axis == 1 and not all(number(name) is not None for name in names[1:]):
            edge = Edge(path, "header", None, names[1:], ())
            edge.holds_labels(self.header or None, along_time=True)

        def read(first: int) -> Array:
            values = np.empty((len(names) - first, len(table)))
            for at in range(first, len(names)):
                values[at - first] = _floats(path, names[at], columns[at])
            return values.T

        if not columns or types.is_nested(columns[0].type) or types.is_boolean(columns[0].type):
            return Table(read(0), names, None)
        found = self._table(path, names, [*zip(*map(_texts, columns[:2]), strict=True)], read)
        if stored_index and found.index is None:
            return replace(found, index=_texts(whole[stored_index[0]]))
        return found

    def _table(
        self,
        path: Path,
        header: Sequence[str] | None,
        leading: Sequence[Sequence[str]],
        read: Callable[[int], Array],
    ) -> Table:
        """`leading` has each row's first two cells, and `read` the values from a column on."""
        index = None
        if leading and len(leading[0]) > 1:
            first, second = zip(*leading, strict=True)
            edge = Edge(path, "index_column", header[0] if header else None, first, second)
            index = first if edge.holds_labels(self.index_column, self.time_axis == 0) else None
        skip = int(index is not None)
        values = read(skip)
        if header and self.index_column is None and values.size > len(values) > 2:
            for name, column in zip(header[skip:], values.T, strict=True):
                if counts_time(name, column):
                    raise DataError(
                        f"The column {name!r} of {path} seems to label the rows. Make it the only "
                        "such column and the first or, if it holds values, set index_column."
                    )
        return Table(values, header[skip:] if header else None, index)


def _is_name(cell: str) -> bool:
    return not cell or number(cell) is None


def _numbers(path: Path, line: int, cells: list[str], first: int) -> Array:
    try:
        return np.array(cells[first:], np.float64)
    except ValueError:
        found = [number(cell) for cell in cells[first:]]
    if None in found:
        column = first + found.index(None)
        raise DataError(
            f"Line {line} of {path} has {cells[column][:40]!r} in column {column + 1}, which is "
            "not a plain number such as -1234.5. Correct it or, if it is a label in the first row "
            "or column, pass header=True or index_column=True."
        )
    return np.array(found)


def _texts(column: pa.ChunkedArray) -> list[str]:
    """Through polars, since pyarrow asks for pandas when a time has nanoseconds."""
    return [str(cell) for cell in pl.Series(column).to_list()]


def _floats(path: Path, name: str, column: pa.ChunkedArray) -> Array:
    kinds = (types.is_floating, types.is_integer, types.is_decimal, types.is_boolean, types.is_null)
    if not any(is_kind(column.type) for is_kind in kinds):
        raise DataError(
            f"The column {name!r} of {path} has the type {column.type}. Store one number in each "
            "cell, with any labels in the first column only."
        )
    return column.cast(pa.float64(), safe=False).to_numpy()
