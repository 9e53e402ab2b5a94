"""An entry of events with the labels and fields that go with it: what a front end serves."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from meds_lightning.cache import Entry
from meds_lightning.cache.entries import hash_of
from meds_lightning.cohort.identities import identities_of
from meds_lightning.errors import (
    CacheError,
    LeakageWarning,
    SettingError,
    SettingWarning,
    ShiftWarning,
)
from meds_lightning.events.entry import FIT, SUBJECTS, CachedEvents
from meds_lightning.events.fields.base import EventClock
from meds_lightning.events.fields.clock_columns import ClockColumns
from meds_lightning.events.labelling import LabelFiles
from meds_lightning.events.original_ids import at_their_sites
from meds_lightning.events.tables import TableCache
from meds_lightning.findings import (
    Finding,
    left_out,
)
from meds_lightning.labels.checks import check_labels
from meds_lightning.labels.kinds import TaskInfo, saved_classes, with_classes
from meds_lightning.labels.targets import IGNORE_INDEX
from meds_lightning.labels.task import Task
from meds_lightning.loading.guard import Objection
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.stamp import Stamp
from meds_lightning.loading.subjects import Alias, Subjects, Training, as_records
from meds_lightning.settings.split_names import ALL, HELD_OUT
from meds_lightning.splits import Split, TemporalSplit
from meds_lightning.store import Store


@dataclass(frozen=True)
class PreparedEvents:
    events: CachedEvents
    labels: LabelFiles
    clocks: list[EventClock]
    is_nested: bool

    @property
    def store(self) -> Store:
        """The events' store, with a further column for each clock."""
        return self._with_clocks[0]

    @cached_property
    def _with_clocks(self) -> tuple[Store, list[Finding]]:
        events = self.events
        if not self.clocks:
            return events.store, []
        source = partial(events.source.rows, events.columns)
        columns = ClockColumns(self.clocks, self.is_nested, events.store, events.subjects, source)
        return columns.through(events.tables)

    @property
    def key(self) -> str:
        return "+".join([self.events.entry.key, *(file.digest[:8] for file in self.labels.all)])

    @property
    def content_key(self) -> str:
        """As `key`, but the same in every release, whatever becomes of the cache's layout."""
        settings = {
            name: value for name, value in self.events.settings.items() if name != "version"
        }
        events = hash_of([settings, sorted(self.events.source.hashes.items())])[:24]
        return self.key.replace(self.events.entry.key, events)

    @cached_property
    def tables(self) -> TableCache:
        """For tables that hold labels."""
        return self.events.tables.also_from(file.path for file in self.labels.all)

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
        table = events.entry.file(SUBJECTS)
        digests = events.entry.result["digests"]
        identify = partial(
            identities_of,
            table=table,
            digests=digests,
            files=self.source_digest,
            split=events.source.split,
        )
        sites = at_their_sites(events.source, events.subjects)
        aliases = tuple(Alias(site["row"].to_numpy(), identify(site).records) for site in sites)
        return replace(identify(events.subjects), aliases=aliases)

    @cached_property
    def stamp(self) -> Stamp:
        events = self.events
        training = Training.of_origin(events.fit.origin)
        trainers = events.fit.trainers
        if not events.fitted_from:  # The fit knows its split's tables by content, and not by path.
            training = self.identities.training
        roster = None if trainers is None else as_records(trainers.to_dict())
        stamp = Stamp.of_fit(self.signature, events.saved_fit, training, roster)
        for origin, others in events.fit.other_trainers:
            theirs = Training.of_origin(origin) if events.fitted_from else training
            other = Stamp.of_fit(self.signature, b"", theirs, as_records(others.to_dict()))
            stamp = stamp.also_trained_by(other)
        return replace(stamp, extends=dict(events.fit.extends))

    @cached_property
    def flaws(self) -> list[Objection]:
        events, flaws = self.events, []
        with suppress(CacheError):  # `findings` tells of that.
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
        task = self.labels.load(self.events.subjects, self.events.zoned, self.tables)
        _require_gap(self.events.source.split, task)
        return task

    @property
    def info(self) -> dict[str, TaskInfo]:
        """Each target's kind and classes. Without training labels, `fitted_from` gives those."""
        trained = self.task.info if self.task else {}
        saved = self._saved_classes
        lacking = {name: saved[name] for name in saved if not trained[name]["classes"]}
        return with_classes(trained, lacking)

    def report(self) -> str:
        return self.events.report()

    def findings(self) -> Iterator[Finding]:
        events, task = self.events, self.task
        n_unassigned = events.n_unassigned if self.splits else 0
        counts = {f"subject(s) in no split (only {ALL!r} has them)": n_unassigned}
        if task:
            counts["label(s) for subjects without data"] = task.n_without_data
            counts["label(s) past their split's period"] = len(task.cut_subject)
            yield from task.findings
        yield from left_out(counts)
        if task:
            yield from check_labels(task, events.subjects)
        yield from self._check_borrowed_fit()
        yield from events.findings
        yield from self._check_classes()
        if self.clocks:
            yield from self._with_clocks[1]

    def _check_borrowed_fit(self) -> Iterator[Finding]:
        events = self.events
        try:
            if events.unlike_fit:
                yield Finding("fit_shift", ALL, None, events.unlike_fit, ShiftWarning)
        except CacheError as error:  # A complete cache may be read-only.
            text = f"The data was not compared with fitted_from. {error}"
            yield Finding("not_compared", ALL, None, text, SettingWarning)
        if events.reuses_fit_across_splits and not self._is_held_out_unseen():
            text = (
                "fitted_from was fitted on these same subjects under another split, so the fit, "
                "and any model trained with it, may have seen today's evaluation subjects. To rule "
                "that out, use its split"
            )
            split = events.fit.origin["split"]
            fewest = min(split["n_subjects"].values())
            full, hidden = f"{text}: {split}.", f"{text}, which is the DataModule's fit_split."
            yield Finding("fit_reused", ALL, None, full, LeakageWarning, fewest, hidden)

    def _is_held_out_unseen(self) -> bool:
        """As it is where folds share one held_out."""
        training, subjects = self.stamp.trainings[-1], self.events.subjects
        trainers = self.identities.find(training, self.stamp.private.rosters)
        held_out = subjects.filter(split=HELD_OUT)["subject_id"].to_numpy()
        return trainers is not None and len(held_out) > 0 and not np.isin(held_out, trainers).any()

    def _check_classes(self) -> Iterator[Finding]:
        for name, info in self.info.items():
            classes = info["classes"]
            saved = self._saved_classes.get(name, [])
            of_task = f" of {name!r}" if self.labels.source.tasks else ""
            if classes == []:
                fate = "is served without any" if of_task else f"has index {IGNORE_INDEX}"
                text = (
                    f"There are no training labels to take the classes{of_task} from, so every "
                    f"label {fate}, unless a checkpoint of this task is ckpt_path or fitted_from."
                )
                yield Finding("no_classes", ALL, None, text)
            if classes and classes != saved and set(classes) & set(saved):
                text = _describe_other_classes(of_task, f"the classes {classes}", str(saved))
                hidden = _describe_other_classes(of_task, "some classes", "others")
                # A single subject may be behind one of those names.
                yield Finding("other_classes", ALL, None, text, ShiftWarning, 1, hidden)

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


def _describe_other_classes(of_task: str, here: str, there: str) -> str:
    return (
        f"The training labels{of_task} have {here}, and the checkpoint in fitted_from has {there}. "
        "To score its model with its own class indices, pass it as ckpt_path too."
    )
