"""A generated token has no value, so a model that reads values cannot be asked what follows one."""

from dataclasses import replace

import torch

from meds_lightning.errors import SettingError
from meds_lightning.generation.predictor import Model
from meds_lightning.generation.prompts import Prompts


def check_reads_no_values(model: Model, prompts: Prompts, name: str) -> None:
    """Refuse a model whose logits change with the values, if the data has any that are unbinned."""
    if not prompts.has_values:
        return
    batch = prompts.longest()
    is_timed = batch.mask if batch.static_mask is None else batch.mask & ~batch.static_mask

    def logits(has_value: torch.Tensor) -> torch.Tensor:
        valued = replace(batch, numeric_value=has_value.float(), numeric_value_mask=has_value)
        return model.next_logits(model.cast(valued.to(model.device)))

    without, again = logits(torch.zeros_like(is_timed)), logits(torch.zeros_like(is_timed))
    is_repeatable = isinstance(without, torch.Tensor) and without.equal(again)
    if is_repeatable and not without.equal(logits(is_timed)):
        raise SettingError(
            f"{name} reads numeric values, and no generated token has one, so each future would be "
            "unlike all that it was trained on. Train it with QuantileBins among the transforms, "
            "which makes tokens of the values, or with include_numeric_value=False."
        )
