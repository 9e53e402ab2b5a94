"""What is learned from the training episodes: the scale of states and the bins of actions."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, noise
from meds_lightning.errors import SettingError
from meds_lightning.findings import Tally
from meds_lightning.loading.identity import Signature
from meds_lightning.trajectories.design import Design
from meds_lightning.transforms.quantiles import merge_samples
from meds_lightning.transforms.statistics import merge_codes


def fit_scaling(
    design: Design, moments: Iterable[pl.DataFrame], tally: Tally
) -> dict[str, list[float] | None]:
    """The mean and deviation of each scaled column, or None if training never has a value."""
    names = [name for name, scaled in design.columns.items() if scaled]
    if not names:
        return {}
    merged = merge_codes(moments).select("code", "mean", "std").rows()
    found = {name: [mean, deviation or 1.0] for name, mean, deviation in merged}
    missing = [name for name in names if name not in found]
    if missing:
        tally.doubt(len(missing), f"feature(s) left at 0, as training never has them: {missing}")
    return {name: found.get(name) for name in names}


def fit_edges(
    design: Design, samples: Sequence[pl.DataFrame], tally: Tally
) -> dict[str, list[float]]:
    """The upper edge of every bin but the last, for each discrete action."""
    edges = {name: a.bins for name, a in design.actions.items() if isinstance(a.bins, list)}
    if not design.quantile_bins:
        return edges
    found = {name: sample for sample in merge_samples(samples) for name in sample.codes}
    missing = [name for name in design.quantile_bins if name not in found]
    if missing:
        raise SettingError(
            f"actions[{missing[0]!r}] is never above zero in a training episode, so it has no "
            "quantiles. Give its edges, as in bins=[0, 100, 500], or correct its codes."
        )
    for name, n in design.quantile_bins.items():
        quantiles = found[name].quantiles(np.arange(1, n) / (n - 1))
        *inner, highest = quantiles[found[name].codes.to_list().index(name)].tolist()
        edges[name] = [0.0, *inner]
        tally.about(f"actions[{name!r}]").doubt(
            np.diff([*inner, highest]) == 0, "bin(s) that training never uses, as doses repeat"
        )
    return edges


@dataclass(frozen=True)
class TrajectoryFit:
    design: Design
    meaning: dict[str, Any]
    """`Design.meaning` at the time of fitting."""
    scaling: dict[str, list[float] | None]
    edges: dict[str, list[float]]

    def states(self, raw: Array) -> Array:
        """[n, D] values, scaled if asked for. Those that are unknown stay NaN."""
        center, scale = self._center_and_scale
        return (raw - center) / scale

    def actions(self, doses: Array) -> Array:
        """[n, A] doses as actions: int64 if every column is binned, and otherwise float32."""
        actions = doses.copy()
        for column, name in enumerate(self.design.actions):
            if name in self.edges:  # In float32, so that a dose of 0.1 is not above the edge 0.1.
                edges = np.array(self.edges[name], np.float32)
                actions[:, column] = np.searchsorted(edges, doses[:, column])
        return actions if None in self.design.action_sizes else actions.astype(np.int64)

    @cached_property
    def signature(self) -> Signature:
        meaning = [self.meaning[name] for name in ("step", "features", "actions", "normalize")]
        exact = json.dumps([meaning, self.edges]).encode()
        numbers = np.arcsinh([n for pair in self.scaling.values() for n in pair or (0.0, 0.0)])
        weights = noise(np.arange(len(numbers)), "scaling") / 2.0**64 + 0.5
        return Signature(hashlib.sha256(exact).hexdigest()[:16], float(numbers @ weights))

    @cached_property
    def _center_and_scale(self) -> Array:
        pairs = [self.scaling.get(name, [0, 1]) or [np.nan, 1] for name in self.design.columns]
        return np.array(pairs, np.float32).T
