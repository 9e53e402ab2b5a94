"""The stored rows that a dataset's samples can show, a few subjects at a time.

Windows overlap, so going through them one by one could take quadratic time. But sorted windows
start and end in the same order, so the samples that show a row are one run of that order, and any
sum over them is a difference of two running totals.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from meds_lightning.arrays import Array, Ints, offsets, ranges, run_starts
from meds_lightning.events.fields.base import ServedColumn
from meds_lightning.events.reader import SampleReader
from meds_lightning.store import Spans
from meds_lightning.store.columns import CODE, EVENT_END, EVENT_TIME, VALUE
from meds_lightning.store.reading import split_values

_VIEW_ROWS = 1 << 19  # A view spans about this many stored rows, plus one subject's.


@dataclass(frozen=True)
class Sightings:
    """One entry for each pair of a token and a subject whose samples show it."""

    token: Ints
    record: Array
    _first: Array
    _stop: Array
    _starts: Ints

    def count(self, chosen: Array) -> Ints:
        """How many of the chosen samples show each. `chosen` is in the order of `View.samples`."""
        totals = offsets(chosen)
        return np.add.reduceat(totals[self._stop] - totals[self._first], self._starts)


@dataclass(frozen=True)
class View:
    """Row `i` is shown by `samples[first[i]:stop[i]]`. All of a subject's rows are in one view."""

    samples: Ints
    code: Array
    value: Array
    """As the model gets it, or NaN."""
    record: Array
    first: Array
    stop: Array

    def sightings(self, token: Array, rows: Ints) -> Sightings:
        """Who shows what, if each of these rows stands for its token."""
        key = np.sort(token.astype(np.int64) << 32 | rows)
        rows = key & 0xFFFFFFFF
        base = key - rows
        first = self.first[rows]
        stop = self.stop[rows]
        # A sample counts once: each row leaves out those that an earlier row of its token reached.
        first[1:] = np.maximum(first[1:], np.maximum.accumulate(base + stop)[:-1] - base[1:])
        adds = first < stop
        token = key[adds] >> 32
        record = self.record[rows[adds]]
        starts = np.flatnonzero(run_starts(token, record))
        return Sightings(token[starts], record[starts], first[adds], stop[adds], starts)


def views(reader: SampleReader, column: ServedColumn | None = None) -> Iterator[View]:
    """Fixed windows are taken as they are cut. Random ones can show all of their history.

    With a `column`, its ids stand in for the codes. Its numbers are all values of the id 1.
    """
    samples, record = reader.samples, reader.samples.record
    shard, start, length = reader.records.shard[record], samples.start, samples.length
    if reader.windows.is_fixed:
        offset, length = reader.windows.cut(samples, np.arange(len(samples)), reader.seed, 0)
        start = start + offset
    ends = start, start + length
    start, stop = (reader.layout.mode.measurement_at(reader.store, shard, at) for at in ends)
    if column is None:
        start = np.minimum(start, _first_in_fields(reader, stop))
    order = np.lexsort((stop, start, record, shard))
    block = reader.records.static_start[record] // _VIEW_ROWS
    for group in np.split(order, np.flatnonzero(run_starts(shard[order], block[order])))[1:]:
        windows = Spans(shard[group], start[group], stop[group] - start[group])
        yield _view(reader, group, windows, column)


def _lookback(reader: SampleReader) -> int:
    """How far before a prediction time any field reads values, in microseconds."""
    return max((filler.lookback for filler in reader.fillers.values()), default=0)


def _first_in_fields(reader: SampleReader, stop: Array) -> Array:
    """The first measurement that any field reads, which may lie before the window."""
    if not _lookback(reader):
        return stop
    past, time = reader.samples.past(reader.records)
    n_older = reader.store.count_up_to(EVENT_TIME, past, time - _lookback(reader))
    return reader.store.take(EVENT_END, past.shard, past.start + n_older - 1)


def _view(reader: SampleReader, samples: Ints, windows: Spans, column: ServedColumn | None) -> View:
    layout, record = reader.layout, reader.samples.record[samples]
    start = windows.start
    stop = windows.start + windows.length
    # Each row once: the statics with a subject's first window, and what each window adds.
    statics = reader.records.statics(record)
    shown = ("prepend",) if column else ("prepend", "include")
    statics.length = statics.length * run_starts(record) * (layout.static_inclusion_mode in shown)
    new = np.maximum(start, np.append(0, stop[:-1]))
    spans = statics.preceding(Spans(windows.shard, new, stop - new))
    at = ranges(spans.start, spans.length)
    is_static = np.repeat(np.tile([True, False], len(record)), spans.length)

    first = np.searchsorted(stop, at, side="right")
    last = np.searchsorted(start, at, side="right")
    last[is_static] = np.searchsorted(record, record[first[is_static]], side="right")

    low = int(statics.start[0])

    def read(name: str) -> Array:
        return reader.store.scan(name, int(windows.shard[0]), slice(low, int(stop[-1])))[at - low]

    if column:
        found = column.decode(read)
        value = found[""]
        has_value = found.get("_mask", np.zeros(len(at), bool))
        code = value if column.texts is not None else has_value.astype(np.int64)
    else:
        code, (value, has_value) = read(CODE), split_values(read(VALUE))
        if not (layout.include_numeric_value or _lookback(reader)):
            has_value &= is_static & (layout.static_inclusion_mode == "include")
    return View(samples, code, np.where(has_value, value, np.nan), record[first], first, last)
