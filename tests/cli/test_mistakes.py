"""A config works as people save it. A mistake is a short message and a non-zero exit."""

import re
import subprocess
import sys
import tomllib
import warnings

import pytest

import meds_lightning
from meds_lightning.cli import synthesize
from meds_lightning.cli.main import main
from meds_lightning.errors import SettingWarning
from tests.cohorts import Cohort, rows, write
from tests.conftest import REPOSITORY

CONFIG = """\
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: ~/meds  # Données
    train_fraction: 5e-1
    split:
      class_path: TemporalSplit
      init_args: {tuning_from: 2021-01-01T00:00:00, held_out_from: 2022-01-01}
model: NextCodeModel
trainer: {max_steps: 1, logger: false, enable_checkpointing: false}
"""
COHORT = Cohort(rows(*((subject, time, "A") for subject in range(4) for time in (0, 1))))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and returns what it printed."""
    COHORT.write(tmp_path / "meds")
    (tmp_path / "c.yaml").write_text(CONFIG, "utf-8")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["meds-lightning", *args])
        main()
        return "".join(capsys.readouterr())

    return run


def mistake(run, *args):
    with pytest.raises(SystemExit) as caught:
        run(*args)
    message = caught.value.code  # Python prints it, and exits with 1.
    assert str(message).startswith("Error: ")
    assert len(message) < 500
    return message


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CONFIG.replace("\n", "\r\n"),
        f"---\n{CONFIG}...\n",
        "fit:\n" + "".join(f"  {line}\n" for line in CONFIG.splitlines()),
        CONFIG.replace("    train_fraction: 5e-1\n", "") + "data.train_fraction: 0.5\n",
        "data: data.yaml\n",
    ],
)
def test_a_config_as_people_save_it(run, tmp_path, text):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/odd.yaml").write_bytes(text.encode())
    section = "\n".join(line for line in CONFIG.splitlines() if line.startswith(" "))
    (tmp_path / "configs/data.yaml").write_text(section, "utf-8")
    assert "Samples: 2 train" in run("prepare", "--config=~/configs/odd.yaml")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fit_finds_what_prepare_built_from_the_same_config(run, tmp_path):
    (tmp_path / "c.yaml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    run("prepare", "-c", "c.yaml")
    run("fit", "-c", "c.yaml")
    assert len(list(tmp_path.glob("meds/.meds_lightning/events-*"))) == 1


def test_a_data_argument_at_the_top_level_is_not_ignored_silently(run, tmp_path):
    (tmp_path / "c.yaml").write_text(f"{CONFIG}transforms: [FilterRareCodes]\n", "utf-8")
    with pytest.warns(UserWarning, match="has transforms at its top level"):
        run("prepare", "-c", "c.yaml")


@pytest.mark.parametrize("command", ["prepare", "fit"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CONFIG.encode("utf-16"), "Save it as UTF-8"),
        (CONFIG.encode("cp1252"), "Save it as UTF-8"),
        (CONFIG.replace("  ", "\t").encode(), "not valid YAML"),
        (
            CONFIG.replace("5e-1", "5e-1\n    data_dir: b").encode(),
            "data_dir a second time, in line 6",
        ),
        (b"", "not a config"),
    ],
)
def test_a_config_that_cannot_be_read(run, tmp_path, command, content, cause):
    (tmp_path / "c.yaml").write_bytes(content)
    message = mistake(run, command, "-c", "c.yaml")
    assert cause in message
    assert "c.yaml" in message


WRONG_DATA = {
    "--config=typo.yaml": "typo.yaml",
    "--data.data_dir=typo": "typo, which does not exist",
    "--data.batch_size=0": "batch_size=0 is not valid",
    "--data.batch_size=many": "many",
    "--data.bach_size=3": "bach_size",
    "--data.batch_mode=flat": "batch_mode",
    "--data.split=NoSuchSplit": "NoSuchSplit",
    "--data.cache_dir=c.yaml/cache": "Pass a cache_dir",
}
WRONG_FIT = {
    "--trainer.accelerator=abacus": "abacus",
    "--trainer.devices=0": "devices",
    "--model=NoSuchModel": "NoSuchModel",
    "--ckpt_path=typo.ckpt": "typo.ckpt",
    "--ckpt_path=c.yaml": "c.yaml",
}


@pytest.mark.parametrize(
    ("command", "option"),
    [
        *(("prepare", option) for option in WRONG_DATA),
        *(("fit", option) for option in [*list(WRONG_DATA)[:5:2], *WRONG_FIT]),
    ],
)
def test_a_wrong_option(run, command, option):
    assert (WRONG_DATA | WRONG_FIT)[option] in mistake(run, command, "-c", "c.yaml", option)


def test_a_misspelt_key_is_named_without_quoting_the_whole_config(run, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG.replace("train_fraction", "fraction"), "utf-8")
    message = mistake(run, "prepare", "-c", "c.yaml")
    assert "fraction" in message
    assert "TemporalSplit" not in message


def test_no_arguments_ask_for_data_dir(run):
    assert "data_dir" in mistake(run, "prepare")


def test_a_bug_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr(synthesize, "run", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        run("synthesize")


@pytest.mark.slow
def test_bad_labels_stop_two_ranks_with_a_message(run, tmp_path):
    """Labels are first read in `setup`, when both ranks are up."""
    write(COHORT.rows, tmp_path / "labels.parquet")
    data = ["--data.task_labels_dir=labels.parquet"]
    ranks = ["--trainer.devices=2", "--trainer.strategy=ddp", "--trainer.accelerator=cpu"]
    command = [sys.executable, "-m", "meds_lightning", "fit", "-c", "c.yaml", *data, *ranks]
    (tmp_path / "plain.py").write_text(
        "import lightning\n"
        "class Model(lightning.LightningModule):\n"
        "    def training_step(self, batch): ...\n"
        "    def configure_optimizers(self): ...\n"
    )
    done = subprocess.run(
        [*command, "--model=plain.Model"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode != 0
    assert "distributed_backend=gloo" in done.stderr
    assert "labels.parquet has no 'prediction_time' column" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("fit c.yaml", "--config c.yaml?"),
        ("inspect meds", "--data.data_dir meds?"),
        ("test -c c.yaml first/best.ckpt", "--ckpt_path first/best.ckpt?"),
        ("fit -c c.yaml --batch_size 3", "--data.batch_size?"),
        ("prepare -c c.yaml --batch-size=3", "--data.batch_size?"),
        ("fit -c c.yaml --max_epochs 3", "--trainer.max_epochs?"),
        ("fit -c c.yaml --data.max_seq_length 3", "Did you mean max_seq_len?"),
        ("prepare -c slip.yaml", "Did you mean train_fraction?"),
        ("fit -c c.yaml --model.lr 3", "--model.help"),
        ("prepare -c c.yaml --zzz", "--help"),
    ],
)
def test_a_slip_gets_the_likely_form(run, tmp_path, typed, hint):
    (tmp_path / "slip.yaml").write_text(CONFIG.replace("train_fraction", "train_frac"), "utf-8")
    assert hint in mistake(run, *typed.split())


def test_the_version(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run("--version")
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out.strip() == meds_lightning.__version__ == project["version"]


SAVING = (
    *("-c", "c.yaml", "--trainer.enable_checkpointing=true", "--trainer.limit_val_batches=0"),
    *("--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.dirpath=first"),
    "--trainer.callbacks.filename=best",
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", ["first", "best", "last"])
def test_a_ckpt_path_that_is_no_checkpoint_names_one(run, path):
    run("fit", *SAVING)
    assert "such as first/best.ckpt" in mistake(run, "test", *SAVING, "--ckpt_path", path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fit_names_its_checkpoint_and_a_later_one_is_pointed_out(run, tmp_path, caplog):
    printed = run("fit", *SAVING)
    assert f"Checkpoint: {tmp_path}/first/best.ckpt" in printed
    assert "GPU available" in caplog.text
    assert not re.search("Tip|TPU|Trainable", printed + caplog.text)
    assert "best-v1.ckpt" in run("fit", *SAVING)
    with pytest.warns(SettingWarning, match="older than first/best-v1.ckpt"):
        run("predict", *SAVING, "--ckpt_path=first/best.ckpt", "--data.predict_split=train")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_last_is_found_under_the_root_folder(run):
    words = *SAVING[:-2], "--trainer.callbacks.save_last=true", "--trainer.default_root_dir=out"
    run("fit", *words)
    printed = run("predict", *words, "--ckpt_path=last", "--data.predict_split=train")
    assert "Output: " in printed
