"""Birth and death. The standard's codes are prefixes: `MEDS_DEATH//SEPSIS` is a death."""

import numpy as np

from meds_lightning.arrays import Ints, run_starts
from meds_lightning.source.coded import CodedRows
from meds_lightning.source.timeline import Timeline

BIRTH, DEATH = "^MEDS_BIRTH(//|$)", "^MEDS_DEATH(//|$)"
_BARE_BIRTH, SUFFIXED = "^MEDS_BIRTH$", "^MEDS_(BIRTH|DEATH)//"


def time_of_first(rows: CodedRows, pattern: str) -> Ints:
    """For each subject, the first time of a code that matches, or `NO_TIME`."""
    return rows.timeline.first_time(events_with(rows, pattern))


def first_time_apart_from(timeline: Timeline, births: Ints) -> Ints:
    """For each subject, the time of the first event other than birth, or `NO_TIME`.

    `births` has the event of each birth row. Birth includes the rows that are stamped with its
    time, as sex and race are in OMOP.
    """
    events, n_births = np.unique(births[timeline.is_timed[births]], return_counts=True)
    is_first_birth = run_starts(np.searchsorted(timeline.events, events, side="right"))
    has_only_births = timeline.rows[events + 1] - timeline.rows[events] == n_births
    skipped = events[is_first_birth | has_only_births]
    # The answer is a subject's first timed event, or follows one that is skipped.
    candidates = np.setdiff1d(np.append(timeline.events[:-1], skipped) + 1, skipped)
    return timeline.first_time(candidates[candidates < len(timeline.time)])


def milestones(rows: CodedRows) -> dict[str, Ints]:
    """Each subject's times, or `NO_TIME`, under the names that a table of subjects has for them."""
    timeline = rows.timeline
    at = np.flatnonzero(rows.have(rows.codes.str.starts_with("MEDS_")))
    events = timeline.event_of(at)
    codes = rows.codes.gather(rows.code[at])

    def events_of(pattern: str) -> Ints:
        return events[codes.str.contains(pattern).to_numpy()]

    births = events_of(BIRTH)
    return {
        "first_time": first_time_apart_from(timeline, births),
        "birth": timeline.first_time(births),
        "death": timeline.first_time(events_of(DEATH)),
        # Saved fits hold a digest of these times, so they keep this definition.
        "digest_time": first_time_apart_from(timeline, events_of(_BARE_BIRTH)),
    }


def events_with(rows: CodedRows, pattern: str) -> Ints:
    """The event of each row whose code matches."""
    return rows.timeline.event_of(np.flatnonzero(rows.have(rows.codes.str.contains(pattern))))
