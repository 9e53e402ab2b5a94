"""Which figures rest on enough subjects to be shown.

An `owner` array gives, for each sample or value, the number of the subject that it belongs to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from meds_lightning.arrays import Array


def n_subjects(owner: Array) -> int:
    return int(np.count_nonzero(np.bincount(owner)))


@dataclass(frozen=True)
class Disclosure:
    """A figure may rest on no subject, or on `min_count` or more. Any other becomes None."""

    min_count: int

    def is_few(self, n: Any) -> Any:
        return (n > 0) & (n < self.min_count)

    def are_few(self, owner: Array) -> bool:
        return self.is_few(n_subjects(owner))

    def count(self, n: int) -> int | None:
        """For a count of subjects, or of things whose subjects are not known."""
        return None if self.is_few(n) else n

    def size(self, owner: Array) -> int | None:
        return None if self.are_few(owner) else len(owner)

    def part(self, n: int, total: int) -> int | None:
        """`n` of `total` subjects. It would also give away how many the others are."""
        return None if self.is_few(n) or self.is_few(total - n) else n

    def size_of_part(self, owner: Array, chosen: Array) -> int | None:
        return None if self.are_few(owner[~chosen]) else self.size(owner[chosen])

    def hidden_parts(self, subjects: Array) -> Array:
        """Of the parts of a known total: the small ones, and one more so that none follows."""
        hidden = self.is_few(subjects)
        large = np.flatnonzero(subjects >= self.min_count)
        if hidden.any() and len(large):
            hidden[large[subjects[large].argmin()]] = True
        elif hidden.any():
            hidden[:] = True
        return hidden

    def edges(self, values: Array, owner: Array, wanted: Sequence[float]) -> list[float]:
        """The `wanted` edges, less those that make a small bin. A bin includes its lower edge."""
        kept, end = [wanted[0]], wanted[-1]
        for edge in wanted[1:-1]:
            below = (values >= kept[-1]) & (values < edge)
            above = (values >= edge) & (values < end)
            if not self.are_few(owner[below]) and not self.are_few(owner[above]):
                kept.append(edge)
        return [*kept, end]

    def quantiles(self, values: Array, owner: Array, levels: Sequence[float]) -> list[Any]:
        """Those with enough subjects on both sides. A quantile near an end is someone's value."""
        if not len(values):
            return [None] * len(levels)
        return [
            None if self.are_few(owner[values <= q]) or self.are_few(owner[values >= q]) else q
            for q in np.quantile(values, levels, method="inverted_cdf").tolist()
        ]
