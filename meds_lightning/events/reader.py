"""Reading a dataset's samples from the store, a whole step at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, offsets
from meds_lightning.events.draws import Draws, draw
from meds_lightning.events.fields.base import Filler
from meds_lightning.events.layout import BatchLayout, Canvas, Labelled
from meds_lightning.events.padding import RowPlan
from meds_lightning.events.samples import Records, Samples
from meds_lightning.events.sharing import SharedLabels
from meds_lightning.events.statics import Statics
from meds_lightning.events.windows import EventWindows
from meds_lightning.labels.targets import Targets
from meds_lightning.loading.orders import pack_in_order
from meds_lightning.loading.plan import Step
from meds_lightning.source import TIME
from meds_lightning.store import Spans, Store
from meds_lightning.store.columns import EVENT_TIME

if TYPE_CHECKING:
    from meds_lightning.events.batch import MEDSBatch


class _Planned(NamedTuple):
    """The windows of a block of steps. Step `k` has the windows `cuts[k]` to `cuts[k + 1]`."""

    cuts: list[int]
    record: Array
    window_start: Array
    lengths: Array
    rows: RowPlan
    statics: Statics | None


@dataclass(frozen=True)
class SampleReader:
    store: Store
    records: Records
    samples: Samples
    targets: Targets
    windows: EventWindows
    layout: BatchLayout
    seed: int
    fillers: dict[str, Filler] = field(default_factory=dict)
    shared: SharedLabels | None = None
    """If labels share windows. `samples` then has the windows, and `targets` the labels."""

    def drawing(self, draws: Draws) -> "SampleReader":
        """With a sample for each draw."""
        if not len(self.samples):
            return self
        samples, parent = draw(draws, self.samples, self.identify(np.arange(len(self.samples))))
        return replace(self, samples=samples, targets=self.targets.take(parent))

    def undrawn(self) -> "SampleReader":
        """With each label once. Without labels, every draw has its own window, and stays."""
        if self.samples.sibling is None or self.samples.prediction_time is None:
            return self
        first = np.flatnonzero(self.samples.sibling == 0)
        return replace(self, samples=self.samples.take(first), targets=self.targets.take(first))

    def sharing(self, keep_order: bool = False) -> "SampleReader":
        """With a sample for each window, if the strategy is to share them."""
        if self.windows.strategy != "shared":
            return self
        shared = SharedLabels.of(self.samples, keep_order)
        return replace(self, samples=shared.windows(), shared=shared)

    def unshared(self) -> "SampleReader":
        """With a sample for each label, which shows what that label may see."""
        return replace(self, samples=self.shared.samples, shared=None) if self.shared else self

    @cached_property
    def planned_lengths(self) -> Array:
        """The most positions that each sample can take, prepended statics included."""
        prepended = self.windows.max_seq_len - self.samples.room
        return np.minimum(self.samples.length, self.samples.room) + prepended

    def read(self, step: Step) -> "MEDSBatch":
        from meds_lightning.events.batch import MEDSBatch  # Late: `prepare` needs no torch.

        planned, number = step.planned(self._plan)
        canvas = self._place(step, planned, number)
        arrays: dict[str, Any] = {}
        for fill in self.layout.fields:
            arrays |= fill(canvas)
        if planned.statics is not None:
            arrays |= planned.statics.of(number)
        if self.fillers:
            arrays["field_tensors"] = {
                name + suffix: array
                for name, fill in self.fillers.items()
                for suffix, array in fill(canvas).items()
            }
        return MEDSBatch.of(arrays)

    def spans(self, index: Array, epoch: int) -> tuple[Array, Spans]:
        """Each window's offset, and its span. If statics are prepended, theirs comes before it."""
        record = self.samples.record[index]
        offset, length = self.windows.cut(self.samples, index, self.seed, epoch)
        spans = Spans(self.records.shard[record], self.samples.start[index] + offset, length)
        if self.layout.static_inclusion_mode == "prepend":
            spans = self.layout.mode.statics(self.records, record).preceding(spans)
        return offset, spans

    def identify(self, chosen: Array) -> pl.DataFrame:
        """For these labels, or samples without any: `subject_id`, and the columns of the labels."""
        samples = self.unshared().samples
        frame = pl.DataFrame({"subject_id": self.records.subject_id[samples.record[chosen]]})
        if samples.prediction_time is not None:
            times = pl.Series(samples.prediction_time[chosen]).cast(TIME)
            frame = frame.with_columns(prediction_time=times)
        return frame.with_columns(self.targets.columns(chosen))

    def window_ends(self) -> pl.DataFrame:
        """`end_event_index` and, if windows are fixed, `window_last_observed` (null if empty)."""
        samples = self.samples
        frame = pl.DataFrame({"end_event_index": samples.end_event_index.astype(np.int64)})
        if not self.windows.is_fixed:
            return frame
        offset, length = self.windows.cut(samples, np.arange(len(samples)), seed=0, epoch=0)
        events = self.records.events(samples.record)
        last = self.layout.mode.event_at(self.store, events, samples.start + offset + length - 1)
        last = np.where(length > 0, last, events.start - 1)
        if self.windows.strategy == "step_through":
            frame = frame.with_columns(end_event_index=(last - events.start + 1).astype(np.int64))
        time = pl.Series(self.store.take(EVENT_TIME, events.shard, last)).cast(TIME)
        return frame.with_columns(window_last_observed=pl.when(pl.Series(length > 0)).then(time))

    def _plan(self, steps: Sequence[Step]) -> _Planned:
        """Cut and place the windows of several steps of one epoch, without reading the store."""
        index = np.concatenate([step.samples for step in steps])
        cuts = offsets([len(step.samples) for step in steps])
        record = self.samples.record[index]
        window_start, spans = self.spans(index, steps[0].epoch)
        if self.layout.mode.is_packed:
            edges, row_cuts = self._packed_rows(steps)
        else:
            edges = np.arange(len(index) + 1)
            row_cuts = cuts
        lengths, padding, statics = spans.length, self.layout.padding, None
        if self.layout.static_inclusion_mode == "prepend":  # Each sample has two spans.
            lengths = lengths[::2] + lengths[1::2]
            edges = 2 * edges
        elif self.layout.static_inclusion_mode == "include":
            statics = Statics(self.store, self.records.statics(record), cuts, padding.multiple)
        rows = RowPlan(self.store, spans, edges, row_cuts, padding)
        return _Planned(cuts.tolist(), record, window_start, lengths, rows, statics)

    def _packed_rows(self, steps: Sequence[Step]) -> tuple[Array, Array]:
        """The bounds of the rows among these steps' samples, and of the steps among the rows."""
        sizes = []
        for step in steps:
            bounds = step.row_bounds
            if bounds is None:  # A user's own DataLoader chose the samples.
                bounds = pack_in_order(self.planned_lengths[step.samples], self.windows.max_seq_len)
            sizes.append(bounds[1:] - bounds[:-1])
        return offsets(np.concatenate(sizes)), offsets([len(own) for own in sizes])

    def _place(self, step: Step, planned: _Planned, number: int) -> Canvas:
        mode = self.layout.mode
        rows = planned.rows.rows_of(number)
        own = slice(planned.cuts[number], planned.cuts[number + 1])
        return Canvas(
            mode=mode,
            records=self.records,
            samples=self.samples,
            labels=self._labelled(step.samples),
            step=step,
            record=planned.record[own],
            window_start=planned.window_start[own],
            lengths=planned.lengths[own],
            rows=rows,
            tokens=mode.tokens(rows),
        )

    def _labelled(self, index: Array) -> Labelled:
        if self.shared is None:
            return Labelled(self.samples, self.targets, index, None)
        return Labelled(self.shared.samples, self.targets, *self.shared.carried_by(index))
