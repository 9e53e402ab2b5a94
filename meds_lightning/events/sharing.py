"""Windows that several labels share, so that a causal model reads a record once for them all."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from meds_lightning.arrays import Array, Ints, ranges, run_starts
from meds_lightning.events.samples import Samples


def shared_start(length: Array, room: Array) -> Array:
    """The earliest multiple of half the room from which a window holds a history's end.

    It depends on that history alone. Were it counted back from a later label, a label's position
    would tell how long the record goes on.
    """
    half = np.maximum(room // 2, 1)
    return -(-np.maximum(length - room, 0) // half) * half


@dataclass(frozen=True)
class SharedLabels:
    """Window `w` carries the labels `order[bounds[w]:bounds[w + 1]]`, the latest last."""

    samples: Samples
    """One for each label, as under `to_end`."""
    order: Ints
    bounds: Ints

    @classmethod
    def of(cls, samples: Samples, keep_order: bool = False) -> Self:
        """With `keep_order`, only neighbours share a window, so the labels stay in their order."""
        order = np.arange(len(samples))
        draw = np.zeros(len(samples), int) if samples.sibling is None else samples.sibling
        if not keep_order and samples.prediction_time is not None:
            order = np.lexsort((samples.prediction_time, draw, samples.record))
        length = samples.length[order]
        is_first = run_starts(
            samples.record[order], draw[order], shared_start(length, samples.room[order])
        )
        is_first[1:] |= length[1:] < length[:-1]
        return cls(samples, order, np.append(np.flatnonzero(is_first), len(order)))

    def windows(self) -> Samples:
        """A window is all that its last label may see."""
        return self.samples.take(self.order[self.bounds[1:] - 1])

    def carried_by(self, windows: Array) -> tuple[Ints, Ints]:
        """The labels of these windows, and the place of each label's window among them."""
        sizes = self.bounds[windows + 1] - self.bounds[windows]
        return self.order[ranges(self.bounds[windows], sizes)], np.arange(len(sizes)).repeat(sizes)
