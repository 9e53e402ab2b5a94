"""Where episodes start and end, and how they turn out."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints, run_starts
from meds_lightning.errors import SettingError
from meds_lightning.features.moments import NEVER, Measurements, Times
from meds_lightning.features.steps import StepGrid
from meds_lightning.findings import Tally
from meds_lightning.settings.arguments import DAY, optional, pattern, whole
from meds_lightning.trajectories.record import Record
from meds_lightning.trajectories.requirements import require

DEATH_CODES = "^MEDS_DEATH|//DIED$"
ADMISSION_COLUMN = "hadm_id"
OUTCOMES = (
    "died",
    "days_of_stay",
    "days_to_readmission",
    "days_to_death",
    "days_of_follow_up",
    "days_to_split_end",
)
MAX_EPISODE_STEPS = 100_000
"""Unless `max_steps` is given."""
SHORTENED = "shortened"
"""The tally's key for a count that `migrations.explain_shorter_episodes` needs."""


@dataclass(frozen=True)
class Boundaries:
    episode_start: str
    episode_end: str | None
    death_codes: str
    step: int
    max_steps: int | None

    def __post_init__(self) -> None:
        pattern("episode_start", self.episode_start)
        optional(pattern, "episode_end", self.episode_end)
        pattern("death_codes", self.death_codes)
        optional(whole, "max_steps", self.max_steps, 1)

    def find(
        self, record: Record, members: pl.DataFrame, listed: pl.DataFrame | None, tally: Tally
    ) -> tuple[pl.DataFrame, StepGrid]:
        """A row for each episode, by subject and start, and their grid.

        `listed` has the episodes that a cohort table gives these subjects, if there is one.
        """
        stays = self._coded_stays(record, tally) if listed is None else listed
        subject = stays["subject_id"].to_numpy()
        start = stays["start"].to_numpy()
        member = members[np.searchsorted(members["subject_id"].to_numpy(), subject)]
        starts = Times(subject, start)
        deaths = self._deaths(record, tally)
        death = deaths.next_time(subject, start - 1)
        next_start = starts.next_time(subject, start)
        listed_end = _or_never(stays["end"])
        cut = _or_never(member["until"])
        is_listed = listed_end != NEVER
        given_end = np.where(is_listed, listed_end, self._coded_ends(record, starts, tally))

        # An episode finishes at its end or at a death, unless one of these comes first.
        finish = np.minimum(given_end, death)
        is_cut = is_listed & (cut <= finish)
        is_overtaken = ~is_listed & (next_start < given_end) & (next_start <= death)
        runs_out = ~is_overtaken & (finish == NEVER)
        finished = ~(is_cut | is_overtaken | runs_out)

        last_row = np.maximum(record.times.previous_time(subject, NEVER), start)
        last_before = record.times.previous_time(subject, next_start)
        one_step = np.minimum(start + self.step, next_start - 1)
        end = np.select(
            [is_cut, is_overtaken, runs_out],
            [cut, np.where(last_before > start, last_before, one_step), last_row],
            finish,
        )
        longest = NEVER if self.max_steps is None else min(int(self.max_steps) * self.step, NEVER)
        stop = start + np.minimum(end - start, longest)
        died = finished & (death == end)
        dead_already = ~died & (deaths.first_time(subject) < start)
        dies_soon = (death <= end + DAY) & (death < next_start)
        dies_before_end = died & (death < given_end) & (given_end != NEVER)
        kept = end > start

        doubts = {
            "with no end code, truncated at the last row of their record": runs_out,
            "with no end code, truncated before the next start": is_overtaken,
            "with no end code, ended by a death": died & (given_end == NEVER),
            "truncated at the end of their split's period": is_cut,
            "that overlap the next": next_start < end,
            "of unknown outcome, as a death is dated before them or has no date": dead_already,
            "counted as survived, though a death follows within a day of their end": (
                finished & ~died & dies_soon
            ),
        }
        if listed is not None:
            admissions = record.rows(record.matches(self.episode_start))
            doubts |= {
                "with no row at all, as when a cohort's dates are not shifted as the data's": (
                    record.times.next_time(subject, start - 1) > end
                ),
                "whose end_time is over a day after the last row of their record": (
                    finished & (last_row < end - DAY)
                ),
                "with no end_time that run into a later stay, whose end they take": (
                    ~is_listed & (admissions.next_time(subject, start + DAY) < end)
                ),
            }
        tally.doubt(~kept & died, "start(s) left out, as a death has the same time")
        tally.doubt(~kept & ~died, "start(s) left out, as nothing follows them in the record")
        for what, found in doubts.items():
            tally.doubt(found & kept, f"episode(s) {what}")
        tally.note(dies_before_end & kept, "episode(s) ended by a death before their recorded end")
        tally.note(stop < end, "episode(s) truncated at max_steps")
        tally.note(len(members) - len(np.unique(subject[kept])), "subject(s) with no episode")
        tally.count(dies_before_end | is_overtaken, SHORTENED)

        def days(since: Ints, until: Ints) -> pl.Series:
            known = finished & (until != NEVER)
            span = (np.where(known, until, since) - since) / DAY
            return pl.Series(np.where(known, span, np.nan), nan_to_null=True)

        is_open = is_cut | runs_out
        grid = StepGrid(subject[kept], start[kept], stop[kept], is_open[kept], self.step)
        self._check_lengths(grid)
        table = member.select(
            "subject_id",
            "split",
            admission_id=stays["admission_id"],
            start=stays["start"],
            terminal=pl.Series(finished & (stop == end)),
            died=pl.when(pl.Series(finished & ~dead_already)).then(pl.Series(died)),
            days_of_stay=days(start, end),
            days_to_readmission=days(end, starts.next_time(subject, end - 1)),
            days_to_death=days(end, death),
            days_of_follow_up=days(end, last_row),
            days_to_split_end=days(end, cut),
        ).filter(pl.Series(kept))
        return table.with_columns(n_steps=grid.n_steps, first=grid.first), grid

    def _check_lengths(self, grid: StepGrid) -> None:
        if self.max_steps is None and grid.n_steps.max(initial=0) > MAX_EPISODE_STEPS:
            longest = grid.n_steps.argmax()
            end = np.datetime64(int(grid.stop[longest] // DAY), "D")
            raise SettingError(
                f"An episode of subject {grid.subject[longest]} ends on {end}, after "
                f"{grid.n_steps[longest]:,} steps, and the limit is {MAX_EPISODE_STEPS:,}. If that "
                "date stands for no end, leave it out. Pass a longer step or max_steps otherwise."
            )

    def _coded_stays(self, record: Record, tally: Tally) -> pl.DataFrame:
        """The rows of `episode_start`, in the columns of a cohort table."""
        rows = _timed(record, self.episode_start, tally.about("episode_start"))
        is_new = run_starts(rows.subject, rows.time)
        tally.doubt(~is_new, "start row(s) at the same time as another, taken as one episode")
        rows = rows[is_new]
        return pl.DataFrame({"subject_id": rows.subject, "start": rows.time}).with_columns(
            end=pl.lit(None, pl.Int64), admission_id=record.column(ADMISSION_COLUMN, rows)
        )

    def _coded_ends(self, record: Record, starts: Times, tally: Tally) -> Ints:
        if self.episode_end is None:
            return np.full(len(starts), NEVER)
        ends = _timed(record, self.episode_end, tally.about("episode_end"))
        return ends.next_time(starts.subject, starts.time)

    def _deaths(self, record: Record, tally: Tally) -> Measurements:
        if self.death_codes == DEATH_CODES:  # A cohort may have none.
            return record.rows(record.matches(DEATH_CODES))
        return record.find(self.death_codes, tally.about("death_codes"))


def _or_never(times: pl.Series) -> Ints:
    return times.to_physical().fill_null(NEVER).to_numpy()


def _timed(record: Record, codes: str, tally: Tally) -> Measurements:
    rows = record.find(codes, tally)
    timed = rows.timed
    require(tally, len(timed), f"{codes!r} matches only rows with no time. Choose timed codes.")
    tally.doubt(len(rows) - len(timed), "row(s) with no time, left out")
    return timed
