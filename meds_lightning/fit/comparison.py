"""Comparing data with a fit, code by code: other units, and codes that are absent or renamed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.cache import Workspace, map_frame
from meds_lightning.fit.evidence import beyond_chance, evidence
from meds_lightning.fit.fitting import Summaries
from meds_lightning.settings.split_names import ALL
from meds_lightning.source import fold
from meds_lightning.transforms.quantiles import ValueSample, merge_samples

_MIN_TRAINERS = 20
"""Fewer training subjects with a code say too little of it."""
_MIN_WITNESSES = 5
"""A few patients here may simply be very ill."""
_MAX_DEVIATIONS = 3
_MAX_NAMED = 10
# A constant has no deviation, and rounding must not count as a distance from it.
_DISTANCE = (pl.col("median") - pl.col("mean")) / pl.max_horizontal(
    "std", pl.col("mean").abs() * 1e-5, 1e-30
)

_FAR, _SMALL, _NO_VALUES, _ABSENT = "values far off", "values too small", "no values", "absent"


Summarize = Callable[[], bytes]
"""A task that sums up one split of one shard, in the form that `_merge_profile` reads."""


def profile_splits(
    pieces: Iterable[tuple[str | None, Summarize]], workspace: Workspace, executor: Executor
) -> pl.DataFrame:
    """Run each piece's task, and merge the results for each split, and for "all"."""
    tasks, paths = {}, dict[str, list[Path]]()
    for number, (split, summarize) in enumerate(pieces):
        path = workspace.scratch / f"profile-{number}.arrow"
        tasks[path] = summarize
        for name in {split or ALL, ALL}:
            paths.setdefault(name, []).append(path)
    workspace.make_all(tasks, executor, "Comparing with the fit")
    profiles = [_merge_profile(own).with_columns(split=pl.lit(name)) for name, own in paths.items()]
    return pl.concat(profiles).sort("split", "code")


def _merge_profile(paths: list[Path]) -> pl.DataFrame:
    """`code`, `n_subjects`, the `n_valued` of those with a value, `median` and `p90`.

    Each file is of one shard. It has the first three, and the lists of `sample_values`.
    """
    counts = Summaries(paths, lambda path: map_frame(path).select("code", "n_subjects", "n_valued"))
    samples = Summaries(paths, lambda path: map_frame(path).drop_nulls("priority"))
    totals = fold(counts, lambda batch: pl.concat(batch).group_by("code").sum())
    return totals.join(pl.concat(map(_quantiles, merge_samples(samples))), on="code", how="left")


def _quantiles(sample: ValueSample) -> pl.DataFrame:
    median, p90 = np.ascontiguousarray(sample.quantiles([0.5, 0.9]).T)
    return pl.DataFrame({"code": sample.codes, "median": median, "p90": p90})


def compare(
    reference: pl.DataFrame, n_trainers: int, profile: pl.DataFrame, sizes: Mapping[str, int]
) -> pl.DataFrame:
    """For each of the splits in `sizes`, a row for each code of the fit or of the split.

    Args:
        reference: The fit's `code`, `count`, `n_values`, `mean` and `std`, with `at_least` and
            `at_most`, the bounds on how many training subjects have the code.
        n_trainers: How many subjects trained the fit.
        profile: What `profile_splits` gives.
        sizes: How many subjects each split has.
    """
    return pl.concat(
        _compare(reference, n_trainers, profile.filter(split=split), size).with_columns(
            split=pl.lit(split)
        )
        for split, size in sizes.items()
    )


def _compare(
    reference: pl.DataFrame, n_trainers: int, here: pl.DataFrame, size: int
) -> pl.DataFrame:
    both = reference.join(here, on="code", how="full", coalesce=True)
    both = both.with_columns(pl.col("at_least", "at_most", "n_subjects", "n_valued").fill_null(0))
    is_absent = _is_absent(both, n_trainers, size)
    reason = pl.when(is_absent).then(pl.lit(_ABSENT)).otherwise(_fault_of_values())
    table = both.select(
        "code",
        fit_share=pl.col("at_least") / n_trainers,
        share=pl.col("n_subjects") / size,
        fit_mean="mean",
        fit_std="std",
        median="median",
        distance=_DISTANCE,
        flagged=reason.is_not_null(),
        reason=reason,
        n_trainers="at_least",
        n_subjects="n_subjects",
        n_valued="n_valued",
    )
    return table.sort("flagged", "fit_share", "code", descending=[True, True, False])


