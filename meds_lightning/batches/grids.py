"""Where the real positions of a padded array are, and two ways to fill them from the store."""

from functools import cached_property

import numpy as np

from meds_lightning.arrays import Array, ranges
from meds_lightning.batches.layout import Layout
from meds_lightning.batches.memory import zeros
from meds_lightning.store import Spans, Store
from meds_lightning.store.reading import ZEROS, split_values


class Rows:
    """[rows, width], read in a single pass: the padding is among the pieces that are joined.

    Row `r` holds the spans `bounds[r]` to `bounds[r + 1]` or, without bounds, span `r`.
    """

    def __init__(
        self, store: Store, spans: Spans, bounds: Array | None, layout: Layout, left: bool
    ) -> None:
        filled = spans.length if bounds is None else np.add.reduceat(spans.length, bounds[:-1])
        width = layout.width(filled)
        self.shape = len(filled), width
        self._store, self._filled, self._left = store, filled, left
        self._pieces = spans.pieces()
        short = np.flatnonzero(filled < width)[::-1]
        edge = short if left else short + 1
        places = edge if bounds is None else bounds[edge]
        for place, size in zip(places.tolist(), (width - filled[short]).tolist(), strict=True):
            self._pieces.insert(place, (ZEROS, slice(size)))

    @cached_property
    def real(self) -> Array:
        """The real positions in the flattened array."""
        n_rows, width = self.shape
        return ranges(np.arange(n_rows) * width + self._left * (width - self._filled), self._filled)

    def read(self, column: str) -> Array:
        return self._store.read(column, self._pieces).reshape(self.shape)

    def codes(self) -> Array:
        return self.read("dim2/code").astype(np.int64)

    def values(self) -> tuple[Array, Array]:
        return split_values(self.read("dim2/numeric_value"))

    def fill(self, values: Array) -> Array:
        """An array with these values on the real positions."""
        return _scatter(values, self.real, self.shape)


class Cells:
    """[rows, events, width], with each event's measurements.

    It is nearly empty and its runs are short, so they are read end to end and then scattered.
    """

    def __init__(self, store: Store, events: Spans, rows: Rows, layout: Layout, left: bool) -> None:
        sizes = store.read("dim1/size", events.pieces())
        width = layout.width(sizes)
        starts = rows.real * width
        self._real = ranges(starts + width - sizes if left else starts, sizes)
        self._store, self._pieces = store, store.measurements_of(events).pieces()
        self._shape = (*rows.shape, width)

    def codes(self) -> Array:
        return self._spread(self._store.read("dim2/code", self._pieces).astype(np.int64))

    def values(self) -> tuple[Array, Array]:
        values, present = split_values(self._store.read("dim2/numeric_value", self._pieces))
        return self._spread(values), self._spread(present)

    def mask(self) -> Array:
        return self._spread(np.ones(1, bool))

    def _spread(self, values: Array) -> Array:
        return _scatter(values, self._real, self._shape)


def _scatter(values: Array, real: Array, shape: tuple[int, ...]) -> Array:
    result = zeros(shape, values.dtype)
    result.reshape(-1)[real] = values
    return result
