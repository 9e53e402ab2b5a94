"""Finding and opening label files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.findings import (
    Finding,
)
from meds_lightning.labels.kinds import MEDS_COLUMNS
from meds_lightning.source.columns import ID_NAMES, Columns, id_column, require
from meds_lightning.source.files import CSV, PARQUET, find_files, format_of, is_csv, read_table

KEYS, VALUE_COLUMNS = ("subject_id", "prediction_time"), tuple(MEDS_COLUMNS.values())


@dataclass(frozen=True)
class LabelRows:
    frame: pl.DataFrame
    """`subject_id`, `prediction_time`, and then any columns of values."""
    zoned: bool
    findings: Sequence[Finding] = ()

    @property
    def kind(self) -> str | None:
        """The name of the value column, or None for an index-only task."""
        return next((name for name in VALUE_COLUMNS if name in self.frame.columns), None)


def find_label_files(root: Path, argument: str = "task_labels_dir") -> list[Path]:
    files = find_files(root, (*PARQUET, *CSV), argument)
    if not files:
        raise DataError(
            f"There are no parquet or CSV files in {root}. "
            f"Point {argument} at one task's folder or file."
        )
    formats = {format_of(path)[1:].upper() if is_csv(path) else "parquet" for path in files}
    if len(formats) > 1:
        first, second, *_ = sorted(formats, reverse=True)
        raise DataError(
            f"{root} holds both {first} and {second} files, which may be the same "
            f"labels twice. Keep one format there, or point {argument} at one file."
        )
    return files


def open_labels(files: Sequence[Path], argument: str) -> list[Columns]:
    """Those of a task's files that have rows."""
    opened = []
    for path in files:
        table = read_table(path, [ID_NAMES, "prediction_time"], [*VALUE_COLUMNS, "split"])
        names = table.column_names
        if not len(table) and not is_csv(path):
            continue
        if "split" in names and "prediction_time" not in names:
            raise DataError(
                f"{path} is a split file, not labels. Move it out of {argument}. To use it, pass "
                "split=PredefinedSplit(path=...)."
            )
        present = (name for name in VALUE_COLUMNS if name in names)
        require(path, names, id_column(names), "prediction_time", *present)
        if len(table):
            opened.append(Columns(path, table))
    if not opened:
        raise DataError(f"{files[0]} and any label files beside it have no rows. Check the task.")
    return opened


def check_zones(zoned: Mapping[Path, bool]) -> bool:
    """Whether the files' times have a zone, on which they must agree."""
    examples = {has_zone: path for path, has_zone in reversed([*zoned.items()])}
    if len(examples) > 1:
        first, second = sorted(examples.values(), key=list(zoned).index)
        raise DataError(
            f"Of {first} and {second}, one has times with a zone and the other without. "
            "Write both the same way."
        )
    return True in examples
