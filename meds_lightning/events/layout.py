"""The tensors that every batch of events may have. Each has a function that fills a whole step.

Those functions run in forked workers, so they must not call polars.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.events.modes import Mode
from meds_lightning.events.padding import PaddedCells, PaddedRows, Padding
from meds_lightning.events.samples import Records, Samples
from meds_lightning.labels.targets import Targets
from meds_lightning.loading.plan import Step
from meds_lightning.settings.arguments import flag, one_of, whole

StaticMode = Literal["include", "prepend", "omit"]
PaddingSide = Literal["right", "left"]


class Labelled(NamedTuple):
    """The labels of one step: one for each window, unless they share windows."""

    samples: Samples
    targets: Targets
    chosen: Array
    """Each label's entry in those two."""
    window: Array | None
    """If they share windows, each label's among those of the step."""


class Canvas(NamedTuple):
    """One step's windows, placed in the batch's rows: all that a field may look at."""

    mode: Mode
    records: Records
    samples: Samples
    labels: Labelled
    step: Step
    record: Array
    """Each window's entry in `records`. Its entry in `samples` is in `step.samples`."""
    window_start: Array
    lengths: Array
    """Each window's positions, with any prepended statics."""
    rows: PaddedRows
    """For arrays with an element at each position."""
    tokens: PaddedRows | PaddedCells
    """For arrays with an element for each measurement."""


def _codes(canvas: Canvas) -> dict[str, Any]:
    code, mask = canvas.tokens.codes()
    return {"code": code, "mask": mask, **canvas.mode.structure(canvas.rows, canvas.lengths)}


def _values(canvas: Canvas) -> dict[str, Any]:
    value, mask = canvas.tokens.values()
    return {"numeric_value": value, "numeric_value_mask": mask}


def _time_deltas(canvas: Canvas) -> dict[str, Any]:
    return {"time_delta_days": canvas.rows.read(canvas.mode.time_delta)}


def _times(canvas: Canvas) -> dict[str, Any]:
    return {"time": canvas.mode.times(canvas.rows)}


def _static_mask(canvas: Canvas) -> dict[str, Any]:
    is_static = np.tile([True, False], len(canvas.record))  # Each window has two spans.
    return {"static_mask": canvas.rows.fill(np.repeat(is_static, canvas.rows.spans.length))}


def _sample_facts(canvas: Canvas) -> dict[str, Any]:
    index = canvas.step.samples
    facts = {
        "subject_id": canvas.records.subject_id[canvas.record],
        "sample_index": index.astype(np.int64),
        "window_start": canvas.window_start.astype(np.int64),
        "n_subject_windows": np.ones(len(index), np.int64),
        "is_filler": np.full(len(index), canvas.step.is_filler),
    }
    if canvas.samples.n_subject_windows is not None:
        facts["n_subject_windows"] = canvas.samples.n_subject_windows[index]
    if canvas.samples.n_repeated is not None:
        facts["_n_repeated"] = canvas.samples.n_repeated[index]
    return facts


def _labels(canvas: Canvas) -> dict[str, Any]:
    samples, targets, chosen, window = canvas.labels
    if samples.prediction_time is None or samples.age_years is None:
        return {}
    found = {
        "prediction_time": samples.prediction_time[chosen],
        "age_years": samples.age_years[chosen],
    }
    found |= targets.arrays(chosen)
    if window is not None:
        found |= _label_cells(canvas, window)
    return found


def _label_cells(canvas: Canvas, window: Array) -> dict[str, Any]:
    """A window ends at its last label, so the others lie as far back as their histories end."""
    samples, _, chosen, _ = canvas.labels
    unseen = canvas.samples.length[canvas.step.samples[window]] - samples.length[chosen]
    n_seen = canvas.lengths[window] - unseen
    spans_each = len(canvas.rows.spans.length) // len(canvas.lengths)
    row, column = (each[window * spans_each] for each in canvas.rows.corners())
    return {
        "label_index": chosen,
        "label_window": window,
        "label_row": row,
        "label_position": np.where(n_seen > 0, column + n_seen - 1, -1),
    }


@dataclass(frozen=True)
class BatchLayout:
    """The settings that shape a batch."""

    mode: Mode
    static_inclusion_mode: StaticMode
    padding_side: PaddingSide
    pad_to_multiple_of: int
    include_numeric_value: bool
    include_time_delta: bool
    include_time: bool

    def __post_init__(self) -> None:
        one_of("static_inclusion_mode", self.static_inclusion_mode, get_args(StaticMode))
        one_of("padding_side", self.padding_side, get_args(PaddingSide))
        whole("pad_to_multiple_of", self.pad_to_multiple_of, 1)
        for name in ("include_numeric_value", "include_time_delta", "include_time"):
            flag(name, getattr(self, name))

    @property
    def padding(self) -> Padding:
        return Padding(self.padding_side == "left", self.pad_to_multiple_of)

    @cached_property
    def fields(self) -> list[Callable[[Canvas], dict[str, Any]]]:
        """Those that are on. One that is off costs nothing."""
        optional = {
            _values: self.include_numeric_value,
            _time_deltas: self.include_time_delta,
            _times: self.include_time,
            _static_mask: self.static_inclusion_mode == "prepend",
        }
        return [_codes, _sample_facts, _labels, *(f for f, is_on in optional.items() if is_on)]


# The names that a task or a field may not take. A later addition gives way to users' names.
RESERVED = frozenset(
    """
    code mask subject_id sample_index window_start n_subject_windows is_filler
    numeric_value numeric_value_mask time_delta_days time event_mask
    static_code static_numeric_value static_numeric_value_mask static_mask
    prediction_time age_years boolean_value integer_value float_value categorical_value
    position_ids cu_seqlens max_seqlen label_index label_window label_row label_position
    label has_labels batch_size mode static_inclusion_mode
    max_events_per_subject max_measurements_per_event max_measurements_per_subject
    max_static_measurements_per_subject
    """.split()  # noqa: SIM905
)
