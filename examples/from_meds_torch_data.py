"""A model that was written for meds-torch-data's batches. Only the DataModule is new.

    meds-lightning synthesize cohort
    python examples/from_meds_torch_data.py cohort cohort/labels/mortality

docs/from-meds-torch-data.md lists what differs between the two.
"""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torchmetrics.classification import BinaryAUROC

from meds_lightning import MEDSDataModule


class ExistingModel(LightningModule):
    """A GRU over measurements or events. It uses nothing that a `MEDSTorchBatch` lacks."""

    def __init__(self, vocab_size, width=32):
        super().__init__()
        self.code = nn.Embedding(vocab_size, width, padding_idx=0)
        self.value = nn.Embedding(vocab_size, width, padding_idx=0)
        self.gru = nn.GRU(width + 1, width, batch_first=True)
        self.head = nn.Linear(2 * width, 1)
        self.auroc = BinaryAUROC()

    def embed(self, code, value, has_value):
        return self.code(code) + self.value(code) * (value * has_value)[..., None]

    def forward(self, batch):
        vectors = self.embed(batch.code, batch.numeric_value, batch.numeric_value_mask)
        real = batch.code != batch.PAD_INDEX
        if batch.mode == "SEM":
            vectors, real = vectors.sum(2), batch.event_mask
        states, _ = self.gru(torch.cat([vectors, batch.time_delta_days.log1p()[..., None]], -1))
        history = (states * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)
        statics = torch.zeros_like(history)
        if batch.static_inclusion_mode == "include":
            statics = self.embed(
                batch.static_code, batch.static_numeric_value, batch.static_numeric_value_mask
            ).sum(1)
        return self.head(torch.cat([history, statics], -1))[:, 0]

    def training_step(self, batch):
        label = batch["boolean_value"].float()
        return nn.functional.binary_cross_entropy_with_logits(self(batch), label)

    def test_step(self, batch):
        self.auroc.update(self(batch).sigmoid(), batch.boolean_value)
        self.log("test/auroc", self.auroc, batch_size=batch.batch_size)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(args=None):
    parser = argparse.ArgumentParser(description="Train and test on a boolean task.")
    parser.add_argument("data_dir")
    parser.add_argument("task_labels_dir")
    parser.add_argument("--cache_dir")
    parser.add_argument("--batch_mode", choices=["SM", "SEM"], default="SM")
    parser.add_argument("--epochs", type=int, default=3)
    given = parser.parse_args(args)

    seed_everything(0)
    # This replaces MTD_preprocess, MEDSTorchDataConfig and Datamodule.
    data = MEDSDataModule(
        given.data_dir,
        cache_dir=given.cache_dir,
        task_labels_dir=given.task_labels_dir,
        max_seq_len=64,
        seq_sampling_strategy="to_end",
        batch_mode=given.batch_mode,
        unknown_codes="drop",  # As meds-torch-data does. The default keeps them, under one id.
    )
    model = ExistingModel(data.vocab_size)
    trainer = Trainer(max_epochs=given.epochs, limit_val_batches=0)
    trainer.fit(model, datamodule=data)
    return trainer.test(model, datamodule=data)[0]


if __name__ == "__main__":
    main()
