"""The measurements that fall into each interval, as one number."""

from typing import Literal, NamedTuple

import numpy as np

from meds_lightning.arrays import Array, Ints
from meds_lightning.features.moments import Measurements
from meds_lightning.features.steps import StepGrid

Aggregate = Literal["last", "mean", "min", "max", "sum", "count"]
TOTALS = ("sum", "count")


class Aggregated(NamedTuple):
    """An entry for each interval. `values` and `last_time` are 0 where nothing was `observed`."""

    values: Array
    observed: Array
    last_time: Ints


def combine(how: Aggregate, values: Array, cell: Ints, size: int) -> tuple[Array, Array]:
    """For each of `size` cells, its values as one number or else 0, and whether it has any.

    `cell` puts each value in one. Within a cell, the values are in the order of time.
    """
    counts = np.bincount(cell, minlength=size)
    if how == "count":
        return counts, counts > 0
    if how in ("sum", "mean"):
        totals = np.bincount(cell, values, size)
        return totals / np.maximum(counts, 1) if how == "mean" else totals, counts > 0
    combined = np.zeros(size, values.dtype)
    combined[cell] = values  # Of several for one cell, the last stays.
    if how != "last":
        (np.minimum if how == "min" else np.maximum).at(combined, cell, values)
    return combined, counts > 0


def aggregate(how: Aggregate, rows: Measurements, interval: Ints, size: int) -> Aggregated:
    """`interval` puts each row in one of `size` intervals."""
    values, observed = combine(how, rows.value, interval, size)
    last_time, _ = combine("last", rows.time, interval, size)
    return Aggregated(values.astype(np.float64), observed, last_time)


def carry_forward(found: Aggregated, grid: StepGrid, limit: bool | int) -> Array:
    """Fill each empty point with its episode's previous value, or else with NaN.

    `limit` is whether to carry at all, or for how many microseconds after the value's last row.
    """
    source = np.maximum.accumulate(np.where(found.observed, np.arange(len(grid)), -1))
    may_carry = (source >= grid.first[grid.episode]) & bool(limit)
    if not isinstance(limit, bool):
        may_carry &= found.last_time[source] >= grid.time - limit
    return np.where(found.observed | may_carry, found.values[source], np.nan)
