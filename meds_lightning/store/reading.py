"""Slices of the shards' columns."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meds_lightning.arrays import Array, Ints, bisect_right, run_starts
from meds_lightning.cache import ArrayFile, advise
from meds_lightning.store.columns import CODE, EVENT_END, EVENT_TIME, VALUE

Part = Path | Mapping[str, Array]

ZEROS = -1
"""In place of a shard's number: a column of zeros, for padding."""

_BLOCK = 512
"""How many slices are held at once. Python's garbage collector wakes at 700 new objects."""


class Pieces(NamedTuple):
    """Slices of the shards' columns. An object for each would keep the garbage collector busy."""

    shard: list[int]
    start: list[int]
    stop: list[int]


@dataclass(slots=True)
class Spans:
    """Runs of events, or of measurements: `length` of them from `start` on, within `shard`."""

    shard: Array
    start: Array
    length: Array

    def pieces(self) -> Pieces:
        return Pieces(self.shard.tolist(), self.start.tolist(), (self.start + self.length).tolist())

    def preceding(self, other: "Spans") -> "Spans":
        """Each of these spans, followed by its counterpart in `other`."""
        pairs = (self.shard, other.shard), (self.start, other.start), (self.length, other.length)
        return Spans(*(np.column_stack(pair).ravel() for pair in pairs))


def split_values(stored: Array) -> tuple[Array, Array]:
    """The values and their mask, from `dim2/numeric_value` alone, which saves a read.

    A true zero is stored as -0.0, so only a missing value and padding have no bit set.
    """
    present = stored.view(np.int32) != 0
    stored += 0  # -0.0 + 0 is 0.0.
    return stored, present


@lru_cache(maxsize=1)
def _zeros(n_bytes: int) -> Array:
    """Never written, so it takes no memory. Stores share it, since it does take address space."""
    return np.zeros(n_bytes, np.uint8)


