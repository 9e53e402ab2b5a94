"""Trajectories against a fit that was made on other data, column by column."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import polars as pl

from meds_lightning.cache import Workspace, frame_bytes
from meds_lightning.fit import comparison
from meds_lightning.settings.split_names import ALL
from meds_lightning.trajectories.design import Design
from meds_lightning.trajectories.saved_fit import USUAL, StoredFit
from meds_lightning.trajectories.shards import read_steps

_REMEDY = (
    "A model will misread these states and actions. Pass a code_map that renames codes and "
    "converts units to the fit's, or leave fitted_from out to fit on this data."
)


def describe_shift(
    saved: StoredFit,
    design: Design,
    shards: Sequence[Path],
    episodes: pl.DataFrame,
    others: Sequence[str],
    workspace: Workspace,
    pool: Executor,
) -> tuple[str | None, set[str]]:
    """The one warning on data that is unlike its fit, if any, and the splits in other units.

    `others` are further findings for that warning.
    """
    groups = episodes.select("shard", "split").unique().sort("shard", "split").rows()
    pieces = [(split, partial(_profile, shards[shard], design, split)) for shard, split in groups]
    profile = comparison.profile_splits(pieces, workspace, pool)
    usual = pl.DataFrame(saved.usual, USUAL)
    usual = usual.rename({"n_subjects": "at_least"}).with_columns(at_most="at_least")
    sizes = count_by_split(episodes.unique("subject_id")["split"])
    table = comparison.compare(usual, max(saved.n_trainers, 1), profile, sizes)
    # A column that training never had is no renamed code: columns go by the user's names.
    table = table.filter(pl.col("fit_share") > 0)
    return comparison.describe(table, others, _REMEDY), comparison.splits_in_other_units(table)


def _profile(shard: Path, design: Design, split: str | None) -> bytes:
    steps = read_steps(shard, design, split)
    columns = steps.recorded()
    counts = steps.moments(columns).select("code", "n_subjects", n_valued="n_subjects")
    samples = steps.samples(columns)
    return frame_bytes(counts.join(samples, on="code").sort("code"), compressed=False)


def count_by_split(splits: pl.Series) -> dict[str, int]:
    """From each subject's split, the number of subjects in all and in each split."""
    return {ALL: len(splits), **dict(sorted(splits.drop_nulls().value_counts().rows()))}
