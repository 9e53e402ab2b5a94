"""Features that can be built, but probably do not hold what was meant."""

import re
from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.cache import Workspace, frame_bytes, map_frame
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.features.aggregates import TOTALS
from meds_lightning.findings import Tally
from meds_lightning.fit.fitting import Summaries
from meds_lightning.trajectories.design import Design
from meds_lightning.trajectories.features import VALUED, Feature, StateColumns
from meds_lightning.trajectories.infusions import START_CODES
from meds_lightning.transforms.quantiles import merge_samples, sample_values

_LEVELS_APART = 1.8
"""A little under the ratio of pounds to kilograms."""
_AMOUNTS_APART = 100
"""The parts of a sum, such as urine by catheter and in theatre, differ widely in one unit."""


def review_features(
    design: Design, parts: Sequence[CohortPart], tally: Tally, workspace: Workspace, pool: Executor
) -> None:
    """Add doubts to a tally that has the counts of every shard."""
    for name, feature in design.features.items():
        _check_rates(feature, tally.about(f"features[{name!r}]"))
    _check_units(design, parts, tally, workspace, pool)


def _check_rates(feature: StateColumns, tally: Tally) -> None:
    if isinstance(feature, Feature) and feature.aggregate not in TOTALS and feature.carry_forward:
        tally.doubt(
            sum(n for code, n in tally.seen(VALUED).items() if re.match(START_CODES, code)),
            "rate(s) carried on after their infusion ends. For the current rate, use InfusionRate",
        )


def _check_units(
    design: Design, parts: Sequence[CohortPart], tally: Tally, workspace: Workspace, pool: Executor
) -> None:
    """Notice degrees C and F under one feature. Only features with several codes are read again."""
    matched = {name: tally.about(f"features[{name!r}]").seen(VALUED) for name in design.features}
    mixed = {name: codes for name, codes in matched.items() if len(codes) > 1}
    if not mixed:
        return
    wanted = {code for codes in mixed.values() for code in codes}
    tasks = {
        workspace.scratch / f"values-{part.number}.arrow": partial(_sample, part, wanted)
        for part in parts
    }
    workspace.make_all(tasks, pool, "Comparing units")
    spreads = _spreads(list(tasks))
    for name, counts in mixed.items():
        feature = design.features[name]
        is_level = isinstance(feature, Feature) and feature.aggregate not in TOTALS
        usual, *others = sorted(counts, key=lambda code: (-counts[code], code))
        ratio = _LEVELS_APART if is_level else _AMOUNTS_APART
        odd = [code for code in others if _differ(spreads[usual], spreads[code], ratio)]
        if odd:
            tally.about(f"features[{name!r}]").doubt(
                len(odd),
                f"code(s) on another scale than the commonest: {odd[0]} has a median of "
                f"{spreads[odd[0]][1]:.4g}, and {usual} of {spreads[usual][1]:.4g}. If their "
                "units differ, convert them with a code_map, or match only one",
            )


def _sample(part: CohortPart, codes: Collection[str]) -> bytes:
    rows, _ = part.read(part.members())
    chosen = rows.filter(rows.have(rows.codes.is_in(pl.Series(list(codes)).implode())))
    return frame_bytes(sample_values(chosen), compressed=False)


def _spreads(paths: list[Path]) -> dict[str, list[float]]:
    """The 10th, 50th and 90th percentile of each code."""
    return {
        code: spread
        for sample in merge_samples(Summaries(paths, map_frame))
        for code, spread in zip(
            sample.codes, sample.quantiles([0.1, 0.5, 0.9]).tolist(), strict=True
        )
    }


def _differ(first: list[float], second: list[float], ratio: float) -> bool:
    """Whether the medians are that far apart, and each would be unusual for the other code."""
    small, large = np.sort(np.abs([first[1], second[1]]))
    is_usual = first[0] <= second[1] <= first[2] or second[0] <= first[1] <= second[2]
    return bool(0 < small * ratio < large) and not is_usual
