"""Combining frames: more than fit in memory, or with different columns."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import polars as pl

_BATCH_ROWS = 1_000_000
_UNITS = ("ms", "us", "ns")


def stacked(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """With every column, in a common type. Times get the finest unit, not polars' coarsest."""
    finest: dict[str, Any] = {}
    for frame in frames:
        for name, kind in frame.schema.items():
            if isinstance(kind, pl.Datetime | pl.Duration):
                finest[name] = max(kind.time_unit, finest.get(name, "ms"), key=_UNITS.index)

    def refined(frame: pl.DataFrame) -> pl.DataFrame:
        times = [name for name in finest if frame.schema.get(name) in (pl.Datetime, pl.Duration)]
        return frame.with_columns(pl.col(name).dt.cast_time_unit(finest[name]) for name in times)

    return pl.concat(list(map(refined, frames)) if finest else frames, how="diagonal_relaxed")


def fold(
    frames: Iterable[pl.DataFrame], combine: Callable[[list[pl.DataFrame]], pl.DataFrame]
) -> pl.DataFrame:
    """`combine` of all the frames, in batches that each start with the result so far.

    A batch adds as many rows as that result has, so many small frames cost no more than few large.
    """
    held: list[pl.DataFrame] = []
    room = _BATCH_ROWS
    for frame in frames:
        held.append(frame)
        room -= len(frame)
        if room < 0:
            held = [combine(held)]
            room = max(len(held[0]), _BATCH_ROWS)
    return combine(held)
