"""The columns of a state. State k sees rows at or before t_k."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, get_args

import meds
import numpy as np

from meds_lightning.arguments import YEAR, duration, flag, one_of, pattern
from meds_lightning.arrays import Array, Ints, run_starts
from meds_lightning.cache.recipes import Recipe
from meds_lightning.errors import SettingError
from meds_lightning.trajectories.audit import Audit
from meds_lightning.trajectories.grid import Grid
from meds_lightning.trajectories.record import Record

Aggregate = Literal["last", "mean", "min", "max", "sum", "count"]
_TOTALS = ("sum", "count")


class StateColumns(Recipe, ABC):
    def _names(self, name: str) -> dict[str, bool]:
        """The name of each column, and whether `normalize` scales it."""
        return {name: True}

    @abstractmethod
    def _compute(self, record: Record, grid: Grid, audit: Audit) -> list[Array]:
        """Each column's value at each point, or NaN."""


@dataclass(frozen=True)
class Feature(StateColumns):
    """The values of some codes over the step that has just ended. Static rows come before step 0.

    Args:
        codes: A regular expression.
        aggregate: A sum or count is 0 in an empty step. Only a count takes rows with no value.
        carry_forward: Whether a step without rows keeps the episode's previous value, or for how
            long after that value's last row, such as "8h".
        mask: Adds the column `<name>_observed`, which is 1 where the step had a row.
        lookback: Lets state 0 see the rows of this long before the episode, such as "24h".
    """

    codes: str
    aggregate: Aggregate = "last"
    carry_forward: bool | str = True
    mask: bool = False
    lookback: str | None = None

    def __post_init__(self) -> None:
        pattern("codes", self.codes)
        one_of("aggregate", self.aggregate, get_args(Aggregate))
        flag("mask", self.mask)
        if not isinstance(self.carry_forward, bool):
            duration("carry_forward", self.carry_forward)
            if self.aggregate in _TOTALS:
                raise SettingError(
                    f"carry_forward={self.carry_forward!r} does not go with aggregate="
                    f"{self.aggregate!r}, which is 0 in an empty step. Leave it out."
                )
        if self.lookback is not None:
            duration("lookback", self.lookback)

    def _names(self, name: str) -> dict[str, bool]:
        return {name: True} | ({f"{name}_observed": False} if self.mask else {})

    def _compute(self, record: Record, grid: Grid, audit: Audit) -> list[Array]:
        rows = record.find(self.codes, audit)
        if self.aggregate != "count":
            has_value = ~np.isnan(rows.value)
            audit.require(
                has_value,
                f"no row that matches {self.codes!r} has a value. Use an Indicator, or a Feature "
                "with aggregate='count'.",
            )
            audit.note(~has_value, "row(s) with no value")
            rows = rows[has_value]
        row, point = grid.seen(rows, duration("lookback", self.lookback) if self.lookback else 0)
        audit.note(np.bincount(row, minlength=len(rows)) == 0, "row(s) outside every episode")
        firsts = np.flatnonzero(run_starts(point))
        lasts = firsts + np.diff(firsts, append=len(row)) - 1
        observed = np.zeros(len(grid), bool)
        observed[point] = True
        values = np.zeros(len(grid))
        values[observed] = self._aggregated(rows.value[row], firsts, lasts)
        if self.aggregate not in _TOTALS:
            values = self._carried(values, observed, rows.time[row[lasts]], grid)
        return [values, observed] if self.mask else [values]

    def _aggregated(self, values: Array, firsts: Ints, lasts: Ints) -> Array:
        match self.aggregate:
            case "last":
                return values[lasts]
            case "count":
                return lasts - firsts + 1
            case "mean":
                return np.add.reduceat(values, firsts) / (lasts - firsts + 1)
        combine = {"min": np.minimum, "max": np.maximum, "sum": np.add}[self.aggregate]
        return combine.reduceat(values, firsts)

    def _carried(self, values: Array, observed: Array, measured_at: Ints, grid: Grid) -> Array:
        source = np.maximum.accumulate(np.where(observed, np.arange(len(grid)), -1))
        may_carry = (source >= grid.first[grid.episode]) & bool(self.carry_forward)
        if not isinstance(self.carry_forward, bool):
            times = np.zeros(len(grid), np.int64)
            times[observed] = measured_at
            may_carry &= times[source] >= grid.time - duration("carry_forward", self.carry_forward)
        return np.where(observed | may_carry, values[source], np.nan)


@dataclass(frozen=True)
class Indicator(StateColumns):
    """1 if the subject has such a static row, or one at any time up to the state's, and else 0.

    Args:
        codes: A regular expression.
    """

    codes: str

    def __post_init__(self) -> None:
        pattern("codes", self.codes)

    def _names(self, name: str) -> dict[str, bool]:
        return {name: False}

    def _compute(self, record: Record, grid: Grid, audit: Audit) -> list[Array]:
        first = record.find(self.codes, audit).first_time(grid.subject)
        return [first[grid.episode] <= grid.time]


@dataclass(frozen=True)
class Age(StateColumns):
    """Years of 365.25 days since `MEDS_BIRTH`. Unknown for a subject with no earlier birth."""

    def _compute(self, record: Record, grid: Grid, audit: Audit) -> list[Array]:
        births = record.find(f"^{meds.birth_code}$", audit).timed
        birth = births.first_time(grid.subject)
        audit.doubt(birth > grid.start, "episode(s) with no birth before them")
        birth = birth[grid.episode]
        age = (grid.time - np.minimum(birth, grid.time)) / YEAR
        return [np.where(birth <= grid.time, age, np.nan)]
