"""From label files to the task of an entry of events."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from meds_lightning import errors
from meds_lightning.cache import Cache, Fingerprint
from meds_lightning.events.tables import TableCache, Tables
from meds_lightning.findings import (
    from_json,
    to_json,
)
from meds_lightning.labels.files import LabelRows, find_label_files
from meds_lightning.labels.joining import read_labels, read_tasks
from meds_lightning.labels.specs import TaskSpec
from meds_lightning.labels.task import Task
from meds_lightning.settings.recipes import plain
from meds_lightning.source.files import is_csv, open_parquet

_CSV_ROW_BYTES = 10  # At the least, even when compressed to a third.


@dataclass(frozen=True)
class LabelSource:
    """`task_labels_dir` or `tasks`, whichever was given. It is false if neither was."""

    folder: Path | None
    tasks: dict[str, TaskSpec]

    def __post_init__(self) -> None:
        if self.folder and self.tasks:
            raise errors.SettingError(
                "task_labels_dir and tasks both give labels. Leave task_labels_dir out, and put "
                "its path in tasks under a name."
            )

    def __bool__(self) -> bool:
        return bool(self.folder or self.tasks)

    def __str__(self) -> str:
        return str(self.folder or ", ".join(dict.fromkeys(map(str, self.roots.values()))))

    @property
    def roots(self) -> dict[str, Path]:
        """Each task's file or folder, by the argument that names it."""
        if self.folder:
            return {"task_labels_dir": self.folder}
        return {f"tasks[{name!r}]": Path(task.path) for name, task in self.tasks.items()}

    def find(self) -> list[list[Path]]:
        """The files under each of `roots`."""
        return [find_label_files(root, argument) for argument, root in self.roots.items()]

    def read(self, files: list[list[Path]]) -> LabelRows:
        if self.folder:
            return read_labels(files[0])
        return read_tasks(self.tasks, dict(zip(self.tasks, files, strict=True)))


@dataclass(frozen=True)
class LabelFiles:
    """The files of a source of labels, as they were when it was prepared."""

    source: LabelSource
    files: list[list[Fingerprint]]

    @classmethod
    def of(cls, source: LabelSource, found: list[list[Path]], cache: Cache) -> "LabelFiles":
        return cls(source, [cache.fingerprint(paths) for paths in found])

    @property
    def all(self) -> list[Fingerprint]:
        return [file for files in self.files for file in files]

    @property
    def identity(self) -> dict[str, Any]:
        """With the files' names, since those tell whether files are of one task."""
        hashes = [
            {file.path.relative_to(root).as_posix(): file.digest for file in files}
            for root, files in zip(self.source.roots.values(), self.files, strict=True)
        ]
        return {"files": hashes, "tasks": plain(self.source.tasks, paths=lambda _: "")}

    def load(self, subjects: pl.DataFrame, zoned: bool | None, tables: TableCache) -> Task:
        """The labels, matched to these subjects. Large ones are mapped from the cache."""
        settings = {"table": "labels", "labels": self.identity}
        n_rows = sum(map(_size, self.all))
        frames, facts = tables.tables(settings, n_rows, lambda: self._match(subjects, zoned))
        return Task(
            frame=frames["labels"],
            subject=frames["subject"].to_series().to_numpy(),
            info=facts["info"],
            n_without_data=facts["n_without_data"],
            cut_subject=frames["cut_subject"].to_series().to_numpy(),
            findings=from_json(facts["findings"]),
        )

    def _match(self, subjects: pl.DataFrame, zoned: bool | None) -> Tables:
        labels = self.source.read([[file.path for file in files] for files in self.files])
        for file in self.all:
            file.check()
        pa.default_memory_pool().release_unused()  # Or the rank keeps the reader's buffers.
        task = Task.match(labels, subjects, zoned, self.source)
        frames = {
            "labels": task.frame,
            "subject": pl.DataFrame({"subject": task.subject}),
            "cut_subject": pl.DataFrame({"subject": task.cut_subject}),
        }
        facts = {"info": task.info, "n_without_data": task.n_without_data}
        return Tables(frames, facts | {"findings": to_json(task.findings)})


def _size(file: Fingerprint) -> int:
    if is_csv(file.path):
        return file.stamp.size // _CSV_ROW_BYTES
    with open_parquet(file.path) as parquet:
        return parquet.metadata.num_rows
