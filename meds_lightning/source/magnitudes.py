"""What a code's values show when they are counted by magnitude: outliers, and two scales."""

from typing import NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, offsets, renumber

MIN_VALUES = 200
_BINS_PER_DOUBLING = 4
_NEGATIVE = 1 << 10
_FLATTENING = 10
"""By how many times outliers must widen the deviation."""
_TAIL = 0.01


class Histogram(NamedTuple):
    """A code's values in the bins that have any, in ascending order."""

    bin: Ints
    n: Array
    total: Array
    squares: Array
    n_whole: Array

    def moments(self, chosen: Array | slice = slice(None)) -> tuple[float, float]:
        """The mean and the deviation of the values in some bins."""
        n = self.n[chosen].sum()
        mean = self.total[chosen].sum() / n
        return mean, np.sqrt(max(self.squares[chosen].sum() / n - mean**2, 0))

    def count_flattening(self) -> int:
        """How many values lie far out, if they leave the others' z-scores nearly equal."""
        below = self.n.cumsum() / self.n.sum()
        is_usual = (below > _TAIL) & (below - self.n / self.n.sum() < 1 - _TAIL)
        mean, deviation = self.moments(is_usual)
        varies = deviation > 1e-4 * abs(mean)
        if not (varies and self.moments()[1] > _FLATTENING * deviation):
            return 0
        return int(self.n[abs(self.total / self.n - mean) > _FLATTENING * deviation].sum())

    def count_on_second_scale(self) -> int:
        """The size of the smaller group, if there are two tight ones and nearly nothing between."""
        n = self.n.sum()
        below = self.n.cumsum()
        cuts = np.flatnonzero((below >= 0.1 * n) & (below <= 0.9 * n))
        for cut in self.bin[cuts[self.bin[cuts] > 0]]:
            is_between = (self.bin > cut) & (self.bin <= cut + _BINS_PER_DOUBLING)
            groups = self.bin <= cut, self.bin > cut + _BINS_PER_DOUBLING
            sizes = [self.n[group].sum() for group in groups]
            is_divided = self.n[is_between].sum() <= 0.01 * n and min(sizes) >= 0.1 * n
            # Whole numbers in two groups are as often settings, or the numbers of classes.
            has_decimals = 2 * self.n_whole[groups[0]].sum() < sizes[0]
            if is_divided and has_decimals and all(map(self._is_tight, groups)):
                return int(min(sizes))
        return 0

    def _is_tight(self, group: Array) -> bool:
        """Measurements vary a little. Doses are either all alike, or vary a lot."""
        mean, deviation = self.moments(group)
        return 0.01 * mean < deviation < 0.3 * mean


def with_a_gap(sample: pl.DataFrame) -> pl.Series:
    """The codes that may have two scales: their `value` doubles within a twentieth of them."""
    ordered = sample.group_by("code").agg(pl.col("value").sort())
    sizes = ordered["value"].list.len().to_numpy().astype(np.int64)
    values = ordered["value"].to_arrow().flatten().to_numpy()
    steps = offsets(sizes)[:-1, None] + sizes[:, None] * np.arange(2, 39) // 40
    low, high = values[steps[:, :-2]], values[steps[:, 2:]]
    return ordered["code"].filter(((low > 0) & (high >= 2 * low)).any(1))


def histograms(names: pl.Series, code: Ints, value: Array) -> pl.DataFrame:
    """`code` and the fields of `Histogram`, for rows whose `code` is a position in `names`.

    They can be added up over parts.
    """
    at = np.flatnonzero(~np.isnan(value))
    value = value.take(at).astype(np.float32, copy=False)
    # A float's sign, its exponent and the next two bits.
    high_bits = value.view(np.uint32) >> 21
    codes, code = renumber(code.take(at), len(names))
    patterns, pattern = renumber(high_bits, 2 * _NEGATIVE)
    cell = code * len(patterns) + pattern
    size = len(codes) * len(patterns)
    cells, cell = renumber(cell, size) if size < 1 << 24 else np.unique(cell, return_inverse=True)

    own_code, own_pattern = np.divmod(cells, max(len(patterns), 1))
    bits = patterns[own_pattern].astype(np.int64)
    wide = value.astype(np.float64)
    weights = {"n": None, "total": wide, "squares": wide * wide, "n_whole": value == value.round()}
    return pl.DataFrame(
        {
            "code": names.gather(codes[own_code]),
            "bin": np.where(bits < _NEGATIVE, bits, _NEGATIVE - bits),
            **{name: np.bincount(cell, each).astype(np.float64) for name, each in weights.items()},
        }
    )
