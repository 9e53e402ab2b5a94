"""`save_fit`, `fitted_from` and `code_map`."""

import json
import pickle
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from meds_lightning import KFoldSplit, MEDSDataModule, PatientSplit
from meds_lightning.errors import (
    DataError,
    DataWarning,
    LeakageWarning,
    MEDSWarning,
    MismatchError,
    MissingPathError,
    SettingError,
    SettingWarning,
    ShiftWarning,
)
from meds_lightning.trajectories import (
    Action,
    BehaviorCloning,
    Feature,
    Infusion,
    TrajectoryDataModule,
)
from tests.checks import assert_same_batches
from tests.cohorts import Cohort, write
from tests.trainer.probes import trainer
from tests.trajectories.stays import DIED, HOME, infusion, record, stay

FEATURES = {"temperature": Feature("^TEMP", mask=True), "lactate": "^LACTATE"}
ACTIONS = {"fluid": Action("^FLUID", bins=3), "drug": Infusion("//A$", bins=2)}
study = partial(TrajectoryDataModule, features=FEATURES, actions=ACTIONS, normalize=True)
CODE, VALUE = pl.col("code"), pl.col("numeric_value")


def patients(seed, n=40):
    rng = np.random.default_rng(seed)

    def entries(subject):
        start = int(rng.integers(10_000))
        yield from stay(start, start + 12, HOME if subject % 4 else DIED)
        yield start - int(rng.integers(10**5, 10**6)), "MEDS_BIRTH"
        yield from infusion("A", start + 1, start + 2, 1.0, rng.lognormal(), subject)
        for time in range(start + 1, start + 12, 4):
            yield time, "TEMP//C", rng.normal(37, 0.7)
            yield time, "LACTATE", rng.lognormal(0.5, 0.4)
            yield time, "FLUID", rng.normal(500, 100)

    return pl.concat(record(subject, *entries(subject)) for subject in range(n))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    splits = {subject: "train" if subject < 30 else "tuning" for subject in range(40)}
    Cohort(patients(0), splits).write(root / "meds", n_shards=2)
    study(root / "meds").save_fit(root / "fit")
    return root


@pytest.fixture
def second(first):
    """Other patients with the same ids, and with no split."""

    def make(change=lambda rows: rows, name="second", **settings):
        path = write(change(patients(1)), Path(name, "rows.parquet"))
        return study(path, **{"fitted_from": first / "fit", "test_split": "all"} | settings)

    warnings.simplefilter("error", MEDSWarning)
    return make


def converted(code, new_code, value):
    def change(rows):
        return rows.with_columns(
            code=CODE.replace(code, new_code),
            numeric_value=pl.when(code == CODE).then(value).otherwise(VALUE),
        )

    return change


def test_another_hospital_is_scaled_and_binned_as_the_first(first, second):
    home, data = study(first / "meds"), second()
    data.setup("test")
    episode = data.episodes("all")[0]
    mean, deviation = home.episodes("train")[0].metadata["provenance"]["scaling"]["temperature"]
    raw = episode.metadata["raw_states"][1:-1, 0]
    np.testing.assert_allclose(episode.states[1:, 0], (raw - mean) / deviation, atol=1e-4)
    assert data.action_edges == home.action_edges
    data.save_fit("again")
    assert Path("again").read_bytes() == (first / "fit").read_bytes()
    assert_same_batches(pickle.loads(pickle.dumps(data)).test_dataloader(), data.test_dataloader())


def test_a_checkpoint_brings_its_fit(first, second):
    def checkpoint(path, **settings):
        fitting, data = trainer(max_steps=1), study(first / "meds", **settings)
        fitting.fit(BehaviorCloning(data.state_dim, data.action_sizes), data)
        fitting.save_checkpoint(path)
        return path

    path, expected = checkpoint("model.ckpt"), second()
    data = TrajectoryDataModule.load_from_checkpoint(
        path, data_dir="second/rows.parquet", fitted_from=path, test_split="all"
    )
    assert_same_batches(data.test_dataloader(), expected.test_dataloader())
    model = BehaviorCloning.load_from_checkpoint(path)
    assert trainer().test(model, data, ckpt_path=path, verbose=False)[0]["test/loss"] > 0
    with pytest.raises(MismatchError, match="pass fitted_from"):
        trainer().test(model, second(fitted_from=None, split=PatientSplit()), ckpt_path=path)
    with pytest.raises(DataError, match="fit_in_checkpoint=False"):
        second(fitted_from=checkpoint("bare.ckpt", fit_in_checkpoint=False)).setup()


def test_a_checkpoint_with_nothing_fitted_is_refused_under_another_fold(first):
    def fold(number):
        settings = {"actions": {"fluid": "^FLUID"}, "normalize": False}
        return study(first / "meds", **settings, split=KFoldSplit(2, number))

    state = fold(0).state_dict()
    same, other = fold(0), fold(1)
    for data in (same, other):
        data.load_state_dict(state)
    assert len(same.val_dataloader())
    with pytest.raises(MismatchError, match=r"'tuning' has 20 subject\(s\) that trained"):
        other.val_dataloader()


