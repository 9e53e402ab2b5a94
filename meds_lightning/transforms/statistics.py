"""Per-code counts and moments of the training rows, from which the vocabulary is made.

Sums run in NumPy, in row order and in float64, so that any machine arrives at the same bits.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, offsets, run_starts
from meds_lightning.source import CodedRows, factorize, fold

_COUNTS = ("count", "n_subjects", "n_static", "n_values", "n_static_values")


def count_codes(rows: CodedRows) -> pl.DataFrame:
    """`code`, `count` and `n_subjects`, for the known codes that occur."""
    return _occurring(rows, _counts(rows))


def summarize_codes(rows: CodedRows) -> pl.DataFrame:
    """As `count_codes`, with the `n_values`, their `mean` and their summed `squares` about it."""
    size = len(rows.codes)
    present = np.flatnonzero(~np.isnan(rows.value))
    owner = rows.code.take(present)
    values = rows.value.take(present).astype(np.float64)
    n_values = np.bincount(owner, minlength=size)
    mean = np.bincount(owner, values, size) / np.maximum(n_values, 1)
    values -= mean.take(owner)
    squares = np.bincount(owner, np.square(values, out=values), size).astype(np.float64)
    statics = rows.timeline.static_rows()
    n_static = np.bincount(rows.code[statics[~np.isnan(rows.value[statics])]], minlength=size)
    moments = {"n_values": n_values, "n_static_values": n_static, "mean": mean, "squares": squares}
    counts = _counts(rows) | {"n_static": np.bincount(rows.code[statics], minlength=size)}
    return _occurring(rows, counts | moments)


def _occurring(rows: CodedRows, columns: dict[str, Array]) -> pl.DataFrame:
    frame = pl.DataFrame({"code": rows.codes, **columns})
    return frame.filter(frame["code"].is_not_null() & (frame["count"] > 0))


def _counts(rows: CodedRows) -> dict[str, Ints]:
    size = len(rows.codes)
    n_subjects = len(rows.timeline.subject_id)
    bits = size.bit_length()
    # Half the width sorts faster.
    dtype: Any = np.uint32 if n_subjects << bits < 2**32 else np.uint64
    pairs = rows.timeline.for_rows(np.arange(n_subjects, dtype=dtype) << dtype(bits))
    np.add(pairs, rows.code, out=pairs, dtype=dtype, casting="unsafe")
    pairs.sort()
    distinct = pairs.take(np.flatnonzero(run_starts(pairs))) & dtype((1 << bits) - 1)
    return {
        "count": np.bincount(rows.code, minlength=size),
        "n_subjects": np.bincount(distinct.astype(np.int64), minlength=size),
    }


def merge_codes(summaries: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """`code`, the counts, and `mean` and `std`, which are null without values."""
    n = pl.col("n_values")
    has_values = pl.col("n_values") > 0
    return fold(summaries, _pool).select(
        "code",
        *_COUNTS,
        mean=pl.when(has_values).then("mean"),
        std=pl.when(has_values).then((pl.col("squares") / n).sqrt()),
    )


def _pool(summaries: list[pl.DataFrame]) -> pl.DataFrame:
    """Pools moments by the difference of the means, which keeps a constant code's deviation 0."""
    codes, numbers = factorize(pl.concat([summary["code"] for summary in summaries]))
    counts = {name: np.zeros(len(codes), np.int64) for name in _COUNTS}
    mean, squares = np.zeros((2, len(codes)))
    cuts = offsets([len(summary) for summary in summaries])[1:-1]
    for summary, at in zip(summaries, np.split(numbers, cuts), strict=True):
        before = counts["n_values"][at]
        added = summary["n_values"].to_numpy()
        weight = added / np.maximum(before + added, 1)
        shift = summary["mean"].to_numpy() - mean[at]
        mean[at] += shift * weight
        squares[at] = squares[at] + summary["squares"].to_numpy() + shift * shift * weight * before
        for name, total in counts.items():
            total[at] += summary[name].to_numpy()
    return pl.DataFrame({"code": codes, **counts, "mean": mean, "squares": squares})
