"""Which samples a split has, and what each may see."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, noise, ranges
from meds_lightning.errors import SettingError
from meds_lightning.events.modes import Mode
from meds_lightning.events.samples import Records, Samples
from meds_lightning.findings import (
    COUNT,
    Finding,
)
from meds_lightning.labels.kinds import spelled_as
from meds_lightning.labels.task import Task
from meds_lightning.settings.arguments import YEAR
from meds_lightning.settings.split_names import ALL
from meds_lightning.source import NO_TIME, times_of
from meds_lightning.splits import seeded_order
from meds_lightning.store import Store
from meds_lightning.store.columns import EVENT_TIME


@dataclass(frozen=True)
class Selection:
    max_seq_len: int
    mode: Mode
    prepends_statics: bool
    max_history: int | None
    """In microseconds."""
    min_seq_len: int
    train_fraction: float
    subset_seed: int
    shots: int | None = None

    def select(
        self, subjects: pl.DataFrame, store: Store, task: Task | None, split: str, training: bool
    ) -> tuple[Records, Samples, list[Finding]]:
        """A split's subjects and samples, and any finding. Only training leaves samples out."""
        members = self._members(subjects, split, training)
        records = Records.of(subjects, members)
        if task is None:
            samples = self._whole_records(records)
        else:
            samples = self._labelled(records, subjects, members, store, task)
        if not training:
            return records, samples, []
        samples, findings = self._long_enough(samples, split)
        if self.shots and task:
            samples = samples.take(self._few_shots(records, samples, task, self.shots))
        return records, samples, findings

    def _long_enough(self, samples: Samples, split: str) -> tuple[Samples, list[Finding]]:
        is_short = samples.length < self.min_seq_len
        if not is_short.any():
            return samples, []
        text = (
            f"Left out: {COUNT} of {len(samples):,} training samples, whose history is "
            f"shorter than min_seq_len={self.min_seq_len}."
        )
        finding = Finding("left_out", split, int(is_short.sum()), text)
        return samples.take(np.flatnonzero(~is_short)), [finding]

    def _few_shots(self, records: Records, samples: Samples, task: Task, shots: int) -> Ints:
        """The first `shots` samples of each class, in an order that `shots` does not change."""
        assert samples.label_row is not None
        assert samples.prediction_time is not None
        labels = task.frame[:, 2:]
        if labels.width != 1 or labels.dtypes[0] not in (pl.Boolean, pl.Int64, pl.String):
            raise SettingError(
                f"shots={shots} needs exactly one task, with boolean, integer or categorical "
                "labels. Give only such a task, or use train_fraction."
            )
        label = labels.to_series().gather(samples.label_row)
        if label.dtype == pl.String:
            label = spelled_as(task.info[label.name]["classes"] or [], label)
        labelled = np.flatnonzero(label.is_not_null().to_numpy())
        classes = label.drop_nulls().to_physical().rank("dense").to_numpy().astype(np.int64)

        subject = noise(records.subject_id[samples.record[labelled]], "subject")
        time = samples.prediction_time[labelled].astype(np.uint64)
        order = np.lexsort((noise(subject + time, "shots", self.subset_seed), classes))
        place_in_class = ranges(0, np.bincount(classes))
        return np.sort(labelled[order[place_in_class < shots]])

    def _members(self, subjects: pl.DataFrame, split: str, training: bool) -> Array:
        """For each subject, whether this dataset has it."""
        chosen = (subjects["split"].eq_missing(split) | (split == ALL)).to_numpy()
        if not training or self.train_fraction == 1:
            return chosen
        order = seeded_order(subjects["subject_id"].filter(chosen), self.subset_seed, "subset")
        kept = order.head(max(1, round(len(order) * self.train_fraction)))
        return subjects["subject_id"].is_in(kept.implode()).to_numpy()

    def _whole_records(self, records: Records) -> Samples:
        """One sample for each subject."""
        record = np.arange(len(records.subject_id), dtype=np.int32)
        history = self.mode.history(records, record)
        room = self._room(records, record)
        return Samples(record, history.start, history.length, room, records.n_events)

    def _labelled(
        self, records: Records, subjects: pl.DataFrame, members: Array, store: Store, task: Task
    ) -> Samples:
        """One sample for each label of the members. It sees the events at or before its time."""
        rows = np.flatnonzero(members[task.subject])
        subject = task.subject[rows]
        record = (np.cumsum(members, dtype=np.int32) - 1)[subject]
        time = times_of(task.frame["prediction_time"])[rows]

        events = records.events(record)
        # No label may see the end token, which tells that nothing more will happen.
        events.length = np.maximum(events.length - subjects["is_closed"].to_numpy()[subject], 0)
        n_past = store.count_up_to(EVENT_TIME, events, time).astype(np.int32)
        start = events.start
        stop = events.start + n_past
        if self.max_history is not None:
            start = start + store.count_up_to(EVENT_TIME, events, time - self.max_history)
        start = self.mode.start_of_event(store, events.shard, start)
        stop = self.mode.start_of_event(store, events.shard, stop)

        birth = times_of(subjects["birth"])[subject]
        age = np.where((birth != NO_TIME) & (birth <= time), (time - birth) / YEAR, -1)
        return Samples(
            record,
            start.astype(np.int32),
            (stop - start).astype(np.int32),
            self._room(records, record),
            n_past,
            prediction_time=time,
            age_years=age.astype(np.float32),
            label_row=rows,
        )

    def _room(self, records: Records, record: Array) -> Array:
        taken = self.mode.statics(records, record).length * self.prepends_statics
        if len(taken) and taken.max() >= self.max_seq_len:
            raise SettingError(
                f"The static rows of subject {records.subject_id[record[taken.argmax()]]} take "
                f"{taken.max()} of max_seq_len={self.max_seq_len}, which leaves no room for its "
                "events. Raise max_seq_len, or use static_inclusion_mode='include'."
            )
        return self.max_seq_len - taken
