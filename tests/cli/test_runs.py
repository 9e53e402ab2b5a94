"""Runs from the command line that once went wrong without a word."""

import inspect
import shutil
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import polars as pl
import pytest
import torch
import yaml
from lightning.pytorch import LightningDataModule

from meds_lightning import MEDSCLI, MEDSClassifier, MEDSDataModule, MEDSPredictionWriter
from meds_lightning.cli.main import main
from meds_lightning.errors import SettingError, SettingWarning
from tests.checks import assert_same_batches
from tests.cohorts import write
from tests.trainer.probes import Probe, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = [
    "--trainer.max_steps=1",
    "--trainer.limit_val_batches=0",
    "--trainer.enable_progress_bar=false",
]


class Downloading(MEDSDataModule):
    def __init__(self, origin: str, **more):
        super().__init__("downloaded", **more)
        self.origin = origin

    def prepare_data(self):
        if not Path("downloaded").exists():
            shutil.copytree(self.origin, "downloaded")
        super().prepare_data()


class Broken(Probe):
    def __init__(self, vocab_size: int, how: str):
        assert how != "assert"
        Path("weights that are missing").read_bytes()


class Indifferent(Probe):
    def __init__(self):
        super().__init__()

    def training_step(self, batch):
        self.batch = batch
        return self.weight


class FirstCode:
    def __call__(self, batch):
        return batch.code[:, 0]


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["meds-lightning", *args])
        main()

    return run


def fit(cohort, *args, model="NextCodeModel"):
    return MEDSCLI(
        args=["fit", f"--model={model}", f"--data.data_dir={cohort.root}", *QUICK, *args]
    )


def the(name):
    return sorted(Path().rglob(name))[0]


@pytest.mark.parametrize("command", ["prepare", "fit"])
def test_a_subclass_may_download_in_prepare_data(cohort, run, command):
    more = ["--model=NextCodeModel", *QUICK] * (command == "fit")
    run(command, f"--data={__name__}.Downloading", f"--data.origin={cohort.root}", *more)
    assert list(Path("downloaded").glob(".meds_lightning/events-*"))
    assert len(list(Path().rglob("*.ckpt"))) == (command == "fit")


@pytest.mark.parametrize("n_classes", [None, 2, 4])
def test_the_users_num_classes_is_kept_for_integer_labels(cohort, n_classes):
    marks = cohort.labels[:, :2].with_columns(integer_value=pl.int_range(pl.len()) % 2)
    task = f"--data.task_labels_dir={write(marks, Path('labels.parquet'))}"
    given = [f"--model.num_classes={n_classes}"] * bool(n_classes)
    assert fit(cohort, task, *given, model="MEDSClassifier").model.num_classes == n_classes
    assert MEDSClassifier.load_from_checkpoint(the("*.ckpt")).num_classes == n_classes
    assert MEDSCLI(args=["fit", f"--config={the('config.yaml')}"]).model.num_classes == n_classes


def test_default_config_files_count_as_given(cohort):
    marks = cohort.labels[:, :2].with_columns(integer_value=pl.int_range(pl.len()) % 2)
    data = {"data_dir": str(cohort.root), "task_labels_dir": str(write(marks, Path("y.parquet")))}
    config = {
        "model": {"class_path": "meds_lightning.MEDSClassifier", "init_args": {"num_classes": 4}},
        "data": {"class_path": "meds_lightning.MEDSDataModule", "init_args": data},
    }
    Path("default.yaml").write_text(yaml.safe_dump(config))
    defaults = {"fit": {"default_config_files": ["default.yaml"]}}
    cli = MEDSCLI(args=["fit", "--model.width=8", *QUICK], parser_kwargs=defaults)
    assert cli.model.num_classes == 4


