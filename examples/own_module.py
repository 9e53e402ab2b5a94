"""Your own LightningModule, under a stock LightningCLI.

    meds-lightning synthesize cohort
    python examples/own_module.py fit --trainer.max_epochs 3 \
        --data.data_dir cohort --data.task_labels_dir cohort/labels/mortality
"""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torchmetrics.classification import BinaryAUROC

from meds_lightning import MEDSDataModule


class Mortality(LightningModule):
    """Averages an embedding of each code and its value, and predicts a boolean label."""

    def __init__(self, vocab_size: int | None = None, width: int = 32):
        super().__init__()
        self.save_hyperparameters()
        self.embed = None
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1))
        self.auroc = BinaryAUROC(validate_args=False)  # Its check fails on a batch of fillers.

    def configure_model(self):
        """The vocabulary is built from the data, so ask the DataModule. Checkpoints remember it."""
        if self.embed is None:
            self.hparams.vocab_size = self.hparams.vocab_size or self.trainer.datamodule.vocab_size
            self.embed = nn.Embedding(self.hparams.vocab_size, 2 * self.hparams.width)

    def forward(self, batch):
        code, slope = self.embed(batch.code).chunk(2, dim=-1)
        vectors = (code + slope * batch.numeric_value[..., None]) * batch.mask[..., None]
        # A history may be empty: its row is then all padding.
        mean = vectors.sum(1) / batch.mask.sum(1, keepdim=True).clamp(min=1)
        return self.head(mean)[:, 0]

    def training_step(self, batch):
        return nn.functional.binary_cross_entropy_with_logits(self(batch), batch.label.float())

    def validation_step(self, batch):
        counts = ~batch.is_filler  # A rank with no sample left gets a repeat.
        self.auroc.update(self(batch)[counts].sigmoid(), batch.label[counts])
        self.log("val/auroc", self.auroc, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(args=None):
    # With a fixed seed, a run that is resumed gets the batches that it would have got.
    return LightningCLI(Mortality, MEDSDataModule, seed_everything_default=0, args=args)


if __name__ == "__main__":
    main()
