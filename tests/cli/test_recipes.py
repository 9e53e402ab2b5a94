"""The preprocessing recipes of the docs, from the command line."""

from pathlib import Path

import pytest
import torch
import yaml
from jsonargparse import ArgumentParser

from examples.text_transform import TextCodes
from meds_lightning import (
    MEDSCLI,
    KFoldSplit,
    MEDSDataModule,
    PatientSplit,
    PredefinedSplit,
    QuantileBins,
    TemporalSplit,
    TimeGapTokens,
    TimelineTokens,
)
from meds_lightning.cli import prepare
from meds_lightning.models import CausalLMClassifier
from tests.conftest import REPOSITORY
from tests.splits.test_base import ByRemainder

pytestmark = pytest.mark.filterwarnings(
    "ignore:LightningCLI's args parameter", "ignore::meds_lightning.errors.DataWarning"
)

QUICK = [
    "--trainer.accelerator=cpu",
    "--trainer.max_epochs=1",
    "--trainer.limit_train_batches=2",
    "--trainer.limit_val_batches=1",
    "--trainer.num_sanity_val_steps=0",
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
]


def fit(data_dir, *args):
    classes = ["--model=MEDSClassifier", "--data=MEDSDataModule", f"--data.data_dir={data_dir}"]
    return MEDSCLI(args=["fit", *classes, *QUICK, "--trainer.logger=false", *args])


def members(dataset):
    return set(dataset.schema_df["subject_id"])


def test_five_folds(cohort):
    tuned, pool = [], set(cohort.members("train") + cohort.members("tuning"))
    for fold in range(5):
        split = ["--data.split=KFoldSplit", "--data.split.n_folds=5", f"--data.split.fold={fold}"]
        cli = fit(cohort.root, f"--data.task_labels_dir={cohort.root}/labels", *split)
        data = cli.datamodule
        assert cli.trainer.callback_metrics["val/loss"].isfinite()
        assert members(data.train_dataset) == pool - members(data.val_dataset)
        assert members(data.test_dataset) == set(cohort.members("held_out"))
        tuned += members(data.val_dataset)
    assert sorted(tuned) == sorted(pool)


def test_prepare_builds_the_cache_that_fit_uses(cohort, tmp_path):
    """YAML has dates and times of its own, which the two commands parse differently."""
    Path("run.yaml").write_text(f"""
        data:
          class_path: MEDSDataModule
          init_args:
            data_dir: {cohort.root}
            cache_dir: cache
            task_labels_dir: {cohort.root}/labels
            split:
              class_path: TemporalSplit
              init_args:
                tuning_from: 2021-06-01
                held_out_from: 2022-01-01T08:30:00
                gap: 5d
            transforms:
              - class_path: meds_lightning.QuantileBins
                init_args: {{n_bins: 4, style: shared}}
              - class_path: TimeGapTokens
                init_args: {{edges: [1d, 1w]}}
              - TimelineTokens
        """)
    prepare.run("prepare", ["--config=run.yaml"])
    from_command = MEDSCLI(args=["fit", "--config=run.yaml", "--model=MEDSClassifier", *QUICK])
    in_python = cohort.data(
        cache_dir="cache",
        split=TemporalSplit("2021-06-01", "2022-01-01 08:30", "5d"),
        transforms=[QuantileBins(4, "shared"), TimeGapTokens(["1d", "1w"]), TimelineTokens()],
    )
    assert from_command.datamodule.fit_split == in_python.fit_split
    assert len(list(tmp_path.rglob("fit.zip"))) == 1
    [saved] = tmp_path.rglob("config.yaml")
    [checkpoint] = tmp_path.rglob("*.ckpt")
    for again in MEDSDataModule.from_config(saved), MEDSDataModule.load_from_checkpoint(checkpoint):
        assert (
            again.front_end.prepared.events.entry.path
            == in_python.front_end.prepared.events.entry.path
        )


@pytest.mark.parametrize(
    ("args", "split", "transforms"),
    [
        ("split=PatientSplit split.ratios=[0.75,0.25]", PatientSplit((0.75, 0.25)), ()),
        ("split=PredefinedSplit split.path=/a.csv", PredefinedSplit("/a.csv"), ()),
        ("split=meds_lightning.KFoldSplit split.n_folds=3 split.fold=0", KFoldSplit(3, 0), ()),
        (
            "split=TemporalSplit split.tuning_from=2020-01-01 split.held_out_from=2021-01-01",
            TemporalSplit("2020-01-01", "2021-01-01"),
            (),
        ),
        ("split=tests.splits.test_base.ByRemainder split.calibrating=2", ByRemainder(2), ()),
        (
            "transforms+=examples.text_transform.TextCodes transforms.min_count=50 "
            "transforms+=QuantileBins transforms.n_bins=4 transforms+=TimelineTokens",
            None,
            (TextCodes(50), QuantileBins(4), TimelineTokens()),
        ),
    ],
)
def test_classes_are_named_on_the_command_line(args, split, transforms):
    words = [f"--data.{word}" for word in ["data_dir=meds", *args.split()]]
    front_end, _ = prepare.front_end_of(ArgumentParser(exit_on_error=False), words)
    assert (front_end._split, front_end._recipe.transforms) == (split, transforms)


def test_all_four_physionet_tasks_train_from_one_cache(real_data, tmp_path):
    root = real_data / "physionet2012"
    tasks = {"mortality": "auroc", "stay_band": "auroc", "sofa": "mae", "stay_days": "mae"}
    for task, score in tasks.items():
        cli = fit(root, "--data.cache_dir=cache", f"--data.task_labels_dir={root}/labels/{task}")
        assert cli.trainer.callback_metrics[f"val/{score}"].isfinite()
        assert cli.model.num_classes == cli.datamodule.num_classes
        assert (cli.model.num_classes is None) == (score == "mae")
    assert len(list(tmp_path.rglob("fit.zip"))) == 1


def test_pretraining_then_fine_tuning_on_the_mimic_demo(data_folder):
    pytest.importorskip("transformers")

    def run(command, name, *args):
        config = REPOSITORY / "configs" / name
        settings = yaml.safe_load(config.read_text())["data"]["init_args"]
        assert settings["cache_dir"].startswith(".cache/")
        return MEDSCLI(args=[command, f"--config={config}", *QUICK, *args])

    pretraining = run("fit", "pretrain.yaml")
    tuning = run("fit", "finetune.yaml", "--model.learning_rate=1e-5")
    assert list(tuning.datamodule.vocabulary) == list(pretraining.datamodule.vocabulary)
    before, after = pretraining.model.state_dict(), tuning.model.backbone.state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=1e-4)
    assert not torch.equal(after["model.model.norm.weight"], before["model.model.norm.weight"])

    Path("runs/pretrain/checkpoints/best.ckpt").unlink()
    best = "runs/finetune/checkpoints/best.ckpt"
    loaded = CausalLMClassifier.load_from_checkpoint(best)
    torch.testing.assert_close(loaded.backbone.state_dict(), after, rtol=0, atol=0)
    testing = run("test", "finetune.yaml", f"--ckpt_path={best}", f"--data.fitted_from={best}")
    assert testing.trainer.callback_metrics["test/loss"].isfinite()
