"""Filling a batch: for each field, one pass that copies every window from the mapped shards."""

from dataclasses import dataclass

import numpy as np
import torch

from meds_lightning.arrays import Array, offsets, ranges
from meds_lightning.batches.batch import MEDSBatch
from meds_lightning.batches.grids import Cells, Rows
from meds_lightning.batches.layout import Layout
from meds_lightning.loading.plan import Step
from meds_lightning.samples import Records, Samples, Windows
from meds_lightning.store import Spans, Store

_Fields = dict[str, Array]


@dataclass(frozen=True)
class Gather:
    store: Store
    records: Records
    samples: Samples
    windows: Windows
    layout: Layout
    seed: int
    label_name: str | None

    def __call__(self, step: Step) -> MEDSBatch:
        layout, record = self.layout, self.samples.record[step.samples]
        window_start, spans = self.spans(step.samples, step.epoch)
        lengths, bounds = spans.length, step.row_bounds
        if layout.static_inclusion_mode == "prepend":  # Each sample has two spans.
            lengths = lengths[::2] + lengths[1::2]
            bounds = 2 * (np.arange(len(record) + 1) if bounds is None else bounds)
        rows = Rows(self.store, spans, bounds, layout, layout.padding_side == "left")

        fields = (
            self._nested(spans, rows) if layout.batch_mode == "SEM" else self._flat(spans, rows)
        )
        fields |= self._per_sample(step, record, window_start)
        if layout.static_inclusion_mode == "prepend":
            is_static = np.tile([True, False], len(record))
            fields["static_mask"] = rows.fill(np.repeat(is_static, spans.length))
        elif layout.static_inclusion_mode == "include":
            statics = Rows(self.store, self.records.statics(record), None, layout, left=False)
            fields |= {f"static_{name}": a for name, a in _measurements(statics, True).items()}
        max_seqlen = None
        if layout.batch_mode == "packed":
            fields["position_ids"] = rows.fill(ranges(0, lengths))
            fields["cu_seqlens"] = offsets(lengths).astype(np.int32)
            max_seqlen = int(lengths.max())
        tensors = {name: torch.from_numpy(array) for name, array in fields.items()}
        return MEDSBatch(**tensors, max_seqlen=max_seqlen)

    def spans(self, index: Array, epoch: int) -> tuple[Array, Spans]:
        """Each window's offset, and its span, after that of its statics if they are prepended."""
        record = self.samples.record[index]
        offset, length = self.windows.cut(self.samples, index, self.seed, epoch)
        spans = Spans(self.records.shard[record], self.samples.start[index] + offset, length)
        if self.layout.static_inclusion_mode == "prepend":
            nested = self.layout.batch_mode == "SEM"
            statics = self.records.statics_as_event if nested else self.records.statics
            spans = statics(record).preceding(spans)
        return offset, spans

    def _flat(self, measurements: Spans, rows: Rows) -> _Fields:
        fields = _measurements(rows, self.layout.include_numeric_value)
        if self.layout.include_time_delta:
            fields["time_delta_days"] = rows.read("dim2/flat_time_delta_days")
        if self.layout.include_time:
            fields["time"] = rows.fill(self.store.times_of(measurements.pieces()))
        return fields | {"mask": fields["code"] != MEDSBatch.PAD_INDEX}

    def _nested(self, events: Spans, rows: Rows) -> _Fields:
        layout = self.layout
        cells = Cells(self.store, events, rows, layout, layout.padding_side == "left")
        fields = _measurements(cells, layout.include_numeric_value)
        if layout.include_time_delta:
            fields["time_delta_days"] = rows.read("dim1/time_delta_days")
        if layout.include_time:
            fields["time"] = rows.read("dim1/time")
        return fields | {"mask": cells.mask(), "event_mask": rows.fill(np.ones(1, bool))}

    def _per_sample(self, step: Step, record: Array, window_start: Array) -> _Fields:
        samples, index = self.samples, step.samples
        optional = {
            "n_subject_windows": samples.n_subject_windows,
            "prediction_time": samples.prediction_time,
            "age_years": samples.age_years,
            self.label_name: samples.label,
        }
        return {
            "subject_id": self.records.subject_id[record],
            "sample_index": index.astype(np.int64),
            "window_start": window_start.astype(np.int64),
            "n_subject_windows": np.ones(len(index), np.int64),
            "is_filler": np.full(len(index), step.is_filler),
        } | {
            name: values[index] for name, values in optional.items() if name and values is not None
        }


def _measurements(grid: Rows | Cells, with_values: bool) -> _Fields:
    fields = {"code": grid.codes()}
    if with_values:
        fields["numeric_value"], fields["numeric_value_mask"] = grid.values()
    return fields
