"""The map-style dataset behind MEDSDataModule's loaders."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from nested_ragged_tensors.ragged_numpy import JointNestedRaggedTensorDict

from meds_lightning.arrays import Array, Ints, digest
from meds_lightning.batches import Gather, MEDSBatch
from meds_lightning.batches.ragged import StaticData, read_ragged, read_statics
from meds_lightning.errors import SettingError
from meds_lightning.loading.dataset import BatchDataset
from meds_lightning.loading.orders import Grouped, Order, Packed, Shuffled, pack_in_order
from meds_lightning.loading.plan import Step
from meds_lightning.samples.schema import window_ends
from meds_lightning.source.columns import TIME


class MEDSDataset(BatchDataset[MEDSBatch]):
    """The samples of one split. Get one from `MEDSDataModule.dataset`.

    It also serves without Lightning: `DataLoader(dataset, collate_fn=dataset.collate, ...)`.
    """

    def __init__(self, gather: Gather, categories: pl.Series | None, group_by_length: bool) -> None:
        super().__init__()
        self._source, self._group_by_length = gather, group_by_length
        self._categories = categories  # Each sample's class by name, even if it has no index.

    def __len__(self) -> int:
        return len(self._source.samples)

    @property
    def has_task_index(self) -> bool:
        return self._source.samples.prediction_time is not None

    @property
    def has_task_labels(self) -> bool:
        return self._source.samples.label is not None

    @property
    def labels_df(self) -> pl.DataFrame | None:
        """The label row of each sample, or None without a task."""
        return self._identify(np.arange(len(self))) if self.has_task_index else None

    @property
    def schema_df(self) -> pl.DataFrame:
        """A row for each sample.

        `end_event_index` counts the subject's events up to the end of the visible history or, under
        `step_through`, of the window. `window_last_observed` is there unless windows are random.
        """
        source = self._source
        frame = self._identify(np.arange(len(self)))
        ends = window_ends(
            source.store, source.records, source.samples, source.windows, self._nested
        )
        return frame.select("subject_id", ends["end_event_index"], *frame[:, 1:], *ends[:, 1:])

    def load_subject_data(
        self, subject_id: int, start: int = 0, end: int | None = None
    ) -> tuple[JointNestedRaggedTensorDict, StaticData | None]:
        """A slice of a subject's events, whatever its labels, and its statics unless omitted."""
        source = self._source
        record = np.flatnonzero(source.records.subject_id == subject_id)
        if not len(record):
            raise SettingError(f"Subject {subject_id} is not in this dataset. Try dataset('all').")
        events = source.records.events(record)
        wanted = range(events.length[0])[start:end]
        events = replace(events, start=events.start + wanted.start, length=np.array([len(wanted)]))
        omitted = source.layout.static_inclusion_mode == "omit"
        statics = None if omitted else read_statics(source.store, source.records.statics(record))
        return read_ragged(source.store, events, source.layout, of_events=True), statics

    def _gather(self, step: Step) -> MEDSBatch:
        if step.row_bounds is None and self._source.layout.batch_mode == "packed":
            width = self._source.windows.max_seq_len
            step = replace(
                step, row_bounds=pack_in_order(self._planned_lengths[step.samples], width)
            )
        return self._source(step)

    def _contents(self, index: int, epoch: int) -> dict[str, Any]:
        source, samples = self._source, self._source.samples
        _, spans = source.spans(np.array([index]), epoch)
        contents = {"dynamic": read_ragged(source.store, spans, source.layout, self._nested)}
        if source.layout.static_inclusion_mode == "include":
            statics = read_statics(source.store, source.records.statics(samples.record[[index]]))
            contents |= {"static_code": statics.code, "static_numeric_value": statics.numeric_value}
        elif source.layout.static_inclusion_mode == "prepend":
            contents["n_static_seq_els"] = int(spans.length[0])
        if source.label_name and samples.label is not None:
            contents[source.label_name] = samples.label[index].item()
        return contents

    def _order(self) -> Order:
        if self._source.layout.batch_mode == "packed":
            return self._packing
        return Grouped(self._planned_lengths) if self._group_by_length else Shuffled(len(self))

    def _identity(self) -> dict[str, Any]:
        layout, windows = self._source.layout, self._source.windows
        return {
            "samples": f"{len(self)} ({self._digest})",
            "max_seq_len": windows.max_seq_len,
            "seq_sampling_strategy": str(windows.strategy),
            "batch_mode": str(layout.batch_mode),
            "static_inclusion_mode": str(layout.static_inclusion_mode),
            "group_by_length": self._group_by_length,
        }

    def _identify(self, samples: Ints) -> pl.DataFrame:
        source, chosen = self._source, self._source.samples.take(samples)
        frame = pl.DataFrame({"subject_id": source.records.subject_id[chosen.record]})
        if chosen.prediction_time is not None:
            frame = frame.with_columns(prediction_time=pl.Series(chosen.prediction_time).cast(TIME))
        if source.label_name:
            label = chosen.label if self._categories is None else self._categories[samples]
            frame = frame.with_columns(pl.Series(source.label_name, label))
        return frame

    @property
    def _nested(self) -> bool:
        return self._source.layout.batch_mode == "SEM"

    @cached_property
    def _planned_lengths(self) -> Array:
        """The most positions that each sample can take, prepended statics included."""
        samples = self._source.samples
        prepended = self._source.windows.max_seq_len - samples.room
        return np.minimum(samples.length, samples.room) + prepended

    @cached_property
    def _packing(self) -> Packed:
        return Packed(self._planned_lengths, self._source.windows.max_seq_len)

    @cached_property
    def _digest(self) -> str:
        samples = self._source.samples
        facts = samples.length, samples.prediction_time, samples.label, samples.step_start
        subject_ids = self._source.records.subject_id[samples.record]
        return digest(subject_ids, *(array for array in facts if array is not None))
