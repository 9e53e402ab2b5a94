"""A target for pretraining: how long it is until each code occurs next.

The dense [points, targets] array is too large to send. A row is the next occurrence of its id for
a run of consecutive points, so a batch holds those runs, and `MEDSBatch.next_occurrences` expands
them on its device.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, noise, offsets, ranges, run_starts
from meds_lightning.errors import SettingError
from meds_lightning.events.fields.base import FieldContext, FieldInfo, FieldUse, Filler, Target
from meds_lightning.events.fields.window import Chance, timed_spans
from meds_lightning.events.layout import Canvas
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import stored_as
from meds_lightning.source import NO_TIME, times_of
from meds_lightning.store import Spans
from meds_lightning.store.columns import CODE, EVENT_END, EVENT_SIZE, EVENT_TIME

DAYS_PER_MICROSECOND = float(np.float32(1 / arguments.DAY))
"""Follow-up and occurrences are rounded alike, so that none falls after the follow-up's end."""


@stored_as("meds_lightning.NextOccurrence", "codes max_targets points")
@dataclass(frozen=True)
class NextOccurrence(Target):
    """At some points of each window, the days until each of K ids occurs next.

    A point is the last token of an event that ends in the window, and has follow-up after it. For
    the batch's P points, `_row` and `_position` are the cell, `_follow_up` is the days that are
    known after it, and `batch.next_occurrences(name)` is float32 [P, K].

    Args:
        codes: A regular expression over the source's codes. Each id that stands for one that
            matches, and has timed training rows, may be a target. By default all may.
        max_targets: How many are. Those that most training subjects have are kept.
        points: The most points in a window. They are drawn anew each epoch, and are fixed in
            evaluation.
    """

    codes: str | None = None
    max_targets: int = 1024
    points: int = 32
    suffixes = ("_row", "_position", "_follow_up", "_ids", "_point_time", "_runs", "_run_time")

    def __post_init__(self) -> None:
        arguments.optional(arguments.pattern, "codes", self.codes)
        arguments.whole("max_targets", self.max_targets, 1)
        arguments.whole("points", self.points, 1)

    def check(self, name: str, use: FieldUse) -> None:
        self.refuse_labels(name, use)
        if use.is_nested:
            raise SettingError(
                f"The field {name!r} is a NextOccurrence, whose points are tokens, so it does not "
                "go with batch_mode='SEM'. Use 'SM' or 'packed'."
            )

    def filler(self, context: FieldContext) -> "_OccurrenceFiller":
        assert context.subjects is not None
        table, subjects = context.fit.table, context.subjects
        entries = self._choose(table, context.fit.timed_rows)
        n_targets = len(entries)
        target_of = np.full(len(table) + 2, n_targets, np.min_scalar_type(n_targets))
        target_of[entries + 1] = np.arange(n_targets)
        return _OccurrenceFiller(
            n_points=int(self.points),
            chance=context.chance,
            ids=entries + 1,
            tokens=table["code"].gather(entries).to_list(),
            target_of=target_of,
            subject_id=subjects["subject_id"].to_numpy(),
            is_closed=subjects["is_closed"].to_numpy(),
            cut=np.where(subjects["is_cut"].to_numpy(), times_of(subjects["until"]), NO_TIME),
        )

    def _choose(self, table: pl.DataFrame, is_timed: pl.Series) -> Ints:
        """The targets' rows in the vocabulary's table, ascending."""
        matches = table["source_code"].str.contains(self.codes or "").fill_null(False)
        candidates = np.flatnonzero((matches & is_timed).to_numpy())
        if not len(candidates):
            raise SettingError(
                f"{self} has no target: no source code that matches has a timed row in training. "
                "vocabulary.to_frame() lists them as source_code."
            )
        n_subjects = table["n_subjects"].to_numpy()[candidates].astype(np.int64)
        commonest = np.argsort(-n_subjects, kind="stable")[: self.max_targets]
        return np.sort(candidates[commonest])


class _Events(NamedTuple):
    """The timed events of each window's whole record, end to end, without `TIMELINE//END`."""

    bounds: Ints
    """Window `w` has the events from `bounds[w]` up to `bounds[w + 1]`."""
    window: Array
    time: Ints
    size: Array
    end: Array
    """Where the event's rows end in its shard."""


