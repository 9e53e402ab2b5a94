"""A study's runs, prepared and split: what goes in, and what a user must know of the result."""

import hashlib
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from meds_lightning.cache import Cache, Entry
from meds_lightning.errors import DataError
from meds_lightning.loading.identity import Signature
from meds_lightning.signals.mesh import MeshPatches
from meds_lightning.signals.patches import Assignment, Patches
from meds_lightning.signals.patterns import Run, RunPattern
from meds_lightning.signals.runs import RunCache
from meds_lightning.signals.subjects import split_subjects
from meds_lightning.signals.tables import TableReader
from meds_lightning.signals.tokens import METHOD
from meds_lightning.source.layout import find_split_file
from meds_lightning.split_names import ALL, TRAIN
from meds_lightning.splits import PatientSplit, PredefinedSplit, Split

_ENTITY = re.compile(r"[_ -](run|ses|session|task|visit|copy)(?![a-z])", re.IGNORECASE)


def _short_hash(*parts: object) -> str:
    return hashlib.sha256("/".join(map(str, parts)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Collection:
    subjects: pl.DataFrame
    """`subject_index`, `subject_id` and `split`, by index."""
    entries: dict[Run, Entry]
    """By subject, and then by run."""
    assignment: Assignment

    @cached_property
    def key(self) -> str:
        return _short_hash(*(entry.key for entry in self.entries.values()), self.subjects.rows())

    @property
    def signature(self) -> Signature:
        return Signature(_short_hash(METHOD, self.assignment.sha256))

    @cached_property
    def splits(self) -> dict[str, int]:
        """The number of subjects in each split."""
        return dict(Counter(self.subjects["split"].drop_nulls()))

    @cached_property
    def run_names(self) -> list[str]:
        return sorted({run.name for run in self.entries})

    @property
    def channel_key(self) -> str | None:
        """Of the channels' names or vertices, if any run gives them."""
        return next(filter(None, (e.result["channel_key"] for e in self.entries.values())), None)

    def of(self, split: str) -> dict[Run, Entry]:
        members = {s for _, s, its in self.subjects.rows() if split in (its, ALL)}
        return {run: entry for run, entry in self.entries.items() if run.subject in members}

    def shorter_than(self, window: int) -> list[Run]:
        return [run for run, entry in self.entries.items() if entry.result["n_times"] < window]

    def warnings(self, window: int) -> Iterator[str]:
        """What a user must know before trusting results from this data."""
        left_out = []
        if short := self.shorter_than(window):
            left_out.append(
                f"{len(short):,} run(s) shorter than the window of {window}, "
                f"such as {short[0].path}"
            )
        if unassigned := self.subjects.filter(pl.col("split").is_null())["subject_id"].to_list():
            left_out.append(
                f"{len(unassigned):,} subject(s) in no split, such as {unassigned[0]!r} "
                f"(only {ALL!r} has them)"
            )
        if left_out:
            yield f"Left out: {'; '.join(left_out)}."
        if faint := [run for run, entry in self.entries.items() if entry.result["faint"]]:
            yield (
                f"{len(faint):,} run(s), such as {faint[0].path}, have channels whose deviation is "
                "below 1e-6. The 1e-8 that is added to it shrinks them: use a smaller unit."
            )
        if odd := [subject for subject in self.subjects["subject_id"] if _ENTITY.search(subject)]:
            yield (
                f"The subject {odd[0]!r} looks like a subject and a run. One person may then be in "
                "two splits. If so, put {run} in the pattern."
            )
        owners: dict[str, dict[str, Path]] = defaultdict(dict)
        for run, entry in self.entries.items():
            owners[entry.result["source_sha256"]][run.subject] = run.path
        if shared := [[*paths.values()] for paths in owners.values() if len(paths) > 1]:
            yield (
                f"{len(shared):,} recording(s) stand under more than one subject, and so may be in "
                f"two splits: {shared[0][0]} and {shared[0][1]} are the same. Remove the copies."
            )

    def report(self, window: int) -> str:
        """A few lines that account for every run and subject."""
        results = [entry.result for entry in self.entries.values()]
        lengths = sorted({result["n_times"] for result in results})
        splits = self.splits | {"in no split": self.subjects["split"].null_count()}
        tally = Counter(f"run(s) read without {what}" for r in results for what in r["left_out"])
        tally["constant channel(s), set to 0"] = sum(result["constant"] for result in results)
        tally["run(s) left out, as shorter than the window"] = len(self.shorter_than(window))
        span = " to ".join(f"{n:,}" for n in sorted({lengths[0], lengths[-1]}))
        return "\n".join(
            [
                f"Read {len(results):,} run(s) of {len(self.subjects):,} subject(s): "
                f"{len(self.assignment.patches):,} channels by {span} time points.",
                "  Subjects: " + ", ".join(f"{n:,} {name}" for name, n in splits.items() if n),
                *(f"  {n:,} {what}" for what, n in tally.items() if n),
                f"Kept them as {self.assignment.n_patches:,} patches, in "
                f"{next(iter(self.entries.values())).path.parent}",
            ]
        )


@dataclass(frozen=True)
class Preparation:
    """The settings that say which runs there are, and what becomes of them."""

    data_dir: Path
    pattern: RunPattern
    reader: TableReader
    patches: Patches
    split: Split | None

    def run(self, cache: Cache, executor: Executor | str | None) -> Collection:
        runs = self.pattern.find(self.data_dir)
        subjects = self._subjects(sorted({run.subject for run in runs}))
        assignment = self._assignment(runs, subjects, cache)
        entries = RunCache(cache.root, self.reader, assignment).entries(runs, cache, executor)
        results = {run.path: entry.result for run, entry in zip(runs, entries, strict=True)}
        _check_channels(results, assignment)
        assignment = assignment or Assignment.identity(entries[0].result["n_channels"])
        return Collection(subjects, dict(zip(runs, entries, strict=True)), assignment)

    def _subjects(self, ids: list[str]) -> pl.DataFrame:
        split, split_file = self.split, find_split_file(self.data_dir)
        if split is None and split_file is None:
            split = PatientSplit()
            warnings.warn(
                f"{self.data_dir} has no split file, so {split} is used. "
                "Pass a split to choose your own.",
                stacklevel=2,
            )
        return split_subjects(ids, split or PredefinedSplit(), split_file)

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
    if pair := _odd_and_usual(counts):
        odd, usual = pair
        raise DataError(
            f"{odd} has {counts[odd]:,} channels, and {usual} has {counts[usual]:,}. All runs need "
            "the same channels: check time_axis, or move the odd runs away."
        )
    keys: dict[Any, str] = {path: result["channel_key"] for path, result in results.items()}
    if assignment:
        keys[assignment.origin] = assignment.channel_key or ""
    if pair := _odd_and_usual({where: key for where, key in keys.items() if key}):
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
