"""The tables of `stratify` and `groups`, which give each subject a value."""

import re
from pathlib import Path

import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.findings import (
    warn,
)
from meds_lightning.labels.files import find_label_files, open_labels
from meds_lightning.labels.joining import read_task
from meds_lightning.labels.specs import Labels
from meds_lightning.labels.values import column_of
from meds_lightning.source.columns import Columns, id_column, require
from meds_lightning.source.participants import read_participants, respelled, subject_ids

_TRUTH = "boolean_value"
_PANDAS_INDEX = re.compile(r"|unnamed: 0|__index_level_\d+__")


def read_strata(path: Path, ids: pl.Series) -> pl.Series:
    """Each subject's stratum. Under labels, those with none are the stratum of nulls."""
    if not path.is_dir():
        columns = read_participants(path)
        if "prediction_time" not in columns.table.column_names:
            return read_values(columns, ids, "stratify")
    labels = _read_truths(path)
    outcomes = labels.group_by("subject_id").agg(value=pl.col(_TRUTH).any())
    if ids.dtype == pl.String:
        outcomes = outcomes.with_columns(
            respelled(outcomes["subject_id"].cast(pl.String), ids, path)
        )
    return _look_up(outcomes, ids, path)


def _read_truths(path: Path) -> pl.DataFrame:
    """Boolean labels as `tasks` reads them, less those that are missing."""
    files = open_labels(find_label_files(path, "stratify"), "stratify")
    if not any(_TRUTH in file.table.column_names for file in files):
        raise _not_boolean(path)
    labels, findings = read_task(Labels(path), files, _TRUTH, "stratify")
    warn(findings)
    if labels[_TRUTH].dtype != pl.Boolean:
        raise _not_boolean(path)
    return labels.drop_nulls()


def _not_boolean(path: Path) -> DataError:
    return DataError(
        f"stratify is {path}, whose labels are not boolean. Pass labels with a {_TRUTH} column, "
        "or a table of subject_id and each subject's stratum."
    )


def read_groups(path: Path, ids: pl.Series) -> pl.Series:
    if path.is_dir():
        raise DataError(f"groups is {path}, which is a folder. Pass one parquet or CSV file.")
    return read_values(read_participants(path), ids, "groups")


def read_values(columns: Columns, ids: pl.Series, argument: str) -> pl.Series:
    path, names = columns.path, columns.table.column_names
    key = id_column(names)
    require(path, names, key)
    others = [name for name in names if name != key and not _PANDAS_INDEX.fullmatch(name)]
    if len(others) != 1:
        raise DataError(
            f"{argument} is {path}, which has the columns {names}. Write a table of {key} and "
            "exactly one more column."
        )
    values = column_of(columns, others[0]).anything(others[0])
    if values.dtype.is_nested():
        raise DataError(f"Column {others[0]!r} of {path} holds {values.dtype}. Write plain values.")
    values = values.cast(pl.String).str.strip_chars().alias("value")
    table = pl.DataFrame([subject_ids(columns, ids), values]).drop_nulls().unique().sort(pl.all())
    twice = table.filter(pl.col("subject_id").is_duplicated())
    if len(twice):
        raise DataError(
            f"{path} gives subject {twice[0, 0]} two values, {twice[0, 1]!r} and {twice[1, 1]!r}. "
            f"Give each subject one row in {argument}."
        )
    found = _look_up(table, ids, path)
    missing = ids.filter(found.is_null())
    if len(missing):
        raise DataError(
            f"{argument} is {path}, which has no {others[0]} for {len(missing):,} subject(s) of "
            f"the data, such as {missing[0]}. Give every subject a row with a value. In a CSV "
            "file, NA and the like are no values."
        )
    return found


def _look_up(table: pl.DataFrame, ids: pl.Series, path: Path) -> pl.Series:
    found = ids.to_frame("subject_id").join(table, "subject_id", "left", maintain_order="left")
    if found["value"].is_null().all():
        raise DataError(
            f"{path} has a value for none of the data's subjects, whose ids are such as {ids[0]}. "
            "Use the table or the labels that were made for this dataset."
        )
    return found["value"]
