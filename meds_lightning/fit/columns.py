"""Columns of the source other than the code and the value: what is fitted, and how it is stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.errors import DataError, SettingError
from meds_lightning.source import CodedRows, fold, index_in
from meds_lightning.source.columns import Columns
from meds_lightning.store import join_values

_WHOLE_FLOATS, _INTEGERS, _FLOATS, _TEXT = range(4)
"""What a shard's column holds. Where shards differ, the one that is later in this list decides.

pandas writes integers as floats in any shard where one is missing.
"""


class SourceColumn(NamedTuple):
    name: str
    min_subjects: int


@dataclass(frozen=True)
class FittedColumn:
    source: SourceColumn
    number: int
    """Its place in the fit."""
    known: pl.Series
    """The texts that have an id, in order. For numbers it is empty, and has their type."""

    @property
    def kind(self) -> Literal["text", "integer", "float"]:
        if self.known.dtype == pl.String:
            return "text"
        return "integer" if self.known.dtype.is_integer() else "float"

    @property
    def stored(self) -> str:
        """Its name in a store. Integers also have a column of this name with `_mask`."""
        return f"dim2/column_{self.number}"

    def encode(self, rows: CodedRows) -> tuple[dict[str, Array], dict[str, int]]:
        """Its columns for a store, and what the report should say of them."""
        name = self.source.name
        values = _column(rows, self.source.name)
        table = values.to_frame().to_arrow(compat_level=pl.CompatLevel.oldest())
        given = Columns(Path("the data"), table)
        if self.kind == "text":
            index = index_in(given.text(name), self.known)
            is_given = values.is_not_null().to_numpy()
            ids = (np.where(index < 0, len(self.known), index) + 1) * is_given
            n_rare = int(np.count_nonzero(ids > len(self.known)))
            stored = ids.astype(np.min_scalar_type(len(self.known) + 1))
            return {self.stored: stored}, {f"rare texts given one id (Column {name!r})": n_rare}
        if self.kind == "integer":
            whole = given.integers(name)
            mask = whole.is_not_null().to_numpy()
            return {self.stored: whole.fill_null(0).to_numpy(), f"{self.stored}_mask": mask}, {}
        floats = given.floats(name).to_numpy(writable=True)
        is_infinite = np.isinf(floats)
        floats[is_infinite] = np.nan
        masked = {
            f"values masked, as they are not finite (Column {name!r})": int(is_infinite.sum())
        }
        return {self.stored: join_values(floats)}, masked


def summarize_column(name: str, rows: CodedRows, as_text: bool = False) -> pl.DataFrame:
    """What the column `holds` and, for text, the `n_subjects` that have each `text`."""
    values = _column(rows, name).drop_nulls()
    if as_text or values.dtype in (pl.String, pl.Categorical, pl.Enum):
        holds = _TEXT
    elif values.dtype.is_integer():
        holds = _INTEGERS
    elif values.dtype.is_numeric() or values.is_empty():
        holds = _held_by_floats(values.cast(pl.Float64))
    else:
        raise DataError(
            f"Column({name!r}) holds values of type {values.dtype}. A field takes text, integers "
            "or floats: convert the column in a transform, or choose another."
        )
    texts = pl.DataFrame(schema={"text": pl.String, "subject": pl.Int64})
    if holds == _TEXT:
        subject = rows.timeline.for_rows(rows.timeline.subject_id)
        texts = pl.DataFrame({"text": _column(rows, name).cast(pl.String), "subject": subject})
    counts = texts.drop_nulls().group_by("text").agg(n_subjects=pl.col("subject").n_unique())
    marker = pl.DataFrame({"text": [None] * bool(len(values))}, {"text": pl.String})
    return pl.concat([marker, counts.sort("text")], how="diagonal").with_columns(holds=holds)


def _held_by_floats(numbers: pl.Series) -> int:
    """Whole numbers that float32 would round are ids, of which it would make neighbours equal."""
    if (numbers != numbers.floor()).any() or (numbers.abs() >= 2**53).any():
        return _FLOATS
    is_exact = numbers.cast(pl.Float32).cast(pl.Float64) == numbers
    return _WHOLE_FLOATS if is_exact.all() else _INTEGERS


def mixes_text_and_numbers(summaries: Iterable[pl.DataFrame]) -> bool:
    """Whether the shards differ so. Their numbers are then texts too, and must be counted."""
    return len({summary["holds"][0] == _TEXT for summary in summaries if len(summary)}) > 1


def merge_column(column: SourceColumn, summaries: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """`FittedColumn.known`, as a frame. No text that few subjects have is in it."""

    def pool(frames: list[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(frames).group_by("text").agg(pl.sum("n_subjects"), pl.max("holds"))

    pooled = fold(summaries, pool)
    if pooled.is_empty():
        raise DataError(f"Column({column.name!r}) has no value in training. Choose another column.")
    holds = pooled["holds"].max()
    if holds != _TEXT:
        return pl.DataFrame(schema={"known": pl.Int64 if holds == _INTEGERS else pl.Float32})
    common = pooled.filter(pl.col("n_subjects") >= column.min_subjects)
    return common.select(known="text").drop_nulls().sort("known")


def _column(rows: CodedRows, name: str) -> pl.Series:
    if rows.extra is None or name not in rows.extra.columns:
        if len(rows):
            raise SettingError(
                f"Column({name!r}) needs a column that a transform dropped. Keep all columns in "
                "its apply."
            )
        return pl.Series(name, dtype=pl.Null)
    values = rows.extra[name]
    if values.dtype == pl.Boolean:
        return values.cast(pl.Int8)
    return values.fill_nan(None) if values.dtype.is_float() else values
