"""Fields that say where in a subject's life each event lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints
from meds_lightning.cache.entries import hash_of
from meds_lightning.events.fields.base import (
    BuiltInField,
    EventClock,
    FieldContext,
    FieldInfo,
    Filler,
    ReadSource,
)
from meds_lightning.events.layout import Canvas
from meds_lightning.features.moments import Times
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import plain, stored_as
from meds_lightning.source import NO_TIME, life, times_of


class Clock(BuiltInField):
    """A number for each event, from some moments of its subject. It is worked out in advance."""

    @property
    def stored(self) -> str:
        """Its column in a store."""
        return f"clock/{hash_of(plain(self))[:16]}"

    @property
    def clocks(self) -> Sequence[EventClock]:
        return (cast(EventClock, self),)


@dataclass(frozen=True)
class _ClockFiller(Filler):
    stored: str
    dtype: type[np.generic]

    @property
    def info(self) -> FieldInfo:
        return {"size": 1, "columns": None}

    def __call__(self, canvas: Canvas) -> dict[str, Any]:
        return {"": canvas.rows.read(self.stored).astype(self.dtype, copy=False)}


@stored_as("meds_lightning.TokenAge")
@dataclass(frozen=True)
class TokenAge(Clock):
    """float32 on every token or, in `SEM`, event: the years since `MEDS_BIRTH`.

    It is -1 on statics, and where there was no birth by then.
    """

    def moments(self, subjects: pl.DataFrame, source: ReadSource) -> Times:
        born = subjects.select("subject_id", "birth").drop_nulls()
        return Times(born["subject_id"].to_numpy(), times_of(born["birth"]))

    def at(self, moments: Times, subject: Ints, time: Ints) -> Array:
        birth = moments.first_time(subject)
        return np.where(birth <= time, (time - birth) / arguments.YEAR, -1).astype(np.float32)

    @property
    def idle(self) -> str:
        return "TokenAge is -1 everywhere: no subject has a MEDS_BIRTH. A code_map can name it."

    def filler(self, context: FieldContext) -> Filler:
        return _ClockFiller(self.stored, np.float32)


@stored_as("meds_lightning.VisitIndex", "start")
@dataclass(frozen=True)
class VisitIndex(Clock):
    """int64 on every token or, in `SEM`, event: how many visits have started by then.

    Visits before the window count too. It is 0 on statics, and before the first visit.

    Args:
        start: A regular expression. An event with a matching code starts a visit. The codes are
            the source's, after `code_map`, so one that is rare or unknown still counts.
    """

    start: str

    def __post_init__(self) -> None:
        arguments.pattern("start", self.start)

    def moments(self, subjects: pl.DataFrame, source: ReadSource) -> Times:
        found = []
        for rows in source():
            events = np.unique(life.events_with(rows, self.start))
            subject = rows.timeline.for_events(rows.timeline.subject_id)
            found.append((subject[events], rows.timeline.times()[events]))
        subject, time = map(np.concatenate, zip(*found, strict=True))
        starts = Times(subject, time)[np.lexsort((time, subject))]
        return starts[starts.time != NO_TIME]

    def at(self, moments: Times, subject: Ints, time: Ints) -> Array:
        return (moments.after(subject, time) - moments.begin(subject)).astype(np.int32)

    @property
    def idle(self) -> str:
        return f"{self} is 0 everywhere: no timed row has a code that matches. Check the pattern."

    def filler(self, context: FieldContext) -> Filler:
        return _ClockFiller(self.stored, np.int64)
