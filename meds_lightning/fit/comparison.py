"""Comparing data with a fit: other units, and codes that are absent, new or much commoner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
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
_NEW, _COMMONER = "new", "much commoner"
_MIN_NEW_SHARE, _MIN_RENAMED_SHARE = 0.05, 0.25
_REMEDIES = {
    _NEW: "A model cannot read a new code. Rename or drop it in a code_map, or learn it while "
    "fine-tuning, with extend_fit=True.",
    _COMMONER: "A model has seldom seen what is much commoner here, and may take it for a warning "
    "sign. Drop it in a code_map, fine-tune on this data, or pool the sites.",
}


Summarize = Callable[[], bytes]
"""A task that sums up one split of one shard, in the form that `merge_profile` reads."""


def profile_splits(
    pieces: Iterable[tuple[str | None, Summarize]], workspace: Workspace, executor: Executor
) -> pl.DataFrame:
    """Run each piece's task, and merge the results for each split, and for "all"."""
    tasks = {}
    paths = dict[str, list[Path]]()
    for number, (split, summarize) in enumerate(pieces):
        path = workspace.scratch / f"profile-{number}.arrow"
        tasks[path] = summarize
        for name in {split or ALL, ALL}:
            paths.setdefault(name, []).append(path)
    workspace.make_all(tasks, executor, "Comparing with the fit")
    profiles = [merge_profile(own).with_columns(split=pl.lit(name)) for name, own in paths.items()]
    return pl.concat(profiles).sort("split", "code")


