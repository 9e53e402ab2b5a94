"""A complete cache entry of events, and the labels that go with it."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.cache import ArrayFile, Entry, Workspace, read_frame
from meds_lightning.cache.entries import hash_of
from meds_lightning.cohort.identities import identities_of
from meds_lightning.cohort.source import Source
from meds_lightning.errors import (
    CacheError,
    DataWarning,
    LeakageWarning,
    MEDSWarning,
    SettingError,
    SettingWarning,
    ShiftWarning,
)
from meds_lightning.events.index import Index, Tables
from meds_lightning.events.labelling import LabelFiles
from meds_lightning.events.profile import Profiler
from meds_lightning.events.shift import compare, describe
from meds_lightning.events.user_fields.clock_columns import ClockColumns
from meds_lightning.events.user_fields.clocks import Clock
from meds_lightning.fit.saved import SavedFit
from meds_lightning.labels.checks import label_warnings
from meds_lightning.labels.kinds import TaskInfo, saved_classes, with_classes
from meds_lightning.labels.targets import IGNORE_INDEX
from meds_lightning.labels.task import Task
from meds_lightning.loading.guard import Objection
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.stamp import Stamp
from meds_lightning.loading.subjects import Subjects, Training, as_records
from meds_lightning.settings.split_names import ALL, HELD_OUT
from meds_lightning.source import read_descriptions
from meds_lightning.splits import Split, TemporalSplit
from meds_lightning.store import Store, shard_name
from meds_lightning.transforms import Transform, Vocabulary
from meds_lightning.transforms.coded import MatchingTransform
from meds_lightning.transforms.encoding import encode_source_values
from meds_lightning.transforms.fit import Fit
from meds_lightning.transforms.loaded import forget_loaded
from meds_lightning.transforms.pipeline import TRACES
from meds_lightning.transforms.shift import splits_in_other_units

FIT, SUBJECTS = "fit.zip", "subjects.arrow"
_UNNAMED = "some classes", "others"


@dataclass(frozen=True)
class CachedEvents:
    """A complete entry. Its files are checked and read when they are first needed."""

    entry: Entry
    rows: Entry | None
    """The source's rows, if any shard takes its columns of time from there."""
    source: Source
    settings: dict[str, Any]
    """All that went into the entry, beside the source's files."""
    fitted_from: SavedFit | None
    transforms: tuple[Transform, ...]
    columns: list[str]
    """What was read of the source, beside the usual columns."""

    @property
    def profiler(self) -> Profiler:
        return Profiler(self.entry, FIT, self.source, self.transforms, self.columns)

    @property
    def index(self) -> Index:
        return Index(self.source.cache, self.entry, self.source.root)

    @property
    def source_digest(self) -> str:
        digest, map_file = self.source.digest, self.source.map_file
        return f"{digest}, mapped by {map_file.sha256[:16]}" if map_file else digest

    @cached_property
    def saved_fit(self) -> bytes:
        return self.entry.file(FIT).read_bytes()

    @cached_property
    def fit(self) -> Fit:
        return Fit.from_bytes(self.saved_fit, self.entry.path / FIT)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        descriptions = partial(read_descriptions, self.source.paths.codes_file)
        return Vocabulary(self.fit.table, not self.fit.drops_unknown, descriptions)

    @cached_property
    def subjects(self) -> pl.DataFrame:
        """By ascending id: each subject's split, birth and place in the store."""

        def read() -> Tables:
            return Tables({"subjects": read_frame(self.entry.file(SUBJECTS))})

        size = self.entry.result["n_subjects"]
        return self.index.tables({"table": "subjects"}, size, read).frames["subjects"]

    @cached_property
    def store(self) -> Store:
        return Store([self._files(shard_name(n)) for n in range(self.entry.result["n_shards"])])

    @cached_property
    def store_in_source_units(self) -> Store:
        """With the values as the transforms left them, which normalised ones cannot give back."""
        if self.fit.settings["normalization"] == "none":
            return self.store
        names = [shard_name(number) for number in range(self.entry.result["n_shards"])]
        with suppress(CacheError):  # A complete cache may be read-only.
            entry = self.index.entry("values", {"version": 1}, self._build_source_values)
            return self.store.extended([entry.file(name) for name in names])
        with TemporaryDirectory() as folder:
            workspace = Workspace(Path(folder))
            workspace.scratch.mkdir()
            self._build_source_values(workspace)
            return self.store.extended([ArrayFile.map(workspace.root / n).arrays for n in names])

    def _build_source_values(self, workspace: Workspace) -> dict[str, Any]:
        encode = partial(
            encode_source_values, fit_path=self.entry.file(FIT), transforms=self.transforms
        )
        with self.source.open_cohort(self.columns, workspace) as (cohort, executor):
            tasks = {
                workspace.root / shard_name(p.number): partial(encode, p) for p in cohort.parts
            }
            workspace.make_all(tasks, executor, "Reading values")
        forget_loaded()
        return {}

    def _files(self, shard: str) -> list[Path]:
        if self.rows is None or shard not in self.entry.result["shared_times"]:
            return [self.entry.file(shard)]
        name, sha256 = self.entry.result["shared_times"][shard]
        if name not in self.rows.files or self.rows.files[name].sha256 != sha256:
            raise CacheError(
                f"{self.rows.path} was rebuilt, and differs from what {self.entry.path} was made "
                "from. Remove the latter with `meds-lightning cache remove`, and run again."
            )
        return [self.rows.file(name), self.entry.file(shard)]

    @property
    def splits(self) -> dict[str, int]:
        """The number of subjects in each split."""
        return self.entry.result["splits"]

    @property
    def n_unassigned(self) -> int:
        return self.entry.result["n_subjects"] - sum(self.splits.values())

    @property
    def zoned(self) -> bool | None:
        return self.entry.result["zoned"]

    @property
    def is_fitted_here(self) -> bool:
        """Whether the fit was made on these very subjects."""
        return bool(self.fit.origin["subjects"] == self.entry.result["digests"]["subjects"])

    @property
    def reuses_fit_across_splits(self) -> bool:
        """Whether the fit was made on these very subjects, but with them split another way."""
        then, now = self.fit.origin, self.entry.result["digests"]
        return self.is_fitted_here and then["assignment"] != now["assignment"]

    @property
    def sizes(self) -> dict[str, int]:
        """As `splits`, and with all subjects."""
        return {ALL: self.entry.result["n_subjects"], **self.splits}

    @cached_property
    def shift(self) -> pl.DataFrame:
        """Each split, and all subjects together, compared with the fit."""
        return compare(self.fit, self.profiler.read(), self.sizes)

    @cached_property
    def unlike_fit(self) -> str | None:
        """The warning that this data is unlike that of `fitted_from`, if it is."""
        if not self.fitted_from:
            return None
        n_unknown, n_rows = self.subjects.select("n_unknown", "n_rows").sum().row(0)
        # On the fit's own data, it is the fit's filters that made rows unknown.
        foreign_share = 0 if self.is_fitted_here else min(n_unknown / n_rows, 1)
        return describe(self.shift, foreign_share)

    @property
    def has_other_units(self) -> bool:
        is_fits_own = self.fit.origin.get("rows") == self.source.rows_digest
        if not self.fitted_from or is_fits_own:
            return False
        return ALL in splits_in_other_units(self.shift)

    @property
    def traces(self) -> str | None:
        """The complaint that rows which `DropCodes` removes can still be told, if they can."""
        if TRACES not in self.entry.result["tally"]:
            return None
        return (
            "A transform before DropCodes leaves traces of the rows that it removes, such as the "
            "token for their gap, and a trace can give a label away. Put DropCodes first in "
            "transforms, and fit anew."
        )

    def doubts(self) -> Iterator[SettingWarning]:
        """Warnings of settings that changed nothing, such as a pattern that matches no row."""
        yield from map(SettingWarning, self.entry.result.get("doubts", ()))
        # With fitted_from, a pattern may be meant for codes that only the fit's own site has.
        for transform in () if self.fitted_from else self.transforms:
            if isinstance(transform, MatchingTransform) and not transform.has_matched(
                self.entry.result["tally"]
            ):
                yield SettingWarning(
                    f"{transform} matches no row. It takes a regular expression, in which "
                    "brackets and the like need a backslash, and must come before any transform "
                    "that renames the code or makes it unknown."
                )

    def report(self) -> str:
        """A few lines that account for every row and subject."""
        result = self.entry.result
        splits = self.splits | ({"in no split": self.n_unassigned} if self.n_unassigned else {})
        return "\n".join(
            [
                f"Read {result['n_rows']:,} rows of {result['n_subjects']:,} subjects.",
                "  Subjects: " + ", ".join(f"{n:,} {name}" for name, n in splits.items()),
                *(f"  {n:,} {what}" for what, n in result["tally"].items()),
                f"Kept {result['n_stored']:,} rows, with {len(self.vocabulary):,} ids, in "
                f"{self.entry.path}",
            ]
        )


