"""Both estimators, against a Markov chain whose risk is known."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from meds_lightning import Labels
from meds_lightning.errors import DataWarning, SettingError
from tests.generation.chains import DEATH, TOKENS, generate, risks, trajectories, ward_chain

pytestmark = pytest.mark.filterwarnings("error::meds_lightning.errors.MEDSWarning")

TASK = {"outcome": DEATH, "stop_codes": "DISCHARGE", "max_rows": 4096}


def true_risk(n_days, death, discharge, death_at_discharge=0.0):
    stays = 1 - death - discharge
    return (death + discharge * death_at_discharge) * (1 - stays**n_days) / (1 - stays)


@pytest.mark.parametrize("estimator", ["count", "reach"])
@pytest.mark.parametrize(
    "chances",
    [(0.1, 0.2), (0.001, 0.2), (0.02, 0.3, 0.25), (0, 0.3, 0.25)],
    ids=["common", "rare", "also at discharge", "only at discharge"],
)
def test_the_true_risk_is_found(data, monkeypatch, estimator, chances):
    monkeypatch.setattr("meds_lightning.generation.folder.write_tables", only_predictions)
    model, n_futures = ward_chain(data, *chances), 4_000
    out = generate(model, data, horizon="5d", n_futures=n_futures, estimator=estimator, **TASK)
    truth, found = true_risk(5, *chances), risks(out)
    error = np.sqrt(truth * (1 - truth) / (n_futures * len(found)))
    assert found.mean() == pytest.approx(truth, abs=3 * error)
    assert found.std() > 0


def only_predictions(path, tables, *_):
    """Thousands of files of trajectories would take most of the time."""
    if path.name == "predictions.parquet":
        pl.from_arrow(next(tables)).write_parquet(path)


def test_reach_needs_few_futures_for_a_rare_outcome(data):
    out = generate(ward_chain(data, 1e-5, 0.2), data, horizon="5d", estimator="reach", **TASK)
    np.testing.assert_allclose(risks(out), true_risk(5, 1e-5, 0.2), rtol=0.35)
    assert not (out / "trajectories").exists()


@pytest.mark.parametrize(("horizon", "n_days"), [("11h", 0), ("12h", 1), ("2d11h", 2), ("60h", 3)])
def test_reach_counts_each_step_up_to_the_horizon(data, horizon, n_days):
    out = generate(ward_chain(data, 0.1, 0), data, horizon=horizon, estimator="reach", **TASK)
    np.testing.assert_allclose(risks(out), 1 - 0.9**n_days, rtol=1e-6)


@pytest.mark.parametrize("estimator", ["count", "reach"])
def test_a_certain_outcome_ends_every_future(data, estimator):
    out = generate(ward_chain(data, 1, 0), data, estimator=estimator, **TASK)
    assert set(risks(out)) == {1}
    assert json.loads((out / "futures.json").read_text())["counts"]["reasons"]["outcome"] == 140


def test_the_temperature_divides_the_logits(data):
    settings = {"horizon": "1d", "estimator": "reach", "temperature": 2}
    out = generate(ward_chain(data, 0.1, 0), data, **settings, **TASK)
    np.testing.assert_allclose(risks(out), 0.1**0.5 / (0.1**0.5 + 0.9**0.5), rtol=1e-6)


def test_count_is_the_share_of_trajectories_with_the_outcome(data):
    out = generate(ward_chain(data, 0.2, 0.2), data, **TASK)
    died = (pl.col("code") == DEATH).sum() / 20
    shares = trajectories(out).group_by("subject_id").agg(died).sort("subject_id")["code"]
    np.testing.assert_allclose(risks(out), shares, rtol=1e-6)
    table = pl.read_parquet(out / "predictions.parquet")
    assert table[:, :3].equals(data.predict_dataset.labels_df)
    assert table.columns[3:] == ["predicted_boolean_value", "predicted_boolean_probability"]
    assert table["predicted_boolean_value"].to_list() == (shares > 0.5).to_list()
    unresolved = pl.read_parquet(out / "unresolved.parquet")
    assert unresolved["n_unresolved"].sum() == 0
    np.testing.assert_array_equal(unresolved["upper_bound"], risks(out))


def test_tasks_give_the_samples_and_a_lone_one_its_labels(ward, data):
    path = ward.root / "labels"
    expected = pl.read_parquet(generate(ward_chain(data), data, **TASK) / "predictions.parquet")
    for out, tasks, columns in [
        ("lone", {"death": path}, expected.columns),
        ("two", {"death": path, "again": Labels(path)}, expected.drop("boolean_value").columns),
    ]:
        out = generate(ward_chain(data), ward.data(transforms=TOKENS, tasks=tasks), out, **TASK)
        assert pl.read_parquet(out / "predictions.parquet").equals(expected[columns])


@pytest.mark.parametrize("estimator", ["count", "reach"])
def test_futures_that_run_out_of_tokens_give_bounds(data, estimator):
    """Four tokens are two days. Those who are still there count with what they had reached."""
    settings = {"max_new_tokens": 4, "n_futures": 100, "estimator": estimator}
    with pytest.raises(SettingError, match=r"max_new_tokens=4, which is over max_unresolved=0\.05"):
        generate(ward_chain(data, 0.2, 0.1), data, **settings, **TASK)
    assert not Path("out/predictions.parquet").exists()
    assert Path("out/unresolved.parquet").exists()
    assert Path("out/trajectories").exists() == (estimator == "count")

    settings["max_unresolved"] = 1
    with pytest.warns(DataWarning, match="ran out of max_new_tokens=4.* lower bounds"):
        out = generate(ward_chain(data, 0.2, 0.1), data, **settings, **TASK)
    unresolved = pl.read_parquet(out / "unresolved.parquet")
    assert unresolved.columns == ["subject_id", "prediction_time", "n_unresolved", "upper_bound"]
    assert risks(out).mean() == pytest.approx(true_risk(2, 0.2, 0.1), abs=0.05)
    assert unresolved["upper_bound"].mean() == pytest.approx(0.9, abs=0.04)  # All but day 1's 0.1.
    open_share = 1 if estimator == "count" else 0.8**2
    expected = risks(out) + open_share * unresolved["n_unresolved"].to_numpy() / 100
    np.testing.assert_allclose(unresolved["upper_bound"], expected, rtol=1e-6)


def test_without_an_outcome_futures_that_run_out_of_tokens_are_warned_of(data):
    with pytest.warns(DataWarning, match="ran out of max_new_tokens=4, so a rate"):
        assert len(trajectories(generate(ward_chain(data), data, max_new_tokens=4)))
