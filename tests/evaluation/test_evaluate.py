"""`evaluate`, against scikit-learn and against a known truth."""

import numpy as np
import polars as pl
import pytest
import torch

from meds_lightning.cli import evaluate as command
from meds_lightning.errors import DataError, DataWarning, LeakageWarning, MismatchError
from meds_lightning.evaluation import evaluate, metrics
from meds_lightning.models.scores import concordance

RISK = "predicted_boolean_probability"


def hourly(seed, n_subjects=200, most=20):
    """A subject's labels and risks are alike, so its rows are far from independent."""
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(n_subjects), rng.integers(5, most, n_subjects))
    seen, unseen = rng.normal(size=(2, n_subjects))[:, subject]
    logit = seen + 0.3 * rng.normal(size=len(subject)) - 1
    columns = {
        "subject_id": subject,
        "prediction_time": pl.Series(np.arange(len(subject))).cast(pl.Datetime("us")),
        "boolean_value": rng.random(len(subject)) < 1 / (1 + np.exp(-logit - unseen)),
        RISK: 1 / (1 + np.exp(-logit)),
    }
    return pl.DataFrame(columns)


def values(table, **where):
    return dict((table.filter(**where) if where else table).select("metric", "value").rows())


def groups(*names):
    return pl.DataFrame({"subject_id": range(len(names)), "site": names})


@pytest.mark.parametrize("decimals", [1, 9])
def test_boolean_values_are_scikit_learns_with_any_weights(decimals):
    scores = pytest.importorskip("sklearn.metrics")
    from sklearn.linear_model import LogisticRegression

    frame = hourly(0).with_columns(pl.col(RISK).round(decimals).clip(0.01, 0.99))
    label, risk = frame["boolean_value"].to_numpy(), frame[RISK].to_numpy()

    def expected(weight):
        line = LogisticRegression(C=1e12, tol=1e-10)
        line.fit(np.log(risk / (1 - risk))[:, None], label, weight)
        return {
            "auroc": scores.roc_auc_score(label, risk, sample_weight=weight),
            "auprc": scores.average_precision_score(label, risk, sample_weight=weight),
            "brier": scores.brier_score_loss(label, risk, sample_weight=weight),
            "calibration_slope": line.coef_.item(),
            "observed_expected": (weight @ label) / (weight @ risk),
        }

    assert values(evaluate(frame, n_resamples=2)) == pytest.approx(expected(np.ones(len(risk))))
    weight = np.random.default_rng(0).poisson(1, len(risk)).astype(float)
    assert metrics.boolean(risk, label)(weight) == pytest.approx(expected(weight), abs=5e-4)


def test_other_kinds_of_task():
    scores, rng = pytest.importorskip("sklearn.metrics"), np.random.default_rng(0)
    chances, band = rng.dirichlet([1, 1, 1], 90), rng.integers(3, size=90)
    applies, (days, risk) = rng.random((90, 3)) < 0.5, rng.integers(1, 12, (2, 90)).astype(float)
    event, names = rng.random(90) < 0.6, np.array(["a", "b", "c"])
    columns = {
        "subject_id": range(90),
        **{"band": names[band], "band/predicted_probabilities": chances.tolist()},
        **{"set": [names[row].tolist() for row in applies], "set/predicted_probabilities": chances},
        **{"stay": [None, *days[1:].tolist()], "stay/predicted_value": risk},
        **{"death": days, "death_event": event, "death/predicted_risk": risk},
    }
    frame = pl.DataFrame(columns)
    table = evaluate(frame, n_resamples=20, classes=dict.fromkeys(["band", "set"], names.tolist()))
    expected = {
        "band": {
            "auroc": scores.roc_auc_score(band, chances, multi_class="ovr"),
            "accuracy": scores.accuracy_score(band, chances.argmax(1)),
        },
        "set": {
            "auroc": scores.roc_auc_score(applies, chances, average="micro"),
            "auprc": scores.average_precision_score(applies, chances, average="micro"),
        },
        "stay": {
            "mae": scores.mean_absolute_error(days[1:], risk[1:]),
            "r2": scores.r2_score(days[1:], risk[1:]),
        },
        "death": {"concordance": concordance(*map(torch.tensor, (risk, days, event))).item()},
    }
    for task, figures in expected.items():
        assert values(table, task=task) == pytest.approx(figures)
    assert (table["low"] < table["high"]).all()

    weight = rng.poisson(1, 90)
    repeated = concordance(*(torch.tensor(it.repeat(weight)) for it in (risk, days, event)))
    found = metrics.survival(risk, np.column_stack([days, event]))(weight.astype(float))
    assert found["concordance"] == pytest.approx(repeated.item())

    lacking = frame.filter(pl.col("band") != "a").select(pl.col("^(subject_id|band.*)$"))
    with pytest.raises(DataError, match="Pass classes="):
        evaluate(lacking)
    found = values(evaluate(lacking, n_resamples=1, classes={"band": ["a", "b", "c"]}))
    assert found["accuracy"] == pytest.approx((chances.argmax(1) == band)[band > 0].mean())


