"""How the labels are distributed."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.inspection.summary.disclosure import n_subjects
from meds_lightning.inspection.summary.inputs import SummaryInputs
from meds_lightning.labels.kinds import flattened
from meds_lightning.labels.targets import TaskTarget

RARE = "<rare>"
"""Stands for all the classes that few subjects have."""

QUANTILES = {"p5": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}


def has_classes(target: TaskTarget) -> bool:
    return target.kind in ("boolean", "categorical", "multilabel")


def classes_of(target: TaskTarget, owner: Array) -> pl.DataFrame:
    """`sample`, `owner` and `name`, for each class that a sample has."""
    names = target.given
    sample = np.arange(len(owner))
    if target.kind == "boolean":
        names = names.cast(pl.String).str.to_titlecase()
    elif target.kind == "multilabel":
        names, sample = flattened(names), sample.repeat(names.list.len().fill_null(0).to_numpy())
    return pl.DataFrame({"sample": sample, "owner": owner[sample], "name": names}).drop_nulls()


def named_classes(inputs: SummaryInputs, target: TaskTarget) -> list[str]:
    """The classes that may be shown."""
    task = inputs.prepared.task
    if task is None or target.kind == "boolean":
        return ["False", "True"]
    everyone = classes_of(
        TaskTarget.of(task.frame[target.name], task.info[target.name]), task.subject
    )
    sizes = everyone.group_by("name").agg(pl.col("owner").n_unique())
    return sizes.filter(pl.col("owner") >= inputs.disclosure.min_count)["name"].sort().to_list()


def label_balance(inputs: SummaryInputs) -> pl.DataFrame:
    rows = (
        (target.name, split, *row)
        for split, target, owner in inputs.targets()
        if has_classes(target)
        for row in _balance(inputs, target, owner)
    )
    return inputs.by_task(rows, split=str, label=str, samples=int, share=float)


def _balance(
    inputs: SummaryInputs, target: TaskTarget, owner: Array
) -> Iterator[tuple[str, int | None, float | None]]:
    disclosure = inputs.disclosure
    is_given = target.given.is_not_null().to_numpy()
    names = pl.Series(named_classes(inputs, target), dtype=pl.String)
    name = pl.when(pl.col("name").is_in(names.implode())).then("name")
    classes = classes_of(target, owner).group_by(name).agg(pl.col("sample").unique())
    found: dict[str | None, Array] = dict.fromkeys(names, np.zeros(0, np.int64))
    found |= {label: own.to_numpy() for label, own in zip(*classes, strict=True)}
    hidden = disclosure.hidden_parts(np.array([n_subjects(owner[own]) for own in found.values()]))
    for (label, own), hide in zip(found.items(), hidden, strict=True):
        shown = RARE if label is None else label
        share = len(own) / max(is_given.sum(), 1)
        if hide or (target.kind == "multilabel" and _few_lack(inputs, own, owner, is_given)):
            yield shown, None, None
        elif disclosure.are_few(owner[~is_given]):  # The counts would tell how many have no label.
            yield shown, None, round(share, 2)
        else:
            yield shown, len(own), share


def _few_lack(inputs: SummaryInputs, samples: Array, owner: Array, is_given: Array) -> bool:
    lacks = is_given.copy()
    lacks[samples] = False
    return inputs.disclosure.are_few(owner[lacks])


def label_values(inputs: SummaryInputs) -> pl.DataFrame:
    """Quantiles of integer and float labels, and of the days of follow-up."""
    rows = []
    levels = list(QUANTILES.values())
    for split, target, owner in inputs.targets():
        if not has_classes(target):
            found = inputs.disclosure.quantiles(
                target.values[target.mask], owner[target.mask], levels
            )
            rows.append((target.name, split, *found))
    return inputs.by_task(rows, split=str, **dict.fromkeys(QUANTILES, float))


def label_repairs(inputs: SummaryInputs) -> Iterator[tuple[str, int | None, str]]:
    """The split, the count and the words, for the labels of `tasks` that are masked or changed."""
    if not inputs.front_end.labels.tasks:
        return
    for split, target, owner in inputs.targets():
        for reason, chosen in target.repairs().items():
            if chosen.any():
                count = inputs.disclosure.size_of_part(owner, chosen)
                yield split, count, f"labels of {target.name!r} {reason}"
