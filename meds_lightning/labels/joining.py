"""Tasks as one table, with a row for each sample and a column for each task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import polars as pl

from meds_lightning.arrays import offsets
from meds_lightning.errors import DataError
from meds_lightning.findings import (
    ALL,
    Finding,
)
from meds_lightning.labels.files import KEYS, VALUE_COLUMNS, LabelRows, check_zones, open_labels
from meds_lightning.labels.mixed_tasks import check_one_task
from meds_lightning.labels.specs import Labels, TaskSpec
from meds_lightning.labels.values import filled_meds_columns
from meds_lightning.settings.spelling import misspelled
from meds_lightning.source.columns import Columns
from meds_lightning.source.files import is_csv

_LIKE_LABELS = (
    "^y(true)?$|^(bool(ean)?|class)$|(values?|labels?|target|outcome)$|^(bool|int|float)val"
)
_UNNAMED = "task_labels_dir"


def read_tasks(tasks: Mapping[str, TaskSpec], files: Mapping[str, Sequence[Path]]) -> LabelRows:
    """The distinct pairs of a subject and a prediction time in any of the tasks, ascending."""
    frames = {}
    zones = dict[Path, bool]()
    findings = list[Finding]()
    by_files: dict[tuple[Path, ...], list[str]] = defaultdict(list)
    for name in tasks:
        by_files[tuple(files[name])].append(name)
    for paths, names in by_files.items():  # Many tasks may be columns of one table.
        opened = open_labels(paths, f"tasks[{names[0]!r}]")
        zones |= _zones(opened)
        keys = [_keys(file) for file in opened]
        for name in names:
            frames[name], found = read_task(tasks[name], opened, name, f"tasks[{name!r}]", keys)
            findings += found
    joined = join_tasks({name: frames[name] for name in tasks}, KEYS)
    return LabelRows(joined, check_zones(zones), findings)


def read_labels(files: Sequence[Path]) -> LabelRows:
    """`task_labels_dir`: one unnamed task, or times alone. Rows keep their order and repeats."""
    opened = open_labels(files, _UNNAMED)
    column = _value_column(opened)
    zoned = check_zones(_zones(opened))
    if column is None:
        frames = {file.path: _keys(file) for file in opened}
        findings = [*_find_empty_columns(opened), *check_one_task(frames, _UNNAMED)]
        return LabelRows(pl.concat(frames.values(), rechunk=True), zoned, findings)
    frame, findings = read_task(Labels(files[0], column), opened, column, _UNNAMED)
    # A missing class has an index that losses skip. Other values have no mask without a name.
    if column != "categorical_value" and frame[column].has_nulls():
        _refuse_missing(opened, frame[column])
    return LabelRows(frame.rechunk(), zoned, findings)


def read_task(
    task: TaskSpec,
    files: Sequence[Columns],
    name: str,
    argument: str,
    keys: Sequence[pl.DataFrame] = (),
) -> tuple[pl.DataFrame, list[Finding]]:
    """The keys and, under `name`, the labels of all these files. `keys` saves reading those."""
    frames = {}
    for file, labels, own in zip(files, task.read(files), keys or map(_keys, files), strict=True):
        frames[file.path] = own.with_columns(labels.alias(name))
    findings = check_one_task(frames, argument)
    return pl.concat(frames.values()), findings


def join_tasks(frames: Mapping[str, pl.DataFrame], keys: Sequence[str]) -> pl.DataFrame:
    """Each frame has the keys, and a column under its own name. A missing row becomes a null."""
    joined = pl.concat(frame.select(keys) for frame in frames.values()).unique().sort(keys)
    columns = []
    for name, frame in frames.items():
        labels = _once(frame.drop_nulls(name), name, keys)
        columns.append(joined.join(labels, on=keys, how="left", maintain_order="left")[name])
    return joined.hstack(columns).rechunk()


def _once(labels: pl.DataFrame, name: str, keys: Sequence[str]) -> pl.DataFrame:
    """A row for each key. Rows may repeat a label, but not contradict it."""
    is_repeated = labels.select(keys).is_duplicated()
    repeats = labels.filter(is_repeated).sort(keys, maintain_order=True)
    earlier = repeats.shift()
    same_keys = pl.all_horizontal(repeats[key].eq_missing(earlier[key]) for key in keys)
    other = repeats.filter(same_keys & repeats[name].ne_missing(earlier[name]))
    if len(other):
        where = ", ".join(f"{key} {other[key][0]}" for key in keys)
        raise DataError(
            f"The task {name!r} has different labels for {where}, and in all {len(other):,} row(s) "
            "contradict another. Keep one label for each, and check that no join repeated rows."
        )
    return pl.concat([labels.filter(~is_repeated), repeats.unique(keys)])


def _keys(file: Columns) -> pl.DataFrame:
    return pl.DataFrame([file.subject_ids(), file.complete(file.times("prediction_time"))])


def _zones(files: Sequence[Columns]) -> dict[Path, bool]:
    return {file.path: bool(file.is_zoned("prediction_time")) for file in files}


def _value_column(files: Sequence[Columns]) -> str | None:
    """The MEDS column that all of these files have their labels in, if they have any."""
    first, *others = files
    column = _value_column_of(first)
    for file in others:
        other = _value_column_of(file)
        if other != column:
            raise DataError(
                f"{first.path} has {column or 'null or no'} labels and {file.path} has "
                f"{other or 'null or no'} labels. Point task_labels_dir at one task, with a "
                "value in every row."
            )
    return column


def _value_column_of(file: Columns) -> str | None:
    filled = filled_meds_columns(file)
    if len(filled) > 1:
        raise DataError(
            f"{file.path} has values in {' and '.join(filled)}. "
            "A task has one kind of label: write a file for each."
        )
    if filled:
        return filled[0]
    misspelt = [name for name in file.table.column_names if misspelled(name, VALUE_COLUMNS)]
    for name in (*file.resembling(_LIKE_LABELS), *misspelt):
        if name not in VALUE_COLUMNS:
            raise DataError(
                f"{file.path} has a column {name!r} but no values in {', '.join(VALUE_COLUMNS)}, "
                "so its labels would be lost. Rename it to one of those, or remove it."
            )
    return None


def _find_empty_columns(files: Sequence[Columns]) -> list[Finding]:
    """For files without labels: the first one that has a column for them."""
    for file in files:
        present = tuple(name for name in VALUE_COLUMNS if name in file.table.column_names)
        is_meds_index = present == VALUE_COLUMNS and not is_csv(file.path)  # As 0.3.3 writes one.
        if present and not is_meds_index:
            text = (
                f"{file.path} has no values in {' or '.join(present)}, so the samples have no "
                "labels. Fill the column in or, for an index of times alone, remove it."
            )
            return [Finding("empty_labels", ALL, None, text)]
    return []


def _refuse_missing(files: Sequence[Columns], labels: pl.Series) -> NoReturn:
    """`labels` are those of the files, end to end."""
    ends = offsets([len(file.table) for file in files])[1:]
    file = files[ends.searchsorted(labels.is_null().arg_true()[0], side="right")]
    raise DataError(
        f"{file.path} has rows with no {labels.name} (null). Fill them in, remove them, or "
        "give the file a name in tasks, which masks them."
    )
