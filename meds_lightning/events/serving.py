"""The arguments that say what a sample shows and how it is laid out, as small frozen objects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meds_lightning.errors import SettingError
from meds_lightning.events.fields.base import Field, FieldUse, checked_fields
from meds_lightning.events.layout import BatchLayout
from meds_lightning.events.modes import MODES
from meds_lightning.events.selection import Selection
from meds_lightning.events.windows import EventWindows
from meds_lightning.loading.inputs import input_settings
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import DECLARED


@dataclass(frozen=True)
class Serving:
    fields: dict[str, Field]
    layout: BatchLayout
    train_windows: EventWindows
    eval_windows: EventWindows
    selection: Selection
    group_by_length: bool

    @classmethod
    def checked(cls, given: Mapping[str, Any], labelled: bool) -> "Serving":
        """From the arguments of `MEDSDataModule`, with a value for each input setting."""
        layout = BatchLayout(
            MODES[arguments.one_of("batch_mode", given["batch_mode"], MODES)],
            given["static_inclusion_mode"],
            given["padding_side"],
            given["pad_to_multiple_of"],
            given["include_numeric_value"],
            given["include_time_delta"],
            given["include_time"],
        )
        train_windows, eval_windows = EventWindows.pair(
            given["max_seq_len"],
            given["seq_sampling_strategy"],
            given["eval_seq_sampling_strategy"],
            given["step_through_stride"],
            given["step_through_overlap"],
            labelled,
        )
        selection = Selection(
            train_windows.max_seq_len,
            layout.mode,
            prepends_statics=layout.static_inclusion_mode == "prepend",
            max_history=_reach(given["max_history"]),
            min_seq_len=arguments.whole("min_seq_len", given["min_seq_len"]),
            train_fraction=arguments.share("train_fraction", given["train_fraction"], True),
            subset_seed=arguments.whole("subset_seed", given["subset_seed"]),
            shots=arguments.optional(arguments.whole, "shots", given["shots"], 1),
        )
        fields = checked_fields(given["fields"])
        group_by_length = arguments.flag("group_by_length", given["group_by_length"])
        serving = cls(fields, layout, train_windows, eval_windows, selection, group_by_length)
        serving._refuse_combinations(given["max_history"], labelled)
        return serving

    def _refuse_combinations(self, max_history: object, labelled: bool) -> None:
        is_shared = "shared" in (self.train_windows.strategy, self.eval_windows.strategy)
        if is_shared:
            self._check_sharing(max_history)
        if self.selection.max_history and not labelled:
            raise SettingError(
                f"max_history={max_history!r} counts back from a prediction time, so it needs "
                "task_labels_dir or tasks. Give labels, or leave it out."
            )
        if self.selection.shots and not labelled:
            raise SettingError(
                f"shots={self.selection.shots} counts the samples of each class, so it needs "
                "task_labels_dir or tasks. Give labels, or use train_fraction."
            )
        for name, field in self.fields.items():
            field.check(name, FieldUse(labelled, self.layout.mode.is_nested, is_shared))
        if self.group_by_length and self.layout.mode.is_packed:
            raise SettingError(
                "group_by_length=True does not go with batch_mode='packed', whose rows are full "
                "already. Choose one of them."
            )

    def _check_sharing(self, max_history: object) -> None:
        if self.selection.max_history:
            raise SettingError(
                f"max_history={max_history!r} does not go with 'shared' windows: a window starts "
                "at one place for all of its labels. Use 'to_end', or max_history='all'."
            )
        if self.layout.mode.is_nested:
            raise SettingError(
                "batch_mode='SEM' does not go with 'shared' windows. Use 'SM' or 'packed'."
            )
        if self.layout.padding_side == "left":
            raise SettingError(
                "padding_side='left' does not go with 'shared' windows: a label's column would "
                "tell how long the record goes on after it. Use padding_side='right'."
            )


def applicable_inputs(labelled: bool, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A stamp's input settings, less those that need labels if there are none."""
    applicable = input_settings(inputs)
    if labelled:
        return applicable
    applicable.pop("max_history", None)
    if applicable.get("fields"):
        fields = applicable["fields"].items()
        applicable["fields"] = {
            name: recipe for name, recipe in fields if not _needs_labels(recipe)
        }
    return applicable


def comparable_inputs(labelled: bool, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """As `applicable_inputs`, with one spelling for each value."""
    comparable = applicable_inputs(labelled, inputs)
    if "max_history" in comparable:
        comparable["max_history"] = _reach(comparable["max_history"])
    if "fields" in comparable:
        comparable["fields"] = comparable["fields"] or {}
    return comparable


def _reach(max_history: object) -> int | None:
    return None if max_history in (None, "all") else arguments.duration("max_history", max_history)


def _needs_labels(recipe: Mapping[str, Any]) -> bool:
    """For a field in its stored form."""
    return DECLARED.get(recipe["class_path"], Field).needs_labels