class Store:
    """Shards, each in parts: files, or columns in memory. A later part's replace an earlier one's.

    Files are mapped on first use. The maps hold no file descriptors, and a pickle holds the paths.
    """

    def __init__(self, shards: Sequence[Sequence[Part]]) -> None:
        self._shards = list(shards)

    @property
    def n_shards(self) -> int:
        return len(self._shards)

    def extended(self, parts: Sequence[Part]) -> "Store":
        """With one more part for each shard."""
        return Store([[*shard, part] for shard, part in zip(self._shards, parts, strict=True)])

    def __getstate__(self) -> dict[str, object]:
        return {"_shards": self._shards}

    @cached_property
    def _files(self) -> dict[Path, ArrayFile]:
        paths = (part for shard in self._shards for part in shard if isinstance(part, Path))
        return {path: ArrayFile.map(path) for path in paths}

    @cached_property
    def _columns(self) -> dict[str, list[memoryview]]:
        """Memoryviews, which are much quicker to slice than arrays."""
        shards = [self._joined(parts) for parts in self._shards]
        zeros = _zeros(max(1 << 28, *(8 * len(s.get(CODE, ())) for s in shards)))
        for shard in shards:
            if CODE in shard:
                shard.setdefault(VALUE, zeros.view(np.float32)[: len(shard[CODE])])
        return {
            name: [*(shard[name].data for shard in shards), zeros.view(values.dtype).data]
            for name, values in shards[0].items()
            if all(name in shard for shard in shards)
        }

    def map(self) -> None:
        """Map the shards now. They then stay readable, even if the cache is removed."""
        _ = self._columns

    def expect_batches(self) -> None:
        """Map the shards, and have the system read no more of them than a window needs."""
        for file in self._files.values():
            advise(file.content, "MADV_RANDOM")

    def read(self, column: str, pieces: Pieces) -> Array:
        """The pieces of a column, end to end, in memory of their own. Ids come as int64."""
        values = self.read_as_stored(column, pieces)
        return values.astype(np.int64) if column == CODE else values

    def read_as_stored(self, column: str, pieces: Pieces) -> Array:
        """As `read`, with ids in their own narrow type."""
        views = self._columns[column]
        where = zip(*pieces, strict=True)
        if len(pieces.shard) <= _BLOCK:
            parts: list[Any] = [views[shard][a:b] for shard, a, b in where]
        else:
            parts = [
                bytearray().join([views[shard][a:b] for shard, a, b in islice(where, _BLOCK)])
                for _ in range(0, len(pieces.shard), _BLOCK)
            ]
        return np.frombuffer(bytearray().join(parts), views[0].format)

    def scan(self, column: str, shard: int, where: slice) -> Array:
        """As `read`, for one long stretch, which the system is told to read ahead."""
        view = self._columns[column][shard][where]
        advise(view, "MADV_WILLNEED")
        return np.array(view, np.int64 if column == CODE else None)

    def take(self, column: str, shard: Array, index: Array) -> Array:
        """One element of a column for each pair of shard and index."""
        result = np.empty(len(index), self._columns[column][0].format)
        for values, members in self._by_shard(column, shard):
            result[members] = values[index[members]]
        return result

    def count_up_to(self, column: str, spans: Spans, limits: Array) -> Ints:
        """How many elements of each ascending span are at most its limit."""
        result = np.empty(len(limits), np.int64)
        for values, members in self._by_shard(column, spans.shard):
            start = spans.start[members]
            found = bisect_right(values, start, start + spans.length[members], limits[members])
            result[members] = found - start
        return result

    def events_after(self, events: Spans, times: Ints) -> Spans:
        """For a batch's worth of spans of timed events, the part of each that is after its time."""
        views = self._columns[EVENT_TIME]
        pieces = events.pieces()
        where = zip(times.tolist(), *pieces, strict=True)
        start = np.array(
            [bisect(views[shard], time, *ends) for time, shard, *ends in where], np.int64
        )
        return Spans(events.shard, start, events.start + events.length - start)

    def measurements_of(self, events: Spans) -> Spans:
        """For a batch's worth of spans of events, the spans of their measurements."""
        bounds = self._columns[EVENT_END]
        shards = events.shard.tolist()

        def first(event: Array) -> Array:
            pairs = zip(shards, event.tolist(), strict=True)
            return np.array([bounds[shard][at - 1] if at else 0 for shard, at in pairs], np.int64)

        start = first(events.start)
        return Spans(events.shard, start, first(events.start + events.length) - start)

    def times_of(self, measurements: Pieces) -> Ints:
        """The time of each measurement's event."""
        bounds, times = self._columns[EVENT_END], self._columns[EVENT_TIME]
        found = [np.zeros(0, np.int64)]
        for shard, start, stop in zip(*measurements, strict=True):
            ends = np.asarray(bounds[shard])
            # In the column's own type, or NumPy would convert the whole column.
            limits = np.array([start, stop - 1], ends.dtype)
            first, last = ends.searchsorted(limits, side="right").tolist()
            inside = np.minimum(ends[first : last + 1], stop)
            found.append(np.repeat(times[shard][first : last + 1], np.diff(inside, prepend=start)))
        return np.concatenate(found)

    def _by_shard(self, column: str, shard: Array) -> Iterator[tuple[Array, Ints]]:
        if not len(shard):
            return
        # In a narrow type, NumPy sorts by radix.
        order = shard.astype(np.min_scalar_type(self.n_shards)).argsort(kind="stable")
        in_order = shard[order]
        starts = np.flatnonzero(run_starts(in_order))
        stops = [*starts[1:].tolist(), len(shard)]
        for number, a, b in zip(in_order[starts].tolist(), starts.tolist(), stops, strict=True):
            yield np.asarray(self._columns[column][number]), order[a:b]

    def _joined(self, parts: Sequence[Part]) -> dict[str, Array]:
        opened = (self._files[part].arrays if isinstance(part, Path) else part for part in parts)
        return {name: array for columns in opened for name, array in columns.items()}
