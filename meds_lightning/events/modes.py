"""The batch modes. A mode says what a row's positions are, and how samples share rows."""

from typing import Any, Literal

import numpy as np

from meds_lightning.arrays import Array, offsets, ranges, run_starts
from meds_lightning.events.padding import PaddedCells, PaddedRows
from meds_lightning.events.samples import Records
from meds_lightning.loading.orders import Grouped, Order, Packed, Shuffled
from meds_lightning.store import Spans, Store, columns

BatchMode = Literal["SM", "SEM", "packed"]


class Mode:
    """`SM`: a row for each sample, with a measurement at each position."""

    name: BatchMode = "SM"
    unit, time_delta = "measurements", columns.MEASUREMENT_DELTA
    is_nested = is_packed = False

    def history(self, records: Records, record: Array) -> Spans:
        """The positions of each subject's timed rows."""
        return records.measurements(record)

    def statics(self, records: Records, record: Array) -> Spans:
        return records.statics(record)

    def start_of_event(self, store: Store, shard: Array, event: Array) -> Array:
        """Each timed event's first position."""
        return store.take(columns.EVENT_END, shard, event - 1)

    def event_at(self, store: Store, events: Spans, position: Array) -> Array:
        """The event, among its subject's, that each position belongs to."""
        return events.start + store.count_up_to(columns.EVENT_END, events, position)

    def measurement_at(self, store: Store, shard: Array, position: Array) -> Array:
        """Each timed position's first measurement."""
        return position

    def measure(self, store: Store, spans: Spans) -> tuple[Array, Array | None]:
        """The measurements in each span and, if events have an axis, those in its largest."""
        return spans.length, None

    def tokens(self, rows: PaddedRows) -> PaddedRows | PaddedCells:
        """Where the measurements of these rows go."""
        return rows

    def times(self, rows: PaddedRows) -> Array:
        return rows.fill(rows.store.times_of(rows.spans.pieces()))

    def structure(self, rows: PaddedRows, lengths: Array) -> dict[str, Any]:
        """The batch's fields that only this mode has, for windows of these lengths."""
        return {}

    def order(self, lengths: Array, width: int, group_by_length: bool) -> Order:
        return Grouped(lengths) if group_by_length else Shuffled(len(lengths))


class _PackedMode(Mode):
    """`packed`: as `SM`, with several samples in a row."""

    name, is_packed = "packed", True

    def structure(self, rows: PaddedRows, lengths: Array) -> dict[str, Any]:
        return {
            "position_ids": rows.fill(ranges(0, lengths)),
            "cu_seqlens": offsets(lengths).astype(np.int32),
            "max_seqlen": int(lengths.max()),
        }

    def order(self, lengths: Array, width: int, group_by_length: bool) -> Order:
        return Packed(lengths, width)


class NestedMode(Mode):
    """`SEM`: a row for each sample, an event at each position, and an axis for its measurements."""

    name, is_nested = "SEM", True
    unit, time_delta = "events", columns.EVENT_DELTA

    def history(self, records: Records, record: Array) -> Spans:
        return records.events(record)

    def statics(self, records: Records, record: Array) -> Spans:
        return records.statics_as_event(record)

    def start_of_event(self, store: Store, shard: Array, event: Array) -> Array:
        return event

    def event_at(self, store: Store, events: Spans, position: Array) -> Array:
        return position

    def measurement_at(self, store: Store, shard: Array, position: Array) -> Array:
        return store.take(columns.EVENT_END, shard, position - 1)

    def measure(self, store: Store, spans: Spans) -> tuple[Array, Array | None]:
        stop = spans.start + spans.length
        total, largest = np.zeros((2, len(stop)), np.int64)
        order = np.lexsort((spans.start, spans.shard))
        for group in np.split(order, np.flatnonzero(run_starts(spans.shard[order])))[1:]:
            sizes = store.scan(columns.EVENT_SIZE, int(spans.shard[group[0]]), slice(None))
            bounds = np.column_stack((spans.start[group], stop[group])).ravel()
            for result, reduce in ((total, np.add), (largest, np.maximum)):
                found = reduce.reduceat(np.append(sizes, 0), bounds)[::2]
                result[group] = np.where(spans.length[group] > 0, found, 0)
        return total, largest

    def tokens(self, rows: PaddedRows) -> PaddedCells:
        return PaddedCells(rows)

    def times(self, rows: PaddedRows) -> Array:
        return rows.read(columns.EVENT_TIME)

    def structure(self, rows: PaddedRows, lengths: Array) -> dict[str, Any]:
        return {"event_mask": rows.fill(np.ones(1, bool))}


MODES = {mode.name: mode for mode in (Mode(), NestedMode(), _PackedMode())}
