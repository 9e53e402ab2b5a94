"""What the search for leaks looks at: the codes, and each `Column` of the fields."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints
from meds_lightning.events.fields.base import ServedColumn
from meds_lightning.events.reader import SampleReader
from meds_lightning.inspection.summary.codes import CodeCounts
from meds_lightning.inspection.summary.inputs import SummaryInputs
from meds_lightning.inspection.summary.views import views


class Clues(NamedTuple):
    column: ServedColumn | None
    """None for the codes."""
    ids: Ints
    """Those to look at. One that a single subject has is no evidence of anything."""
    names: pl.DataFrame
    """By id, `code` and `description`, which are null if they must stay hidden."""
    moments: pl.DataFrame
    """By id, the `mean` and the `deviation` of the values as a model gets them."""


def tokens_to_scan(
    inputs: SummaryInputs, reader: SampleReader, counts: CodeCounts
) -> Iterator[Clues]:
    moments = inputs.vocabulary.to_frame().select(
        mean=(pl.col("mean") - pl.col("center")) / pl.col("scale"),
        deviation=pl.col("std").replace(0.0, 1.0) / pl.col("scale"),
    )
    yield Clues(None, np.flatnonzero(counts.subjects > 1), inputs.codes, moments)
    columns: dict[str, ServedColumn] = {}
    for filler in reader.fillers.values():
        columns |= {column.stored: column for column in filler.served_columns}
    for column in columns.values():
        yield _of_column(inputs, reader, column)


def _of_column(inputs: SummaryInputs, reader: SampleReader, column: ServedColumn) -> Clues:
    names = [f"Column {column.name!r}"] * 2
    if column.texts is not None:
        names[1:] = (f"{names[0]} = {text}" for text in (*map(repr, column.texts), "a rare text"))
    subjects = CodeCounts.of(reader, len(names), column).subjects
    subjects[0] = 0  # No value at all.
    shown = np.where(subjects >= inputs.disclosure.min_count, names, names[0]).tolist()
    mean, deviation = _moments(reader, column) if column.texts is None else (0.0, 1.0)
    frame = pl.DataFrame({"code": shown}).with_columns(
        description=pl.lit(None, pl.String), mean=mean, deviation=deviation
    )
    return Clues(column, np.flatnonzero(subjects > 1), frame[:, :2], frame[:, 2:])


def _moments(reader: SampleReader, column: ServedColumn) -> tuple[float, float]:
    """The mean and the deviation of a column of numbers. A deviation of 0 becomes 1."""
    sums = np.zeros(3)
    for view in views(reader, column):
        values = view.value[~np.isnan(view.value)].astype(np.float64)
        sums += len(values), values.sum(), np.square(values).sum()
    mean, square = sums[1:] / max(sums[0], 1)
    return mean, np.sqrt(max(square - mean**2, 0)) or 1.0
