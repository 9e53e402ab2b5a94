"""What lies before each of some prediction times, read from a store."""

from typing import NamedTuple

import numpy as np

from meds_lightning.arrays import Array, Ints
from meds_lightning.features.moments import NEVER
from meds_lightning.store import Spans, Store
from meds_lightning.store.columns import CODE, EVENT_SIZE, EVENT_TIME, VALUE
from meds_lightning.store.reading import split_values

LONGEST = 2**62
"""In microseconds: further back than any record reaches, and still safe to subtract from a time."""


class History(NamedTuple):
    """An entry for each measurement, by sample and then by time."""

    sample: Ints
    age: Ints
    """The microseconds from it to the prediction time. That of a static is `NEVER`."""
    column: Ints
    value: Array
    has_value: Array

    def where(self, chosen: Array) -> "History":
        at = np.flatnonzero(chosen)
        return History(*(array.take(at) for array in self))


def columns_by_id(ids: Array, vocab_size: int) -> Ints:
    """For each id of the vocabulary, its place in `ids`, or -1."""
    column_of = np.full(vocab_size, -1)
    column_of[ids] = np.arange(len(ids))
    return column_of


def read_history(
    store: Store, events: Spans, time: Ints, column_of: Ints, statics: Spans | None = None
) -> History:
    """The measurements of the codes that have a column.

    Args:
        store: Where they are.
        events: For each sample, the timed events to read.
        time: Each sample's prediction time.
        column_of: For each id, its column, or -1.
        statics: For each sample, its static event, if those are wanted too.
    """
    spans = events if statics is None else statics.preceding(events)
    span = np.arange(len(spans.length)).repeat(spans.length)
    pieces = spans.pieces()
    sample = span if statics is None else span // 2
    age = time.take(sample) - store.read(EVENT_TIME, pieces)
    if statics is not None:
        age[span % 2 == 0] = NEVER
    sizes = store.read(EVENT_SIZE, pieces)
    rows = store.measurements_of(spans).pieces()
    column = column_of.take(store.read(CODE, rows))
    values = split_values(store.read(VALUE, rows))
    return History(sample.repeat(sizes), age.repeat(sizes), column, *values).where(column >= 0)