def _is_absent(both: pl.DataFrame, n_trainers: int, size: int) -> pl.Series:
    """Half of the trainers have the code, and under a tenth of that share here, beyond chance."""
    then, now = both["at_least"].to_numpy(), both["n_subjects"].to_numpy()
    is_common = both["at_most"].to_numpy() >= max(n_trainers / 2, _MIN_TRAINERS)
    found = evidence(np.array(n_trainers), then, np.array(size), now)
    is_rare = now / size < then / n_trainers / 10
    return pl.Series(is_common & is_rare & beyond_chance(found, int(is_common.sum())))


def _fault_of_values() -> pl.Expr:
    mean, variance, n_valued = pl.col("mean"), pl.col("std") ** 2, pl.col("n_valued")
    # A smaller unit moves values towards 0, which may be under 3 deviations away. Whatever their
    # distribution, at most this share of the training values is as low as 90% are here (Cantelli).
    as_low = variance / (variance + (mean - pl.col("p90")) ** 2)
    are_small = (pl.col("median") > 0) & (pl.col("p90") < mean / 3) & (as_low < 0.85)
    are_lost = (n_valued == 0) & (pl.col("n_values") >= 0.9 * pl.col("count"))
    return (
        pl.when(pl.min_horizontal("at_least", "n_values") < _MIN_TRAINERS)
        .then(None)
        .when((n_valued >= _MIN_WITNESSES) & (_DISTANCE.abs() > _MAX_DEVIATIONS))
        .then(pl.lit(_FAR))
        .when((n_valued >= _MIN_WITNESSES) & are_small & (as_low**n_valued < 1e-3))
        .then(pl.lit(_SMALL))
        .when((pl.col("n_subjects") >= _MIN_TRAINERS) & are_lost)
        .then(pl.lit(_NO_VALUES))
    )


def splits_in_other_units(table: pl.DataFrame) -> set[str]:
    """Those in which a code's values cannot be in the fit's unit. "all" stands for all subjects."""
    return set(table.filter(pl.col("reason").is_in([_FAR, _SMALL]))["split"])


def _flagged(table: pl.DataFrame) -> pl.DataFrame:
    """Each flagged code once: for all subjects if it is flagged there, or else for one split."""
    rows = table.filter("flagged").sort(pl.col("split") != ALL, maintain_order=True)
    return rows.unique("code", keep="first", maintain_order=True)


def describe(table: pl.DataFrame, others: Sequence[str], remedy: str) -> str | None:
    """The one warning on data that is unlike its fit, or None. `others` are further findings."""
    rows = _flagged(table)
    lines = [_describe_code(row) for row in rows.head(_MAX_NAMED).iter_rows(named=True)]
    if len(rows) > _MAX_NAMED:
        lines.append(f"and {len(rows) - _MAX_NAMED:,} more codes.")
    lines += others
    new = table.filter(
        pl.col("fit_share") == 0, pl.col("share") >= 0.25, pl.col("n_subjects") >= _MIN_WITNESSES
    )
    if len(new) and _ABSENT in rows["reason"]:
        names = new.sort("n_subjects", descending=True, maintain_order=True)["code"]
        names = names.unique(maintain_order=True).head(_MAX_NAMED)
        lines.append(f"Common here and not in the fit, so perhaps renamed: {', '.join(names)}.")
    if not lines:
        return None
    findings = "\n  ".join(["The data is unlike that of fitted_from:", *lines])
    return f"{findings}\n{remedy}"


def _describe_code(row: Mapping[str, Any]) -> str:
    where = "here" if row["split"] == ALL else f"in {row['split']}"
    if row["reason"] == _ABSENT:
        found = f"{row['share']:.0%} of the subjects {where} have it, and {row['fit_share']:.0%}"
        return f"{row['code']}: {found} in the fit."
    usual = f"the fit has a mean of {row['fit_mean']:.4g} and a deviation of {row['fit_std']:.3g}"
    found = (
        "it has no values" if row["reason"] == _NO_VALUES else f"its median is {row['median']:.4g}"
    )
    return f"{row['code']}: {found} {where}, and {usual}."
