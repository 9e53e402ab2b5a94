"""The columns of a state. State k sees rows at or before t_k."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import get_args

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.features.aggregates import TOTALS, Aggregate, aggregate, carry_forward
from meds_lightning.features.moments import Measurements
from meds_lightning.features.steps import StepGrid
from meds_lightning.findings import Tally
from meds_lightning.settings.arguments import (
    YEAR,
    duration,
    flag,
    is_list,
    is_number,
    one_of,
    optional,
    pattern,
)
from meds_lightning.settings.recipes import Recipe, stored_as
from meds_lightning.source import life
from meds_lightning.trajectories.record import Record
from meds_lightning.trajectories.requirements import require

VALUED = "valued"
"""The tally's key for the number of values that each of a feature's codes has."""
Range = tuple[float | None, float | None]


class StateColumns(Recipe, ABC):
    def column_names(self, name: str) -> dict[str, bool]:
        """The name of each column, and whether `normalize` scales it."""
        return {name: True}

    @property
    def extra_columns(self) -> list[str]:
        return []


class Measured(StateColumns):
    """Columns that are read from the record."""

    def states_at(self, name: str, record: Record, grid: StepGrid, tally: Tally) -> list[Array]:
        """Each column's value at each point, or NaN. `name` is the user's for this feature."""
        return self._compute(record, grid, tally.about(f"features[{name!r}]"))

    @abstractmethod
    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> list[Array]: ...


@stored_as("meds_lightning.trajectories.Feature", "codes aggregate carry_forward mask lookback")
@dataclass(frozen=True)
class Feature(Measured):
    """The values of some codes over the step that has just ended. Static rows come before step 0.

    Args:
        codes: A regular expression on the code.
        aggregate: How a step's values become one: "last", "mean", "min", "max", "sum" or "count".
            A sum or count is 0 in an empty step. Only a count takes rows with no value.
        carry_forward: Whether a step without rows keeps the episode's previous value, or for how
            long after that value's last row, such as "8h".
        mask: Adds the column `<name>_observed`, which is 1 where the step had a row.
        lookback: Lets state 0 see the rows of this long before the episode, such as "24h".
        valid: The lowest and the highest value to believe, either of which may be None. Other
            values are left out and counted.
    """

    codes: str
    aggregate: Aggregate = "last"
    carry_forward: bool | str = True
    mask: bool = False
    lookback: str | None = None
    valid: Range | None = None

    def __post_init__(self) -> None:
        pattern("codes", self.codes)
        one_of("aggregate", self.aggregate, get_args(Aggregate))
        flag("mask", self.mask)
        object.__setattr__(self, "valid", optional(_range, "valid", self.valid))
        if not isinstance(self.carry_forward, bool):
            duration("carry_forward", self.carry_forward)
            if self.aggregate in TOTALS:
                raise SettingError(
                    f"carry_forward={self.carry_forward!r} does not go with aggregate="
                    f"{self.aggregate!r}, which is 0 in an empty step. Leave it out."
                )
        if self.lookback is not None:
            duration("lookback", self.lookback)

    def column_names(self, name: str) -> dict[str, bool]:
        return {name: True} | ({f"{name}_observed": False} if self.mask else {})

    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> list[Array]:
        rows = record.find(self.codes, tally)
        if self.aggregate != "count":
            rows = _valued(rows, self.codes, record, tally)
        rows = _within(self.valid, rows, tally)
        row, point = grid.seen(rows, duration("lookback", self.lookback) if self.lookback else 0)
        tally.note(np.bincount(row, minlength=len(rows)) == 0, "row(s) outside every episode")
        found = aggregate(self.aggregate, rows[row], point, len(grid))
        values = found.values
        if self.aggregate not in TOTALS:
            limit = self.carry_forward
            values = carry_forward(
                found, grid, limit if isinstance(limit, bool) else duration("carry_forward", limit)
            )
        return [values, found.observed] if self.mask else [values]


@stored_as("meds_lightning.trajectories.Total", "codes window valid")
@dataclass(frozen=True)
class Total(Measured):
    """The sum of some codes' values over a fixed time up to the state's, such as a day's urine.

    It is unknown until the episode has lasted that long, and if the window has no row: nothing
    may have been recorded.

    Args:
        codes: A regular expression on the code.
        window: How far back to sum, such as "24h". The state at t covers (t - window, t].
        valid: The lowest and the highest value of one row to believe, either of which may be None.
            Other values are left out and counted.
    """

    codes: str
    window: str = "24h"
    valid: Range | None = None

    def __post_init__(self) -> None:
        pattern("codes", self.codes)
        duration("window", self.window)
        object.__setattr__(self, "valid", optional(_range, "valid", self.valid))

    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> list[Array]:
        rows = _valued(record.find(self.codes, tally), self.codes, record, tally)
        rows = _within(self.valid, rows, tally)
        subject = grid.subject[grid.episode]
        since = grid.time - duration("window", self.window)
        low = rows.after(subject, since)
        high = rows.after(subject, grid.time)
        # Summed afresh each time: a running sum would carry one subject's rounding to the next.
        sums = np.add.reduceat(np.append(rows.value, 0), np.column_stack([low, high]).ravel())[::2]
        return [np.where((since >= grid.start[grid.episode]) & (low < high), sums, np.nan)]


@stored_as("meds_lightning.trajectories.Indicator", "codes")
@dataclass(frozen=True)
class Indicator(Measured):
    """1 if the subject has a matching row that is static or no later than the state, and else 0.

    Args:
        codes: A regular expression on the code.
    """

    codes: str

    def __post_init__(self) -> None:
        pattern("codes", self.codes)

    def column_names(self, name: str) -> dict[str, bool]:
        return {name: False}

    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> list[Array]:
        first = record.find(self.codes, tally).first_time(grid.subject)
        return [first[grid.episode] <= grid.time]


@stored_as("meds_lightning.trajectories.Age")
@dataclass(frozen=True)
class Age(Measured):
    """Years of 365.25 days since `MEDS_BIRTH`. Unknown for a subject with no earlier birth."""

    def _compute(self, record: Record, grid: StepGrid, tally: Tally) -> list[Array]:
        births = record.find(life.BIRTH, tally).timed
        birth = births.first_time(grid.subject)
        tally.doubt(birth > grid.start, "episode(s) with no birth before them")
        birth = birth[grid.episode]
        age = (grid.time - np.minimum(birth, grid.time)) / YEAR
        return [np.where(birth <= grid.time, age, np.nan)]


def _valued(rows: Measurements, codes: str, record: Record, tally: Tally) -> Measurements:
    has_value = ~np.isnan(rows.value)
    require(
        tally,
        has_value,
        f"no row that matches {codes!r} has a value. Use an Indicator, or a Feature with "
        "aggregate='count'.",
    )
    tally.note(~has_value, "row(s) with no value")
    rows = rows if has_value.all() else rows[has_value]
    tally.see(record.count_codes(rows), VALUED)
    return rows


def _within(valid: Range | None, rows: Measurements, tally: Tally) -> Measurements:
    if valid is None:
        return rows
    # Rounded as the values were, or a value of 37.1 might lie outside a range that ends at 37.1.
    with np.errstate(over="ignore"):
        low, high = np.array(valid, np.float32)
    is_outside = (rows.value < low) | (rows.value > high)
    tally.note(is_outside, f"value(s) outside valid={list(valid)}, left out")
    tally.doubt_if_most(is_outside, "value(s) outside valid, which is most of them. Check its unit")
    return rows[~is_outside]


def _range(name: str, value: object) -> Range:
    if is_list(value) and len(value) == 2 and all(v is None or is_number(v) for v in value):
        low, high = (None if each is None else float(each) for each in value)
        if low is None or high is None or low <= high:
            return low, high
    raise SettingError(
        f"{name}={value!r} is not valid: use the lowest and the highest value, such as [20, 250]. "
        "Either may be None."
    )
