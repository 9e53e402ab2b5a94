"""A field of values on a regular grid of time, for recurrent and convolutional models."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from meds_lightning.arrays import Ints
from meds_lightning.errors import SettingError
from meds_lightning.events.fields.base import BuiltInField, FieldContext, FieldInfo, Filler
from meds_lightning.events.layout import Canvas
from meds_lightning.features.aggregates import combine
from meds_lightning.features.history import LONGEST, columns_by_id, read_history
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import stored_as

GridAggregate = Literal["last", "mean", "min", "max"]


@stored_as("meds_lightning.Grid", "step n_steps codes aggregate")
@dataclass(frozen=True)
class Grid(BuiltInField):
    """float32 [labels, n_steps, codes]: normalised values, and 0 in a step that has none.

    `_mask` is True where a step has a value. `_delta` is the days since an earlier step had one,
    or since the first step. It reads the visible history, whatever `max_seq_len` is.

    Args:
        step: A duration, such as 1h. For a prediction time t, the last step is (t - step, t].
        n_steps: How many steps the grid has, the oldest first.
        codes: A regular expression for the codes that get a column, among those that have timed
            values in training. By default all of those do.
        aggregate: What to make of several values in one step.
    """

    step: str
    n_steps: int
    codes: str | None = None
    aggregate: GridAggregate = "last"
    suffixes = ("", "_mask", "_delta")
    needs_labels = True

    def __post_init__(self) -> None:
        arguments.duration("step", self.step)
        arguments.whole("n_steps", self.n_steps, 1)
        arguments.optional(arguments.pattern, "codes", self.codes)
        arguments.one_of("aggregate", self.aggregate, get_args(GridAggregate))

    def filler(self, context: FieldContext) -> "GridFiller":
        context.require_values("Grid")
        codes = context.fit.table["code"]
        chosen = context.fit.timed_values & codes.str.contains(self.codes or "")
        if not chosen.any():
            raise SettingError(
                f"{self} has no column: no code that matches has a timed value in training. "
                "vocabulary.to_frame() lists the codes."
            )
        column_of = columns_by_id(np.flatnonzero(chosen.to_numpy()) + 1, len(codes) + 2)
        step = arguments.duration("step", self.step)
        reach = min(step * int(self.n_steps), context.max_history or LONGEST)
        names = codes.filter(chosen).to_list()
        return GridFiller(step, int(self.n_steps), reach, self.aggregate, names, column_of)


@dataclass(frozen=True)
class GridFiller(Filler):
    step: int
    n_steps: int
    reach: int
    """How far back it reads. Like `step`, it is in microseconds."""
    aggregate: GridAggregate
    codes: list[str]
    column_of: Ints

    @property
    def info(self) -> FieldInfo:
        return {"size": len(self.codes), "columns": self.codes}

    @property
    def bytes_per_label(self) -> int:
        """A value, a mask and a delta in each cell, and as much again while they are made."""
        return 18 * self.n_steps * len(self.codes)

    @property
    def lookback(self) -> int:
        return self.reach

    def describe_size(self, name: str) -> tuple[str, str]:
        size = f"The grid {name!r} has {self.n_steps:,} steps of {len(self.codes):,} codes"
        return size, "Lower batch_size or n_steps, or choose fewer codes."

    def __call__(self, canvas: Canvas) -> dict[str, Any]:
        samples = canvas.labels.samples.take(canvas.labels.chosen)
        store = canvas.rows.store
        past, time = samples.past(canvas.records)
        events = store.events_after(past, time - self.reach)
        rows = read_history(store, events, time, self.column_of)
        rows = rows.where(rows.has_value)

        shape = len(time), self.n_steps, len(self.codes)
        step = self.n_steps - 1 - rows.age // self.step
        cell = (rows.sample * self.n_steps + step) * len(self.codes) + rows.column
        values, mask = combine(self.aggregate, rows.value, cell, np.prod(shape).item())
        values = values.reshape(shape)
        mask = mask.reshape(shape)

        number = np.arange(self.n_steps, dtype=np.float32)[:, None]
        delta = np.zeros(shape, np.float32)
        delta[:, 1:] = number[1:] - np.maximum.accumulate(mask[:, :-1] * number[:-1], axis=1)
        delta *= self.step / arguments.DAY
        return {"": values.astype(np.float32, copy=False), "_mask": mask, "_delta": delta}
