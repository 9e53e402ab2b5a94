"""Where subjects and samples are in the store."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints
from meds_lightning.store import Spans


@dataclass(frozen=True)
class Records:
    """One entry for each subject of a split, by ascending id. Positions are within the shard."""

    subject_id: Ints
    shard: Array
    static_event: Array
    """The subject's timed events follow this one."""
    n_events: Array
    static_start: Array
    """The subject's timed measurements follow its static ones."""
    n_static: Array
    n_measurements: Array
    widest_event: Array

    @classmethod
    def of(cls, subjects: pl.DataFrame, members: Array) -> Self:
        """`members` has an element for each of the subjects."""
        at = np.flatnonzero(members)
        ids, *positions = (subjects[field.name].to_numpy().take(at) for field in fields(cls))
        return cls(ids, *(column.astype(np.int32) for column in positions))

    def events(self, record: Array) -> Spans:
        return Spans(self.shard[record], self.static_event[record] + 1, self.n_events[record])

    def measurements(self, record: Array) -> Spans:
        """Each subject's timed measurements."""
        start = self.static_start[record] + self.n_static[record]
        return Spans(self.shard[record], start, self.n_measurements[record])

    def statics(self, record: Array) -> Spans:
        """Each subject's static measurements."""
        return Spans(self.shard[record], self.static_start[record], self.n_static[record])

    def statics_as_event(self, record: Array) -> Spans:
        """One event, or none for a subject without statics."""
        length = np.minimum(self.n_static[record], 1)
        return Spans(self.shard[record], self.static_event[record], length)


@dataclass(frozen=True)
class Samples:
    """One entry for each sample. Lengths count events in `SEM`, and otherwise measurements."""

    record: Array
    start: Array
    """Where the visible history starts in the shard."""
    length: Array
    room: Array
    """How much of the history fits beside any prepended statics."""
    end_event_index: Array
    """How many of the subject's events are not in the sample's future."""
    prediction_time: Ints | None = None
    age_years: Array | None = None
    label_row: Array | None = None
    """The sample's row in the task."""
    step_start: Array | None = None
    """Under `step_through`, the window's offset in the history."""
    n_subject_windows: Array | None = None
    sibling: Array | None = None
    """Under `step_through` or `draws`, the sample's number among those of one history."""
    n_repeated: Array | None = None
    """Under `step_through`, the positions that the window shares with the one before."""

    def __len__(self) -> int:
        return len(self.record)

    def past(self, records: Records) -> tuple[Spans, Ints]:
        """For labelled samples: the events up to each prediction time, and those times."""
        assert self.prediction_time is not None
        events = replace(records.events(self.record), length=self.end_event_index)
        return events, self.prediction_time

    def distinct(self) -> Self:
        """One for each history, which several windows or draws may share."""
        return self if self.sibling is None else self.take(np.flatnonzero(self.sibling == 0))

    def take(self, index: Array) -> Self:
        return replace(self, **{n: a[index] for n, a in vars(self).items() if a is not None})
