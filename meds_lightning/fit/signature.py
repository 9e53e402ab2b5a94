"""What a fit's ids and values mean, reduced to something that a checkpoint can be checked against.

Checkpoints hold the result, so a change here is a change of their format.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, noise
from meds_lightning.loading.identity import Signature
from meds_lightning.transforms.time_tokens import GAP_QUANTILES

_WEIGHT = 0.01
"""Brings relative changes of about 1e-5, as from sums in float32, within the tolerance."""
_TINY = 1e-9
"""Numbers above this are compared by their ratio, whatever their unit."""


def sign(
    settings: dict[str, Any], table: pl.DataFrame, summaries: Sequence[pl.DataFrame | None]
) -> Signature:
    """Floats are projected, since resharding moves them by rounding. All else is hashed."""
    exact = hashlib.sha256(json.dumps([settings, table["code"].to_list()], sort_keys=True).encode())
    center = table["center"].to_numpy()
    scale = table["scale"].to_numpy()
    numbers = [np.arcsinh(center / scale), np.log(scale)]
    for summary in summaries:
        if summary is None:
            continue
        for column in _columns(summary):
            if column.dtype.is_float():
                numbers.append(np.arcsinh(column.cast(pl.Float64).to_numpy() / _TINY))
            else:
                exact.update(json.dumps(column.to_list(), default=str).encode())
    return Signature(exact.hexdigest()[:16], _project(np.concatenate(numbers)))


def _columns(summary: pl.DataFrame) -> Iterator[pl.Series]:
    """Flat columns. A `group_by` gives its rows in any order, so they are sorted first."""
    summary = summary.drop(GAP_QUANTILES, strict=False)  # No id or value depends on it.
    summary = summary.cast({pl.selectors.categorical(): pl.String})
    flat = [name for name, dtype in summary.schema.items() if not dtype.is_nested()]
    keys = sorted(flat, key=lambda name: summary[name].dtype.is_float())
    if keys:
        summary = summary.sort(keys, maintain_order=True)
    for column in summary.iter_columns():
        yield from _flattened(column)


def _flattened(column: pl.Series) -> Iterator[pl.Series]:
    if column.dtype == pl.Struct:
        for field in column.struct.unnest().iter_columns():
            yield from _flattened(field)
    elif column.dtype.is_nested():
        lists = column.arr.to_list() if column.dtype == pl.Array else column
        yield lists.list.len()
        yield from _flattened(pl.Series(lists.to_arrow().flatten()))
    else:
        yield column


def _project(numbers: Array) -> float:
    """A sum with fixed random weights, none of them near 0, so that every number counts."""
    uniform = noise(np.arange(len(numbers)), "signature") / 2.0**64 - 0.5
    weights = (uniform + np.copysign(0.5, uniform)) * _WEIGHT
    return float((np.nan_to_num(numbers, nan=0.5, posinf=1, neginf=-1) * weights).sum())
