"""Which samples a split has, and what each may see."""

import warnings
from dataclasses import dataclass

import numpy as np
import polars as pl

from meds_lightning.arguments import YEAR
from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.samples.index import Records, Samples
from meds_lightning.samples.tasks import Task
from meds_lightning.source import times_of
from meds_lightning.source.rows import NO_TIME
from meds_lightning.split_names import ALL
from meds_lightning.splits import seeded_order
from meds_lightning.store import Store


@dataclass(frozen=True)
class Selection:
    max_seq_len: int
    counts_events: bool
    prepends_statics: bool
    max_history: int | None
    """In microseconds."""
    min_seq_len: int
    train_fraction: float
    subset_seed: int

    def select(
        self,
        subjects: pl.DataFrame,
        store: Store,
        task: Task | None,
        classes: list[str],
        split: str,
        training: bool,
    ) -> tuple[Records, Samples]:
        """A split's subjects and samples. Only training leaves any out."""
        members = self._members(subjects, split, training)
        records = Records.of(subjects, members)
        if task is None:
            samples = self._whole_records(records)
        else:
            samples = self._labelled(records, subjects, members, store, task, classes)
        if training and len(short := np.flatnonzero(samples.length < self.min_seq_len)):
            warnings.warn(
                f"Left out: {len(short):,} of {len(samples):,} training samples, whose history is "
                f"shorter than min_seq_len={self.min_seq_len}.",
                stacklevel=2,
            )
            samples = samples.take(np.delete(np.arange(len(samples)), short))
        return records, samples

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
        start, length = records.static_start + records.n_static, records.n_measurements
        if self.counts_events:
            start, length = records.static_event + 1, records.n_events
        return Samples(record, start, length, self._room(records, record), records.n_events)

    def _labelled(
        self,
        records: Records,
        subjects: pl.DataFrame,
        members: Array,
        store: Store,
        task: Task,
        classes: list[str],
    ) -> Samples:
        """One sample for each label of the members. It sees the events at or before its time."""
        rows = np.flatnonzero(members[task.subject])
        subject = task.subject[rows]
        record = (np.cumsum(members, dtype=np.int32) - 1)[subject]
        time = times_of(task.frame["prediction_time"])[rows]

        events = records.events(record)
        # The event that closes a timeline says that nothing more will happen.
        events.length = np.maximum(events.length - subjects["is_closed"].to_numpy()[subject], 0)
        n_past = store.count_up_to("dim1/time", events, time).astype(np.int32)
        start, stop = events.start, events.start + n_past
        if self.max_history is not None:
            start = start + store.count_up_to("dim1/time", events, time - self.max_history)
        if not self.counts_events:
            start, stop = (store.take("dim2/bounds", events.shard, at - 1) for at in (start, stop))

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
            label=task.values(rows, classes),
            label_row=rows,
        )

    def _room(self, records: Records, record: Array) -> Array:
        statics = records.statics_as_event if self.counts_events else records.statics
        taken = statics(record).length * self.prepends_statics
        if len(taken) and taken.max() >= self.max_seq_len:
            raise SettingError(
                f"The static rows of subject {records.subject_id[record[taken.argmax()]]} take "
                f"{taken.max()} of max_seq_len={self.max_seq_len}, which leaves no room for its "
                "events. Raise max_seq_len, or use static_inclusion_mode='include'."
            )
        return self.max_seq_len - taken
