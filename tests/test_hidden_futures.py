"""Promise 1: ways in which the future, or the label, could reach a sample by a side door."""

from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from meds_lightning import (
    AgeTokens,
    ByClass,
    DropCodes,
    FilterRareCodes,
    Labels,
    MEDSEncoder,
    NextCodeModel,
    QuantileBins,
    Survival,
    TemporalSplit,
    TimeGapTokens,
    TimelineTokens,
    Transform,
)
from meds_lightning.errors import DataError, LeakageWarning, MismatchError, SettingError
from meds_lightning.trajectories import Action, Feature, TrajectoryDataModule
from tests.cohorts import Cohort, day, labels, rows, write
from tests.trainer.probes import trainer
from tests.transforms.reading import histories

BY_TIME = TemporalSplit(day(10), day(20))


def dated(root, time_of_day, as_dates=True):
    """Few rows of the type of dates, or many timestamps that are all at midnight."""
    n_subjects = 2 if as_dates else 50
    entries = [(s, t, code) for s in range(n_subjects) for t, code in enumerate("ABC")]
    frame = rows(*entries).cast({"time": pl.Date} if as_dates else {})
    marks = labels(*((s, 1 + time, True) for s, time in enumerate(time_of_day)))
    return Cohort(frame, labels=marks).write(root)


@dataclass(frozen=True)
class ToEndOfDay(Transform):
    def apply(self, rows, summary):
        return rows.with_columns(pl.col("time") + pl.duration(hours=23, minutes=59))


@pytest.mark.parametrize("as_dates", [True, False])
@pytest.mark.parametrize("times", [(1 / 3, 1 / 3), (0, 1 / 3), (0, 0.9999)])
def test_predictions_within_a_day_are_refused_on_dates(tmp_path, as_dates, times):
    cohort = dated(tmp_path, times, as_dates)
    with pytest.raises(DataError, match=r"dates and no times.*later that day.*23:59:59"):
        cohort.data(labelled=True).setup()
    moved = cohort.data(labelled=True, transforms=[ToEndOfDay()])
    assert histories(moved)[0] == ["A"]


@pytest.mark.parametrize("times", [(0, 0), (0.9995, 0.99999)])
def test_labels_that_go_by_days_too_are_served(tmp_path, times):
    assert histories(dated(tmp_path, times).data(labelled=True)) == [["A", "B"]] * 2


def test_the_encoder_and_trajectories_refuse_them_too(tmp_path):
    cohort = dated(tmp_path, (1 / 3, 1 / 3))
    cohort.data().save_fit("fit")
    with pytest.raises(DataError, match="dates and no times"):
        MEDSEncoder("fit").encode(cohort.rows, cohort.labels)
    design = {
        "features": {"b": Feature("B", "count")},
        "actions": {"c": Action("C", aggregate="count")},
    }
    design |= {"episode_start": "A", "episode_end": "C"}
    with pytest.raises(DataError, match=r"dates and no times.*step of whole days"):
        TrajectoryDataModule(cohort.root, **design).setup()
    assert len(TrajectoryDataModule(cohort.root, **design, step="1d").episodes("train")) == 2


@pytest.fixture
def years(tmp_path):
    entries = [(1, -9000, "DOB"), (1, 1.5, "A"), (1, 9.5, "B"), (2, -9000, "DOB"), (2, 25.5, "A")]
    return Cohort(rows(*entries), labels=labels((1, 9.6, True), (2, 26, False))).write(tmp_path)


def test_labels_need_a_gap_unless_they_are_censored_or_have_no_values(years, tmp_path):
    for given in ({"labelled": True}, {"tasks": {"y": Labels(years.root / "labels")}}):
        with pytest.raises(SettingError, match=r"needs a gap.*'30d'.*'0d'"):
            years.data(**given, split=BY_TIME).setup()
    ends = write(years.labels.with_columns(end=day(40)), tmp_path / "ends.parquet")
    index = write(years.labels[:, :2], tmp_path / "index.parquet")
    for given in (
        {"tasks": {"y": Survival(ends, "end", "boolean_value")}},
        {"task_labels_dir": index},
    ):
        assert len(years.data(**given, split=BY_TIME).train_dataset) == 1


def test_a_gap_of_zero_makes_the_fit_that_none_does(years):
    years.data(split=BY_TIME).save_fit("first")
    years.data(labelled=True, split=replace(BY_TIME, gap="0d"), cache_dir="c").save_fit("zero")
    assert Path("first").read_bytes() == Path("zero").read_bytes()


def test_a_mapped_birth_is_no_first_event(years, tmp_path):
    (tmp_path / "map.csv").write_text("code,to\nDOB,MEDS_BIRTH\n")
    data = years.data(split=BY_TIME, code_map=tmp_path / "map.csv")
    assert data.fit_split["n_subjects"] == {"train": 1, "held_out": 1}
    assert histories(data, "held_out") == [["MEDS_BIRTH", "A"]]


