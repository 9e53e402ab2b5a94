"""The settings that say which runs there are, and what becomes of them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from meds_lightning.cache import Cache, Storage
from meds_lightning.errors import DataError
from meds_lightning.labels.specs import TaskSpec
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.signals.labelling import TaskTables
from meds_lightning.signals.mesh import MeshPatches
from meds_lightning.signals.patches import Assignment, Patches
from meds_lightning.signals.patterns import Run, RunPattern
from meds_lightning.signals.prepared import PreparedSignals
from meds_lightning.signals.runs import RunCache
from meds_lightning.signals.subjects import split_subjects
from meds_lightning.signals.tables import TableReader
from meds_lightning.source.dataset_files import SPLIT_FILE_NAMES
from meds_lightning.source.participants import PARTICIPANTS
from meds_lightning.splits import Split

_TABLE_NAMES = {*SPLIT_FILE_NAMES, PARTICIPANTS}


@dataclass(frozen=True)
class SignalPreparation:
    data_dir: Path
    pattern: RunPattern
    reader: TableReader
    patches: Patches
    split: Split | None
    tasks: dict[str, TaskSpec]

    def run(self, storage: Storage, window: int) -> PreparedSignals:
        tables = TaskTables.find(self.tasks)
        runs = self.pattern.find(self.data_dir, self._is_table(tables))
        cache = storage.open_cache(run.path for run in runs)
        assigned, split = split_subjects(self.data_dir, runs, self.split)
        subjects = assigned.select("subject_index", "subject_id", "split")
        identifiers = self.pattern.identify(runs)
        labels = tables.read(identifiers, self.pattern.names)
        assignment = self._assignment(runs, subjects, cache)
        entries = RunCache(cache.root, cache.access, self.reader, assignment).entries(
            runs, cache, storage.executor
        )
        results = {run.path: entry.result for run, entry in zip(runs, entries, strict=True)}
        _check_channels(results, assignment)
        assignment = assignment or Assignment.identity(entries[0].result["n_channels"])
        by_run = dict(zip(runs, entries, strict=True))
        paths = [*(run.path for run in runs), *chain(*tables.files.values())]
        return PreparedSignals(
            assigned, split, by_run, identifiers, labels, assignment, window, paths
        )

    def _is_table(self, tables: TaskTables) -> Callable[[Path], bool]:
        """`{subject}.csv` also matches a split file, and any table that a setting names."""
        of_split = getattr(self.split, "__dict__", {}).values()
        named = self.patches, *of_split, *chain(*tables.files.values())
        paths = {each.resolve() for each in named if isinstance(each, Path)}
        return lambda path: path.name in _TABLE_NAMES or path.resolve() in paths

    def _assignment(
        self, runs: list[Run], subjects: pl.DataFrame, cache: Cache
    ) -> Assignment | None:
        if isinstance(self.patches, Path):
            return Assignment.read(self.patches, cache)
        if not isinstance(self.patches, MeshPatches):
            return self.patches
        _, first, split = subjects.row(0)
        if split != TRAIN:
            raise DataError(
                f"MeshPatches needs a training subject, and the split has none in {self.data_dir}. "
                "To use a trained model here, pass the patches that it was trained with."
            )
        run = next(run for run in runs if run.subject == first)
        return Assignment.build(self.patches, self.data_dir, run, cache)


def _check_channels(results: dict[Path, dict[str, Any]], assignment: Assignment | None) -> None:
    """Refuse the first run whose channels are not those of most."""
    counts = {path: result["n_channels"] for path, result in results.items()}
    pair = _odd_and_usual(counts)
    if pair:
        odd, usual = pair
        raise DataError(
            f"{odd} has {counts[odd]:,} channels, and {usual} has {counts[usual]:,}. All runs need "
            "the same channels: check time_axis, or move the odd runs away."
        )
    keys: dict[Any, str] = {path: result["channel_key"] for path, result in results.items()}
    if assignment:
        keys[assignment.origin] = assignment.channel_key or ""
    pair = _odd_and_usual({where: key for where, key in keys.items() if key})
    if pair:
        raise DataError(
            f"{pair[0]} and {pair[1]} differ in the names, the vertices or the order of their "
            "channels. Save all with the same channels, in one order."
        )


def _odd_and_usual(values: dict[Any, Any]) -> tuple[Any, Any] | None:
    """A key whose value is not the commonest, and one whose value is."""
    counts = Counter(values.values())
    if len(counts) < 2:
        return None
    [(commonest, _)] = counts.most_common(1)
    first = {value == commonest: key for key, value in reversed(values.items())}
    return first[False], first[True]
