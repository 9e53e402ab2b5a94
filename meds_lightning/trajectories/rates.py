"""The dose that is running, as a column of a state."""

from dataclasses import dataclass

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.features.moments import NEVER
from meds_lightning.features.steps import StepGrid
from meds_lightning.findings import Tally
from meds_lightning.settings.arguments import duration
from meds_lightning.settings.recipes import stored_as
from meds_lightning.trajectories.actions import sum_at
from meds_lightning.trajectories.features import Measured
from meds_lightning.trajectories.infusions import END_CODES, START_CODES, Infusion
from meds_lightning.trajectories.record import Record
from meds_lightning.trajectories.requirements import require


@stored_as("meds_lightning.trajectories.InfusionRate", "codes longest start end link")
@dataclass(frozen=True)
class InfusionRate(Measured):
    """The total rate of the infusions that have started by the state's time, and not yet ended.

    Args:
        codes: A regular expression that matches an infusion's start row and its end row, or a dict
            from several to the factors that their rates are multiplied by.
        longest: How long a rate holds at most. A state cannot know that an end row will never
            come, so this applies to every infusion.
        start: A regular expression that matches the codes of start rows.
        end: A regular expression that matches the codes of end rows.
        link: The column with the id of an infusion's order, or None to pair rows by time alone.
    """

    codes: str | dict[str, float]
    longest: str = "7d"
    start: str = START_CODES
    end: str = END_CODES
    link: str | None = "order_id"

    def __post_init__(self) -> None:
        object.__setattr__(self, "codes", self._infusion.codes)
        duration("longest", self.longest)

    @property
    def extra_columns(self) -> list[str]:
        return self._infusion.extra_columns

    @property
    def _infusion(self) -> Infusion:
        return Infusion(self.codes, start=self.start, end=self.end, link=self.link)

    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> list[Array]:
        courses = self._infusion.courses(record, tally, for_states=True)
        require(tally, ~courses.is_bolus, "no start row has a rate.")
        tally.note(courses.is_bolus, "bolus(es), left out as they have no rate")
        drips = courses[~courses.is_bolus]
        end = np.minimum(drips.end, drips.time + duration("longest", self.longest))
        is_endless = drips.end == NEVER
        tally.doubt(is_endless, f"start row(s) with no end, taken to run for {self.longest}")
        tally.doubt(~is_endless & (end < drips.end), f"infusion(s) stopped after {self.longest}")
        span, point = grid.running(drips.subject, drips.time, end)
        return [sum_at(point, drips.rate[span], len(grid))]
