"""Aggregates of all that a subject has had so far, from those of what each sample adds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.features.aggregates import Aggregate, combine
from meds_lightning.features.history import History

_OPERATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "count": np.add,
    "n_values": np.add,
    "sum": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "last": lambda earlier, later: np.where(np.isnan(later), earlier, later),
}


@dataclass
class RunningAggregates:
    """Takes samples a chunk at a time, by subject and then by time."""

    n_columns: int
    _latest: dict[str, Array] = field(default_factory=dict)
    """Each aggregate of the last sample of the chunk before."""

    def advance(self, how: Aggregate, added: History, follows: Array) -> Array:
        """[samples, columns], and NaN where there is no value. Call it once for each chunk.

        Args:
            how: The aggregate.
            added: The rows that each sample sees, and its subject's earlier ones do not.
            follows: For each sample, whether the one before it has the same subject.
        """
        rows = added if how == "count" else added.where(added.has_value)
        cell = rows.sample * self.n_columns + rows.column
        shape = (len(follows), self.n_columns)

        def own(how: Aggregate) -> Array:
            values, observed = combine(how, rows.value, cell, shape[0] * shape[1])
            values = values if how in ("count", "sum") else np.where(observed, values, np.nan)
            return values.reshape(shape)

        if how != "mean":
            return self._accumulate(how, own(how), follows)
        counts = self._accumulate("n_values", own("count"), follows)
        totals = self._accumulate("sum", own("sum").astype(np.float64), follows)
        return np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)

    def _accumulate(self, name: str, values: Array, follows: Array) -> Array:
        """Each pass doubles the number of earlier samples that a row includes."""
        operation = _OPERATIONS[name]
        index = np.arange(len(follows))
        if follows[0]:
            values[0] = operation(self._latest[name], values[0])
        n_earlier = index - np.maximum.accumulate(np.where(follows, 0, index))
        for power in range(int(n_earlier.max()).bit_length()):
            at = np.flatnonzero(n_earlier >= 2**power)
            values[at] = operation(values[at - 2**power], values[at])
        self._latest[name] = values[-1].copy()
        return values
