"""Cutting records at the end of their split's period."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints
from meds_lightning.source.coded import CodedRows


@dataclass
class Cuts:
    """When each subject's period ends, and whose rows have been cut so far."""

    subject_id: Ints
    """Ascending."""
    until: Ints | None = None
    """In microseconds, or None if no period ends."""
    _removed: list[Ints] = field(default_factory=list)

    @classmethod
    def of(cls, members: pl.DataFrame) -> "Cuts":
        """From `subject_id` and `until`."""
        ids = members["subject_id"].to_numpy()
        until = members["until"]
        if until.null_count() == len(until):
            return cls(ids)
        return cls(ids, until.to_physical().fill_null(np.iinfo(np.int64).max).to_numpy())

    @property
    def owners(self) -> Ints:
        """The subject of each row that was cut."""
        return np.concatenate([self.subject_id[:0], *self._removed])

    def apply(self, rows: CodedRows) -> CodedRows:
        """The rows before their subject's `until`."""
        if self.until is None:
            return rows
        timeline = rows.timeline
        until = self.until[np.searchsorted(self.subject_id, timeline.subject_id)]
        is_late_event = timeline.is_timed & (timeline.time >= timeline.for_events(until))
        is_late = np.repeat(is_late_event, np.diff(timeline.rows))
        self._removed.append(timeline.for_rows(timeline.subject_id)[is_late])
        return rows.filter(~is_late)
