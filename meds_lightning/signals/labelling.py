"""Each run's labels, from tables about subjects, sessions or single runs."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.findings import (
    ALL,
    Finding,
)
from meds_lightning.labels.checks import check_classes
from meds_lightning.labels.files import VALUE_COLUMNS, find_label_files
from meds_lightning.labels.joining import join_tasks
from meds_lightning.labels.kinds import kind_of
from meds_lightning.labels.specs import Survival, TaskSpec
from meds_lightning.labels.task import follow_up
from meds_lightning.settings.spelling import misspelled
from meds_lightning.source.columns import Columns, id_column, require
from meds_lightning.source.files import bare_name
from meds_lightning.source.participants import read_participants, respelled, subject_ids


@dataclass(frozen=True)
class RunLabels:
    frame: pl.DataFrame
    """A row for each run, and a column for each task. Null where a run has no label."""
    n_without_run: dict[str, int]

    def findings(self) -> Iterator[Finding]:
        unmatched = [f"{n:,} of {name!r}" for name, n in self.n_without_run.items() if n]
        if unmatched:
            text = f"Left out the label(s) that match no run: {'; '.join(unmatched)}."
            yield Finding("left_out", ALL, None, text)
        for labels in self.frame:
            yield from check_classes(labels, owner=np.arange(len(labels)))


@dataclass(frozen=True)
class TaskTables:
    """The files of `tasks`."""

    tasks: Mapping[str, TaskSpec]
    files: dict[str, list[Path]]

    @classmethod
    def find(cls, tasks: Mapping[str, TaskSpec]) -> "TaskTables":
        files = {n: find_label_files(Path(task.path), f"tasks[{n!r}]") for n, task in tasks.items()}
        return cls(tasks, files)

    def read(self, runs: pl.DataFrame, names: Mapping[str, str]) -> RunLabels:
        """`runs` has `subject_id` and the pattern's `names`, which map to their BIDS keys."""
        if not self.tasks:
            return RunLabels(pl.DataFrame(), {})
        keys = ["subject_id", *names]
        frames = {}
        n_without_run = dict.fromkeys(self.tasks, 0)
        read = cache(partial(read_participants, optional=["prediction_time", *VALUE_COLUMNS]))
        for name in self.tasks:
            tables = list(self._tables(name, read, runs, names))
            matched = []
            for table in tables:
                own = table.columns[:-1]
                matched.append(runs[keys].join(table, own))
                n_without_run[name] += len(table.join(runs, own, "anti"))
            frames[name] = pl.concat(matched)
            if frames[name].is_empty():
                raise DataError(
                    f"No label of the task {name!r} in {self.tasks[name].path} matches a run. The "
                    f"runs are such as {runs[keys].row(0, named=True)}. Write the table's values "
                    "as the files' names have them."
                )
        labels = runs[keys].join(join_tasks(frames, keys), keys, "left", maintain_order="left")
        return RunLabels(labels.drop(keys), n_without_run)

    def _tables(
        self,
        name: str,
        read: Callable[[Path], Columns],
        runs: pl.DataFrame,
        names: Mapping[str, str],
    ) -> Iterator[pl.DataFrame]:
        """For each file, the keys that it has and then the label, in the rows that have one."""
        task = self.tasks[name]
        files = [read(path) for path in self.files[name]]
        for file in files:
            _check_columns(file, task)
        for file, labels in zip(files, task.read(files), strict=True):
            table = pl.DataFrame([*_keys(file, runs, names, task), labels.alias(name)])
            if kind_of(labels) == "survival":
                start = file.times("prediction_time")
                table = table.with_columns(follow_up(table[name], start, start.clear(len(start))))
                table = table.filter(start.is_not_null())
            yield table.drop_nulls(name)


def _check_columns(file: Columns, task: TaskSpec) -> None:
    columns = file.table.column_names
    require(file.path, columns, id_column(columns))
    if isinstance(task, Survival) and "prediction_time" not in columns:
        raise DataError(
            f"{file.path} has no prediction_time, from which Survival counts, and runs have no "
            "dates. Add that column, with the time of each scan."
        )


def _keys(
    file: Columns, runs: pl.DataFrame, names: Mapping[str, str], task: TaskSpec
) -> Iterator[pl.Series]:
    """The columns that say which runs a row is about, spelled as the runs' names are."""
    yield subject_ids(file, runs["subject_id"])
    for name, key in names.items():
        spellings = {bare_name(name), bare_name(f"{name}_id"), *["sessionid"] * (key == "ses")}
        found = [column for column in file.table.column_names if bare_name(column) in spellings]
        if len(found) > 1:
            raise DataError(f"{file.path} has {found}, which both stand for {{{name}}}. Keep one.")
        if found:
            listed = file.complete(file.words(found[0]))
            yield respelled(listed, runs[name], file.path, key).alias(name)
        else:
            _refuse_ignored(file, runs[name], key, others=[*names, *map(str, vars(task).values())])


def _refuse_ignored(file: Columns, known: pl.Series, key: str, others: list[str]) -> None:
    """Refuse a column that seems meant for a placeholder. Without it, a row is about every run."""
    name = known.name
    words = {bare_name(name), bare_name(key)} - {""}
    if words & {"ses", "session"}:
        words |= {"ses", "sess", "session"}
    stem = "|".join(map(re.escape, words))
    odd = file.resembling(f"^({stem})(id|label|name|no|nr|number|index)?$")
    long_words = [word for word in words if len(word) > 5]
    for column in file.table.column_names:
        if misspelled(column, long_words) and not column.endswith("s"):  # A plural is a count.
            odd.append(column)
    odd = [column for column in odd if bare_name(column) not in map(bare_name, others)]
    if odd == ["ses"]:  # In many studies that is socioeconomic status.
        listed = respelled(
            file.present("ses").cast(pl.String).drop_nulls(), known, file.path, "ses"
        )
        odd = odd if 2 * listed.is_in(known.implode()).sum() >= max(len(listed), 1) else []
    if odd:
        raise DataError(
            f"{file.path} has a column {odd[0]!r}, which would be ignored, so a label would go to "
            f"every {{{name}}} of its subject. Rename it to {name!r} or, if it means something "
            "else, to a name that says so."
        )