@pytest.mark.parametrize(
    ("change", "row", "message"),
    [
        (
            converted("TEMP//C", "TEMP//F", VALUE * 1.8 + 32),
            f"TEMP//F,TEMP//C,{1 / 1.8},{-32 / 1.8}",
            r"features\['temperature'\]: its median is 98.* mean of 3[67]",
        ),
        (
            converted("FLUID", "FLUID", VALUE / 1000),
            "FLUID,FLUID,1000,",
            r"actions\['fluid'\]: its median is 0\.",
        ),
        (
            converted("LACTATE", "LAB//LACTATE", VALUE),
            "LAB//LACTATE,LACTATE,,",
            r"features\['lactate'\]: .* matches no code. The nearest codes are 'LAB//LACTATE'",
        ),
    ],
    ids=["degrees F", "litres", "another code"],
)
def test_the_guard_notices_what_a_code_map_mends(second, change, row, message):
    with pytest.raises(ShiftWarning, match=f"(?s){message}.*code_map"):
        second(change).setup()
    Path("map.csv").write_text(f"code,to,factor,offset\n{row}\n")
    mended = second(change, code_map="map.csv").episodes("all")
    for ours, clean in zip(mended, second(name="clean").episodes("all"), strict=True):
        np.testing.assert_allclose(ours.states, clean.states, atol=1e-4)
        np.testing.assert_array_equal(ours.actions, clean.actions)


def test_a_feature_that_few_have_here_is_shift(second):
    with pytest.raises(ShiftWarning, match=r"'lactate'\]: 2% of the subjects here have it"):
        second(lambda rows: rows.filter((CODE != "LACTATE") | (pl.col("subject_id") == 0))).setup()


def test_a_map_that_changes_nothing_is_doubted(second):
    Path("map.csv").write_text("code,to\nlactate,TEMP\n")
    with pytest.raises(SettingWarning, match="'lactate' for 'LACTATE'"):
        second(code_map="map.csv").setup()


def test_the_column_that_links_infusions_is_the_sites_own(first, second):
    actions = ACTIONS | {"drug": Infusion("//A$", bins=2, link=None)}
    data = second(lambda rows: rows.drop("order_id"), actions=actions)
    data.load_state_dict(study(first / "meds").state_dict())
    assert_same_batches(data.test_dataloader(), second(name="linked").test_dataloader())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": "1h"}, "step: '14400s' in the fit, '3600s' here"),
        ({"normalize": False}, "normalize: True in the fit"),
        ({"features": dict(reversed(FEATURES.items()))}, r"features: \['temperature', 'lactate'\]"),
        ({"actions": ACTIONS | {"fluid": Action("^FLUID", bins=4)}}, r"actions\['fluid'\]: "),
    ],
)
def test_other_states_or_actions_are_refused(second, settings, message):
    with pytest.raises(SettingError, match=message):
        second(**settings).setup()


def test_a_file_that_is_no_such_fit_is_refused(first, second):
    MEDSDataModule(first / "meds").save_fit("events.fit")
    text = (first / "fit").read_text()
    Path("cut").write_text(text[:300])
    Path("newer").write_text(json.dumps(json.loads(text) | {"version": 2}))
    for name, error, message in [
        ("absent", MissingPathError, "does not exist"),
        ("events.fit", DataError, "no fit of trajectories"),
        ("cut", DataError, "is damaged"),
        ("newer", MismatchError, "Upgrade"),
    ]:
        with pytest.raises(error, match=message):
            second(fitted_from=name).setup()


def test_evaluating_on_the_fits_own_trainers_is_a_leak(first, second):
    same = study(first / "meds", fitted_from=first / "fit", test_split="all")
    same.setup("fit")
    with pytest.raises(MismatchError, match="'all' has 30 subject"):
        same.setup("test")
    resplit = study(first / "meds", fitted_from=first / "fit", split=PatientSplit((0.5, 0, 0.5)))
    with pytest.raises(LeakageWarning, match=r"'held_out' has \d+ subject"):
        resplit.episodes("held_out")


def test_a_saved_fit_holds_nothing_of_other_splits(first):
    rows = pl.concat([patients(0, 30), patients(2, 50).filter(pl.col("subject_id") >= 30)])
    splits = {subject: "train" if subject < 30 else "tuning" for subject in range(50)}
    warnings.simplefilter("ignore", DataWarning)
    study(Cohort(rows, splits).write(Path("meds"), n_shards=3).root).save_fit("fit")
    ours, theirs = (
        json.loads(path.read_text(), parse_float=lambda text: round(float(text), 6))
        for path in (Path("fit"), first / "fit")
    )
    assert ours == theirs
