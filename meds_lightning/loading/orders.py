"""How the samples of an epoch are laid out in rows: one to a row, grouped by length, or packed."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from meds_lightning.arrays import Ints, noise, offsets, ranges

Key = tuple[int, int] | None
"""The seed and the epoch, or None for the fixed order of evaluation."""

_JITTER = 0.05  # Lengths this close to each other may change places between epochs.


@dataclass(frozen=True)
class Arrangement:
    """Samples in reading order. Row `r` holds `samples[bounds[r]:bounds[r + 1]]`, or sample `r`."""

    samples: Ints
    bounds: Ints | None = None


class Order(Protocol):
    @property
    def n_rows(self) -> int:
        """The same in every epoch."""

    def arrange(self, key: Key, cuts: Ints) -> Arrangement:
        """One epoch's rows. Step `k` will take rows `cuts[k]` to `cuts[k + 1]`."""


def _permutation(n: int, key: Key, purpose: str) -> Ints:
    items = np.arange(n)
    return items if key is None else np.argsort(noise(items, purpose, *key))


@dataclass(frozen=True)
class Shuffled:
    """One sample to a row."""

    n_rows: int

    def arrange(self, key: Key, cuts: Ints) -> Arrangement:
        return Arrangement(_permutation(self.n_rows, key, "order"))


@dataclass(frozen=True)
class Grouped:
    """One sample to a row, with samples of similar length in one step."""

    lengths: Ints

    @property
    def n_rows(self) -> int:
        return len(self.lengths)

    def arrange(self, key: Key, cuts: Ints) -> Arrangement:
        # Choosing before sorting keeps drop_last from always dropping the longest.
        samples = _permutation(self.n_rows, key, "order")[: cuts[-1]]
        if key is None:
            return Arrangement(np.argsort(self.lengths, kind="stable"))
        lengths = self.lengths[samples] * (1 + _JITTER * noise(samples, "jitter", *key) / 2.0**64)
        samples = samples[np.argsort(lengths, kind="stable")]
        # Cut the groups in another order than the steps, so that the short last steps move about.
        groups = _permutation(len(cuts) - 1, key, "groups")
        sizes = np.diff(cuts)
        starts = np.empty_like(sizes)
        starts[groups] = offsets(sizes[groups])[:-1]
        return Arrangement(samples[ranges(starts, sizes)])


class Packed:
    """Several samples to a row. The rows are planned once, as slots of given lengths.

    Each epoch shuffles the rows, and deals the samples of each length into that length's slots.
    """

    def __init__(self, lengths: Ints, width: int) -> None:
        self._lengths = np.maximum(lengths, 1)  # Or all the empty samples would share one row.
        slots, self._sizes = _first_fit_decreasing(self._lengths, width)
        self._slots_by_length = np.argsort(slots, kind="stable")

    @property
    def n_rows(self) -> int:
        return len(self._sizes)

    def arrange(self, key: Key, cuts: Ints) -> Arrangement:
        deck = _permutation(len(self._lengths), key, "order")
        dealt = np.empty_like(deck)
        dealt[self._slots_by_length] = deck[np.argsort(self._lengths[deck], kind="stable")]
        rows = _permutation(self.n_rows, key, "rows")
        sizes = self._sizes[rows]
        return Arrangement(dealt[ranges(offsets(self._sizes)[rows], sizes)], offsets(sizes))


def pack_in_order(lengths: Ints, width: int) -> Ints:
    """Row bounds for samples whose order is given: a row ends when the next does not fit."""
    bounds, used = [0], 0
    for at, length in enumerate(lengths.tolist()):
        if used + length > width:
            bounds.append(at)
            used = 0
        used += length
    return np.array([*bounds, len(lengths)])


def _first_fit_decreasing(lengths: Ints, width: int) -> tuple[Ints, Ints]:
    """The length of each slot, row after row, and the number of slots in each row.

    This works on the histogram and repeats a row as often as it can, so its loop runs about once
    for each distinct length, however many samples there are.
    """
    distinct, counts = (array.tolist() for array in np.unique(lengths, return_counts=True))
    left = dict(zip(distinct, counts, strict=True))
    slots: list[int] = []
    sizes: list[int] = []
    while distinct:
        row: dict[int, int] = {}
        room = width
        below = len(distinct)
        while below := bisect_right(distinct, room, hi=below):
            below -= 1
            length = distinct[below]
            row[length] = min(left[length], room // length)
            room -= length * row[length]
        repeats = min(left[length] // n for length, n in row.items())
        slots += [length for length, n in row.items() for _ in range(n)] * repeats
        sizes += [sum(row.values())] * repeats
        for length, n in row.items():
            left[length] -= n * repeats
            if not left[length]:
                del distinct[bisect_right(distinct, length) - 1]
    return np.array(slots, np.int64), np.array(sizes, np.int64)