@dataclass(frozen=True)
class FollowUp(Transform):
    def apply(self, rows, summary):
        later = rows.filter(code="B").with_columns(
            pl.col("time") + pl.duration(days=5), code=pl.lit("LATER")
        )
        return pl.concat([rows, later])


def test_rows_that_a_transform_adds_after_the_cut_are_cut_and_counted(years):
    first = years.rows.filter(pl.col("code") != "DOB")
    cohort = Cohort(first).write(years.root / "first")
    data = cohort.data(split=BY_TIME, transforms=[FollowUp(), TimelineTokens()])
    assert histories(data) == [["TIMELINE//START", "A", "B"]]
    assert "LATER" not in data.vocabulary
    assert "1 rows cut at the end of their split's period" in data.front_end.prepared.report()


@pytest.fixture
def leaky(tmp_path):
    entries = [(s, -18_262.4, "MEDS_BIRTH") for s in (1, 2, 3)]
    entries += [(s, time, "A", s) for s in (1, 2, 3) for time in (-1.1, -0.9)]
    entries += [(1, 1.1, "DIED", 1.0), (1, None, "RACE")]
    return Cohort(rows(*entries), {1: "train", 2: "train", 3: "held_out"}).write(tmp_path)


@pytest.mark.parametrize(
    "earlier",
    [TimeGapTokens(), AgeTokens(), QuantileBins(2), QuantileBins(2, "shared"), FilterRareCodes(2)],
    ids=lambda transform: type(transform).__name__,
)
def test_a_drop_that_leaves_traces_is_refused(leaky, earlier):
    with pytest.raises(SettingError, match="Put DropCodes first"):
        leaky.data(transforms=[earlier, DropCodes("^DIED$")]).setup()
    first, second = histories(leaky.data(transforms=[DropCodes("^DIED$"), earlier]))
    assert len(first) == len(second)


@pytest.mark.parametrize("codes", ["^RACE", "^MEDS_BIRTH", "^TIME_GAP//10y"])
def test_a_later_drop_of_statics_the_birth_or_tokens_is_fine(leaky, codes):
    data = leaky.data(transforms=[AgeTokens(), TimeGapTokens(), DropCodes(codes)])
    assert "rows removed (DropCodes)" in data.front_end.prepared.report()


def test_a_fit_that_leaves_traces_opens_but_gives_no_score(leaky):
    leaky.data(transforms=[TimeGapTokens(), DropCodes("DIED")], accept=["leakage"]).save_fit("fit")
    with pytest.raises(MismatchError, match="Put DropCodes first"):
        leaky.data(fitted_from="fit").test_dataloader()
    with pytest.warns(LeakageWarning, match="Put DropCodes first"):
        leaky.data(fitted_from="fit").predict_dataloader()


def test_a_table_has_a_row_for_each_label_whatever_the_draws(cohort):
    drawn = cohort.data(labelled=True, draws=ByClass(9))
    assert len(drawn.train_dataset) > len(drawn.tabulate("train"))
    assert_frame_equal(drawn.tabulate("train"), cohort.data(labelled=True).tabulate("train"))


@pytest.mark.parametrize("normalization", ["zscore", "robust", "none"])
def test_a_table_has_the_sources_values_beside_an_outlier(tmp_path, normalization):
    given = [1e12, 55.0, 60.0, 65.1, 0.0]
    entries = [(s, 0.5, "HR", value) for s, value in enumerate(given)]
    cohort = Cohort(rows(*entries), labels=labels(*((s, 1, True) for s in range(5)))).write(
        tmp_path
    )
    table = cohort.data(labelled=True, normalization=normalization).tabulate("train")
    assert table["HR/1d/last"].equals(pl.Series(given, dtype=pl.Float32))


@pytest.mark.parametrize(
    ("end", "observed", "remedy"),
    [
        ([day(9), None, None], [True, False, False], "end of follow-up"),
        ([None, day(9), day(9)], [True, False, False], "time of the event"),
        ([day(9), None, None], [True, None, None], "end of follow-up"),
    ],
)
def test_survival_labels_that_are_missing_by_their_outcome(leaky, end, observed, remedy):
    table = labels((1, 0), (2, 0), (3, 0)).with_columns(
        end=pl.Series(end), died=pl.Series(observed)
    )
    task = Survival(write(table, leaky.root / "ends.parquet"), "end", "died")
    with pytest.raises(DataError, match=remedy):
        leaky.data(tasks={"death": task}).setup()


def test_overlapping_windows_score_each_token_once(cohort):
    windows = {"seq_sampling_strategy": "step_through", "step_through_overlap": 3}
    data = cohort.data(max_seq_len=6, **windows)
    outputs = trainer().predict(NextCodeModel(data.vocab_size), data)
    lengths = cohort.rows.filter(pl.col("subject_id").is_in(cohort.members("held_out")))
    lengths = lengths.drop_nulls("time").group_by("subject_id").len()["len"]
    assert sum(int(each["n_predicted"].sum()) for each in outputs) == (lengths - 1).sum()
