"""MEDSCLI: what it passes to models, checkpoints, and predictions from the shell."""

import json
import sys
from pathlib import Path

import polars as pl
import pytest

from meds_lightning import MEDSCLI, MEDSClassifier, MEDSDataModule
from meds_lightning.errors import DataError, MismatchError
from tests.distributed.ranks import BIN, run_together
from tests.trainer.probes import QUIET, Probe

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")

TRAINER = [
    f"--trainer.{name}={json.dumps(value)}".replace('"', "") for name, value in QUIET.items()
]
WRITER = [
    "--trainer.callbacks+=MEDSPredictionWriter",
    "--trainer.callbacks.output_path=out.parquet",
]


class TakesNone(Probe):
    def __init__(self, state_dim: int = 1):
        super().__init__()
        self.save_hyperparameters()
        self.given = {"state_dim": state_dim}


class TakesSome(Probe):
    def __init__(self, vocab_size: int, state_dim: int = 1):
        super().__init__()
        self.save_hyperparameters()
        self.given = {"vocab_size": vocab_size, "state_dim": state_dim}


class Broken(MEDSDataModule):
    @property
    def vocab_size(self):
        return self.misspelt


@pytest.fixture(autouse=True)
def _no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["meds-lightning"])


def run(*words, **kwargs):
    return MEDSCLI(args=[str(word) for word in words], **kwargs)


def data_of(cohort):
    labels = f"--data.task_labels_dir={cohort.root / 'labels'}"
    return [
        "--data=MEDSDataModule",
        f"--data.data_dir={cohort.root}",
        labels,
        "--data.batch_size=8",
    ]


@pytest.mark.parametrize("model", [TakesNone, TakesSome])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_model_gets_the_arguments_that_it_takes(cohort, model, by_name):
    words = [f"--data.data_dir={cohort.root}", "--model.state_dim=2", *TRAINER]
    classes = {} if by_name else {"model_class": model, "datamodule_class": MEDSDataModule}
    words = [f"--model={model.__name__}", "--data=MEDSDataModule"] * by_name + words
    fitted = run("fit", *words, "--trainer.max_steps=1", **classes)
    fitted.trainer.save_checkpoint("model.ckpt")
    models = [
        fitted.model,
        model.load_from_checkpoint("model.ckpt"),
        run("test", *words, "--ckpt_path=model.ckpt", **classes).model,
        run(*words, run=False, **classes).model,
    ]
    linked = {"vocab_size": cohort.data().vocab_size} if model is TakesSome else {}
    assert [each.given for each in models] == [linked | {"state_dim": 2}] * 4
    assert "state_dim: 2" in fitted.parser.dump(fitted.config)


def test_a_fault_in_a_linked_property_is_not_swallowed(cohort):
    with pytest.raises(Exception, match="misspelt"):
        run("--model=MEDSClassifier", "--data=Broken", f"--data.data_dir={cohort.root}", run=False)


def test_a_file_that_is_no_checkpoint_is_named(cohort):
    Path("config.yaml").write_text("model: MEDSClassifier")
    with pytest.raises(DataError, match=r"config\.yaml is not a checkpoint"):
        run("fit", "-c", "config.yaml", *data_of(cohort), "--ckpt_path=config.yaml")


def test_every_subcommand_takes_a_checkpoint(cohort):
    words = ["--model=MEDSClassifier", "--model.dropout=0", *data_of(cohort), *TRAINER]
    whole = run("fit", *words, "--trainer.max_steps=9").model
    assert whole.hparams.class_counts == cohort.data(labelled=True).class_counts
    run("fit", *words, "--trainer.max_steps=4").trainer.save_checkpoint("model.ckpt")
    assert MEDSClassifier.load_from_checkpoint("model.ckpt").hparams.dropout == 0
    assert MEDSDataModule.load_from_checkpoint("model.ckpt").batch_size == 8

    words += ["--ckpt_path=model.ckpt"]
    resumed = run("fit", *words, "--trainer.max_steps=9").model
    assert resumed.head[-1].weight.equal(whole.head[-1].weight)
    assert "val/auroc" in run("validate", *words).trainer.callback_metrics
    with pytest.raises(MismatchError, match="another fit"):  # Not a mismatch of tensors' sizes.
        run("test", *words, "--data.unknown_codes=drop")
    assert not run("predict", *words, *WRITER).trainer.predict_loop.predictions
    assert run("predict", *words, "--output_path=null").trainer.predict_loop.predictions
    assert not Path("predictions.parquet").exists()
    run("predict", *words)
    assert len(pl.read_parquet("out.parquet")) == 14
    assert pl.read_parquet("predictions.parquet").equals(pl.read_parquet("out.parquet"))

    for name in ("out.parquet", "predictions.parquet"):
        Path(name).unlink()
    run("predict", *words, *WRITER, "--output_path=predictions.parquet")
    assert [path.name for path in Path().glob("*.parquet")] == ["predictions.parquet"]

    class Own(MEDSCLI):
        def add_arguments_to_parser(self, parser):
            super().add_arguments_to_parser(parser)
            parser.add_argument("--output_path", default="mine")

    assert Own(args=["predict", *words]).trainer.predict_loop.predictions


@pytest.mark.slow
def test_meds_evaluation_scores_predictions_from_two_ranks(real_data):
    pytest.importorskip("meds_evaluation")
    root = real_data / "physionet2012"
    words = [
        "--model=MEDSClassifier",
        "--model.width=16",
        "--data=MEDSDataModule",
        f"--data.data_dir={root}",
        f"--data.task_labels_dir={root / 'labels' / 'mortality'}",
        "--data.cache_dir=cache",
        "--data.max_seq_len=128",
        *TRAINER,
    ]
    run("fit", *words, "--trainer.max_steps=150").trainer.save_checkpoint("model.ckpt")
    words += ["--ckpt_path=model.ckpt"]
    auroc = run("test", *words).trainer.callback_metrics["test/auroc"].item()
    run_together([BIN / "meds-lightning", "predict", *words, *WRITER, "--trainer.devices=2"])
    run_together(
        [BIN / "meds-evaluation-cli", "predictions_path=out.parquet", "output_file=m.json"]
    )
    scores = json.loads(Path("m.json").read_text())["samples_equally_weighted"]
    assert len(pl.read_parquet("out.parquet")) == 1562
    assert scores["roc_auc_score"] == pytest.approx(auroc, abs=1e-5)
    assert auroc > 0.7
