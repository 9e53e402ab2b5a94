"""Labels that can be served, but are probably not the ones that were meant."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints, noise
from meds_lightning.findings import (
    ALL,
    COUNT,
    Finding,
)
from meds_lightning.labels.kinds import flattened, info_of, kind_of
from meds_lightning.labels.task import Task
from meds_lightning.settings.spelling import folded
from meds_lightning.source import NO_TIME, times_of

NEARLY_ALL = 0.9
_BLOCK = 1 << 20
_MAX_NAMED = 5


def check_labels(task: Task, subjects: pl.DataFrame) -> Iterator[Finding]:
    owners = contradicted(task)
    if len(owners):
        text = (
            f"Labels contradict each other at {COUNT} prediction time(s). Each row is served as a "
            "sample. Check that the files hold one task, and that no join repeated rows."
        )
        yield Finding("contradiction", ALL, len(owners), text, n_subjects=len(np.unique(owners)))
    if is_too_early(task, subjects):
        text = (
            "Nearly every label lies before its subject's first event other than birth, so the "
            "samples are padding, but for statics. Check the unit and the zone of prediction_time, "
            "and that the labels' dates were shifted as the data's were."
        )
        yield Finding("too_early", ALL, None, text)
    for labels in task.frame[:, 2:]:
        yield from check_classes(labels, task.subject)


def check_classes(labels: pl.Series, owner: Ints) -> Iterator[Finding]:
    """Find classes that differ by case or spaces alone. `owner` has each label's subject."""
    groups = _lookalikes(info_of(labels)["classes"] or ())[:_MAX_NAMED]
    if not groups:
        return
    if kind_of(labels) == "multilabel":
        labels, owner = flattened(labels), owner.repeat(labels.list.len().fill_null(0).to_numpy())
    names = [name for group in groups for name in group]
    fewest = min(len(np.unique(owner[labels.eq_missing(name).to_numpy()])) for name in names)
    named = "; ".join(" and ".join(map(repr, group)) for group in groups)
    opening = "Some classes differ only by case or spaces"
    remedy = "Each is a class of its own. If they mean the same, spell them one way in the labels."
    text, hidden = f"{opening}: {named}. {remedy}", f"{opening}. {remedy}"
    yield Finding("lookalikes", ALL, None, text, n_subjects=fewest, hidden_text=hidden)


def contradicted(task: Task) -> Ints:
    """The subject's row for each pair of a subject and a time that has several values."""
    keys = np.empty(len(task.frame), np.uint64)
    for start in range(0, len(keys), _BLOCK):
        block = slice(start, start + _BLOCK)
        time = times_of(task.frame["prediction_time"][block]).view(np.uint64)
        keys[block] = noise(task.subject[block], "label") ^ time
    keys.sort()
    if not (keys[1:] == keys[:-1]).any():  # The usual case, at a fraction of a grouping's cost.
        return np.zeros(0, np.int64)
    labels = task.frame.with_columns(subject_id=task.subject).unique()
    pairs = labels.group_by("subject_id", "prediction_time").len()
    return pairs.filter(pl.col("len") > 1)["subject_id"].to_numpy().astype(np.int64)


def is_too_early(task: Task, subjects: pl.DataFrame) -> bool:
    """Subjects with no event at all say nothing about the labels' clock, and do not count."""
    first = times_of(subjects["first_time"])[task.subject]
    n_early = np.count_nonzero(times_of(task.frame["prediction_time"]) < first)
    return bool(n_early > NEARLY_ALL * np.count_nonzero(first != NO_TIME))


def _lookalikes(classes: Iterable[str]) -> list[list[str]]:
    """The groups of classes that differ by case or spaces alone."""
    groups = defaultdict(list)
    for name in sorted(classes):
        groups[folded(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]
