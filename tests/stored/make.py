"""Writes the stored fit and checkpoint of a new format version: `python -m tests.stored.make v2`.

Never write a version again. Its files stand for those that users have kept.
"""

import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch import LightningModule, Trainer

from meds_lightning import (
    AgeTokens,
    ClipOutliers,
    FilterRareCodes,
    QuantileBins,
    TimeGapTokens,
    TimelineTokens,
)
from tests.cohorts import Cohort, labels, rows

FOLDER = Path(__file__).parent.absolute()
COHORT = Cohort(
    rows(
        *((1, -10_000, "MEDS_BIRTH"), (1, 0, "HR", 60), (1, 0.5, "HR", 70), (1, 3, "RARE")),
        *((2, -20_000, "MEDS_BIRTH"), (2, 0, "HR", 80), (2, 2, "HR", 200)),
        *((3, -20_000, "MEDS_BIRTH"), (3, 0, "HR", 10), (3, 0.25, "HR", 75), (3, 9, "RARE")),
    ),
    {1: "train", 2: "train", 3: "held_out"},
    labels((1, 5, "short"), (2, 5, "long"), (3, 9, "short"), kind="categorical_value"),
)
TRANSFORMS = [
    FilterRareCodes(min_subjects=2),
    ClipOutliers(0, 0.75),
    QuantileBins(2),
    TimeGapTokens(["1d"]),
    AgeTokens(50, 50),
    TimelineTokens(),
]


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight * batch.code.sum()

    def predict_step(self, batch):
        return batch.label

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**settings):
    return Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **settings)


def make(name):
    folder = FOLDER / name
    folder.mkdir()
    with TemporaryDirectory() as scratch, chdir(scratch):  # Checkpoints hold the data's path.
        cohort = COHORT.write(Path("meds"))
        cohort.data(normalization="robust").save_fit(folder / "values.fit")
        data, fitting = cohort.data(True, transforms=TRANSFORMS, batch_size=1), trainer(max_steps=1)
        data.save_fit(folder / "tokens.fit")
        fitting.fit(Model(), data)
        fitting.save_checkpoint(folder / "tokens.ckpt")


if __name__ == "__main__":
    make(sys.argv[1])
