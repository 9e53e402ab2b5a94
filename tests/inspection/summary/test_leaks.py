from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from meds_lightning import FilterRareCodes, MEDSDataModule, QuantileBins
from tests.cohorts import Cohort, labels, rows, write
from tests.inspection.summary.wards import FIRST_ID, messages, summarize, summary_of, ward

DIED = [number % 5 == 0 for number in range(300)]


def leaks(summary):
    return summary["leaks"].select("code", "when", "label").rows()


def when(condition, day=4.5):
    return lambda number, outcome: [(day, "PLANTED")] * bool(condition(number, outcome))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda n, died: died, ("present", "True", 60, 1.0)),
        (lambda n, died: died and n % 25 == 0, ("present", "True", 12, 1.0)),
        (lambda n, died: not died, ("present", "False", 240, 1.0)),
        (lambda n, died: not died and n % 2, ("present", "False", 120, 1.0)),
        (lambda n, died: not died or n % 3, ("absent", "True", 20, 1.0)),
        (lambda n, died: died or n % 20 == 1, ("present", "True", 75, 0.8)),
    ],
    ids=["all", "a fifth", "negatives", "half the negatives", "by absence", "with exceptions"],
)
def test_a_planted_code_is_found(tmp_path, condition, expected):
    summary = summary_of(ward(DIED, when(condition)), tmp_path)
    assert summary["leaks"].drop("description").rows() == [("PLANTED", *expected)]
    assert messages(summary, "leak")["train"].startswith("PLANTED gives the label away")


@pytest.mark.parametrize(
    ("day", "settings", "is_visible"),
    [
        (5, {}, True),
        (5.0001, {}, False),
        (1.5, {"max_seq_len": 4}, True),
        (1.5, {"max_seq_len": 3}, False),
        (1.5, {"max_seq_len": 3, "batch_mode": "SEM"}, False),
        (1.5, {"max_history": "3d"}, False),
        (None, {"max_seq_len": 1}, True),
        (None, {"static_inclusion_mode": "omit"}, False),
    ],
)
def test_only_what_the_model_gets_counts(tmp_path, day, settings, is_visible):
    summary = summary_of(ward(DIED, when(lambda n, died: died, day)), tmp_path, **settings)
    assert leaks(summary) == [("PLANTED", "present", "True")] * is_visible


def test_a_risk_factor_or_a_coincidence_is_no_leak(tmp_path):
    def plant(number, died):
        risk = [(1, "RISK")] * (number % 2 == 0 if died else number % 11 == 0)
        return [*risk, (2, f"RARE//{number % 100}")]  # Twenty of these are in positives alone.

    assert leaks(summary_of(ward(DIED, plant), tmp_path)) == []


def test_one_subject_with_many_labels_is_one_witness(tmp_path):
    cohort = ward(DIED, when(lambda n, died: n == 0))
    many = labels(*[(FIRST_ID, 6 + day, True) for day in range(500)])
    cohort = replace(cohort, labels=pl.concat([cohort.labels, many]))
    assert leaks(summary_of(cohort, tmp_path)) == []


def test_a_leak_in_the_last_of_many_labels_is_found(tmp_path):
    entries = [(s, day, "HR") for s in range(60) for day in range(40)]
    entries += [(s, 39, "PLANTED") for s in range(15)]
    marks = [(s, day, s < 15 and day == 39) for s in range(60) for day in range(40)]
    summary = summary_of(Cohort(rows(*entries), None, labels(*marks)), tmp_path)
    assert leaks(summary) == [("PLANTED", "present", "True")]


def test_categorical_labels(tmp_path):
    bands = ["short", "medium", "long"] * 100
    cohort = ward(bands, when(lambda n, band: band == "medium" and n % 4 == 0), "categorical_value")
    assert leaks(summary_of(cohort, tmp_path)) == [("PLANTED", "present", "medium")]


@pytest.mark.parametrize("kind", ["float_value", "integer_value"])
def test_numeric_labels(tmp_path, kind):
    days = np.random.default_rng(0).lognormal(3, 1, 300).astype(int).tolist()
    summary = summary_of(ward(days, when(lambda n, days: days > 80), kind), tmp_path)
    assert leaks(summary) == [("PLANTED", "present", "in its top quarter")]


@pytest.mark.parametrize("normalization", ["zscore", "robust", "none"])
def test_a_value_that_is_the_label(tmp_path, normalization):
    days = np.random.default_rng(0).lognormal(2, 1, 300).tolist()
    cohort = ward(days, lambda n, days: [(0, "HOURS", 24 * days)], "float_value")
    [(code, sign, _)] = leaks(summary_of(cohort, tmp_path, normalization=normalization))
    assert (code, sign.endswith("above its mean")) == ("HOURS", True)
    unread = summary_of(cohort, tmp_path, normalization=normalization, include_numeric_value=False)
    assert leaks(unread) == []


