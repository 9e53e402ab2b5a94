"""The tutorials and how-to pages, run from their own code blocks as a reader would run them."""

import re
import shlex
import warnings
from pathlib import Path

import polars as pl
import pytest
import torch
from torchmetrics.functional.classification import binary_auroc

from meds_lightning.cli import synthesize
from meds_lightning.errors import MEDSWarning, ShiftWarning
from tests.cohorts import write
from tests.conftest import REPOSITORY
from tests.distributed.ranks import run_together

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def follow(page):
    """Save each block that starts with `# name.ext`, and run the others. Return Python's names."""
    names = {}
    torch.manual_seed(0)
    for language, code in BLOCK.findall((REPOSITORY / "docs" / page).read_text()):
        if file := re.match(r"# (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif code.startswith("meds-lightning synthesize"):  # In this process, which is quicker.
            for line in code.splitlines():
                synthesize.run("synthesize", shlex.split(line)[2:])
        elif language == "sh":
            print(run_together(["bash", "-e", "-c", code]))
    return names


@pytest.fixture(autouse=True)
def _without_warnings():
    warnings.simplefilter("error", MEDSWarning)


def auroc_of(predictions):
    columns = predictions.select("predicted_boolean_probability", "boolean_value")
    return binary_auroc(*(column.to_torch() for column in columns))


def test_from_raw_meds_to_a_scored_model(capsys):
    pytest.importorskip("matplotlib")
    follow("tutorials/first-model.md")
    printed = capsys.readouterr().out.splitlines()
    page = (REPOSITORY / "docs/tutorials/first-model.md").read_text()
    shown = dict(BLOCK.findall(page))["text"].splitlines()
    assert set(shown) - set(printed) == {"  ..."}
    predictions = pl.read_parquet("predictions.parquet")
    assert len(predictions) == 419
    assert auroc_of(predictions) == pytest.approx(0.95, abs=0.02)


def test_your_own_model(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # As in a reader's session, which imports model.py.
    names = follow("tutorials/own-model.md")
    printed = capsys.readouterr().out
    page = (REPOSITORY / "docs/tutorials/own-model.md").read_text()
    assert dict(BLOCK.findall(page))["text"] in printed
    assert printed.count("Restoring states from the checkpoint") == 1
    assert names["difference"] < 1e-4
    assert torch.load("resumed/last.ckpt")["global_step"] == 90
    assert names["scores"]["test/auroc"] == pytest.approx(0.89, abs=0.02)


def test_pretraining_zero_shot_and_fine_tuning():
    names = follow("tutorials/zero-shot.md")
    assert names["zero_shot"] > 0.8
    assert names["fine_tuned"]["test/auroc"] > 0.85


def test_a_second_hospital():
    warnings.simplefilter("default", ShiftWarning)  # Its data is in other units on purpose.
    names = follow("how-to/second-hospital.md")
    assert names["flagged"].select("code", "reason").rows() == [
        ("VITAL//TEMPERATURE", "values far off")
    ]
    assert names["scores"]["test/auroc"] > 0.85


def copy_a_tenth(source, target):
    for path in source.rglob("*.parquet"):
        table = pl.read_parquet(path)
        if "subject_id" in table.columns:
            table = table.filter(pl.col("subject_id") % 20 == 0)  # The ids are even.
        write(table, target / path.relative_to(source))


def test_two_hospitals(real_data):
    pytest.importorskip("sklearn")
    copy_a_tenth(real_data / "physionet2019", Path("data/physionet2019"))
    warnings.simplefilter("default", ShiftWarning)  # They do record other codes.
    warnings.filterwarnings("default", ".*(another scale.*'Calcium'|far outlier.*'FiO2')")
    names = follow("how-to/two-hospitals.md")
    scores = names["table"].filter(metric="auroc")
    auroc = {(site, to): it for site, to, it in scores["trained_at", "group", "value"].rows()}
    assert len(auroc) == 15
    assert auroc["pooled", "all"] > 0.7
    assert scores["value"].is_between(scores["low"], scores["high"]).all()
    assert names["difference"].filter(metric="auroc")["group"].to_list() == ["all", "a", "b"]


def test_several_tasks():
    names = follow("how-to/several-tasks.md")
    assert names["scores"]["test/death/auroc"] > 0.85
    batch = next(iter(names["data"].train_dataloader()))
    batch["stay_mask"][1:] = False
    assert names["stay_loss"](torch.zeros(32), batch) == batch["stay"][0]


def test_cross_validation():
    predictions = follow("how-to/cross-validation.md")["predictions"]
    labels = pl.read_parquet("cohort/labels/mortality")
    assert predictions.select(labels.columns).sort(labels.columns).equals(labels)
    assert auroc_of(predictions) > 0.8


def test_a_tree_baseline():
    pytest.importorskip("sklearn")
    names = follow("how-to/tree-baseline.md")
    assert "LAB//LACTATE/1d/max" in names["features"]
    assert 0.85 < names["auroc"] < 1
