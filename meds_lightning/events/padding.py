"""Where the real positions of a padded array are, and two ways to fill them from the store."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meds_lightning.arrays import Array, offsets, ranges
from meds_lightning.events.memory import zeros
from meds_lightning.store import Spans, Store
from meds_lightning.store.columns import CODE, EVENT_SIZE, VALUE
from meds_lightning.store.reading import ZEROS, Pieces, split_values


@dataclass(frozen=True)
class Padding:
    left: bool
    multiple: int

    def width(self, lengths: Array) -> int:
        """The size of an axis that holds runs of these lengths. It is never 0."""
        return -(-int(lengths.max(initial=1)) // self.multiple) * self.multiple

    def widths(self, lengths: Array, cuts: Array) -> Array:
        """As `width`, for each stretch of `lengths` between two cuts."""
        longest = np.maximum.reduceat(np.append(lengths, 0), cuts[:-1])
        return -(-np.maximum(longest, 1) // self.multiple) * self.multiple


class RowPlan:
    """The padded rows of several steps. Each step is as wide as its own longest row.

    Row `r` holds the spans `edges[r]` to `edges[r + 1]`, and step `k` the rows `cuts[k]` to
    `cuts[k + 1]`. Nothing is read from the store yet.
    """

    def __init__(
        self, store: Store, spans: Spans, edges: Array, cuts: Array, padding: Padding
    ) -> None:
        self.store, self.padding, self.spans, self.edges = store, padding, spans, edges
        self.filled = np.add.reduceat(spans.length, edges[:-1])
        widths = padding.widths(self.filled, cuts)

        # Each row gets one more span, of padding, which may be empty.
        n_rows = len(self.filled)
        pads = (edges[:-1] if padding.left else edges[1:]) + np.arange(n_rows)
        is_real = np.ones(len(spans.length) + n_rows, bool)
        is_real[pads] = False
        real = is_real.nonzero()[0]
        pieces = np.zeros((3, len(is_real)), np.int64)
        shard, start, stop = pieces
        shard[real], start[real], stop[real] = spans.shard, spans.start, spans.start + spans.length
        shard[pads], stop[pads] = ZEROS, widths.repeat(cuts[1:] - cuts[:-1]) - self.filled
        kept = (stop > start).nonzero()[0]
        self._pieces = pieces.take(kept, axis=1)

        self._piece_cuts = kept.searchsorted(edges[cuts] + cuts).tolist()
        self._cuts = cuts.tolist()
        self._widths = widths.tolist()

    def rows_of(self, step: int) -> "PaddedRows":
        pieces = self._pieces[:, self._piece_cuts[step] : self._piece_cuts[step + 1]]
        first, stop = self._cuts[step : step + 2]
        return PaddedRows(self, first, stop, self._widths[step], Pieces(*pieces.tolist()))


class PaddedRows:
    """[rows, width], read in a single pass: the padding is among the pieces that are joined.

    These are the rows `first` to `stop` of a plan.
    """

    def __init__(self, plan: RowPlan, first: int, stop: int, width: int, pieces: Pieces) -> None:
        self.store = plan.store
        self.padding = plan.padding
        self.shape = (stop - first, width)
        self._filled = plan.filled[first:stop]
        self._edges = plan.edges[first : stop + 1]
        self._plan, self._pieces = plan, pieces

    @cached_property
    def spans(self) -> Spans:
        spans = self._plan.spans
        own = slice(self._edges[0], self._edges[-1])
        return Spans(spans.shard[own], spans.start[own], spans.length[own])

    @cached_property
    def real(self) -> Array:
        """The real positions in the flattened array."""
        n_rows, width = self.shape
        starts = np.arange(n_rows) * width + self.padding.left * (width - self._filled)
        return ranges(starts, self._filled)

    def corners(self) -> tuple[Array, Array]:
        """The row of each span, and the column at which it starts."""
        edges = self._edges - self._edges[0]
        row = np.arange(len(self._filled)).repeat(np.diff(edges))
        before = offsets(self.spans.length)
        indent = self.padding.left * (self.shape[1] - self._filled) - before[edges[:-1]]
        return row, before[:-1] + indent[row]

    def read(self, column: str) -> Array:
        return self.store.read(column, self._pieces).reshape(self.shape)

    def codes(self) -> tuple[Array, Array]:
        """The ids, and where they are real. Only padding has id 0."""
        codes = self.store.read_as_stored(CODE, self._pieces).reshape(self.shape)
        return codes.astype(np.int64), codes.astype(bool)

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
        self._store = store
        self._pieces = store.measurements_of(events).pieces()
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
