"""One column of a user's file as its canonical type, or a refusal where that would be a guess."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, cast

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from meds_lightning.arrays import Array
from meds_lightning.errors import DataError
from meds_lightning.source import cells
from meds_lightning.source.files import ID_NAMES as ID_NAMES
from meds_lightning.source.files import bare_name, is_csv
from meds_lightning.source.text_tables import SEPARATOR

TIME = pl.Datetime("us")

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0"), False)
_NOTE_OR_COUNT = re.compile(r"note|comment|remark|description|(^|[\W_])(n|num|counts?)([\W_]|$)")


def id_column(names: list[str]) -> str:
    return next((name for name in ID_NAMES if name in names), ID_NAMES[0])


def require(path: Path, names: list[str], *required: str) -> None:
    missing = [name for name in required if name not in names]
    if missing:
        hint = " In a CSV file, one line names the columns, with , ; | or tabs between them."
        raise DataError(
            f"{path} has no {' or '.join(map(repr, missing))} column. It has {names}. "
            f"Rename or add the column, or move the file away.{hint * is_csv(path)}"
        )
    repeated = [name for name in required if names.count(name) > 1]
    if repeated:
        raise DataError(f"{path} has two columns called {repeated[0]!r}. Remove one.")


@dataclass(frozen=True)
class Columns:
    """The columns of a table read from `path`. Only a CSV file may hold values as text."""

    path: Path
    table: pa.Table

    def find(self, name: str) -> str:
        """The table's spelling of a name that a user gave. An exact one comes first."""
        names = self.table.column_names
        exact = name.strip().lower() if self._is_csv else name
        alike = [exact] if exact in names else [n for n in names if bare_name(n) == bare_name(name)]
        found = alike[0] if len(alike) == 1 else exact
        require(self.path, names, found)
        return found

    def alone(self, name: str, values: pa.Array | pa.ChunkedArray) -> "Columns":
        """One column, which is read as this file's are."""
        return Columns(self.path, pa.table({name: values}, metadata=self.table.schema.metadata))

    def resembling(self, pattern: str) -> list[str]:
        """The columns whose bare names match, less notes and counts."""
        names = [name for name in self.table.column_names if re.search(pattern, bare_name(name))]
        return [name for name in names if not _NOTE_OR_COUNT.search(name.lower())]

    def has_digits(self, name: str, pattern: str) -> bool:
        """Whether any cell, as text, starts with this pattern: that of a number, or of a date."""
        values = self.anything(name)
        if not (values.dtype.is_numeric() or values.dtype in (pl.String, pl.Date, pl.Datetime)):
            return False
        return bool(values.cast(pl.String).str.contains(f"^(?:{pattern})").any())

    def present(self, name: str) -> pl.Series:
        """As `anything`, with null for the words by which a CSV file says that one is missing."""
        values = self.anything(name)
        if not self._is_csv:
            return values
        values = values.cast(pl.String)
        errors = values.filter(values.str.contains(cells.FORMULA_ERROR))
        if len(errors):
            self._refuse(name, f"{errors[0]!r}, a spreadsheet's error", "a value, or leave it out")
        return values.set(values.str.contains(cells.MISSING).fill_null(False), None)

    def number_text(self, name: str) -> pl.Series:
        """A CSV file's cells, with numbers in their plain form."""
        has_semicolons = (self.table.schema.metadata or {}).get(SEPARATOR) == b";"
        return self._rewritten(name, lambda text: cells.plain_numbers(text, has_semicolons))

    def subject_ids(self) -> pl.Series:
        name = id_column(self.table.column_names)
        if not self._is_csv and (text := self._decoded(name)).dtype == pl.String:
            ids = self._parsed(text, pl.Int64, "64-bit integers, the same in every file")
            odd = text.filter(ids.cast(pl.String) != text)
            if len(odd):  # "007" may not be subject 7.
                self._refuse(name, f"text such as {odd[0]!r}", "64-bit integers")
        else:
            ids = self.integers(name)
        return self.complete(ids).alias("subject_id")

    def integers(self, name: str) -> pl.Series:
        if self._is_csv:
            text = self.number_text(name).str.replace(r"\.0+$", "")
            return self._parsed(text, pl.Int64, "whole numbers")
        values = self._decoded(name)
        if values.dtype.is_float():  # What pandas makes of integers beside a missing value.
            exact_below = 2**24 if values.dtype == pl.Float32 else 2**53
            if ((values != values.floor()) | (values.abs() >= exact_below)).any():
                self._refuse(name, "floats that are not exact whole numbers", "64-bit integers")
        elif values.dtype.is_decimal() and (values != values.cast(pl.Int64, strict=False)).any():
            self._refuse(name, "decimals that are not whole numbers", "64-bit integers")
        elif not (values.dtype.is_numeric() or values.dtype == pl.Null):
            self._refuse(name, f"values of type {values.dtype}", "64-bit integers")
        return self._parsed(values, pl.Int64, "64-bit integers")

    def floats(self, name: str, dtype: type[pl.DataType] = pl.Float32) -> pl.Series:
        values = self.number_text(name) if self._is_csv else self._decoded(name)
        if not (self._is_csv or values.dtype.is_numeric() or values.dtype in (pl.Null, pl.Boolean)):
            self._refuse(name, f"values of type {values.dtype}", "numbers")
        if values.dtype.is_decimal():
            values = values.cast(pl.Float64)
        return self._parsed(values, dtype, "numbers, with a point before any decimals")

    def booleans(self, name: str) -> pl.Series:
        values = self.present(name) if self._is_csv else self._decoded(name)
        if values.dtype == pl.Boolean:
            return values
        if values.dtype.is_nested():
            self._refuse(name, f"values of type {values.dtype}", "true and false")
        words = values.cast(pl.String).str.to_lowercase()
        others = values.filter(~words.is_in(list(_TRUTH)))
        if len(others):
            self._refuse(name, repr(others[0]), "true and false, or 1 and 0")
        return words.is_in([word for word, truth in _TRUTH.items() if truth])

    def text(self, name: str) -> pl.Series:
        values = self._decoded(name)
        if not (values.dtype in (pl.String, pl.Null) or values.dtype.is_integer()):
            self._refuse(name, f"values of type {values.dtype}", "text")
        return values if values.dtype == pl.String else values.cast(pl.String)

    def words(self, name: str) -> pl.Series:
        """As `text`, for a column in which `NA` and the like stand for nothing."""
        return self.present(name) if self._is_csv else self.text(name)

    def dictionary(self, name: str) -> tuple[pl.Series, Array]:
        """A text column with no nulls, as words and each row's index among them.

        The file's own dictionary is used if it has one, so that no row's text is ever hashed.
        """
        column = self.table[name]
        if not types.is_dictionary(column.type) or column.null_count:
            column = pa.chunked_array(
                [self.complete(self.text(name)).to_arrow()]
            ).dictionary_encode()
        # Wider indices, since the chunks' dictionaries may not fit into one of their own width.
        column = column.cast(pa.dictionary(pa.int32(), column.type.value_type)).combine_chunks()
        words = Columns(self.path, pa.table({name: column.dictionary})).text(name)
        return words, column.indices.to_numpy()

    def times(self, name: str) -> pl.Series:
        """Microseconds, rounded down. Zoned times become their instant in UTC."""
        values = self._parsed_times(name) if self._is_csv else self._decoded(name)
        if values.dtype not in (pl.Datetime, pl.Date, pl.Null):
            found = "text" if values.dtype == pl.String else f"values of type {values.dtype}"
            self._refuse(name, found, "timestamps")
        if values.dtype == TIME:
            return values
        if getattr(values.dtype, "time_unit", None) == "ns":
            return (values.to_physical() // 1_000).cast(TIME)
        if isinstance(values.dtype, pl.Datetime):
            return values.dt.cast_time_unit("us").to_physical().cast(TIME)
        return values.cast(TIME)

    def count_rounded(self, name: str) -> int:
        """In how many rows of a parquet file `times` drops a part of a microsecond."""
        if getattr(self.table[name].type, "unit", None) != "ns":
            return 0
        return int((self.anything(name).to_physical() % 1_000 != 0).sum())

    def is_zoned(self, name: str) -> bool | None:
        """Whether a column's times have a zone, or None if it holds no time."""
        column = self.table[name]
        if column.null_count == len(column):
            return None
        if self._is_csv:
            text = self.present(name).drop_nulls()
            return bool(text.str.contains(cells.ZONE).any()) if len(text) else None
        kind = column.type.value_type if types.is_dictionary(column.type) else column.type
        return getattr(kind, "tz", None) is not None

    def anything(self, name: str) -> pl.Series:
        """The column in its own type."""
        column = self.table[name]
        if types.is_dictionary(column.type):
            pieces = [_series(c.dictionary).gather(_series(c.indices)) for c in column.chunks]
            return pl.concat(pieces).alias(name)
        if types.is_timestamp(column.type) and column.type.tz:  # Polars knows fewer zones.
            column = column.cast(pa.timestamp(column.type.unit))
        return _series(column).alias(name)

    def complete(self, values: pl.Series) -> pl.Series:
        if values.has_nulls():
            raise DataError(
                f"{self.path} has rows with no {values.name} (null). Fill them in or remove them."
            )
        return values

    @property
    def _is_csv(self) -> bool:
        return is_csv(self.path)

    def _decoded(self, name: str) -> pl.Series:
        column = self.table[name]
        if column.null_count == len(column) and not self._is_csv:  # Its type says nothing then.
            return pl.Series(name, dtype=pl.Null).extend_constant(None, len(column))
        return self.anything(name)

    def _parsed(self, values: pl.Series, dtype: type[pl.DataType], wanted: str) -> pl.Series:
        parsed = values if values.dtype == dtype else values.cast(dtype, strict=False)
        if parsed.null_count() > values.null_count():
            self._refuse(values.name, repr(values.filter(parsed.is_null()).drop_nulls()[0]), wanted)
        return parsed

    def _parsed_times(self, name: str) -> pl.Series:
        kind = pa.timestamp("us", "UTC" if self.is_zoned(name) else None)

        def parse(text: pl.Series) -> pl.Series:
            parsed = pc.cast(text.to_arrow(compat_level=pl.CompatLevel.oldest()), kind)
            return _series(parsed).alias(name)

        with suppress(pa.ArrowInvalid):
            return parse(self.present(name).str.replace(r"(\.\d{6})\d+", "${1}"))
        try:
            return parse(self._rewritten(name, cells.iso_times))
        except pa.ArrowInvalid as error:
            wanted = "ISO times such as 2024-01-31T08:30:00, all with a zone or all without"
            self._refuse(name, f"a time that cannot be read ({error})", wanted)

    def _rewritten(self, name: str, rewrite: Callable[[pl.Series], pl.Series]) -> pl.Series:
        try:
            return rewrite(self.present(name)).alias(name)
        except cells.UnclearCellsError as error:
            self._refuse(name, *error.args)

    def _refuse(self, name: str, found: str, wanted: str) -> NoReturn:
        raise DataError(f"Column {name!r} of {self.path} holds {found}. Write it as {wanted}.")


def _series(array: pa.Array | pa.ChunkedArray) -> pl.Series:
    """Through a table, since polars 1.30 crashes on a bare array of lists of text."""
    return cast(pl.DataFrame, pl.from_arrow(pa.table({"": array}), rechunk=False)).to_series()
