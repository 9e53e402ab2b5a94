"""Where the real positions of a padded array are, and two ways to fill them from the store."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meds_lightning.arrays import Array, offsets, ranges
from meds_lightning.events.memory import zeros
from meds_lightning.store import Spans, Store
from meds_lightning.store.columns import CODE, EVENT_SIZE, VALUE
from meds_lightning.store.reading import ZEROS, split_values


@dataclass(frozen=True)
class Padding:
    left: bool
    multiple: int

    def width(self, lengths: Array) -> int:
        """The size of an axis that holds runs of these lengths. It is never 0."""
        return -(-int(lengths.max(initial=1)) // self.multiple) * self.multiple


class PaddedRows:
    """[rows, width], read in a single pass: the padding is among the pieces that are joined.

    Row `r` holds the spans `bounds[r]` to `bounds[r + 1]` or, without bounds, span `r`.
    """

    def __init__(self, store: Store, spans: Spans, bounds: Array | None, padding: Padding) -> None:
        filled = spans.length if bounds is None else np.add.reduceat(spans.length, bounds[:-1])
        width = padding.width(filled)
        self.shape = len(filled), width
        self.store, self.spans, self.padding, self._filled = store, spans, padding, filled
        # Each row gets one more span, of padding, which may be empty.
        row = np.arange(len(filled))
        edges = np.arange(len(filled) + 1) if bounds is None else bounds
        pads = (edges[:-1] if padding.left else edges[1:]) + row
        is_real = np.ones(len(spans.length) + len(filled), bool)
        is_real[pads] = False
        shard, start, length = np.zeros((3, len(is_real)), np.int64)
        shard[is_real], start[is_real], length[is_real] = spans.shard, spans.start, spans.length
        shard[pads], length[pads] = ZEROS, width - filled
        kept = np.flatnonzero(length)
        self._edges = edges
        self._pieces = Spans(shard[kept], start[kept], length[kept]).pieces()

    @cached_property
    def real(self) -> Array:
        """The real positions in the flattened array."""
        n_rows, width = self.shape
        starts = np.arange(n_rows) * width + self.padding.left * (width - self._filled)
        return ranges(starts, self._filled)

    def corners(self) -> tuple[Array, Array]:
        """The row of each span, and the column at which it starts."""
        row = np.arange(len(self._filled)).repeat(np.diff(self._edges))
        before = offsets(self.spans.length)
        indent = self.padding.left * (self.shape[1] - self._filled) - before[self._edges[:-1]]
        return row, before[:-1] + indent[row]

    def read(self, column: str) -> Array:
        return self.store.read(column, self._pieces).reshape(self.shape)

    def codes(self) -> tuple[Array, Array]:
        """The ids, and where they are real. Only padding has id 0."""
        codes = self.read(CODE)
        return codes, codes != 0

    def values(self) -> tuple[Array, Array]:
        return split_values(self.read(VALUE))

    def fill(self, values: Array) -> Array:
        """An array with these values on the real positions."""
        return _scatter(values, self.real, self.shape)


class PaddedCells:
    """[rows, events, width], with each event's measurements.

    Most cells are padding, so the measurements are read end to end and then scattered.
    """

    def __init__(self, rows: PaddedRows) -> None:
        store, events, padding = rows.store, rows.spans, rows.padding
        sizes = store.read(EVENT_SIZE, events.pieces())
        width = padding.width(sizes)
        starts = rows.real * width
        self._real = ranges(starts + width - sizes if padding.left else starts, sizes)
        self._store, self._pieces = store, store.measurements_of(events).pieces()
        self._shape = (*rows.shape, width)

    def read(self, column: str) -> Array:
        return self._spread(self._store.read(column, self._pieces))

    def codes(self) -> tuple[Array, Array]:
        return self.read(CODE), self._spread(np.ones(1, bool))

    def values(self) -> tuple[Array, Array]:
        values, present = split_values(self._store.read(VALUE, self._pieces))
        return self._spread(values), self._spread(present)

    def _spread(self, values: Array) -> Array:
        return _scatter(values, self._real, self._shape)


def _scatter(values: Array, real: Array, shape: tuple[int, ...]) -> Array:
    result = zeros(shape, values.dtype)
    result.reshape(-1)[real] = values
    return result
