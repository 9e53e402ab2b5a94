"""Metrics as functions of a weight for each sample, which is how often a resample holds it.

Whatever does not depend on the weights, such as sorting, is done once.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from meds_lightning.arrays import Array, offsets

Scorer = Callable[[Array], dict[str, float]]
"""From each sample's weight to the metrics. One that does not exist for those samples is NaN."""

_SLOPE_BINS = 1024
_CERTAIN = 1e-12
"""A probability of 0 or 1 has no logit, and is taken to be this far from it."""


class Ranking:
    """The areas under the ROC and the precision curves. Equal scores share a threshold."""

    def __init__(self, score: Array, label: Array) -> None:
        thresholds = np.unique(score[label])
        # Scores at a positive's threshold get an odd level, and those between two an even one.
        level = np.searchsorted(thresholds, score, "left")
        level += np.searchsorted(thresholds, score, "right")
        self._n_levels = 2 * len(thresholds) + 1
        self._cell = (self._n_levels - 1 - level) + self._n_levels * label

    def counts(self, weight: Array) -> Array:
        """[2, levels]: the negatives and the positives, from the highest score down."""
        return np.bincount(self._cell, weight, 2 * self._n_levels).reshape(2, -1)

    def __call__(self, weight: Array) -> dict[str, float]:
        negatives, positives = self.counts(weight)
        false = negatives.cumsum()
        true = positives.cumsum()
        if not (false[-1] and true[-1]):
            return {"auroc": math.nan, "auprc": math.nan}
        outranked = false[-1] - false + negatives / 2
        precision = true / np.maximum(true + false, 1)
        return {
            "auroc": _dot(positives, outranked) / (true[-1] * false[-1]),
            "auprc": _dot(positives, precision) / true[-1],
        }


class CalibrationSlope:
    """The slope of a logistic regression of the label on the logit of the risk.

    A resample is fitted on narrow bins of the logit, and moved by what the bins change in the whole
    sample. So the whole sample's slope is exact, and a resample takes one pass over the rows.
    """

    def __init__(self, risk: Array, label: Array) -> None:
        risk = risk.clip(_CERTAIN, 1 - _CERTAIN)
        logit = np.log(risk) - np.log1p(-risk)
        logit = logit - logit.mean()
        edges = np.linspace(logit.min(), logit.max(), _SLOPE_BINS)
        cells, self._cell = np.unique(
            2 * np.searchsorted(edges, logit) + label, return_inverse=True
        )
        sizes = np.bincount(self._cell).astype(float)
        self._logit = np.bincount(self._cell, logit) / sizes
        self._label = cells % 2 == 1
        self._start = _regress(logit, label, np.ones(len(label)), np.zeros(2))
        self._error = _regress(self._logit, self._label, sizes, self._start)[1] - self._start[1]

    def __call__(self, weight: Array) -> float:
        sizes = np.bincount(self._cell, weight)
        return float(_regress(self._logit, self._label, sizes, self._start)[1] - self._error)


def _regress(x: Array, label: Array, weight: Array, start: Array) -> Array:
    """The intercept and the slope, by Newton's method. NaN if `x` separates the classes."""
    unknown = np.full(2, math.nan)
    positives = x[label & (weight > 0)]
    negatives = x[~label & (weight > 0)]
    if np.isnan(start).any() or not (len(positives) and len(negatives)):
        return unknown
    if positives.min() >= negatives.max() or positives.max() <= negatives.min():
        return unknown

    def loss(line: Array) -> float:
        z = line[0] + line[1] * x
        return _dot(weight, np.logaddexp(0, z) - label * z)

    line = start
    current = loss(start)
    for _ in range(100):
        chance = (1 + np.tanh((line[0] + line[1] * x) / 2)) / 2
        error = weight * (label - chance)
        spread = weight * chance * (1 - chance)
        cross = _dot(spread, x)
        curvature = np.array([[spread.sum(), cross], [cross, _dot(spread * x, x)]])
        if np.linalg.det(curvature) <= 0:
            return unknown
        step = np.linalg.solve(curvature, [error.sum(), _dot(error, x)])
        if np.abs(step).max() < 1e-5:
            return line + step
        while (after := loss(line + step)) > current + 1e-9 * abs(current):
            step /= 2
        line = line + step
        current = after
    return unknown


