"""What a model gets."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from meds_lightning.errors import SettingError
from meds_lightning.events.fields.next_occurrence import DAYS_PER_MICROSECOND
from meds_lightning.events.layout import StaticMode
from meds_lightning.events.modes import BatchMode
from meds_lightning.loading.batch import TensorBatch, keeps_precision


@keeps_precision("float_value", "age_years", "task_tensors", "field_tensors")
@dataclass(repr=False, eq=False)
class MEDSBatch(TensorBatch):
    """B samples of L measurements or, in `SEM`, of E events of M measurements, with S statics.

    When packed, the [B, L] fields have a row for several windows, and the [B] and [B, S] fields an
    entry for each window, in reading order. Padding is 0 and False. A field that the settings turn
    off is None. Times are microseconds since 1970.
    """

    PAD_INDEX: ClassVar[int] = 0

    code: Tensor
    """int64, [B, L] or [B, E, M]."""
    mask: Tensor
    """bool, like `code`: True on real measurements."""
    subject_id: Tensor
    """int64 [B]."""
    sample_index: Tensor
    """int64 [B]: the sample's number in its dataset."""
    window_start: Tensor
    """int64 [B]: the window's offset in the visible history."""
    n_subject_windows: Tensor
    """int64 [B]: 1, except under `step_through` or `draws`."""
    is_filler: Tensor
    """bool [B]: a repeat, there only so that this rank has a batch."""
    numeric_value: Tensor | None = None
    """float32, like `code`."""
    numeric_value_mask: Tensor | None = None
    """bool, like `code`: True where a measurement has a value."""
    time_delta_days: Tensor | None = None
    """float32, [B, L] or [B, E]: since the previous event. It sits on an event's first position."""
    time: Tensor | None = None
    """int64, [B, L] or [B, E]. 0 on statics."""
    event_mask: Tensor | None = None
    """bool [B, E]."""
    static_code: Tensor | None = None
    """int64 [B, S], padded on the right."""
    static_numeric_value: Tensor | None = None
    """float32 [B, S]."""
    static_numeric_value_mask: Tensor | None = None
    """bool [B, S]: True where a static has a value."""
    static_mask: Tensor | None = None
    """bool, [B, L] or [B, E]: True on prepended statics."""
    prediction_time: Tensor | None = None
    """int64 [B]."""
    age_years: Tensor | None = None
    """float32 [B]: at the prediction time, or -1 with no birth by then."""
    boolean_value: Tensor | None = None
    """bool [B]: the label of a boolean task."""
    integer_value: Tensor | None = None
    """int64 [B]: the label of an integer task."""
    float_value: Tensor | None = None
    """float32 [B]: the label of a float task."""
    categorical_value: Tensor | None = None
    """int64 [B]: the class's index, or -100 for a class that training never had."""
    position_ids: Tensor | None = None
    """int64 [B, L], when packed: each token's place in its window, from 0."""
    cu_seqlens: Tensor | None = None
    """int32 [windows + 1]: where each window starts in `code[mask]`, then where the last ends."""
    max_seqlen: int | None = None
    """The length of the longest window."""
    label_index: Tensor | None = None
    """int64 [K], if K labels share the windows: the label's row in `labels_df`.

    The labels' own fields, `prediction_time` and `age_years` then have K entries too.
    """
    label_window: Tensor | None = None
    """int64 [K]: the entry of the label's window in the [B] fields."""
    label_row: Tensor | None = None
    """int64 [K]: the row of `code` that holds the label's window."""
    label_position: Tensor | None = None
    """int64 [K]: in that row, the last token that the label may see, or -1 if there is none."""
    task_tensors: dict[str, Tensor] = field(default_factory=dict)
    """What `tasks` adds. Read each as `batch[name]`."""
    field_tensors: dict[str, Tensor] = field(default_factory=dict)
    """What `fields` adds. Read each as `batch[name]`."""
    _n_repeated: Tensor | None = None
    """int64 [B], under `step_through`: the timed positions that the previous window also had."""

    @property
    def label(self) -> Tensor | None:
        """Whichever is set of the boolean, integer, float and categorical value."""
        values = self.boolean_value, self.integer_value, self.float_value, self.categorical_value
        return next((value for value in values if value is not None), None)

    @property
    def has_labels(self) -> bool:
        return self.label is not None

    @property
    def batch_size(self) -> int:
        """The number of rows."""
        return self.code.shape[0]

    @property
    def mode(self) -> BatchMode:
        if self.position_ids is not None:
            return "packed"
        return "SM" if self.event_mask is None else "SEM"

    # The next five are for models that were written for meds-torch-data.

    @property
    def static_inclusion_mode(self) -> StaticMode:
        if self.static_code is not None:
            return "include"
        return "omit" if self.static_mask is None else "prepend"

    @property
    def max_events_per_subject(self) -> int | None:
        return self.code.shape[1] if self.mode == "SEM" else None

    @property
    def max_measurements_per_event(self) -> int | None:
        return self.code.shape[2] if self.mode == "SEM" else None

    @property
    def max_measurements_per_subject(self) -> int | None:
        return None if self.mode == "SEM" else self.code.shape[1]

    @property
    def max_static_measurements_per_subject(self) -> int | None:
        return None if self.static_code is None else self.static_code.shape[1]

    def positions(self) -> Tensor:
        """int64 [B, L]: the place of each token in its window, and 0 on padding."""
        if self.mode == "SEM":
            raise SettingError("A SEM batch has no row of tokens: use batch_mode 'SM' or 'packed'.")
        packed = self.position_ids
        return (self.mask.cumsum(1) - 1) * self.mask if packed is None else packed

    def target_mask(self) -> Tensor:
        """bool [B, L]: True on the tokens that a next-token loss should score.

        They are real, not static, not first in their window, not in a filler and, under
        `step_through`, not in the subject's previous window.
        """
        position = self.positions()
        window = self.token_windows()
        scored = (position > 0) & ~self.is_filler[window]
        if self.static_mask is not None:
            scored &= ~self.static_mask
        if self._n_repeated is not None:
            first_new = self._n_repeated
            if self.static_mask is not None:
                first_new = first_new.index_add(0, window.ravel(), self.static_mask.ravel().long())
            scored &= position >= first_new[window]
        return scored

    def at_labels(self, hidden: Tensor) -> Tensor:
        """A model's [B, L, ...] output at the last token that each label may see: [labels, ...].

        A label that sees no token gets zeros. Unless labels share windows, each sees its whole
        window.
        """
        real = self.mask if self.event_mask is None else self.event_mask
        if self.label_row is not None and self.label_position is not None:
            cell = self.label_row * real.shape[1] + self.label_position
            sees_nothing = self.label_position < 0
        else:
            lengths = real.sum(1) if self.cu_seqlens is None else self.cu_seqlens.diff()
            cell = torch.searchsorted(real.ravel().cumsum(0), lengths.cumsum(0))
            sees_nothing = lengths == 0
        found = hidden.flatten(0, 1)[cell]
        return found.masked_fill(sees_nothing.view(-1, *[1] * (found.ndim - 1)), 0)

    def next_occurrences(self, name: str) -> Tensor:
        """float32 [P, K], for a `NextOccurrence`: the days from each point to each target.

        That is to the first strictly later row with the target's id, or inf if none is known.
        """
        if f"{name}_runs" not in self.field_tensors:
            raise SettingError(
                f"The batch has no NextOccurrence called {name!r}. Give the data "
                f"fields={{{name!r}: NextOccurrence()}}, which fitted_from does not bring."
            )
        target, first, end = self[f"{name}_runs"].long().unbind(1)
        run_time, point_time = self[f"{name}_run_time"], self[f"{name}_point_time"]
        # A run's time is added at its first point and taken off at its end, in exact integers.
        time = run_time.new_zeros(len(point_time) + 1, len(self[f"{name}_ids"]))
        time[first, target] = run_time
        time[end, target] -= run_time
        days = time.cumsum_(0)[:-1].sub_(point_time[:, None]).float()
        return days.masked_fill_(days <= 0, torch.inf).mul_(DAYS_PER_MICROSECOND)

    def token_windows(self) -> Tensor:
        """int64 [B, L]: each real token's entry in the fields that have one for each window."""
        if self.cu_seqlens is None:
            row = torch.arange(len(self.code), device=self.code.device)
            return row[:, None].expand_as(self.code)
        number = self.mask.ravel().cumsum(0) - 1
        window = torch.searchsorted(self.cu_seqlens[1:-1].long(), number, right=True)
        return window.view_as(self.code)

    def causal_mask(self) -> Tensor:
        """bool [B, 1, L, L], or over events: True where a query may attend to a key.

        That is a real position of its own window, up to itself. Padding attends to itself alone,
        since a row with no True makes attention NaN.
        """
        real = self.mask if self.event_mask is None else self.event_mask
        window = real.long()
        if self.position_ids is not None:
            window = (real & (self.position_ids == 0)).cumsum(1)
        position = torch.arange(real.shape[1], device=real.device)
        window = torch.where(real, window, -1 - position)
        same = window[:, :, None] == window[:, None, :]
        return (same & (position[:, None] >= position))[:, None]
