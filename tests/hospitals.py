"""Made-up sites that all three front ends can serve, and a user's own model for any of them."""

from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch
import numpy as np
import polars as pl
import torch

from meds_lightning import MEDSDataModule
from meds_lightning.signals import SignalDataModule
from meds_lightning.trajectories import Action, Feature, TrajectoryDataModule
from tests.cohorts import Cohort, rows, write
from tests.signals import studies

N_SUBJECTS = 40
FRONT_ENDS = ("events", "trajectories", "signals")
SPLITS = ("train", "train", "train", "tuning", "held_out")


@dataclass(frozen=True)
class Site:
    """One front end's view of a site. Unless `fitted`, every fold of it has the same fit."""

    kind: str
    root: Path
    fitted: bool = True

    @property
    def window(self):
        """The name of the input setting for the length of a sample."""
        return "max_seq_len" if self.kind == "events" else "window"

    def data(self, **settings):
        settings = {"batch_size": 8} | settings
        if self.kind == "signals":
            return SignalDataModule(self.root / "runs", pattern=studies.PATTERN, **settings)
        source = self.root / ("meds" if self.fitted else "codes")
        if self.kind == "events":
            return MEDSDataModule(source, **settings)
        columns = {
            "features": {"temperature": "^TEMP" if self.fitted else Feature("^TEMP", "count")},
            "actions": {"doses": Action("^DRUG", aggregate="count")},
        }
        return TrajectoryDataModule(source, **columns, normalize=self.fitted, **settings)


def write_site(root, seed, fahrenheit=False, lacks=None, n_channels=6):
    """Every site numbers its patients alike. `codes` is its MEDS data without the values."""
    rng, entries = np.random.default_rng(seed), []
    for subject in range(N_SUBJECTS):
        start = float(rng.integers(0, 1000)) + 0.3
        entries += [(subject, start - int(rng.integers(8_000, 30_000)), "MEDS_BIRTH")]
        entries += [(subject, start, "HOSPITAL_ADMISSION"), (subject, start + 0.01, "DRUG")]
        for step in range(int(rng.integers(3, 9))):
            celsius = rng.normal(37, 0.6)
            value = celsius * 1.8 + 32 if fahrenheit else celsius
            entries.append((subject, start + 0.1 + step / 10, "TEMP", value))
        entries += [(subject, start + 1, "ECG"), (subject, start + 1.1, "HOSPITAL_DISCHARGE")]
    entries += [(subject, 2_000.5, "MEDS_DEATH") for subject in range(N_SUBJECTS)]
    records = rows(*(entry for entry in entries if entry[2] != lacks))
    splits = {subject: SPLITS[subject % 5] for subject in range(N_SUBJECTS)}
    Cohort(records, splits).write(root / "meds")
    Cohort(records.with_columns(numeric_value=pl.lit(None, pl.Float32)), splits).write(
        root / "codes"
    )

    for subject in range(15):
        folder = root / "runs" / f"sub-{subject:02}"
        folder.mkdir(parents=True)
        np.save(folder / "run-a.npy", rng.normal(size=(70, n_channels)))
    names = {"subject_id": [f"{n:02}" for n in range(15)], "split": list(SPLITS) * 3}
    write(pl.DataFrame(names), root / "runs" / "subject_splits.parquet")
    return root


class OwnModel(lightning.pytorch.LightningModule):
    """It takes any batch. Like many users' classes, it replaces the checkpoint's hooks."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return self.embed(batch.sample_index[:, None].float()).square().mean()

    def validation_step(self, batch, batch_idx):
        pass

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return batch.sample_index

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = 1

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["mine"] == 1
