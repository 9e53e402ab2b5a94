"""Whole runs of all three front ends, on made-up data, as release 0.1.0 wrote them into `v1/`.

Each run leaves what a user would keep: its source, cache, `config.yaml`, fit, and a checkpoint and
a loader's state from mid-epoch. Beside them go the batches that it served and its predictions.
Never write a version again. Its files stand for those that users have kept.
"""

import json
import shutil
import sys
from contextlib import chdir
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import torch
import yaml
from lightning.pytorch import Callback
from safetensors.torch import save_file

from meds_lightning import MEDSCLI, FilterRareCodes, MEDSDataModule, MEDSPredictionWriter
from meds_lightning.signals import SignalDataModule
from meds_lightning.trajectories import TrajectoryDataModule
from tests.cohorts import Cohort, random_cohort, write
from tests.signals import studies
from tests.trainer.probes import QUIET, trainer
from tests.trajectories import stays

FOLDER = Path(__file__).parent.absolute()
N_EPOCHS, SAVED_AT = 2, 2


@dataclass(frozen=True)
class OwnFilter(FilterRareCodes):
    """A user's subclass of one of ours, with a field and a version of its own."""

    version = 3
    note: str = "mine"


def named(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


RUNS = {
    "tokens": (
        named("MEDSClassifier", width=2, dropout=0.0),
        named(
            "MEDSDataModule",
            data_dir="sources/events",
            task_labels_dir="sources/classes.parquet",
            split=named("PatientSplit", ratios=[0.6, 0.2, 0.2], seed=3),
            transforms=[
                named("FilterRareCodes", min_subjects=2),
                named("ClipOutliers", upper=0.9),
                named("QuantileBins", n_bins=3),
                named("TimeGapTokens", edges=["1d", "1mo"]),
                named("AgeTokens", years=50),
                named("TimelineTokens"),
            ],
            max_history="3y",
            max_seq_len=10,
            group_by_length=True,
        ),
    ),
    "packed": (
        named("NextCodeModel", width=4, n_layers=1),
        named(
            "MEDSDataModule",
            data_dir="sources/events",
            split=named("KFoldSplit", n_folds=4, fold=1),
            transforms=[named("tests.stored.runs.OwnFilter", min_count=2)],
            normalization="robust",
            unknown_codes="drop",
            batch_mode="packed",
            static_inclusion_mode="prepend",
            include_time=True,
            max_seq_len=16,
            batch_size=2,
        ),
    ),
    "nested": (
        named("MEDSClassifier", width=2, dropout=0.0),
        named(
            "MEDSDataModule",
            data_dir="sources/events",
            task_labels_dir="sources/events/labels",
            split=named("TemporalSplit", tuning_from="2021-09-01", held_out_from="2022-01-01"),
            batch_mode="SEM",
            padding_side="left",
            max_seq_len=3,
            batch_size=3,
        ),
    ),
    "transfer": (
        named("NextCodeModel", width=4, n_layers=1),
        named(
            "MEDSDataModule",
            data_dir="sources/events",
            split=named("PredefinedSplit", path="sources/splits.csv"),
            fitted_from="tokens/saved.fit",
            seq_sampling_strategy="balanced_random",
            eval_seq_sampling_strategy="step_through",
            step_through_overlap=1,
            max_seq_len=24,
        ),
    ),
    "trajectories": (
        named("BehaviorCloning", width=2),
        named(
            "TrajectoryDataModule",
            data_dir="sources/stays",
            features={
                "sofa": "^HR",
                "fluid": {"codes": "^FLUID", "aggregate": "max", "mask": True, "lookback": "2h"},
                "ill": named("meds_lightning.trajectories.Indicator", codes="^DIAGNOSIS"),
                "age": named("meds_lightning.trajectories.Age"),
            },
            actions={
                "fluid": {"codes": "^FLUID", "bins": 3},
                "drug": named("meds_lightning.trajectories.Infusion", codes="//A$", bins=[0, 40]),
            },
            reward=named(
                "CompositeReward",
                components=[["MortalityReward", 1], ["ReadmissionReward", 2], ["SofaReward", 0.5]],
            ),
            normalize=True,
            window=4,
            discount=0.9,
        ),
    ),
    "signals": (
        named("SignalEncoder", width=2, dropout=0.0),
        named(
            "SignalDataModule",
            data_dir="sources/recordings",
            pattern=studies.PATTERN,
            patches=[0, 1, 1, 2, 0, 2],
            split=named("PatientSplit", ratios=[0.4, 0.3, 0.3]),
            window=4,
            batch_size=3,
        ),
    ),
    "surfaces": (
        named("SignalEncoder", width=2, dropout=0.0),
        named(
            "SignalDataModule",
            data_dir="sources/surfaces",
            pattern="{subject}.dtseries.nii",
            patches=named(
                "meds_lightning.signals.MeshPatches", mesh_pattern="{hemi}.gii", n_patches=4
            ),
            split=named("PatientSplit", ratios=[0.4, 0.3, 0.3]),
            window=2,
            batch_size=2,
        ),
    ),
}
_MODEL, _DATA = RUNS["trajectories"]
# Its stays are such that the first release ended every episode where today's rules do.
RUNS["regular_stays"] = (
    _MODEL,
    named(_DATA["class_path"], **_DATA["init_args"] | {"data_dir": "sources/regular_stays"}),
)
CLASSES = {cls.__name__: cls for cls in (MEDSDataModule, TrajectoryDataModule, SignalDataModule)}


class SaveMidEpoch(Callback):
    def __init__(self, path: str):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == SAVED_AT:
            trainer.save_checkpoint(self.path, weights_only=False)


def flattened(batches):
    """Every tensor of the batches, under its batch's number and its name."""
    return {
        f"{number}/{name}": torch.as_tensor(value).clone()
        for number, batch in enumerate(batches)
        for name, value in batch.items()
    }


def all_batches(data):
    """Those of each training epoch, and then those of validation."""
    loader = data.train_dataloader()
    return [*(batch for _ in range(N_EPOCHS) for batch in loader), *data.val_dataloader()]


def predict(model, data, ckpt_path, output_path):
    trainer(callbacks=MEDSPredictionWriter(output_path)).predict(model, data, ckpt_path=ckpt_path)


def write_sources(root):
    cohort = random_cohort(seed=1, n_subjects=20).write(root / "events", n_shards=2)
    classes = pl.Series("categorical_value", ["low", "high", "mid"] * 14)[:40]
    write(cohort.labels[:, :2].with_columns(classes), root / "classes.parquet")
    splits = {"subject_id": list(cohort.splits), "split": list(cohort.splits.values())[::-1]}
    pl.DataFrame(splits).write_csv(root / "splits.csv")

    rng = np.random.default_rng(0)
    records = pl.concat(stays.record(subject, *stays.random_entries(rng)) for subject in range(7))
    names = dict.fromkeys(range(5), "train") | {5: "tuning", 6: "held_out"}
    Cohort(records, names).write(root / "stays", n_shards=2)
    records = pl.concat(stays.record(subject, *stays.regular_entries(rng)) for subject in range(7))
    Cohort(records, names).write(root / "regular_stays", n_shards=2)

    studies.write_study(root / "recordings", subjects=("01", "02", "03"))
    (root / "surfaces").mkdir()
    cortex = {"CortexLeft": np.arange(10), "CortexRight": np.arange(2, 12)}
    for side in "LR":
        studies.write_surface(root / "surfaces" / f"{side}.gii", studies.sphere(12))
    for seed, subject in enumerate("abc"):
        values = studies.recording(12, 20, seed)
        studies.write_cifti(root / "surfaces" / f"{subject}.dtseries.nii", values, cortex, 12)


def write_run(name, model, data):
    folder = Path(name)
    folder.mkdir()
    defaults = {"cache_dir": f"{name}/cache", "batch_size": 4}
    saver = named("tests.stored.runs.SaveMidEpoch", path=f"{name}/saved.ckpt")
    config = {
        "seed_everything": 5,
        "model": model,
        "data": data | {"init_args": defaults | data["init_args"]},
        "trainer": QUIET | {"max_epochs": N_EPOCHS, "callbacks": [saver], "default_root_dir": name},
    }
    Path("given.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    sys.argv = ["meds-lightning", "fit", "--config", "given.yaml"]
    cli = MEDSCLI()
    Path("given.yaml").unlink()

    data = cli.datamodule
    save_file(flattened(all_batches(data)), folder / "batches.safetensors")
    loader = data.train_dataloader()
    assert len(list(islice(loader, SAVED_AT))) < len(loader)
    (folder / "loader.json").write_text(json.dumps(loader.state_dict()))
    predict(cli.model, data, folder / "saved.ckpt", folder / "predictions.parquet")
    if isinstance(data, MEDSDataModule | TrajectoryDataModule):
        data.save_fit(folder / "saved.fit")
    if isinstance(data, TrajectoryDataModule):
        data.episodes("train").to_d3rlpy(folder / "provenance.json")


def make():
    with TemporaryDirectory() as scratch, chdir(scratch):  # Stored files hold the data's path.
        write_sources(Path("sources"))
        for name, (model, data) in RUNS.items():
            write_run(name, model, data)
        shutil.copytree(scratch, FOLDER / "v1" / "runs")
