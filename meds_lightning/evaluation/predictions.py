"""Reading a table of predictions as tasks, each with its outputs and its labels."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.errors import DataError, LeakageWarning, MismatchError, warn_user
from meds_lightning.evaluation import metrics
from meds_lightning.labels.files import VALUE_COLUMNS
from meds_lightning.labels.kinds import flattened
from meds_lightning.settings import arguments
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.source import index_in
from meds_lightning.source.files import open_parquet
from meds_lightning.trainer.predictions.output import CLASSES

Table = str | Path | pl.DataFrame
Classes = Mapping[str, Sequence[str]]

_KEYS = ("subject_id", "prediction_time", "run", "window_start")
_RISK, _CHANCES = "predicted_boolean_probability", "predicted_probabilities"
_VALUE, _HAZARD = "predicted_value", "predicted_risk"
_OUTPUTS = (_RISK, _CHANCES, _VALUE, _HAZARD)


@dataclass(frozen=True)
class PredictedTask:
    """The samples that have a label, in an order that does not depend on the table's."""

    name: str
    make_scorer: Callable[[Array, Array], metrics.Scorer]
    keys: pl.DataFrame
    output: Array
    label: Array

    @property
    def is_boolean(self) -> bool:
        return self.make_scorer is metrics.boolean

    def take(self, rows: Array) -> "PredictedTask":
        return replace(self, keys=self.keys[rows], output=self.output[rows], label=self.label[rows])

    def scorer(self) -> metrics.Scorer:
        return self.make_scorer(self.output, self.label)

    def lack(self) -> str | None:
        """What the labels have, if that is too little to rank the samples by."""
        if self.make_scorer is metrics.survival:
            return None if self.label[:, 1].any() else "no event"
        is_constant = self.label.min() == self.label.max()
        return "one class" if is_constant and self.make_scorer is not metrics.number else None


def read_predictions(argument: str, given: Table, classes: Classes) -> list[PredictedTask]:
    if isinstance(given, pl.DataFrame):
        frame = given
    else:
        frame, stored = _read(arguments.path(argument, given))
        classes = {**stored, **classes}
    outputs = [name for name in frame.columns if name.rpartition("/")[2] in _OUTPUTS]
    if not outputs or "subject_id" not in frame.columns or frame["subject_id"].has_nulls():
        raise DataError(
            f"{argument} has the columns {frame.columns}. It needs a subject_id in every row, the "
            f"labels, and one of {', '.join(_OUTPUTS)}, as MEDSPredictionWriter writes them."
        )
    if "split" in frame.columns and TRAIN in frame["split"].cast(pl.String):
        warn_user(
            f"{argument} has rows of the split {TRAIN!r}. If those subjects trained the model, the "
            "scores are too good: filter the table by its column 'split' first.",
            LeakageWarning,
        )
    return [_task(argument, frame, output, classes) for output in sorted(outputs)]


def paired(tasks: list[PredictedTask], others: list[PredictedTask]) -> list[PredictedTask]:
    """For each task, the other model's predictions, which must be of the very same samples."""
    by_name = {other.name: other for other in others}
    if len(tasks) == len(others) == 1:  # A lone task goes by its column, or by its name.
        by_name = {tasks[0].name: others[0]}
    for task in tasks:
        other = by_name.get(task.name)
        if other is None or other.make_scorer is not task.make_scorer:
            raise MismatchError(
                f"against has no task {task.name!r} of the same kind: it has "
                f"{[each.name for each in others]}. Pass predictions of the same tasks."
            )
        if not (task.keys.equals(other.keys) and np.array_equal(task.label, other.label)):
            raise MismatchError(
                f"against has other samples or labels of {task.name!r} than predictions "
                f"({len(other.keys):,} rows and {len(task.keys):,}), so they cannot be paired. "
                f"Predict the same split with both models, and keep {task.keys.columns} in both."
            )
    return [by_name[task.name] for task in tasks]


def _read(path: Path) -> tuple[pl.DataFrame, Classes]:
    """The table, and the classes that `MEDSPredictionWriter` has stored with it."""
    with open_parquet(path) as file:
        names = [name for name in file.schema_arrow.names if name != "embedding"]
        metadata = file.schema_arrow.metadata or {}
        classes = json.loads(metadata.get(CLASSES, "{}"))
        return pl.DataFrame(file.read(names)), classes


