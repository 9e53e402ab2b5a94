"""A small reference model for signals, to train at once and to copy from."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from meds_lightning.models.reference import ReferenceModel
from meds_lightning.signals.batch import SignalBatch


def correlations(components: Tensor) -> Tensor:
    """From [B, time, width], each pair's correlation over time: [B, width * (width - 1) / 2]."""
    components = functional.normalize(components - components.mean(1, keepdim=True), dim=1)
    width = components.shape[2]
    rows, columns = torch.triu_indices(width, width, 1, device=components.device)
    return (components.mT @ components)[:, rows, columns]


class SignalEncoder(ReferenceModel):
    """Learns a few components from which each time point can be restored. It needs no labels.

    A window's embedding is the correlations of those components. It logs the mean squared error
    as `loss`, under `train/`, `val/` and `test/`.

    Args:
        n_patches: The size of the last axis of `tokens`: `data.n_patches`.
        width: The number of components.
        dropout: The share of a time point's patches that training hides.
        learning_rate: The learning rate of AdamW.
    """

    def __init__(
        self, n_patches: int, width: int = 48, dropout: float = 0.3, learning_rate: float = 3e-3
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.encode = nn.Sequential(nn.Dropout(dropout), nn.Linear(n_patches, width))
        self.decode = nn.Linear(width, n_patches)

    def forward(self, batch: SignalBatch) -> Tensor:
        """[B, width * (width - 1) / 2] embeddings."""
        return correlations(self.encode(batch.tokens))

    def predict_step(
        self, batch: SignalBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        return {"embedding": self(batch).float()}

    def _losses(self, batch: SignalBatch) -> Tensor:
        """One for each sample that is no filler."""
        tokens = batch.tokens[~batch.is_filler]
        return (self.decode(self.encode(tokens)) - tokens).float().square().mean((1, 2))
