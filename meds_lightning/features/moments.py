"""Many subjects' moments as flat arrays, searched by subject and time."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from meds_lightning.arrays import Array, Ints, bisect_right
from meds_lightning.source import NO_TIME

NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Times:
    """Moments in microseconds, by subject and then by time. A static row has `NO_TIME`."""

    subject: Ints
    time: Ints

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: Array) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def begin(self, subject: Ints) -> Ints:
        """Where each subject's moments start."""
        return np.searchsorted(self.subject, subject)

    def stop(self, subject: Ints) -> Ints:
        return np.searchsorted(self.subject, subject, side="right")

    def after(self, subject: Ints, time: Ints | int) -> Ints:
        """Where each subject's moments strictly after its `time` start."""
        targets = np.broadcast_to(time, subject.shape)
        return bisect_right(self.time, self.begin(subject), self.stop(subject), targets)

    def next_time(self, subject: Ints, time: Ints | int) -> Ints:
        """Each subject's first moment strictly after its `time`, or `NEVER`."""
        return self._time_at(self.after(subject, time), subject)

    def previous_time(self, subject: Ints, time: Ints | int) -> Ints:
        """Each subject's last moment strictly before its `time`, or `NO_TIME`."""
        index = self.after(subject, time - 1) - 1
        return np.where(index < self.begin(subject), NO_TIME, np.append(self.time, NO_TIME)[index])

    def first_time(self, subject: Ints) -> Ints:
        """Each subject's first moment, or `NEVER`."""
        return self._time_at(self.begin(subject), subject)

    def _time_at(self, index: Ints, subject: Ints) -> Ints:
        return np.where(index < self.stop(subject), np.append(self.time, NEVER)[index], NEVER)


@dataclass(frozen=True)
class Measurements(Times):
    value: Array
    """Float64, and NaN where a row has none."""
    number: Ints
    """Each row's place among those that it was chosen from."""

    @property
    def timed(self) -> "Measurements":
        return self[self.time != NO_TIME]
