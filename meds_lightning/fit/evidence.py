"""Whether two groups of subjects differ by more than chance."""

import numpy as np

from meds_lightning.arrays import Array

_FALSE_ALARMS = 0.05  # The chance that any one of a family of tests raises one.


def entropy(n: Array, hits: Array) -> Array:
    """Of `n` yes-or-no outcomes together, in nats."""

    def weighted_log(x: Array) -> Array:
        return x * np.log(np.maximum(x, 1e-12))

    return weighted_log(n) - weighted_log(hits) - weighted_log(n - hits)


def evidence(n: Array, hits: Array, other_n: Array, other_hits: Array) -> Array:
    """Half of the G statistic. Chance exceeds `x` with a probability of about `exp(-x)` at most."""
    pooled = entropy(n + other_n, hits + other_hits)
    return pooled - entropy(n, hits) - entropy(other_n, other_hits)


def beyond_chance(found: Array, n_tests: int) -> Array:
    return found > np.log(max(n_tests, 1) / _FALSE_ALARMS)