def test_a_value_that_the_data_overrules_is_warned_of(cohort):
    with pytest.warns(SettingWarning, match=r"vocab_size=\d+ from the data.* not the 3 that"):
        fit(cohort, "--model.vocab_size=3")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("${SCRATCH}/c", "variable"),
        ("c/$USER", "variable"),
        ("%TEMP%/c", "variable"),
        ("s3://b/c", "URL"),
        ("memory://x", "URL"),
        ("None", "is text"),
        ("None/cache", "is text"),
    ],
)
def test_text_that_is_no_path_makes_no_folder(cohort, run, tmp_path, text, cause):
    with pytest.raises(SystemExit, match=f"cache_dir.*{cause}"):
        run("prepare", f"--data.data_dir={cohort.root}", f"--data.cache_dir={text}")
    with pytest.raises(SystemExit, match=cause):
        run("synthesize", text)
    for write_to in (MEDSPredictionWriter, cohort.data().save_fit):
        with pytest.raises(SettingError, match=cause):
            write_to(Path(text) if text == "None" else f"{text}/out.parquet")
    assert list(tmp_path.iterdir()) == []


def test_a_real_folder_may_have_such_a_name(cohort, tmp_path):
    (tmp_path / "$study").mkdir()
    assert cohort.data(cache_dir=tmp_path / "$study" / "cache").vocab_size


@pytest.mark.skipif(version("jsonargparse").startswith("4.39"), reason="it discards the error")
@pytest.mark.parametrize(("how", "kind"), [("assert", AssertionError), ("read", FileNotFoundError)])
def test_a_models_own_error_keeps_its_traceback(cohort, run, how, kind):
    with pytest.raises(kind) as caught:
        run(
            "fit",
            f"--data.data_dir={cohort.root}",
            f"--model={__name__}.Broken",
            f"--model.how={how}",
        )
    assert "__init__" in [entry.name for entry in caught.traceback if entry.path == Path(__file__)]


@pytest.mark.parametrize(
    "transform",
    [
        "{ids: code, real: mask}",
        "[code, mask]",
        "copy.copy",
        f"{{class_path: {__name__}.FirstCode}}",
    ],
)
def test_the_saved_config_runs_again_with_any_batch_transform(cohort, transform):
    first = fit(cohort, f"--data.batch_transform={transform}", model=f"{__name__}.Indifferent")
    again = MEDSCLI(args=["fit", f"--config={the('config.yaml')}"])
    assert repr(again.model.batch) == repr(first.model.batch)
    assert torch.load(the("*.ckpt"), weights_only=True)["global_step"] == 1


@pytest.mark.parametrize("command", ["prepare", "fit"])
@pytest.mark.parametrize(
    ("section", "named"),
    [
        ("{data_dir: ROOT, max_seq_len: 4}", None),
        ("{init_args: {data_dir: ROOT}}", None),
        ("{class_path: MEDSDataModule, data_dir: ROOT}", "data_dir directly under data"),
        ("{init_args: {data_dir: ROOT}, batch_size: 2}", "batch_size directly under data"),
        (
            "{data_dir: ROOT, split: {class_path: PatientSplit, seed: 1}}",
            "seed directly under data.split",
        ),
    ],
)
def test_the_class_may_be_left_out_and_a_slip_is_named(cohort, run, command, section, named):
    section = section.replace("ROOT", f"{cohort.root}, cache_dir: cache")
    Path("c.yaml").write_text(f"data: {section}\nmodel: NextCodeModel\ntrainer: {{max_steps: 1}}")
    if named is None:
        run(command, "-c", "c.yaml")
        assert list(Path("cache").glob("events-*"))
    else:
        with pytest.raises(SystemExit, match=named.replace("data_dir", "(data|cache)_dir")):
            run(command, "-c", "c.yaml")


@pytest.mark.skipif(
    not inspect.getfullargspec(LightningDataModule.__init__).varkw,
    reason="this Lightning's base class loads no subclass",
)
def test_the_base_class_loads_our_datamodule(cohort):
    data = fit(cohort, "--data.max_seq_len=5", "--data.split=PatientSplit").datamodule
    for cls in (LightningDataModule, MEDSDataModule):
        loaded = cls.load_from_checkpoint(the("*.ckpt"))
        assert type(loaded) is MEDSDataModule
        assert_same_batches(loaded.train_dataloader(), data.train_dataloader())


def test_the_writer_takes_a_training_loader(cohort):
    loader = cohort.data(batch_size=4, drop_last=True).train_dataloader()
    trainer(callbacks=MEDSPredictionWriter("p.parquet")).predict(Probe(), loader)
    found = pl.read_parquet("p.parquet")
    assert found["subject_id"].to_list() == found["subject"].to_list() == cohort.members("train")