def merge_profile(paths: list[Path]) -> pl.DataFrame:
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
            `at_most`, the bounds on how many training subjects have the code. It may have
            `n_trainers`, for codes that were learnt from another number of subjects.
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
    given = both.get_column("n_trainers", default=pl.Series([None] * len(both), dtype=pl.Int64))
    trainers = given.fill_null(n_trainers).to_numpy()
    is_new, is_commoner = _are_commoner(both, trainers, size)
    is_absent = _is_absent(both, trainers, size)
    is_new &= ~_may_be_renamed(both, is_absent, trainers, size)
    reason = pl.coalesce(
        pl.when(is_absent).then(pl.lit(_ABSENT)),
        _fault_of_values(),
        pl.when(is_new).then(pl.lit(_NEW)).when(is_commoner).then(pl.lit(_COMMONER)),
    )
    table = both.select(
        "code",
        fit_share=pl.col("at_least") / pl.Series(trainers),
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


def _are_commoner(both: pl.DataFrame, n_trainers: Array, size: int) -> tuple[pl.Series, pl.Series]:
    """The codes whose share in the fit is under a tenth of that here, beyond chance.

    First those that the fit lacks and a twentieth have here, then those that half have here.
    """
    then = both["at_most"].to_numpy()
    now = both["n_subjects"].to_numpy()
    is_lacking = both["at_least"].to_numpy() == 0
    least_share = np.where(is_lacking, _MIN_NEW_SHARE, 0.5)
    is_common = now >= np.maximum(least_share * size, _MIN_TRAINERS)
    was_rare = then / n_trainers < now / size / 10
    found = evidence(n_trainers, then, np.array(size), now)
    flagged = is_common & was_rare & beyond_chance(found, int(np.count_nonzero(now)))
    return pl.Series(flagged & is_lacking), pl.Series(flagged & ~is_lacking)


def _may_be_renamed(
    both: pl.DataFrame, is_absent: pl.Series, n_trainers: Array, size: int
) -> pl.Series:
    """About as common as an absent code was. That is one fault, told with the absent code."""
    share = pl.col("n_subjects") / size
    bounds = both.select(pl.col("at_least", "at_most") / pl.Series(n_trainers)).filter(is_absent)
    alike = [
        share.is_between(low - 0.1, high + 0.1) for low, high in bounds.head(_MAX_NAMED).rows()
    ]
    return both.select((share >= _MIN_RENAMED_SHARE) & pl.any_horizontal(False, *alike)).to_series()


def _is_absent(both: pl.DataFrame, n_trainers: Array, size: int) -> pl.Series:
    """Half of the trainers have the code, and under a tenth of that share here, beyond chance."""
    then = both["at_least"].to_numpy()
    now = both["n_subjects"].to_numpy()
    is_common = both["at_most"].to_numpy() >= np.maximum(n_trainers / 2, _MIN_TRAINERS)
    found = evidence(n_trainers, then, np.array(size), now)
    is_rare = now / size < then / n_trainers / 10
    return pl.Series(is_common & is_rare & beyond_chance(found, int(is_common.sum())))


def _fault_of_values() -> pl.Expr:
    mean = pl.col("mean")
    variance = pl.col("std") ** 2
    n_valued = pl.col("n_valued")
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


def describe_codes(table: pl.DataFrame, fit: str = "the fit") -> list[str]:
    """A line for each flagged code. What is new or commoner has its own limit, so it is named."""
    rows = _flagged(table)
    is_gain = pl.col("reason").is_in(list(_REMEDIES))
    gains = rows.filter(is_gain).sort("share", descending=True, maintain_order=True)
    lines = []
    for kind in (rows.filter(~is_gain), gains):
        lines += [_describe_code(row, fit) for row in kind.head(_MAX_NAMED).iter_rows(named=True)]
        if len(kind) > _MAX_NAMED:
            lines.append(f"and {len(kind) - _MAX_NAMED:,} more codes.")
    new = table.filter(
        pl.col("fit_share") == 0,
        pl.col("share") >= _MIN_RENAMED_SHARE,
        pl.col("n_subjects") >= _MIN_WITNESSES,
    )
    if len(new) and _ABSENT in rows["reason"]:
        names = new.sort("n_subjects", descending=True, maintain_order=True)["code"]
        names = names.unique(maintain_order=True).head(_MAX_NAMED)
        lines.append(f"Common here and not in {fit}, so perhaps renamed: {', '.join(names)}.")
    return lines


def remedies_for(reasons: Iterable[str], remedy: str) -> list[str]:
    """Those that fit these reasons. `remedy` is for any that has none of its own."""
    return list(dict.fromkeys(_REMEDIES.get(reason, remedy) for reason in reasons))


def describe(
    table: pl.DataFrame,
    others: Sequence[str],
    remedy: str,
    own_remedy: tuple[str, str] | None = None,
) -> str | None:
    """The one warning on data that is unlike its fit, or None.

    `remedy` is for other units, absent codes and `others`, which are further findings. `own_remedy`
    is one more finding, and what to do about it.
    """
    rows = _flagged(table)
    lines = [*describe_codes(table), *others]
    remedies = remedies_for([*others, *rows["reason"]], remedy)
    if own_remedy:
        lines.append(own_remedy[0])
        remedies.append(own_remedy[1])
    if not lines:
        return None
    findings = "\n  ".join(["The data is unlike that of fitted_from:", *lines])
    return "\n".join([findings, *remedies])


def _describe_code(row: Mapping[str, Any], fit: str) -> str:
    where = "here" if row["split"] == ALL else f"in {row['split']}"
    share = f"{row['share']:.0%} of the subjects {where} have it"
    if row["reason"] == _NEW:
        return f"{row['code']}: {share}, and {fit} lacks it."
    if row["reason"] in (_ABSENT, _COMMONER):
        return f"{row['code']}: {share}, and {row['fit_share']:.0%} in {fit}."
    usual = f"{fit} has a mean of {row['fit_mean']:.4g} and a deviation of {row['fit_std']:.3g}"
    found = (
        "it has no values" if row["reason"] == _NO_VALUES else f"its median is {row['median']:.4g}"
    )
    return f"{row['code']}: {found} {where}, and {usual}."
