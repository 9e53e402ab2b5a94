"""Masked-token pretraining, with a field of one's own that says which tokens are hidden.

    python examples/masked_tokens.py DATA_DIR

The field draws from `window.rng`, so the masks are new in each training epoch, and the same in
every evaluation, at any batch size.
"""

import argparse
from dataclasses import dataclass, replace

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torchmetrics import MeanMetric

from meds_lightning import Field, MEDSDataModule


@dataclass(frozen=True)
class Hidden(Field):
    share: float = 0.15
    per = "token"

    def compute(self, window):
        return window.rng.random(window.stop - window.start) < self.share


def hide(batch, mask_id):
    """A value, or even whether there is one, would give its code away."""
    hidden = batch["hidden"]
    return replace(
        batch,
        code=batch.code.masked_fill(hidden, mask_id),
        numeric_value=batch.numeric_value.masked_fill(hidden, 0),
        numeric_value_mask=batch.numeric_value_mask & ~hidden,
    )


class MaskedModel(LightningModule):
    def __init__(self, vocab_size: int, max_seq_len: int, width: int = 32):
        super().__init__()
        self.mask_id = vocab_size
        self.code = nn.Embedding(vocab_size + 1, width)
        self.position = nn.Embedding(max_seq_len, width)
        self.value = nn.Linear(2, width)
        self.encoder = nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True)
        self.head = nn.Linear(width, vocab_size)
        self.val_loss = MeanMetric()

    def forward(self, batch):
        """The logits of the hidden tokens."""
        shown = hide(batch, self.mask_id)
        value = torch.stack([shown.numeric_value.asinh(), shown.numeric_value_mask], dim=-1)
        tokens = self.code(shown.code) + self.position(shown.positions()) + self.value(value)
        is_padding = ~batch.mask & batch.mask.any(1, keepdim=True)  # An empty row would give NaN.
        return self.head(self.encoder(tokens, src_key_padding_mask=is_padding)[batch["hidden"]])

    def losses(self, batch):
        hidden = batch["hidden"]
        losses = nn.functional.cross_entropy(self(batch), batch.code[hidden], reduction="none")
        return losses[~batch.is_filler[hidden.nonzero()[:, 0]]]

    def training_step(self, batch, batch_idx):
        losses = self.losses(batch)
        return losses.sum() / max(len(losses), 1)

    def validation_step(self, batch, batch_idx):
        self.val_loss.update(self.losses(batch))
        self.log("val/loss", self.val_loss, batch_size=1, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


def main(args=None):
    parser = argparse.ArgumentParser(description="Masked-token pretraining.")
    parser.add_argument("data_dir")
    parser.add_argument("--cache_dir")
    given = parser.parse_args(args)
    data = MEDSDataModule(**vars(given), fields={"hidden": Hidden()}, max_seq_len=128)
    model = MaskedModel(data.vocab_size, max_seq_len=128)
    Trainer(max_epochs=3, devices=1, logger=False, enable_checkpointing=False).fit(model, data)
    return model


if __name__ == "__main__":
    main()