def _task(argument: str, frame: pl.DataFrame, output: str, classes: Classes) -> PredictedTask:
    name, _, kind = output.rpartition("/")
    name = name or _lone_label(argument, frame, kind)
    if not _suits(frame, name, kind):
        raise DataError(
            f"{argument} has {output!r}, and no labels of its kind in a column {name!r}. Predict "
            "on data with the labels of that task."
        )
    is_labelled = pl.col(name).is_not_null()
    if frame.schema[name].is_float():
        is_labelled &= pl.col(name).is_not_nan()
    keys = [key for key in _KEYS if key in frame.columns]
    frame = frame.filter(is_labelled).sort(keys, maintain_order=True)
    if frame.is_empty():
        raise DataError(f"{argument} has no label of {name!r}. Predict on data with labels.")

    values = _numbers(argument, frame[output])
    labels = frame[name]
    if kind in (_RISK, _CHANCES) and (values.min() < 0 or values.max() > 1):
        raise DataError(f"{output!r} of {argument} is not within 0 and 1. Write probabilities.")
    ids = frame.select(keys).cast({pl.selectors.datetime(): pl.Datetime("us")})
    if kind == _RISK:
        return PredictedTask(name, metrics.boolean, ids, values, labels.to_numpy())
    if kind == _VALUE:
        return PredictedTask(name, metrics.number, ids, values, _numbers(argument, labels))
    if kind == _HAZARD:
        ends = frame.select(name, f"{name}_event").cast(pl.Float64).to_numpy()
        return PredictedTask(name, metrics.survival, ids, values, ends)
    if labels.dtype == pl.List:
        index = _class_index(flattened(labels).alias(name), values.shape[1], classes)
        row = np.repeat(np.arange(len(labels)), labels.list.len().to_numpy())
        applies = np.zeros(values.shape, bool)
        applies[row[index >= 0], index[index >= 0]] = True
        return PredictedTask(name, metrics.multilabel, ids, values, applies)
    index = _class_index(labels, values.shape[1], classes)
    return PredictedTask(name, metrics.categorical, ids, values, index).take(
        np.flatnonzero(index >= 0)
    )


def _suits(frame: pl.DataFrame, name: str, kind: str) -> bool:
    """Whether this column can hold the labels for that kind of output."""
    if name not in frame.columns:
        return False
    dtype = frame.schema[name]
    has_events = f"{name}_event" in frame.columns
    if kind == _RISK:
        return dtype == pl.Boolean
    if kind == _CHANCES:
        return dtype in (pl.String, pl.Categorical, pl.Enum, pl.List) or dtype.is_integer()
    return dtype.is_numeric() and has_events == (kind == _HAZARD)


def _lone_label(argument: str, frame: pl.DataFrame, kind: str) -> str:
    """The column of labels for a model with one task, whose outputs have no task in their name."""
    found = []
    for name in frame.columns:
        is_other = name in (*_KEYS, "split") or "predicted_" in name
        is_event = name.endswith("_event") and name.removesuffix("_event") in frame.columns
        if not (is_other or is_event) and _suits(frame, name, kind):
            found.append(name)
    filled = [name for name in found if frame[name].null_count() < len(frame)]
    found = [name for name in filled if name in VALUE_COLUMNS] or filled
    if len(found) != 1:
        raise DataError(
            f"{argument} has {kind!r}, and {found or 'no column'} could hold its labels. Predict "
            f"on data with labels or, among several, rename the output to 'LABELS/{kind}'."
        )
    return found[0]


def _numbers(argument: str, column: pl.Series) -> Array:
    """[samples], or [samples, classes] for lists."""
    try:
        if column.dtype == pl.List:
            column = column.list.to_array(len(column[0]))
        values = np.asarray(column.to_numpy(), np.float64)
    except (pl.exceptions.PolarsError, TypeError, ValueError):
        values = np.array([np.nan])
    has_right_shape = values.ndim == 1 + column.name.endswith(_CHANCES)
    if not (has_right_shape and np.isfinite(values).all()):
        raise DataError(
            f"{column.name!r} of {argument} has values that are missing, not finite or of another "
            "shape. Check the model: a score without those samples would be too good."
        )
    return values


def _class_index(labels: pl.Series, width: int, classes: Classes) -> Array:
    """Each label's place in the probabilities, or -1 for a class that the model lacks."""
    if labels.dtype.is_integer():
        index = labels.to_numpy()
        if index.min() < 0 or index.max() >= width:
            raise DataError(
                f"{labels.name!r} has labels outside 0 to {width - 1}, the classes that are "
                "predicted. Correct the labels."
            )
        return index.astype(np.int64)
    labels = labels.cast(pl.String)
    names = list(classes.get(labels.name, ()))
    if len(names) != width:
        raise DataError(
            f"{labels.name!r} has {len(names)} known classes, and {width} probabilities are "
            f"predicted. Pass classes={{{labels.name!r}: [...]}}, with the model's, in order."
        )
    return index_in(labels, pl.Series(names, dtype=pl.String)).astype(np.int64)
