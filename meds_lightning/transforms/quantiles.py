"""Per-code quantiles from a bounded sample that does not depend on how the data is sharded.

Each value gets a priority from its subject and its place in that subject's record, and each code
keeps its `SAMPLE_SIZE` lowest. A code with no more values than that keeps them all.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, noise, offsets, ranges, run_starts

SAMPLE_SIZE = 10_000
_MERGE_ROWS = 1_000_000


def sample_values(rows: pl.DataFrame) -> pl.DataFrame:
    """One shard's sample: `code`, `numeric_value` and `priority`."""
    subject = rows["subject_id"].to_numpy()
    sizes = np.diff(np.flatnonzero(run_starts(subject)), append=len(rows))
    priority = noise(noise(subject, "subject") + ranges(0, sizes).astype(np.uint64), "value")
    return _trim(rows.select("code", "numeric_value", priority=priority).drop_nulls())


def _trim(sample: pl.DataFrame) -> pl.DataFrame:
    return sample.filter(pl.col("priority").rank("ordinal").over("code") <= SAMPLE_SIZE)


@dataclass(frozen=True)
class ValueSample:
    """The merged sample. Code `i` has the sorted values `values[bounds[i]:bounds[i + 1]]`."""

    codes: pl.Series
    values: Array
    bounds: Ints

    @classmethod
    def merge(cls, samples: Iterable[pl.DataFrame]) -> "ValueSample":
        held: list[pl.DataFrame] = []
        for sample in samples:
            held.append(sample)
            if sum(map(len, held[1:])) > max(len(held[0]) // 2, _MERGE_ROWS):
                held = [_trim(pl.concat(held))]
        merged = _trim(pl.concat(held)).group_by("code").agg(pl.col("numeric_value").sort())
        merged = merged.sort("code")
        lists = merged["numeric_value"]
        values = lists.to_arrow().flatten().to_numpy().astype(np.float64)
        return cls(merged["code"], values, offsets(lists.list.len().to_numpy()))

    def quantiles(self, levels: Sequence[float] | Array) -> Array:
        """[codes, levels], interpolated linearly, as NumPy does by default."""
        first, last = self.bounds[:-1, None], self.bounds[1:, None] - 1
        position = np.round((last - first) * np.asarray(levels), 9)  # 0.3 * 10 is 3, not above.
        below = first + position.astype(np.int64)
        low, high = self.values[below], self.values[np.minimum(below + 1, last)]
        return low + (high - low) * (position % 1)
