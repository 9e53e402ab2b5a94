"""Sharing subjects among the parts of a split, in proportion to each part's weight.

Subjects come in their seeded order. Strata and groups are taken in the order of their first
subject, so what they are called does not matter. Published results rest on every detail here.
"""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints

_RARE, _EVERYONE = -1, -2
"""Two strata that are added to those of a grouped split."""


def deal(strata: pl.Series, weights: Sequence[float]) -> Ints:
    """Each subject's part. A part gets its share of each stratum, rounded up or down.

    What rounding leaves over goes to the parts that have lost most by it so far, or else small
    strata would all train. Earlier parts win ties.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    whole = [int(each * math.lcm(*(w.denominator for w in exact))) for each in exact]
    stratum = _firsts(strata)
    total = sum(whole)
    lost = [0] * len(whole)
    sizes = []
    for n in np.unique(stratum, return_counts=True)[1].tolist():
        own = [n * weight // total for weight in whole]
        inexact = [part for part, weight in enumerate(whole) if n * weight % total]
        for part in inexact:
            lost[part] += n * whole[part] % total
        for part in sorted(inexact, key=lambda part: -lost[part])[: n - sum(own)]:
            own[part] += 1
            lost[part] -= total
        sizes += own
    parts = np.empty(len(strata), np.int64)
    parts[np.argsort(stratum, kind="stable")] = np.repeat(np.arange(len(sizes)) % len(whole), sizes)
    return parts


def deal_groups(groups: pl.Series, strata: pl.Series, weights: Sequence[float]) -> Ints:
    """Each subject's part. Of the parts with room, a group joins the least full of its strata.

    The group's own size has no other say, or the largest part would get all the large groups. No
    part stays empty, given a group for each.
    """
    shares = {part: weight / math.fsum(weights) for part, weight in enumerate(weights) if weight}
    members = pl.DataFrame({"group": _firsts(groups), "stratum": _firsts(strata)})
    # Spreading a stratum of very few groups would crowd the small parts with such strata.
    can_spread = pl.col("group").n_unique().over("stratum") * min(shares.values()) >= 1
    members = members.with_columns(stratum=pl.when(can_spread).then("stratum").otherwise(_RARE))
    size = Counter(members["stratum"]) + Counter({_EVERYONE: len(members)})
    held = {part: Counter[int]() for part in shares}

    def cost(own: dict[int, int], part: int) -> tuple[float, float]:
        excess = held[part][_EVERYONE] + own[_EVERYONE] - shares[part] * size[_EVERYONE]
        fullness = math.fsum(n * held[part][stratum] / size[stratum] for stratum, n in own.items())
        return max(excess, 0), fullness / shares[part]

    chosen = np.zeros(len(members), np.int64)
    n_left = groups.n_unique()
    cells = members.group_by("group", "stratum").len().sort("group", "stratum")
    for group, rows in groupby(cells.iter_rows(), itemgetter(0)):
        own = {stratum: n for _, stratum, n in rows}
        own[_EVERYONE] = sum(own.values())
        empty = [part for part in shares if not held[part]]
        chosen[group] = part = min(
            empty if n_left == len(empty) else shares, key=partial(cost, own)
        )
        held[part].update(own)
        n_left -= 1
    return chosen[members["group"].to_numpy()]


def _firsts(values: pl.Series) -> Ints:
    """For each value, where it first occurs."""
    table = values.to_frame("value").with_row_index()
    return table.select(pl.col("index").min().over("value").cast(pl.Int64)).to_series().to_numpy()
