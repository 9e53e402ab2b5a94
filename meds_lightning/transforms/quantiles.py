"""Per-code quantiles from a bounded sample that does not depend on how the data is sharded.

Each value gets a priority from its subject and its place in that subject's record, and each code
keeps its `SAMPLE_SIZE` lowest. A code with no more values than that keeps them all.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np
import polars as pl
import pyarrow as pa

from meds_lightning.arrays import Array, Ints, blocks, noise, offsets, run_starts
from meds_lightning.source import CodedRows, fold, index_in_sorted

SAMPLE_SIZE = 10_000
_MERGE_VALUES = 2_000_000
_LOW_HALF = 0xFFFFFFFF


def sample_values(rows: CodedRows) -> pl.DataFrame:
    """One shard's sample: by sorted `code`, a list of `numeric_value` and one of `priority`."""
    timeline = rows.timeline
    order = rows.codes.arg_sort()
    at = np.flatnonzero(~np.isnan(rows.value))
    start = noise(timeline.subject_id, "subject") - timeline.subject_rows[:-1].astype(np.uint64)
    priority = np.repeat(start, np.diff(np.searchsorted(at, timeline.subject_rows)))
    for block in blocks(len(at)):
        priority[block] = noise(priority[block] + at[block].view(np.uint64), "value")
    rank = np.argsort(order.to_numpy())
    kept, sizes = _lowest(rank.take(rows.code.take(at)), priority, len(rank))
    sample = {
        "code": rows.codes.gather(order).filter(sizes > 0),
        "numeric_value": _lists(rows.value.take(at.take(kept)), sizes[sizes > 0]),
        "priority": _lists(priority.take(kept), sizes[sizes > 0]),
    }
    return pl.DataFrame(sample).slice(sample["code"].null_count())  # Unknown codes sort first.


def as_rows(sample: pl.DataFrame) -> pl.DataFrame:
    """A sample with a row for each value."""
    code = np.repeat(np.arange(len(sample)), sample["priority"].list.len().to_numpy())
    lists = {name: _flat(sample[name]) for name in ("numeric_value", "priority")}
    return pl.DataFrame({"code": sample["code"].gather(code), **lists})


@dataclass(frozen=True)
class ValueSample:
    """A merged sample. Code `i` has the sorted values `values[bounds[i]:bounds[i + 1]]`."""

    codes: pl.Series
    values: Array
    bounds: Ints

    def quantiles(self, levels: Sequence[float] | Array) -> Array:
        """[codes, levels], interpolated linearly, as NumPy does by default."""
        first = self.bounds[:-1, None]
        last = self.bounds[1:, None] - 1
        position = np.round((last - first) * np.asarray(levels), 9)  # 0.3 * 10 is 3, not above.
        below = first + position.astype(np.int64)
        low = self.values[below]
        high = self.values[np.minimum(below + 1, last)]
        return low + (high - low) * (position % 1)


def merge_samples(samples: Sequence[pl.DataFrame]) -> Iterator[ValueSample]:
    """The merged sample, a stretch of the sorted codes at a time. There is at least one stretch.

    Each shard's sample is looked at again for each stretch, so memory is that of two stretches,
    which are merged side by side.
    """
    sizes = (s.select("code", n=pl.col("priority").list.len()) for s in samples)
    totals = fold(sizes, _add_sizes)
    stretch = offsets(totals["n"].to_numpy())[:-1] // _MERGE_VALUES
    cuts = [0, *np.flatnonzero(run_starts(stretch))[1:].tolist(), len(totals)]
    stretches = [totals["code"][first:stop] for first, stop in pairwise(cuts)]
    with ThreadPoolExecutor(2) as pool:
        for first in range(0, len(stretches), 2):
            yield from pool.map(partial(_merge_stretch, samples), stretches[first : first + 2])


def _merge_stretch(samples: Sequence[pl.DataFrame], codes: pl.Series) -> ValueSample:
    pieces = (_of_codes(sample, codes) for sample in samples)
    return _sorted(fold(pieces, _trimmed), codes)


def _add_sizes(sizes: list[pl.DataFrame]) -> pl.DataFrame:
    kept = pl.col("n").sum().clip(upper_bound=SAMPLE_SIZE)
    return pl.concat(sizes).group_by("code").agg(kept).sort("code")


def _of_codes(sample: pl.DataFrame, codes: pl.Series) -> pl.DataFrame:
    """A row for each of its values of these sorted codes, whose position is now the `code`."""
    if len(codes):
        first = sample["code"].search_sorted(codes[:1], side="left")[0]
        sample = sample[first : sample["code"].search_sorted(codes[-1:], side="right")[0]]
    number = index_in_sorted(sample["code"], codes).astype(np.int32)
    return as_rows(sample.with_columns(code=pl.Series(number)))


def _trimmed(pieces: list[pl.DataFrame]) -> pl.DataFrame:
    sample = pl.concat(pieces, rechunk=True)
    code = sample["code"].to_numpy()
    is_crowded = (np.bincount(code) > SAMPLE_SIZE).take(code)
    keep = ~is_crowded
    crowded = np.flatnonzero(is_crowded)
    kept, _ = _lowest(code.take(crowded), sample["priority"].to_numpy().take(crowded), 0)
    keep[crowded.take(kept)] = True
    return sample.filter(keep)


def _lowest(code: Array, priority: Array, n_codes: int) -> tuple[Ints, Ints]:
    """Each code's elements of lowest priority, code after code, and how many those are."""
    order = code.astype(np.int64) << 32 | np.arange(len(code))
    order.sort()
    order &= _LOW_HALF
    sizes = np.bincount(code, minlength=n_codes)
    bounds = offsets(sizes)
    keep = np.ones(len(code), bool)
    for crowded in np.flatnonzero(sizes > SAMPLE_SIZE):
        first, stop = bounds[crowded : crowded + 2]
        ranked = np.argpartition(priority.take(order[first:stop]), SAMPLE_SIZE)
        keep[first + ranked[SAMPLE_SIZE:]] = False
    return order[keep], np.minimum(sizes, SAMPLE_SIZE)


def _sorted(sample: pl.DataFrame, codes: pl.Series) -> ValueSample:
    """By one sort of keys that hold the code in their high half and the value in their low one."""
    code = sample["code"].to_numpy()
    bits = sample["numeric_value"].to_numpy().view(np.int32)
    keys = (code.astype(np.int64) << 32) + _in_order_of_floats(bits)
    keys.sort()
    values = _in_order_of_floats(keys.astype(np.int32)).view(np.float32).astype(np.float64)
    return ValueSample(codes, values, offsets(np.bincount(code, minlength=len(codes))))


def _in_order_of_floats(bits: Array) -> Array:
    """The bits of float32s as integers that sort as those do. It is its own inverse."""
    return bits ^ (bits >> 31 & np.int32(0x7FFFFFFF))


def _lists(values: Array, sizes: Ints) -> pl.Series:
    return cast(pl.Series, pl.from_arrow(pa.LargeListArray.from_arrays(offsets(sizes), values)))


def _flat(lists: pl.Series) -> Array:
    """A copy, so that no mapped file is held."""
    return lists.to_arrow().flatten().to_numpy().copy()
