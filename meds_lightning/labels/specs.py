"""What users put in `tasks`: where each task's labels are."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import polars as pl

from meds_lightning.errors import DataError, SettingError
from meds_lightning.labels.values import column_of, read_values
from meds_lightning.loading.names import by_name
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import Recipe, revive, stored_as
from meds_lightning.source.columns import Columns


class TaskSpec(Recipe, ABC):
    """The base of `Labels` and `Survival`."""

    path: str | Path
    suffixes: ClassVar[tuple[str, ...]] = ("", "_mask")

    @abstractmethod
    def read(self, files: Sequence[Columns]) -> list[pl.Series]:
        """Each file's labels, all of one type, and null where a row has none."""

    def _check(self, **columns: object) -> None:
        object.__setattr__(self, "path", arguments.path("path", self.path))
        for name, value in columns.items():
            if not (isinstance(value, str) and value):
                raise SettingError(f"{name}={value!r} is not valid: use the name of a column.")


@stored_as("meds_lightning.Labels", "path column")
@dataclass(frozen=True)
class Labels(TaskSpec):
    """A task from one column of a table. The column's type gives the task's kind.

    Args:
        path: A parquet or CSV file, or a folder of them, with `subject_id` and `prediction_time`.
        column: The name of the column with the labels: booleans, integers, floats, text (one class
            each) or lists of text (any number of classes). By default it is the MEDS column that
            has values, such as `boolean_value`.
    """

    path: str | Path
    column: str | None = None

    def __post_init__(self) -> None:
        self._check(**({} if self.column is None else {"column": self.column}))

    def read(self, files: Sequence[Columns]) -> list[pl.Series]:
        return read_values(files, self.column)


@stored_as("meds_lightning.Survival", "path time observed")
@dataclass(frozen=True)
class Survival(TaskSpec):
    """A task of the days from the prediction time to an event, or to the end of follow-up.

    `batch[name]` holds the days, and `batch[name + "_event"]` whether the event ended them.

    Args:
        path: A parquet or CSV file, or a folder of them, with `subject_id` and `prediction_time`.
        time: The column with the timestamp of the event or, without one, of the last contact.
        observed: The column that is true or 1 where the event happened at that time, and false or
            0 where follow-up ended without it.
    """

    path: str | Path
    time: str
    observed: str
    suffixes = ("", "_mask", "_event")

    def __post_init__(self) -> None:
        self._check(time=self.time, observed=self.observed)

    def read(self, files: Sequence[Columns]) -> list[pl.Series]:
        self._check_follow_up(files)
        return [self._read(file) for file in files]

    def _check_follow_up(self, files: Sequence[Columns]) -> None:
        """Refuse labels whose missing cells go with the outcome. Masking them would bias it."""
        rows = pl.concat(self._what_is_known(file) for file in files)
        censored = rows.filter(~pl.col("observed"))
        events = rows.filter("observed")
        where = f"{self.time!r} of {self.path}"
        if _lacks_nearly_all(censored) and not _lacks_nearly_all(events):
            raise DataError(
                f"Column {where} is empty where {self.observed!r} is false, so everyone who is "
                "censored would be masked, and the event would seem certain. Fill in the end of "
                "follow-up for them, such as the time of their last contact."
            )
        if _lacks_nearly_all(events) and not _lacks_nearly_all(censored):
            raise DataError(
                f"Column {where} is empty where {self.observed!r} is true, so every event would be "
                "masked. Fill in the time of the event."
            )
        n_untold = len(rows.filter(pl.col("observed").is_null()))
        if censored.is_empty() and n_untold > 0 and len(events) > 0:
            raise DataError(
                f"Column {self.observed!r} of {self.path} is true or empty, and never false, so "
                "the event would seem certain. Write false where follow-up ended without it, with "
                f"the end of follow-up in {self.time!r}."
            )

    def _what_is_known(self, file: Columns) -> pl.DataFrame:
        truths = column_of(file, self.observed)
        observed = truths.booleans(self.observed).set(
            truths.anything(self.observed).is_null(), None
        )
        has_time = column_of(file, self.time).anything(self.time).is_not_null()
        return pl.DataFrame({"observed": observed, "has_time": has_time})

    def _read(self, file: Columns) -> pl.Series:
        times = column_of(file, self.time)
        truths = column_of(file, self.observed)
        time = times.times(self.time)
        if times.is_zoned(self.time) not in (None, file.is_zoned("prediction_time")):
            raise DataError(
                f"Of {self.time!r} and 'prediction_time' in {file.path}, one has times with a zone "
                "and the other without. Write both the same way."
            )
        is_known = time.is_not_null() & truths.anything(self.observed).is_not_null()
        both = pl.struct(time=time, observed=truths.booleans(self.observed))
        return pl.select(pl.when(is_known).then(both)).to_series()


def _lacks_nearly_all(rows: pl.DataFrame) -> bool:
    return len(rows) > 0 and rows["has_time"].sum() <= len(rows) / 10


def checked_tasks(tasks: object) -> dict[str, TaskSpec]:
    """The `tasks` argument, in which a path stands for `Labels(path)`."""
    return {
        name: Labels(arguments.path(f"tasks[{name!r}]", each))
        if isinstance(each, str | os.PathLike)
        else _revived(name, each)
        for name, each in by_name("tasks", tasks).items()
    }


def _revived(name: str, value: object) -> TaskSpec:
    is_stored_form = isinstance(value, Mapping) and "class_path" in value
    if not (isinstance(value, TaskSpec) or is_stored_form):
        raise SettingError(
            f"tasks[{name!r}]={value!r} is not valid: use a path, Labels(...) or Survival(...)."
        )
    return revive(TaskSpec, "tasks", value)
