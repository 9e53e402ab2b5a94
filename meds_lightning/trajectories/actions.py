"""The columns of an action. Action k covers (t_k, t_k+1], and stops at the episode's end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Literal

import numpy as np

from meds_lightning.arrays import Array, Ints
from meds_lightning.errors import SettingError
from meds_lightning.features.moments import Measurements, Times
from meds_lightning.features.steps import StepGrid
from meds_lightning.findings import Tally
from meds_lightning.settings.arguments import is_finite, one_of, pattern, whole
from meds_lightning.settings.recipes import Recipe, plain, stored_as
from meds_lightning.trajectories.record import Record
from meds_lightning.trajectories.requirements import require, require_match


class ActionColumn(Recipe, ABC):
    codes: str | dict[str, float]
    bins: int | list[float] | None

    def __post_init__(self) -> None:
        if isinstance(self.codes, Mapping) and self.codes:
            factors = {pattern("codes", key): value for key, value in plain(self.codes).items()}
            if not all(map(is_finite, factors.values())):
                raise SettingError(f"codes={self.codes!r} is not valid: a factor is a number.")
            object.__setattr__(self, "codes", {key: float(n) for key, n in factors.items()})
        else:
            pattern("codes", self.codes)
        if isinstance(self.bins, Integral):
            object.__setattr__(self, "bins", whole("bins", self.bins, 2))
        elif self.bins is not None:
            edges = plain(self.bins)
            is_list = isinstance(edges, list) and edges and all(map(is_finite, edges))
            if not is_list or any(low >= high for low, high in pairwise(edges)):
                raise SettingError(
                    f"bins={self.bins!r} is not valid: use a number of bins, or rising edges such "
                    "as [0, 100, 500]."
                )
            object.__setattr__(self, "bins", list(map(float, edges)))

    @property
    def n_choices(self) -> int | None:
        """The number of choices, or None if the action is continuous."""
        return len(self.bins) + 1 if isinstance(self.bins, list) else self.bins

    @property
    def _factors(self) -> dict[str, float]:
        return {self.codes: 1.0} if isinstance(self.codes, str) else self.codes

    @property
    def extra_columns(self) -> list[str]:
        return []

    def doses_at(self, name: str, record: Record, grid: StepGrid, tally: Tally) -> Array:
        """At each point, the dose of the step that ends there. `name` is the user's for it."""
        return self._compute(record, grid, tally.about(f"actions[{name!r}]"))

    @abstractmethod
    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> Array: ...

    def _find(self, record: Record, tally: Tally) -> tuple[Measurements, Array]:
        """The timed rows that match, each with the factor of the first pattern that it matches."""
        factor = np.full(len(record.times), np.nan)
        for codes, value in self._factors.items():
            matches = record.matches(codes)
            require_match(tally, matches, codes)
            factor[matches & np.isnan(factor)] = value
        rows = record.rows(~np.isnan(factor))
        timed = rows.timed
        tally.doubt(len(rows) - len(timed), "row(s) with no time, left out")
        return timed, factor[timed.number]


@stored_as("meds_lightning.trajectories.Action", "codes bins aggregate")
@dataclass(frozen=True)
class Action(ActionColumn):
    """The sum of the values of some codes over the step.

    Args:
        codes: A regular expression on the code, or a dict from several to the factors that their
            values are multiplied by.
        bins: None keeps the dose. Edges such as [0, 100] give three bins: up to and including 0,
            up to and including 100, and above. A number such as 5 gives one bin for no dose, and
            four by the quantiles of the positive training doses.
        aggregate: "sum" adds the values. "count" takes each row as 1, for treatments that are
            recorded with no dose.
    """

    codes: str | dict[str, float]
    bins: int | list[float] | None = None
    aggregate: Literal["sum", "count"] = "sum"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("aggregate", self.aggregate, ("sum", "count"))

    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> Array:
        rows, factor = self._find(record, tally)
        dose = factor * rows.value if self.aggregate == "sum" else factor
        known = ~np.isnan(dose)
        require(
            tally,
            known,
            "no timed row that it matches has a value. To count the rows, use an Action with "
            "aggregate='count'.",
        )
        tally.doubt(~known, "row(s) with no value, left out")
        return total(grid, rows[known], dose[known], tally)


def total(grid: StepGrid, given: Times, dose: Array, tally: Tally) -> Array:
    """At each point, the sum of the doses that were given at once in the step that ends there."""
    row, point = grid.given(given)
    tally.note(
        np.bincount(row, minlength=len(given)) == 0,
        "dose(s) in no step: outside every episode, or at its very start",
    )
    return sum_at(point, dose[row], len(grid))


def sum_at(index: Ints, values: Array, size: int) -> Array:
    return np.bincount(index, values, size).astype(np.float64)  # With no values, it gives integers.
