"""Birth and death. The standard's codes are prefixes: `MEDS_DEATH//SEPSIS` is a death."""

from collections.abc import Callable
from functools import partial

import numpy as np

from meds_lightning.arrays import Ints
from meds_lightning.source.coded import CodedRows

BIRTH, DEATH = "^MEDS_BIRTH(//|$)", "^MEDS_DEATH(//|$)"
BARE_BIRTH, SUFFIXED = "^MEDS_BIRTH$", "^MEDS_(BIRTH|DEATH)//"


def time_of_first(rows: CodedRows, pattern: str) -> Ints:
    """For each subject, the first time of a code that matches, or `NO_TIME`."""
    return rows.timeline.first_time(events_with(rows, pattern))


def start_of_record(rows: CodedRows, birth: str = BIRTH) -> Ints:
    """For each subject, the time of the first event other than birth, or `NO_TIME`.

    Birth includes the rows that are stamped with its time, as sex and race are in OMOP.
    """
    timeline = rows.timeline
    births = events_with(rows, birth)
    events, n_births = np.unique(births, return_counts=True)
    is_other = timeline.time != timeline.for_events(timeline.first_time(births))
    is_other[events] &= timeline.rows[events + 1] - timeline.rows[events] > n_births
    return timeline.first_time(np.flatnonzero(is_other))


MILESTONES: dict[str, Callable[[CodedRows], Ints]] = {
    "first_time": start_of_record,
    "birth": partial(time_of_first, pattern=BIRTH),
    "death": partial(time_of_first, pattern=DEATH),
}
"""The times that a table of subjects holds, by their columns."""


def events_with(rows: CodedRows, pattern: str) -> Ints:
    """The event of each row whose code matches."""
    return rows.timeline.event_of(np.flatnonzero(rows.have(rows.codes.str.contains(pattern))))
