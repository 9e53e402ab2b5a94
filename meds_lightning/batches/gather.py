"""Filling a batch: for each field, one copy of the windows end to end, then one scatter."""

from dataclasses import dataclass

import numpy as np
import torch

from meds_lightning.arrays import Array, offsets, ranges
from meds_lightning.batches.batch import MEDSBatch
from meds_lightning.batches.layout import Grid, Layout
from meds_lightning.loading.plan import Step
from meds_lightning.samples import Records, Samples, Windows
from meds_lightning.store import Spans, Store
from meds_lightning.store.reading import Pieces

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
        prepends = layout.static_inclusion_mode == "prepend"
        lengths = spans.length[::2] + spans.length[1::2] if prepends else spans.length
        if step.row_bounds is None:
            grid = layout.rows(lengths)
        else:
            grid = layout.rows(np.add.reduceat(lengths, step.row_bounds[:-1]))

        fields = (
            self._nested(spans, grid) if layout.batch_mode == "SEM" else self._flat(spans, grid)
        )
        fields |= self._per_sample(step, record, window_start)
        if prepends:
            is_static = np.tile([True, False], len(record))
            fields["static_mask"] = grid.fill(np.repeat(is_static, spans.length))
        elif layout.static_inclusion_mode == "include":
            statics = self.records.statics(record)
            found = self._measurements(statics.pieces(), layout.rows(statics.length, "right"), True)
            fields |= {f"static_{name}": values for name, values in found.items()}
        max_seqlen = None
        if layout.batch_mode == "packed":
            fields["position_ids"] = grid.fill(ranges(0, lengths))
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

    def _flat(self, measurements: Spans, grid: Grid) -> _Fields:
        layout, pieces = self.layout, measurements.pieces()
        fields = self._measurements(pieces, grid, layout.include_numeric_value)
        if layout.include_time_delta:
            deltas = self.store.read("dim2/flat_time_delta_days", pieces)
            fields["time_delta_days"] = grid.fill(deltas)
        if layout.include_time:
            fields["time"] = grid.fill(self.store.times_of(pieces))
        return fields | {"mask": grid.mask}

    def _nested(self, events: Spans, grid: Grid) -> _Fields:
        layout, store, pieces = self.layout, self.store, events.pieces()
        cells = layout.cells(grid, store.read("dim1/size", pieces))
        measurements = store.measurements_of(events).pieces()
        fields = self._measurements(measurements, cells, layout.include_numeric_value)
        if layout.include_time_delta:
            fields["time_delta_days"] = grid.fill(store.read("dim1/time_delta_days", pieces))
        if layout.include_time:
            fields["time"] = grid.fill(store.read("dim1/time", pieces))
        return fields | {"mask": cells.mask, "event_mask": grid.mask}

    def _measurements(self, pieces: Pieces, grid: Grid, with_values: bool) -> _Fields:
        fields = {"code": grid.fill(self.store.read("dim2/code", pieces), np.int64)}
        for name in ("numeric_value", "numeric_value_mask") if with_values else ():
            fields[name] = grid.fill(self.store.read(f"dim2/{name}", pieces))
        return fields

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
