"""The file of predictions: where it may go, and how it appears whole or not at all."""

import glob
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from meds_lightning.cache import Access, atomic_file, check_replaceable
from meds_lightning.errors import SettingError
from meds_lightning.settings import arguments

FORMAT, VERSION = b"meds_lightning.predictions", b"1"
CLASSES = b"meds_lightning.classes"
"""The key under which a file has the classes of each column of labels, as JSON."""
_UNFINISHED = "{}.{}.unfinished"
"""Not hidden, so that the patients' rows that a killed run leaves are in plain sight."""


def check_target(path: Path, settings: Mapping[str, Any]) -> None:
    """Refuse to add to the inputs that a DataModule's settings name, or to replace a file."""
    check_apart("output_path", path, settings)
    check_replaceable("output_path", path, "a file that MEDSPredictionWriter wrote", _is_ours)


def check_apart(argument: str, path: Path, settings: Mapping[str, Any]) -> None:
    """Refuse a path within any of those inputs."""
    inputs = {name: settings.get(name) for name in ("data_dir", "task_labels_dir")}
    tasks = settings.get("tasks")
    if isinstance(tasks, Mapping):
        inputs |= {f"tasks[{name!r}]": _path_of(task) for name, task in tasks.items()}
    for name, given in inputs.items():
        if not isinstance(given, str | os.PathLike):
            continue
        folder = arguments.path(name, given).resolve()
        if name == "data_dir" and (folder / "data").is_dir():
            folder = folder / "data"
        if (path.parent.resolve() / path.name).is_relative_to(folder.resolve()):
            raise SettingError(
                f"{argument}={str(path)!r} is within {name}, where it would be read as input next "
                "time. Choose a path elsewhere."
            )


def _path_of(task: Any) -> object:
    """A task is a path, an object that has one, or such an object in built-in types."""
    if isinstance(task, Mapping):
        return task.get("init_args", {}).get("path")
    return getattr(task, "path", task)


def _is_ours(path: Path) -> bool:
    with suppress(pa.ArrowException, OSError), path.open("rb") as file:
        return FORMAT in (pq.read_schema(file).metadata or {})
    return False


def write_tables(
    path: Path,
    tables: Iterator[pa.Table],
    access: Access,
    versioned: tuple[bytes, bytes] = (FORMAT, VERSION),
    scratch: Path | None = None,
    classes: Mapping[str, list[str]] | None = None,
) -> None:
    """Write one row group for each table, through a file in `scratch` or else beside `path`.

    With no tables, nothing is written.
    """
    first = next(tables, None)
    if first is None:
        return
    interim_name = None
    if scratch is None:
        _remove_unfinished(path)
        interim_name = _UNFINISHED.format(path.name, uuid.uuid4().hex)
    metadata = dict([versioned])
    if classes:
        metadata[CLASSES] = json.dumps(classes).encode()
    schema = first.schema.with_metadata(metadata)
    with (
        atomic_file(path, access, scratch, interim_name=interim_name) as file,
        pq.ParquetWriter(file, schema) as writer,
    ):
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _remove_unfinished(path: Path) -> None:
    """Remove what runs left that were killed while they wrote `path`."""
    any_run = "[0-9a-f]" * 32
    for left in path.parent.glob(_UNFINISHED.format(glob.escape(path.name), any_run)):
        left.unlink(missing_ok=True)
