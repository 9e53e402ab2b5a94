"""How the labels are distributed."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from meds_lightning.dataset import MEDSDataset
from meds_lightning.inspection.scope import Scope, table

RARE = "<rare>"
"""Stands for all the classes that few subjects have."""

QUANTILES = {"p5": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}


def has_classes(scope: Scope) -> bool:
    task = scope.study.task
    return task is not None and task.kind in ("boolean_value", "categorical_value")


def classes_of(dataset: MEDSDataset) -> pl.Series:
    """Each sample's class, by name."""
    if dataset._categories is not None:
        return dataset._categories
    return pl.Series(["False", "True"])[np.asarray(dataset._source.samples.label, np.int64)]


def named_classes(scope: Scope) -> list[str]:
    """Those that may be shown."""
    task = scope.study.task
    assert task is not None
    if task.kind == "boolean_value":
        return ["False", "True"]
    sizes = task.frame.group_by(name="categorical_value").agg(pl.col("subject_id").n_unique())
    return sizes.filter(pl.col("subject_id") >= scope.disclosure.min_count)["name"].sort().to_list()


def label_balance(scope: Scope) -> pl.DataFrame:
    splits = scope.served if has_classes(scope) else {}
    rows = ((split, *row) for split, dataset in splits.items() for row in _balance(scope, dataset))
    return table(rows, split=str, label=str, samples=int, share=float)


def _balance(scope: Scope, dataset: MEDSDataset) -> Iterator[tuple[str, int | None, float | None]]:
    names = pl.Series(named_classes(scope), dtype=pl.String)
    samples = pl.DataFrame({"name": classes_of(dataset), "owner": dataset._source.samples.record})
    name = pl.when(pl.col("name").is_in(names.implode())).then("name")
    counts = samples.group_by(name).agg(pl.len(), pl.col("owner").n_unique())
    found = dict.fromkeys(names, (0, 0)) | {row[0]: row[1:] for row in counts.rows()}
    hidden = scope.disclosure.hidden_parts(np.array([subjects for _, subjects in found.values()]))
    for (label, (n, _)), hide in zip(found.items(), hidden, strict=True):
        shown = RARE if label is None else label
        yield (shown, None, None) if hide else (shown, n, n / len(dataset))


def label_values(scope: Scope) -> pl.DataFrame:
    """Quantiles of integer and float labels."""
    rows, levels = [], list(QUANTILES.values())
    for split, dataset in scope.served.items():
        samples = dataset._source.samples
        if samples.label is not None and not has_classes(scope):
            rows.append((split, *scope.disclosure.quantiles(samples.label, samples.record, levels)))
    return table(rows, split=str, **dict.fromkeys(QUANTILES, float))
