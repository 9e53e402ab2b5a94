"""The input settings: those that change what a model sees of a sample, but not the fit."""

from collections.abc import Mapping
from typing import Any

from meds_lightning.settings.recipes import storable

DEFAULTS: Mapping[str, Any] = {
    "max_seq_len": 512,
    "max_history": None,
    "static_inclusion_mode": "include",
    "include_numeric_value": True,
    "include_time_delta": True,
    "fields": None,
    "window": None,
    "discount": 1.0,
}
"""Of all front ends, by name. Each has a default `window` of its own."""

_LAYOUT = ("batch_mode", "padding_side", "pad_to_multiple_of", "include_time", "batch_transform")


def input_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in DEFAULTS if name in arguments}


def recorded_inputs(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What a stamp keeps of a DataModule's arguments: the input settings, and the layout."""
    names = (*DEFAULTS, *_LAYOUT)
    recorded = {name: storable(arguments[name]) for name in names if name in arguments}
    strategy = arguments.get("eval_seq_sampling_strategy") or arguments.get("seq_sampling_strategy")
    if strategy == "shared":  # Under any other, a prediction is made from the latest window.
        recorded["seq_sampling_strategy"] = "shared"
    return recorded


def settle_inputs(
    arguments: Mapping[str, Any], inherited: Mapping[str, Any], **defaults: Any
) -> dict[str, Any]:
    """The arguments, with each input setting that is None as inherited, or else its default."""
    fallbacks = {**DEFAULTS, **defaults, **input_settings(inherited)}
    missing = [name for name, value in input_settings(arguments).items() if value is None]
    return {**arguments, **{name: fallbacks[name] for name in missing}}