@dataclass(frozen=True)
class PreparedEvents:
    events: CachedEvents
    labels: LabelFiles
    clocks: list[Clock]
    is_nested: bool

    @cached_property
    def store(self) -> Store:
        """The events' store, with a further column for each clock."""
        events = self.events
        if not self.clocks:
            return events.store
        source = partial(events.source.rows, events.columns)
        columns = ClockColumns(self.clocks, self.is_nested, events.store, events.subjects, source)
        return columns.through(events.index)

    @property
    def key(self) -> str:
        return "+".join([self.events.entry.key, *(file.sha256[:8] for file in self.labels.all)])

    @property
    def content_key(self) -> str:
        """As `key`, but the same in every release, whatever becomes of the cache's layout."""
        settings = {
            name: value for name, value in self.events.settings.items() if name != "version"
        }
        events = hash_of([settings, sorted(self.events.source.hashes.items())])[:24]
        return self.key.replace(self.events.entry.key, events)

    @property
    def index(self) -> Index:
        """For tables that hold labels."""
        return self.events.index.also_from(file.path for file in self.labels.all)

    @property
    def source_paths(self) -> list[Path]:
        events = self.events
        return [*events.source.paths.shards.values(), *(file.path for file in self.labels.all)]

    @property
    def fit_path(self) -> Path:
        return self.events.entry.path / FIT

    @cached_property
    def identities(self) -> Subjects:
        events = self.events
        table, digests = events.entry.file(SUBJECTS), events.entry.result["digests"]
        return identities_of(
            events.subjects, table, digests, self.source_digest, events.source.split
        )

    @cached_property
    def stamp(self) -> Stamp:
        events = self.events
        training, trainers = Training.of_origin(events.fit.origin), events.fit.trainers
        if not events.fitted_from:  # The fit knows its split's tables by content, and not by path.
            training = self.identities.training
        roster = None if trainers is None else as_records(trainers.to_dict())
        return Stamp.of_fit(self.signature, events.saved_fit, training, roster)

    @cached_property
    def flaws(self) -> list[Objection]:
        events, flaws = self.events, []
        with suppress(CacheError):  # `warnings` tells of that.
            if events.has_other_units and events.unlike_fit:
                flaws.append(Objection(events.unlike_fit, ShiftWarning, waiver="shift"))
        if events.traces:
            flaws.append(Objection(events.traces, LeakageWarning, waiver="leakage"))
        return flaws

    @property
    def source_digest(self) -> str:
        return self.events.source_digest

    @property
    def signature(self) -> Signature:
        return self.events.fit.signature

    @property
    def splits(self) -> Collection[str]:
        return self.events.splits

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in (self.events.entry, self.events.rows) if entry]

    @cached_property
    def task(self) -> Task | None:
        if not self.labels.source:
            return None
        task = self.labels.load(self.events.subjects, self.events.zoned, self.index)
        _require_gap(self.events.source.split, task)
        return task

    @property
    def info(self) -> dict[str, TaskInfo]:
        """Each target's kind and classes. Without training labels, `fitted_from` gives those."""
        trained = self.task.info if self.task else {}
        saved = self._saved_classes
        return with_classes(trained, {n: saved[n] for n in saved if not trained[n]["classes"]})

    def report(self) -> str:
        return self.events.report()

    def _warnings_of_counts(self) -> Iterator[MEDSWarning]:
        """The warnings that the report of `inspect` covers in its own way."""
        events, task = self.events, self.task
        n_unassigned = events.n_unassigned if self.splits else 0
        left_out = {
            f"subject(s) in no split (only {ALL!r} has them)": n_unassigned,
            "label(s) for subjects without data": task.n_without_data if task else 0,
            "label(s) past their split's period": len(task.cut_subject) if task else 0,
        }
        if found := [f"{n:,} {what}" for what, n in left_out.items() if n]:
            yield DataWarning(f"Left out: {'; '.join(found)}.")
        if task:
            yield from label_warnings(task, events.subjects)
        try:
            if events.unlike_fit:
                yield ShiftWarning(events.unlike_fit)
        except CacheError as error:  # A complete cache may be read-only.
            yield SettingWarning(f"The data was not compared with fitted_from. {error}")
        if events.reuses_fit_across_splits and not self._is_held_out_unseen():
            yield LeakageWarning(
                "fitted_from was fitted on these same subjects under another split, so the fit, "
                "and any model trained with it, may have seen today's evaluation subjects. To rule "
                f"that out, use its split: {events.fit.origin['split']}."
            )

    def _is_held_out_unseen(self) -> bool:
        """As it is where folds share one held_out."""
        [training], subjects = self.stamp.trainings, self.events.subjects
        trainers = self.identities.find(training, self.stamp.private.rosters)
        held_out = subjects.filter(split=HELD_OUT)["subject_id"].to_numpy()
        return trainers is not None and len(held_out) > 0 and not np.isin(held_out, trainers).any()

    def warnings(self, with_counts: bool) -> Iterator[MEDSWarning]:
        yield from self._warnings_of_counts() if with_counts else ()
        yield from self.events.doubts()
        for name, info in self.info.items():
            classes, saved = info["classes"], self._saved_classes.get(name, [])
            of_task = f" of {name!r}" if self.labels.source.tasks else ""
            if classes == []:
                fate = "is served without any" if of_task else f"has index {IGNORE_INDEX}"
                yield DataWarning(
                    f"There are no training labels to take the classes{of_task} from, so every "
                    f"label {fate}, unless a checkpoint of this task is ckpt_path or fitted_from."
                )
            if classes and classes != saved and set(classes) & set(saved):
                # Under `inspect` it names none, since few subjects may have one.
                here, there = (f"the classes {classes}", saved) if with_counts else _UNNAMED
                yield ShiftWarning(
                    f"The training labels{of_task} have {here}, and the checkpoint in fitted_from "
                    f"has {there}. To score its model with its own class indices, pass it as "
                    "ckpt_path too."
                )

    @property
    def _saved_classes(self) -> dict[str, list[str]]:
        saved = self.events.fitted_from
        if not (saved and saved.stamp and self.task):
            return {}
        return saved_classes(saved.stamp.facts, self.task.info)


def _require_gap(split: Split, task: Task) -> None:
    """A survival label is censored at the cut. Any other may tell of what happened after it."""
    has_open_labels = any(info["kind"] != "survival" for info in task.info.values())
    if isinstance(split, TemporalSplit) and split.gap is None and has_open_labels:
        raise SettingError(
            "TemporalSplit needs a gap with these labels: one from shortly before the end of its "
            "period tells of what happened after it. Set gap to the task's horizon, such as "
            "gap='30d', or to '0d' if every label is known at its prediction time."
        )