def boolean(risk: Array, label: Array) -> Scorer:
    ranking = Ranking(risk, label)
    slope = CalibrationSlope(risk, label)
    squared = (risk - label) ** 2
    observed = label.astype(float)

    def score(weight: Array) -> dict[str, float]:
        return ranking(weight) | {
            "brier": _dot(weight, squared) / weight.sum(),
            "calibration_slope": slope(weight),
            "observed_expected": _ratio(_dot(weight, observed), _dot(weight, risk)),
        }

    return score


def categorical(chances: Array, label: Array) -> Scorer:
    """With over two classes, the AUROC is the mean over those that occur, each against the rest."""
    is_binary = chances.shape[1] == 2
    classes = [1] if is_binary else np.unique(label)
    rankings = [Ranking(chances[:, number], label == number) for number in classes]
    is_right = (chances.argmax(1) == label).astype(float)

    def score(weight: Array) -> dict[str, float]:
        accuracy = {"accuracy": _dot(weight, is_right) / weight.sum()}
        if is_binary:
            return rankings[0](weight) | accuracy
        areas = [ranking(weight)["auroc"] for ranking in rankings]
        areas = [area for area in areas if not math.isnan(area)]
        return {"auroc": _ratio(sum(areas), len(areas))} | accuracy

    return score


def multilabel(chances: Array, applies: Array) -> Scorer:
    """Over all pairs of a sample and a class."""
    ranking = Ranking(chances.ravel(), applies.ravel())
    return lambda weight: ranking(weight.repeat(chances.shape[1]))


def number(estimate: Array, label: Array) -> Scorer:
    error = np.abs(estimate - label)
    centred = label - label[0]

    def score(weight: Array) -> dict[str, float]:
        total = weight.sum()
        variation = _dot(weight, (centred - _dot(weight, centred) / total) ** 2)
        unexplained = _ratio(_dot(weight, error**2), variation)
        return {"mae": _dot(weight, error) / total, "r2": 1 - unexplained}

    return score


def survival(risk: Array, label: Array) -> Scorer:
    """Harrell's concordance, as the reference models count it. A label is [days, event]."""
    is_event = label[:, 1] > 0
    rank = np.unique(risk, return_inverse=True)[1]
    end = 2 * np.unique(label[:, 0], return_inverse=True)[1] + ~is_event
    pairs = partial(_LaterPairs, end)
    comparable = pairs(0 * rank, 0 * rank, is_event)
    tied = pairs(rank, rank, is_event)
    ordered = []
    for bit in range(int(rank.max()).bit_length()):
        high = rank >> bit
        ordered.append(pairs(high, high - 1, is_event & (high % 2 == 1)))

    def score(weight: Array) -> dict[str, float]:
        right = sum(count(weight) for count in ordered) + tied(weight) / 2
        return {"concordance": _ratio(right, comparable(weight))}

    return score


class _LaterPairs:
    """Counts the pairs of a chosen sample and one that outlived it in the group that it wants."""

    def __init__(self, end: Array, groups: Array, wanted: Array, chosen: Array) -> None:
        span = 2 * len(end)
        keys = groups * span + end
        base = wanted[chosen] * span
        self._chosen = np.flatnonzero(chosen)
        self._order = np.argsort(keys)
        self._first = np.searchsorted(keys[self._order], base + end[chosen], "right")
        self._stop = np.searchsorted(keys[self._order], base + span)

    def __call__(self, weight: Array) -> float:
        before = offsets(weight.take(self._order).astype(np.int64))
        return _dot(weight.take(self._chosen), before[self._stop] - before[self._first])


def _dot(first: Array, second: Array) -> float:
    """Not through BLAS, whose threads cost more than they save here, and change the rounding."""
    return float(np.einsum("i,i", first, second))


def _ratio(above: float, below: float) -> float:
    return above / below if below > 0 else math.nan
