"""Whose each row is, and when: said once for each subject and event, not for each row."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from meds_lightning.arrays import Array, Ints, offsets, ranges, run_starts
from meds_lightning.errors import DataError
from meds_lightning.settings.arguments import DAY
from meds_lightning.source.rows import NO_TIME

SUBJECT_ID, SUBJECT_END, EVENT_END = "dim0/subject_id", "dim1/bounds", "dim2/bounds"
EVENT_SIZE, EVENT_TIME, EVENT_DELTA = "dim1/size", "dim1/time", "dim1/time_delta_days"
MEASUREMENT_DELTA = "dim2/flat_time_delta_days"


@dataclass(frozen=True, eq=False)
class Timeline:
    """Subjects, their events, and the rows of those.

    A subject's first event holds its statics. It has the time 0, and it alone may be empty.
    """

    subject_id: Ints
    events: Ints
    """Subject `s` has the events `events[s]` to `events[s + 1]`."""
    time: Ints
    """Of each event, in microseconds."""
    rows: Ints
    """Event `e` has the rows `rows[e]` to `rows[e + 1]`."""

    @classmethod
    def of(cls, subject: Ints, time: Ints, bounds: Ints | None = None) -> Self:
        """From the subject and the time, or `NO_TIME`, of each row or each run of `bounds`."""
        starts = np.flatnonzero(run_starts(subject, time))
        rows = np.append(starts, len(time))
        subject = subject[starts]
        time = time[starts]
        rows = rows if bounds is None else bounds[rows]
        first = np.flatnonzero(run_starts(subject))
        lacks_statics = time[first] != NO_TIME
        events = np.append(first, len(time)) + offsets(lacks_statics)
        at = first[lacks_statics]
        time = np.insert(time, at, 0)
        time[events[:-1]] = 0
        return cls(subject[first], events, time, np.insert(rows, at, rows[at]))

    @cached_property
    def is_timed(self) -> Array:
        """For each event, whether it is not a subject's statics."""
        timed = np.ones(len(self.time), bool)
        timed[self.events[:-1]] = False
        return timed

    @cached_property
    def subject_rows(self) -> Ints:
        """Subject `s` has the rows `subject_rows[s]` to `subject_rows[s + 1]`."""
        return self.rows[self.events]

    def static_rows(self) -> Ints:
        first = self.subject_rows[:-1]
        return ranges(first, self.rows[self.events[:-1] + 1] - first)

    def times(self) -> Ints:
        """Of each event, with `NO_TIME` for statics."""
        return np.where(self.is_timed, self.time, NO_TIME)

    def row_times(self) -> Ints:
        """As `times`, for each row."""
        return np.repeat(self.times(), np.diff(self.rows))

    def for_events(self, of_subjects: Array) -> Array:
        """Each subject's element, for each of its events."""
        return np.repeat(of_subjects, np.diff(self.events))

    def for_rows(self, of_subjects: Array) -> Array:
        """Each subject's element, for each of its rows."""
        return np.repeat(of_subjects, np.diff(self.subject_rows))

    def event_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.rows, rows, side="right") - 1

    def first_time(self, events: Ints) -> Ints:
        """For each subject, the time of its first among these ascending events, or `NO_TIME`."""
        events = np.append(events[self.is_timed[events]], len(self.time))
        first = events[np.searchsorted(events, self.events[:-1])]
        return np.where(first < self.events[1:], self.time.take(first, mode="clip"), NO_TIME)

    def is_at_midnight(self) -> Array:
        """For each subject, whether all of its events are."""
        is_midnight = self.time // DAY * DAY == self.time  # NumPy divides faster than it takes `%`.
        return np.logical_and.reduceat(is_midnight, self.events[:-1])

    def gaps(self) -> tuple[Ints, Ints]:
        """The events that follow another timed one, and the microseconds since that."""
        later = np.flatnonzero(self.is_timed[1:] & self.is_timed[:-1])
        return later + 1, np.diff(self.time)[later]

    def of_subjects(self, chosen: Array) -> "Timeline":
        n_events = np.diff(self.events)[chosen]
        kept = ranges(self.events[:-1][chosen], n_events)
        rows = offsets(self.rows.take(kept + 1) - self.rows.take(kept))
        return Timeline(self.subject_id[chosen], offsets(n_events), self.time.take(kept), rows)

    def with_rows(self, rows: Ints) -> Self:
        """With other bounds for the events' rows. A timed event that has none left is gone."""
        stays = (rows[1:] > rows[:-1]) | ~self.is_timed
        if stays.all():
            return replace(self, rows=rows)
        events = offsets(stays)[self.events]
        rows = rows[np.append(stays, True)]
        return replace(self, events=events, time=self.time[stays], rows=rows)

    def structure(self) -> dict[str, Array]:
        """The columns that make a file open with nested-ragged-tensors."""
        limit = np.iinfo(np.int32).max
        if self.rows[-1] > limit:
            largest = self.subject_id[np.diff(self.subject_rows).argmax()]
            raise DataError(
                f"Subject {largest} brings a shard to {self.rows[-1]:,} rows, and the limit is "
                f"{limit:,}. Thin its rows out."
            )
        ends = self.rows[1:].astype(np.int32)
        return {SUBJECT_ID: self.subject_id, SUBJECT_END: self.events[1:], EVENT_END: ends}

    def time_columns(self) -> dict[str, Array]:
        """The columns of time as they are served, so that a batch needs no arithmetic."""
        delta = np.zeros(len(self.time), np.float32)
        np.divide(np.diff(self.time), DAY, out=delta[1:], casting="same_kind")
        statics = self.events[:-1]
        delta[statics] = 0
        delta[np.minimum(statics + 1, self.events[1:] - 1)] = 0  # A first event follows nothing.
        later = np.flatnonzero(delta)
        flat_delta = np.zeros(self.rows[-1], np.float32)
        flat_delta[self.rows.take(later)] = delta.take(later)
        return {
            EVENT_SIZE: np.diff(self.rows.astype(np.int32)),
            EVENT_TIME: self.time,
            EVENT_DELTA: delta,
            MEASUREMENT_DELTA: flat_delta,
        }
