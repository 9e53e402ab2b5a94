"""The scores as one HTML page, with curves for each boolean task.

A curve has a fixed, coarse grid, so that no step of it is one patient's.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.cache import Access
from meds_lightning.evaluation.intervals import Group
from meds_lightning.evaluation.metrics import Ranking
from meds_lightning.evaluation.predictions import PredictedTask
from meds_lightning.findings import MIN_COUNT
from meds_lightning.inspection import plots
from meds_lightning.inspection.html import HtmlPage, plain_style

PAGE = HtmlPage("evaluate", "meds_lightning.evaluation", "an earlier evaluation")
_GRID = np.linspace(0, 1, 51)
_Curve = tuple[Array, Array]


def write_page(
    groups: list[Group], scores: pl.DataFrame, path: Path, sources: Sequence[Path]
) -> None:
    """The page is no more readable than its `sources`."""
    tasks = []
    for name, found in groupby(groups, lambda group: group.task.name):
        own = list(found)
        task: dict[str, Any] = {"name": name, "groups": [group.name for group in own]}
        task["rows"] = scores.filter(task=name).rows(named=True)
        with plain_style():
            task["plots"] = _plots(own) if own[0].task.is_boolean else {}
        tasks.append(task)
    is_paired = any(group.against for group in groups)
    PAGE.write(path, Access.of(sources, path.parent), tasks=tasks, is_paired=is_paired)


def _plots(groups: list[Group]) -> dict[str, str]:
    return {
        "ROC": _plot(groups, _roc, "False positive rate", "Sensitivity"),
        "Precision": _plot(groups, _precision, "Sensitivity", "Precision"),
        "Calibration": _plot(groups, _calibration, "Predicted risk", "Observed rate"),
    }


def _plot(groups: list[Group], curve: Callable[[PredictedTask], _Curve], x: str, y: str) -> str:
    axes = plots.new_axes(3.4, 3.2)
    marker = "o" if curve is _calibration else None
    for number, group in enumerate(groups):
        for task, style in ((group.task, "-"), (group.against, "--")):
            if task:
                axes.plot(*curve(task), color=plots.color(number), ls=style, marker=marker, ms=3)
    if curve is not _precision:
        axes.axline((0, 0), slope=1, color="gray", linestyle=":", linewidth=1)
    axes.set(xlabel=x, ylabel=y, xlim=(0, None), ylim=(0, None))
    return plots.as_url(axes)


def _totals(task: PredictedTask) -> Array:
    """The false and the true positives at each threshold."""
    return Ranking(task.output, task.label).counts(np.ones(len(task.label))).cumsum(1)


def _roc(task: PredictedTask) -> _Curve:
    false, true = _totals(task)
    return _GRID, np.interp(_GRID, false / false[-1], true / true[-1])


def _precision(task: PredictedTask) -> _Curve:
    false, true = _totals(task)
    at = np.searchsorted(true / true[-1], _GRID[1:])
    return _GRID[1:], true[at] / (true[at] + false[at])


def _calibration(task: PredictedTask) -> _Curve:
    """A point for each tenth of the risks that has enough subjects."""
    tenth = np.searchsorted(np.quantile(task.output, np.arange(1, 10) / 10), task.output)
    rows = task.keys.with_columns(tenth=tenth, risk=task.output, label=task.label)
    points = rows.group_by("tenth").agg(pl.mean("risk", "label"), pl.n_unique("subject_id"))
    points = points.filter(pl.col("subject_id") >= MIN_COUNT).sort("tenth")
    return points["risk"].to_numpy(), points["label"].to_numpy()
