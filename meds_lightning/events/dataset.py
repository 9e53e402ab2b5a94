"""The map-style dataset behind MEDSDataModule's loaders."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from nested_ragged_tensors.ragged_numpy import JointNestedRaggedTensorDict

from meds_lightning.arrays import Ints, digest
from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.events.modes import NestedMode
from meds_lightning.events.ragged import StaticData, read_ragged, read_statics
from meds_lightning.events.reader import SampleReader
from meds_lightning.loading.dataset import BatchDataset
from meds_lightning.loading.orders import Order
from meds_lightning.loading.plan import Step


class MEDSDataset(BatchDataset[MEDSBatch]):
    """The samples of one split. Get one from `MEDSDataModule.dataset`.

    It also serves without Lightning: `DataLoader(dataset, collate_fn=dataset.collate, ...)`.
    """

    def __init__(
        self, reader: SampleReader, group_by_length: bool, splits: pl.Series | None = None
    ) -> None:
        """`splits` has each record's split, if the dataset is that of all subjects."""
        super().__init__()
        self.reader, self._group_by_length, self._splits = reader, group_by_length, splits

    def __len__(self) -> int:
        return len(self.reader.samples)

    @property
    def has_task_index(self) -> bool:
        """Whether the samples have prediction times."""
        return self.reader.samples.prediction_time is not None

    @property
    def has_task_labels(self) -> bool:
        """Whether the samples also have values to predict."""
        return bool(self.reader.targets)

    @property
    def labels_df(self) -> pl.DataFrame | None:
        """A row for each label, or None without a task.

        Labels that share a window keep their own rows. With `draws`, a training label has a row
        for each of its draws.
        """
        return self.reader.identify(np.arange(self.n_outputs)) if self.has_task_index else None

    @property
    def schema_df(self) -> pl.DataFrame:
        """A row for each sample.

        `end_event_index` counts the subject's events up to the end of the visible history or, under
        `step_through`, of the window. `window_last_observed` is there unless windows are random.
        """
        reader = self.reader
        ends = self.reader.window_ends()
        if reader.shared:  # A window has several labels.
            frame = pl.DataFrame({"subject_id": reader.records.subject_id[reader.samples.record]})
        else:
            frame = reader.identify(np.arange(len(self)))
        return frame.select("subject_id", ends["end_event_index"], *frame[:, 1:], *ends[:, 1:])

    def load_subject_data(
        self, subject_id: int, start: int = 0, end: int | None = None
    ) -> tuple[JointNestedRaggedTensorDict, StaticData | None]:
        """A subject's events `[start:end]`, and its statics unless the settings omit them.

        The events do not stop at any prediction time, so they may hold a label's future.
        """
        reader = self.reader
        record = np.flatnonzero(reader.records.subject_id == subject_id)
        if not len(record):
            raise SettingError(f"Subject {subject_id} is not in this dataset. Try dataset('all').")
        events = reader.records.events(record)
        wanted = range(events.length[0])[start:end]
        events = replace(events, start=events.start + wanted.start, length=np.array([len(wanted)]))
        omitted = reader.layout.static_inclusion_mode == "omit"
        statics = None if omitted else read_statics(reader.store, reader.records.statics(record))
        return read_ragged(reader.store, events, reader.layout, NestedMode()), statics

    def gather(self, step: Step) -> MEDSBatch:
        return self.reader.read(step)

    def read_sample(self, index: int, epoch: int) -> dict[str, Any]:
        reader, samples = self.reader, self.reader.samples
        _, spans = reader.spans(np.array([index]), epoch)
        contents = {"dynamic": read_ragged(reader.store, spans, reader.layout, reader.layout.mode)}
        if reader.layout.static_inclusion_mode == "include":
            statics = read_statics(reader.store, reader.records.statics(samples.record[[index]]))
            contents |= {"static_code": statics.code, "static_numeric_value": statics.numeric_value}
        elif reader.layout.static_inclusion_mode == "prepend":
            contents["n_static_seq_els"] = int(spans.length[0])
        labels = reader.targets.arrays(self.outputs_of(np.array([index])))
        labels |= labels.pop("task_tensors", {})
        own = slice(None) if reader.shared else 0
        return contents | {name: values[own].tolist() for name, values in labels.items()}

    def order(self) -> Order:
        return self._order

    def identity(self) -> dict[str, Any]:
        layout, windows, tasks = self.reader.layout, self.reader.windows, self.reader.targets.named
        return {
            **({"tasks": list(tasks)} if tasks else {}),
            "samples": f"{len(self)} ({self._digest})",
            "max_seq_len": windows.max_seq_len,
            "seq_sampling_strategy": str(windows.strategy),
            "batch_mode": layout.mode.name,
            "static_inclusion_mode": str(layout.static_inclusion_mode),
            "group_by_length": self._group_by_length,
        }

    def identify(self, samples: Ints) -> pl.DataFrame:
        frame = self.reader.identify(samples)
        if self._splits is None or "split" in frame.columns:  # A task may have that name.
            return frame
        record = self.reader.unshared().samples.record[samples]
        return frame.with_columns(split=self._splits.gather(record).cast(pl.String))

    def subject_ids(self, samples: Ints | slice = slice(None)) -> Ints:
        records = np.flatnonzero(np.bincount(self.reader.samples.record[samples]))
        return self.reader.records.subject_id[records]

    @property
    def n_outputs(self) -> int:
        return len(self.reader.unshared().samples)

    def outputs_of(self, samples: Ints) -> Ints:
        return self.reader.shared.carried_by(samples)[0] if self.reader.shared else samples

    def by_label(self) -> "MEDSDataset":
        """With a sample for each label, even if labels share windows or have draws here."""
        reader = self.reader.unshared().undrawn()
        if reader is self.reader:
            return self
        return MEDSDataset(reader, self._group_by_length, self._splits)

    @cached_property
    def _order(self) -> Order:
        lengths, width = self.reader.planned_lengths, self.reader.windows.max_seq_len
        return self.reader.layout.mode.order(lengths, width, self._group_by_length)

    @cached_property
    def _digest(self) -> str:
        samples = self.reader.unshared().samples
        labels = self.reader.targets.contents()
        facts = samples.length, samples.prediction_time, *labels, samples.step_start
        subject_ids = self.reader.records.subject_id[samples.record]
        return digest(subject_ids, *(array for array in facts if array is not None))
