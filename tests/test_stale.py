"""Promise 4, on every front end that caches: an edit of a user's own code builds again."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from meds_lightning.settings.user_code import identify_code
from meds_lightning.trajectories import TrajectoryDataModule
from tests.conftest import REPOSITORY
from tests.hospitals import Site, write_site
from tests.transforms.reading import values

HELPERS = "def shift():\n    return 0\n"
CODE = """
from dataclasses import dataclass
import numpy as np
import polars as pl
import own_helpers
from meds_lightning import Split, Transform
from meds_lightning.trajectories import Derived, Reward

TABLE = {"factor": 2, "names": {"a", "b", "c"}}
EXPRESSION = pl.lit(0)
UNUSED = 1
CALLS, MEMO = [], {}

def factor(times=1):
    return TABLE["factor"] * times + own_helpers.shift()

class Base:
    extra = 0

@dataclass(frozen=True)
class Scale(Base, Transform):
    def apply(self, rows, summary):
        CALLS.append(1)
        MEMO[len(CALLS)] = 1
        value = pl.col("numeric_value") * 1  # A comment.
        return rows.with_columns(value * factor() + self.extra + EXPRESSION)

@dataclass(frozen=True)
class Modulo(Split):
    def assign(self, subjects):
        trains = pl.col("subject_id").cast(int) % factor() == 0
        name = pl.when(trains).then(pl.lit("train")).otherwise(pl.lit("test"))
        return subjects.select("subject_id", split=name)

@dataclass(frozen=True)
class Scaled(Derived):
    def compute(self, features):
        return features["temperature"] * factor()

class Constant(Reward):
    def compute(self, trajectory):
        return np.full(len(trajectory), factor())
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the user's module anew, after an edit of it or of its helpers."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edited(old="", new=""):
        for name, text in (("own_helpers", HELPERS), ("own_code", CODE)):
            (tmp_path / f"{name}.py").write_text(text.replace(old, new) if old else text)
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return importlib.import_module("own_code")

    return edited


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("site"), seed=0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* 1 ", "* 3 "),
        ('"factor": 2', '"factor": 3'),
        ("times=1", "times=2"),
        ("return 0", "return 1"),
        ("extra = 0", "extra = 1"),
        ("pl.lit(0)", "pl.lit(1)"),
    ],
    ids=["method", "constant", "helper", "another module", "base class", "expression"],
)
def test_an_edit_of_a_transform_builds_again_and_keeps_the_fits_settings(root, load, old, new):
    def served(module):
        data = Site("events", root).data(transforms=[module.Scale()], normalization="none")
        return values(data, "held_out"), data.front_end.prepared.signature.digest

    (before, fit), (after, same_fit) = served(load()), served(load(old, new))
    assert (after != before, same_fit) == (True, fit)


@pytest.mark.parametrize(
    ("old", "new"),
    [("A comment.", "Another.\n"), ("UNUSED = 1", "UNUSED = 2"), ("% factor()", "% 7")],
)
def test_other_edits_and_what_the_code_itself_changes_do_not(root, load, old, new):
    module = load()
    key = (
        Site("events", root).data(transforms=[module.Scale()], cache_dir="c").front_end.prepared.key
    )
    assert module.CALLS
    for again in (module, load(old, new)):
        assert Site("events", root).data(transforms=[again.Scale()]).front_end.prepared.key == key


def test_the_key_is_the_same_in_every_process(load):
    here = identify_code(load().Scale())["code"]
    program = (
        "import own_code; from meds_lightning.settings.user_code import identify_code;"
        "print(identify_code(own_code.Scale())['code'])"
    )
    environment = {"PYTHONHASHSEED": "1", "PYTHONPATH": f"{Path.cwd()}:{REPOSITORY}"}
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        == f"{here}\n"
    )


@pytest.mark.parametrize("kind", ["events", "trajectories", "signals"])
def test_an_edit_of_a_split_splits_again(root, load, kind):
    def trainers(module):
        return len(Site(kind, root).data(split=module.Modulo()).train_dataset.subject_ids())

    sizes = trainers(load()), trainers(load('"factor": 2', '"factor": 5'))
    assert sizes == ((8, 3) if kind == "signals" else (20, 8))


def test_so_it_is_for_features_and_rewards(root, load):
    def first_step(module):
        features = {"temperature": "^TEMP", "scaled": module.Scaled()}
        data = TrajectoryDataModule(
            root / "meds", features=features, actions={"n": "^TEMP"}, reward=module.Constant()
        )
        episode = data.episodes("train")[0]
        temperature, scaled = episode.states[-1]
        return round(scaled / temperature), episode.rewards[0]

    assert first_step(load()) == (2, 2)
    assert first_step(load('"factor": 2', '"factor": 3')) == (3, 3)