def test_subjects_are_resampled_and_the_order_of_rows_is_irrelevant():
    frame = hourly(1)
    table = evaluate(frame, n_resamples=100)
    assert evaluate(frame.reverse(), n_resamples=100).equals(table)
    assert not evaluate(frame, n_resamples=100, seed=1).equals(table)
    tripled = evaluate(pl.concat([frame] * 3), n_resamples=100)
    assert tripled["low"].to_list() == pytest.approx(table["low"].to_list())


@pytest.mark.slow
def test_the_intervals_cover_the_truth():
    truth = evaluate(hourly(10_000, 100_000), n_resamples=1)["value"]
    covered = []
    for seed in range(400):
        table = evaluate(hourly(seed, 400), n_resamples=300, seed=seed)
        covered.append(((table["low"] <= truth) & (truth <= table["high"])).to_numpy())
    print(np.mean(covered, 0))
    assert 0.93 <= np.mean(covered) <= 0.97
    assert np.mean(covered, 0).min() >= 0.92


def test_groups_follow_all_and_small_ones_are_hidden():
    frame, by = hourly(2), groups(*["z"] * 100, *["a"] * 91, *["rare"] * 9)
    with pytest.warns(DataWarning, match="1 group"):
        table = evaluate(frame, by, n_resamples=20)
    shown = table.select("group", "n_subjects").unique(maintain_order=True)
    assert shown.rows() == [("all", 200), ("a", 91), ("z", 100)]
    alone = evaluate(frame.filter(pl.col("subject_id") < 100), n_resamples=20)
    assert table.filter(group="z").drop("group").equals(alone.drop("group"))


def test_differences_are_paired():
    frame = hourly(3)
    worse = frame.with_columns(pl.col(RISK).round(1).clip(0.01, 0.99)).reverse()
    table = evaluate(frame, against=worse, n_resamples=100)
    first, second = (evaluate(each, n_resamples=100) for each in (frame, worse))
    assert table["value"].equals(first["value"] - second["value"])
    assert table["high"][0] - table["low"][0] < (first["high"][0] - first["low"][0]) / 3
    for other in (frame[1:], frame.with_columns(pl.col("subject_id") + 1), hourly(4)):
        with pytest.raises(MismatchError, match="other samples"):
            evaluate(frame, against=other)


def test_bad_input():
    frame = hourly(5)
    quiet = pl.col("boolean_value") & (pl.col("subject_id") < 100)
    with pytest.raises(DataError, match="'b' has one class"):
        evaluate(frame.with_columns(quiet), groups(*"a" * 100, *"b" * 100))
    with pytest.raises(DataError, match="no site for 1 subject"):
        evaluate(frame, groups(*"a" * 199))
    with pytest.raises(DataError, match="not finite"):
        evaluate(frame.with_columns(pl.col(RISK).shift()))
    with pytest.raises(DataError, match="within 0 and 1"):
        evaluate(frame.with_columns(pl.col(RISK) * 2))
    with pytest.raises(DataError, match="no column could hold its labels"):
        evaluate(frame.drop("boolean_value"))
    with pytest.warns(LeakageWarning, match="'train'"):
        evaluate(frame.with_columns(split=pl.lit("train")), n_resamples=1)


def test_the_command_prints_the_table_and_its_page_keeps_text_as_text(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("jinja2")
    hourly(6).write_parquet("p.parquet")
    groups(*["<b>$x^$</b>"] * 100, *"b" * 100).write_csv("by.csv")
    command.run(
        "evaluate", ["p.parquet", "--by", "by.csv", "--n_resamples", "20", "--html", "out.html"]
    )
    auroc = evaluate("p.parquet", n_resamples=1)["value"][0]
    assert f"{auroc:.4f}" in capsys.readouterr().out
    page = (tmp_path / "out.html").read_text()
    assert "&lt;b&gt;$x^$" in page
    assert "<b>" not in page
    assert page.count("<img") == 3
