"""One vector for each label or window, from a trained model's hidden states."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.settings.arguments import one_of
from meds_lightning.trainer.holder import HoldingModule

Pool = Literal["mean", "last"]


class Embeddings(HoldingModule):
    """Predicts `embedding` for each label, or else each window. With nothing to see, it is zeros.

    Args:
        model: A trained model. Its `hidden_states(batch)` gives [rows, L, width]. If labels share
            windows, each state must depend only on the tokens up to its own.
        pool: The mean of the states that a label may see, or the last of them.
    """

    def __init__(self, model: Any, pool: Pool = "mean") -> None:
        super().__init__()
        if not callable(getattr(model, "hidden_states", None)):
            raise SettingError(
                f"{type(model).__name__} has no hidden_states(batch), which gives [rows, L, "
                "width]. Add that method, or use TimeToEventModel, NextCodeModel or CausalLM."
            )
        self.model = model
        self.pool = one_of("pool", pool, get_args(Pool))

    def forward(self, batch: MEDSBatch) -> Tensor:
        """float32 [labels, width]."""
        if not isinstance(batch, MEDSBatch):
            raise SettingError(
                f"Embeddings needs a MEDSBatch to tell what each label may see, and got a "
                f"{type(batch).__name__}. Leave batch_transform out, and reshape the batch in "
                "hidden_states."
            )
        hidden = self.model.hidden_states(batch)
        real = batch.mask if batch.event_mask is None else batch.event_mask
        if hidden.shape[:-1] != real.shape:
            raise SettingError(
                f"hidden_states gave {list(hidden.shape)} for a batch of {list(real.shape)}. "
                "Return a vector for each position, padding included."
            )
        if self.pool == "last":
            return batch.at_labels(hidden).float()

        # Each label sees a stretch of the real positions, in reading order.
        so_far = real.cumsum(1) if batch.position_ids is None else batch.position_ids + 1
        n_seen = batch.at_labels(so_far)
        stop = batch.at_labels(real.ravel().cumsum(0).view_as(real))
        ends = n_seen.cumsum(0)
        shift = (stop - ends).repeat_interleave(n_seen)
        seen = shift + torch.arange(len(shift), device=shift.device)
        return functional.embedding_bag(seen, hidden[real].float(), ends - n_seen, mode="mean")

    def predict_step(
        self, batch: MEDSBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        return {"embedding": self(batch)}
