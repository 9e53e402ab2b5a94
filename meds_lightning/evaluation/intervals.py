"""Scoring each group, and resampling its subjects."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, noise
from meds_lightning.errors import DataError, DataWarning, warn_user
from meds_lightning.evaluation.predictions import (
    Classes,
    PredictedTask,
    Table,
    paired,
    read_predictions,
)
from meds_lightning.findings import ALL, MIN_COUNT
from meds_lightning.settings import arguments
from meds_lightning.source.columns import Columns
from meds_lightning.source.participants import read_participants
from meds_lightning.splits.tables import read_values

_SCHEMA = pl.Schema(
    dict.fromkeys(("task", "group", "metric"), pl.String())
    | dict.fromkeys(("value", "low", "high"), pl.Float64())
    | {"n_subjects": pl.Int64()}
)


@dataclass(frozen=True)
class Group:
    """The samples of one task and one group of subjects."""

    name: str
    task: PredictedTask
    against: PredictedTask | None

    @property
    def n_subjects(self) -> int:
        return self.task.keys["subject_id"].n_unique()


def evaluate(
    predictions: Table,
    by: Table | None = None,
    against: Table | None = None,
    n_resamples: int = 1000,
    seed: int = 0,
    *,
    classes: Classes | None = None,
) -> pl.DataFrame:
    """Scores predictions, with 95% intervals from resampling subjects.

    Args:
        predictions: A file or frame with the columns that `MEDSPredictionWriter` writes.
        by: A table of `subject_id` and one more column. Each of its values adds a group.
        against: Another model's predictions of the same samples. The figures are then paired
            differences: this model's less that one's.
        n_resamples: How many times the subjects are drawn anew.
        seed: Decides those draws.
        classes: By task, the model's classes in order. By default those that the file has.

    Returns:
        `task`, `group`, `metric`, `value`, `low`, `high` and `n_subjects`. The group `all` comes
        first, and groups of under 10 subjects are left out.
    """
    return score(find_groups(predictions, by, against, classes or {}), n_resamples, seed)


def find_groups(
    predictions: Table, by: Table | None, against: Table | None, classes: Classes
) -> list[Group]:
    """For each task, all subjects and then each group that is large enough to show."""
    tasks = read_predictions("predictions", predictions, classes)
    others: list[PredictedTask | None] = [None] * len(tasks)
    if against is not None:
        others = [*paired(tasks, read_predictions("against", against, classes))]
    table = None if by is None else _read_by(by)

    groups, n_hidden = [], 0
    for task, other in zip(tasks, others, strict=True):
        for name, rows in _members(task, table):
            group = Group(name, task.take(rows), other.take(rows) if other else None)
            if group.n_subjects < MIN_COUNT:
                n_hidden += 1
            elif lack := group.task.lack():
                remedy = (
                    "Predict on more subjects" if name == ALL else "Merge it with another in by"
                )
                raise DataError(
                    f"The group {name!r} has {lack} of {task.name!r}, so it cannot be scored. "
                    f"{remedy}, or leave its rows out."
                )
            else:
                groups.append(group)
    if n_hidden:
        text = f"{n_hidden:,} group(s) have under {MIN_COUNT} subjects, and are not shown."
        warn_user(text, DataWarning)
    return groups


def score(groups: list[Group], n_resamples: int, seed: int) -> pl.DataFrame:
    n_resamples = arguments.whole("n_resamples", n_resamples, 1)
    seed = arguments.whole("seed", seed)
    rows = [row for group in groups for row in _score_group(group, n_resamples, seed)]
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def _read_by(by: Table) -> Columns:
    if isinstance(by, pl.DataFrame):
        return Columns(Path("a frame"), by.to_arrow(compat_level=pl.CompatLevel.oldest()))
    return read_participants(arguments.path("by", by))


def _members(task: PredictedTask, by: Columns | None) -> Iterator[tuple[str, Array]]:
    """Each group's name and rows."""
    yield ALL, np.arange(len(task.keys))
    if by is None:
        return
    runs = task.keys["subject_id"].rle().struct.unnest()
    ids = runs["value"] if runs["value"].dtype == pl.String else runs["value"].cast(pl.Int64)
    values = read_values(by, ids.alias("subject_id"), "by")
    if ALL in values:
        raise DataError(f"by has the value {ALL!r}, which names all subjects here. Rename it.")
    names = values.gather(np.repeat(np.arange(len(runs)), runs["len"].to_numpy()))
    rows = names.to_frame("name").with_row_index().group_by("name").agg("index").sort("name")
    for name, own in zip(rows["name"], rows["index"], strict=True):
        yield name, own.to_numpy()


def _score_group(group: Group, n_resamples: int, seed: int) -> Iterator[tuple[object, ...]]:
    subject = group.task.keys["subject_id"].rle_id().to_numpy()
    n_subjects = group.n_subjects
    sizes = np.bincount(subject)
    own = group.task.scorer()
    other = group.against.scorer() if group.against else None

    def figures(draws: Array) -> dict[str, float]:
        weight = draws.astype(float).repeat(sizes)
        found = own(weight)
        if other is None:
            return found
        return {metric: found[metric] - value for metric, value in other(weight).items()}

    resamples = []
    for number in range(n_resamples):
        drawn = noise(np.arange(n_subjects), "resample", seed, number) % np.uint64(n_subjects)
        resamples.append(figures(np.bincount(drawn.astype(np.int64), minlength=n_subjects)))
    for metric, value in figures(np.ones(n_subjects)).items():
        low, high = _interval(np.array([each[metric] for each in resamples]))
        yield group.task.name, group.name, metric, value, low, high, n_subjects


def _interval(values: Array) -> tuple[float, float]:
    """NaN if over a twentieth of the resamples have no value: the rest would look too certain."""
    if np.isnan(values).mean() > 0.05:
        return math.nan, math.nan
    low, high = np.nanquantile(values, [0.025, 0.975])
    return float(low), float(high)
