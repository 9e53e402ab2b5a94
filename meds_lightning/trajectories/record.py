"""One part of the source as flat arrays, searched by code and by time."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, bisect_right
from meds_lightning.source import factorize, times_of
from meds_lightning.source.rows import NO_TIME
from meds_lightning.trajectories.audit import Audit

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

    def first_time(self, subject: Ints) -> Ints:
        """Each subject's first moment, or `NEVER`."""
        return self._time_at(self.begin(subject), subject)

    def _time_at(self, index: Ints, subject: Ints) -> Ints:
        return np.where(index < self.stop(subject), np.append(self.time, NEVER)[index], NEVER)


@dataclass(frozen=True)
class Rows(Times):
    value: Array
    """Float64, and NaN where a row has none."""
    number: Ints
    """Each row's place in its record's frame."""

    @property
    def timed(self) -> "Rows":
        return self[self.time != NO_TIME]


class Record:
    """The rows of some subjects, in canonical order."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self.times = Times(frame["subject_id"].to_numpy(), times_of(frame["time"]))
        self._values = frame["numeric_value"].to_numpy()
        self._codes, self._code = factorize(frame["code"])

    def matches(self, pattern: str) -> Array:
        """For each row, whether the regular expression finds anything in its code."""
        return self._codes.str.contains(pattern).to_numpy()[self._code]

    def rows(self, chosen: Array) -> Rows:
        at = np.flatnonzero(chosen)
        values = self._values[at].astype(np.float64)
        return Rows(self.times.subject[at], self.times.time[at], values, at)

    def find(self, pattern: str, audit: Audit) -> Rows:
        """The rows that match a pattern which must match somewhere in the source."""
        rows = self.rows(self.matches(pattern))
        audit.require_match(len(rows), pattern)
        return rows

    def column(self, name: str, rows: Rows) -> pl.Series:
        """Ids as text or as integers, also where pandas has made floats of them."""
        ids = self.frame[name].gather(rows.number)
        if ids.dtype.is_float():
            ids = ids.fill_nan(None)
            return ids.cast(pl.Int64 if (ids % 1 == 0).all() else pl.String)
        return ids.cast(pl.Int64 if ids.dtype.is_integer() or ids.dtype == pl.Null else pl.String)