@dataclass(frozen=True)
class _OccurrenceFiller(Filler):
    n_points: int
    chance: Chance
    ids: Ints
    tokens: list[str]
    target_of: Array
    """For each id its target's number, or the number of targets if it is none."""
    subject_id: Ints
    is_closed: Array
    cut: Ints
    """For each of those subjects, the split's cut if the record goes on past it, or `NO_TIME`."""

    @property
    def info(self) -> FieldInfo:
        return {"size": len(self.tokens), "columns": self.tokens}

    @property
    def bytes_per_position(self) -> int:
        return 0

    def __call__(self, canvas: Canvas) -> dict[str, Any]:
        subject = self.subject_id.searchsorted(canvas.records.subject_id[canvas.record])
        events = self._read_events(canvas, subject)
        known_until = self.cut[subject]
        ends_itself = (known_until == NO_TIME) & (np.diff(events.bounds) > 0)
        known_until[ends_itself] = events.time[events.bounds[1:][ends_itself] - 1]

        spans, own = timed_spans(canvas)
        points = self._draw_points(canvas, spans, events, known_until)
        window, time = events.window[points], events.time[points]
        row, column = (each[own][window] for each in canvas.rows.corners())
        follow_up = (known_until[window] - time).astype(np.float32)

        # Times count from each window's first point, so they tell no date.
        first_point = window.searchsorted(window)
        origin = time[first_point]
        target, first, end, event = self._find_runs(canvas, events, points)
        first = np.maximum(first, first_point.take(end - 1))
        return {
            "_row": row.astype(np.int64),
            "_position": column + events.end[points] - 1 - spans.start[window],
            "_follow_up": follow_up * np.float32(DAYS_PER_MICROSECOND),
            "_ids": self.ids.copy(),
            "_point_time": time - origin,
            "_runs": np.stack([target, first, end], axis=1, dtype=np.int32),
            "_run_time": events.time.take(event) - origin.take(first),
        }

    def _read_events(self, canvas: Canvas, subject: Ints) -> _Events:
        spans = canvas.records.events(canvas.record)
        spans.length = np.maximum(spans.length - self.is_closed[subject], 0)
        pieces = spans.pieces()
        window = np.arange(len(subject)).repeat(spans.length)
        names = EVENT_TIME, EVENT_SIZE, EVENT_END
        time, size, end = (canvas.rows.store.read(name, pieces) for name in names)
        return _Events(offsets(spans.length), window, time, size, end.astype(np.int64))

    def _draw_points(self, canvas: Canvas, spans: Spans, events: _Events, until: Ints) -> Ints:
        """Ascending events. The draw is by an event's number in its record, and nothing later."""
        if canvas.step.is_filler:
            return np.zeros(0, np.int64)
        n_rows_in = events.end - spans.start.take(events.window)
        ends_inside = (n_rows_in > 0) & (n_rows_in <= spans.length.take(events.window))
        candidates = np.flatnonzero(ends_inside)
        candidates = candidates[events.time[candidates] < until[events.window[candidates]]]

        window = events.window[candidates]
        number = (candidates - events.bounds[window]).astype(np.uint64)
        priority = noise(self.chance.of(canvas)[window] + number, "points")
        order = np.lexsort((priority, window))
        place_in_window = ranges(0, np.bincount(window))
        return np.sort(candidates[order[place_in_window < self.n_points]])

    def _find_runs(
        self, canvas: Canvas, events: _Events, points: Ints
    ) -> tuple[Array, Array, Array, Array]:
        """Each run's target, first point, end point and event.

        A row is the next occurrence for the points before its event, back to the previous row of
        its id. If that row is another window's, so is the first point that this returns.
        """
        firsts = points[run_starts(events.window[points])]
        window = events.window[firsts]
        stop = events.bounds[window + 1]
        later = ranges(firsts + 1, stop - firsts - 1)
        shard, start = canvas.records.shard[canvas.record[window]], events.end[firsts]
        rows = Spans(shard, start, events.end[stop - 1] - start)
        target = self.target_of.take(canvas.rows.store.read(CODE, rows.pieces()))
        event = later.astype(np.int32).repeat(events.size.take(later))

        order = np.argsort(target, kind="stable")
        order = order[: np.count_nonzero(target < len(self.ids))]
        target = target.take(order)
        event = event.take(order)
        points_before = np.bincount(points + 1, minlength=len(events.time)).cumsum(dtype=np.int32)
        end = points_before.take(event)
        first = np.roll(end, 1)
        first[run_starts(target)] = 0
        kept = np.flatnonzero(first < end)
        return target.take(kept), first.take(kept), end.take(kept), event.take(kept)