@pytest.mark.parametrize("normalization", ["zscore", "robust", "none"])
@pytest.mark.parametrize("limit", [0.7, 1.5, 2])
def test_a_label_in_both_tails_of_a_value(tmp_path, normalization, limit):
    scores = np.random.default_rng(0).normal(size=600)
    cohort = ward((abs(scores) > limit).tolist(), lambda n, _: [(1, "SODIUM", 140 + 4 * scores[n])])
    [(code, sign, _)] = leaks(summary_of(cohort, tmp_path, normalization=normalization))
    assert (code, "deviation" in sign) == ("SODIUM", True)


def test_passes_over_blocks_of_codes_find_the_same(tmp_path, monkeypatch):
    cohort = ward(DIED, lambda n, died: [(1, "A_LEAK")] * died + [(1, "Z_LEAK")] * (n % 15 == 0))
    at_once = summary_of(cohort, tmp_path)["leaks"]
    monkeypatch.setattr("meds_lightning.inspection.summary.leaks._PASS_CELLS", 50)
    assert at_once["code"].to_list() == ["A_LEAK", "Z_LEAK"]
    assert summary_of(cohort, tmp_path)["leaks"].equals(at_once)


@pytest.mark.parametrize(("batch_mode", "unit"), [("SM", "measurements"), ("SEM", "events")])
def test_the_length_of_the_history(tmp_path, batch_mode, unit):
    def plant(number, died):
        return [(0.1 + k / 20, "NOISE//0") for k in range(number % 4 + 6 * died)]

    summary = summary_of(ward(DIED, plant), tmp_path, batch_mode=batch_mode)
    expected = "the length of the history", f"over 8 {unit}", "True", 60, 1.0
    assert summary["history_leaks"].rows() == [expected]
    assert messages(summary, "history_leak")["train"].startswith("The length of the history gives")


def test_the_time_since_the_last_event(tmp_path):
    marks = labels(*((FIRST_ID + n, 4 if died else 5 + n % 7, died) for n, died in enumerate(DIED)))
    summary = summary_of(replace(ward(DIED), labels=marks), tmp_path)
    expected = "the time since the last event", "at most 0 days", "True", 60, 1.0
    assert summary["history_leaks"].rows() == [expected]
    assert summary["leaks"].is_empty()


def test_a_threshold_with_few_subjects_beyond_it_is_hidden(tmp_path):
    cohort = ward([n < 9 for n in range(300)], lambda n, died: [(1, "NOISE//0")] * 9 * died)
    expected = "the length of the history", "long", "True", None, None
    assert summary_of(cohort, tmp_path)["history_leaks"].rows() == [expected]


def test_sicker_subjects_with_somewhat_longer_histories_are_no_leak(tmp_path):
    sizes = np.random.default_rng(0).poisson(np.where(DIED, 11, 8))
    cohort = ward(DIED, lambda n, _: [(4 + sizes[n - 1] / 50, "NOISE//0")] * sizes[n])
    assert summary_of(cohort, tmp_path)["history_leaks"].is_empty()


def test_a_leak_survives_being_made_unknown(tmp_path):
    cohort = ward(DIED, lambda n, died: [(4, f"CAUSE_OF_DEATH//{n}")] * died)
    summary = summary_of(cohort, tmp_path, transforms=[FilterRareCodes(min_subjects=2)])
    assert leaks(summary) == [("<unk>", "present", "True")]


def test_a_rare_leak_is_reported_but_not_named(tmp_path):
    cohort = ward(DIED, when(lambda n, died: died and n < 45))
    summary = summary_of(cohort, tmp_path)
    assert summary["leaks"].rows() == [(None, None, "present", "True", None, None)]
    assert "A code that fewer than 10 subjects have" in messages(summary, "leak")["train"]
    assert summary_of(cohort, tmp_path, min_count=9)["leaks"]["code"].to_list() == ["PLANTED"]


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("task", ["mortality", "sofa", "stay_days", "stay_band"])
def test_no_false_alarm_on_physionet(real_data, cache_dir, task):
    root = real_data / "physionet2012"
    data = MEDSDataModule(root, cache_dir=cache_dir, task_labels_dir=root / "labels" / task)
    found = summarize(data)["warnings"].filter(pl.col("kind") != "no_history")
    [outliers] = found["message"]  # Those are real, such as a pH in the hundreds.
    assert "far outlier(s)" in outliers


@pytest.mark.parametrize("transforms", [[], [QuantileBins()]], ids=["plain", "binned"])
def test_predicting_death_at_discharge_in_the_mimic_demo(
    real_data, cache_dir, tmp_path, transforms
):
    root = real_data / "mimic_iv_demo"
    events = pl.read_parquet(root / "data" / "**" / "*.parquet")
    stays = events.filter(pl.col("code").str.starts_with("HOSPITAL_DISCHARGE")).select(
        "subject_id", prediction_time="time", boolean_value=pl.col("code").str.ends_with("//DIED")
    )
    task = write(stays, tmp_path / "labels.parquet")
    data = MEDSDataModule(root, cache_dir=cache_dir, task_labels_dir=task, transforms=transforms)
    assert leaks(summarize(data))[0] == ("HOSPITAL_DISCHARGE//DIED", "present", "True")
