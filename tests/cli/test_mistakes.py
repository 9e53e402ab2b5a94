"""A config works as people save it. A mistake is a short message and a non-zero exit."""

import subprocess
import sys
import warnings

import pytest

from meds_lightning.cli import synthesize
from meds_lightning.cli.main import main
from tests.cohorts import Cohort, rows, write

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
