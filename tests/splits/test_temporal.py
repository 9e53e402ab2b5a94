from datetime import date, datetime, timedelta, timezone

import pytest

from meds_lightning import TemporalSplit, TimelineTokens
from meds_lightning.errors import SettingError
from meds_lightning.splits import assign_checked
from tests.cohorts import Cohort, day, labels, rows
from tests.splits.subjects import parts, subjects
from tests.transforms.reading import histories, report

TICK = timedelta(microseconds=1)


def test_periods_include_their_start():
    frame = subjects(range(1, 6), first_days=[9.99, 10, 19.99, 20, None])
    found = assign_checked(TemporalSplit(day(10), day(20), gap="2d"), frame)
    assert found.select("split", "until", "labels_until").rows() == [
        ("train", day(10), day(8)),
        ("tuning", day(20), day(18)),
        ("tuning", day(20), day(18)),
        ("held_out", None, None),
        (None, None, None),
    ]


@pytest.mark.parametrize(
    ("first_day", "split", "until"), [(1, "train", day(10)), (99, "held_out", None)]
)
def test_everyone_may_be_in_one_period(first_day, split, until):
    found = assign_checked(TemporalSplit(day(10), day(10)), subjects([1, 2], None, [first_day] * 2))
    assert found.select("split", "until", "labels_until").rows() == [(split, until, until)] * 2


def test_equal_boundaries_make_no_tuning_split():
    found = parts(TemporalSplit(day(10), day(10)), subjects([1, 2], first_days=[9, 10]))
    assert found == {1: "train", 2: "held_out"}


@pytest.mark.parametrize(
    "spelling",
    [
        date(2020, 1, 11),
        datetime(2020, 1, 11),
        "2020-01-11 00:00:00",
        "2020-01-11T00:00:00Z",
        datetime(2020, 1, 11, 2, tzinfo=timezone(timedelta(hours=2))),
    ],
)
def test_every_spelling_of_a_time_is_the_same_split(spelling):
    assert TemporalSplit(spelling, "2021-01-01") == TemporalSplit("2020-01-11", "2021-01-01")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("2021-01-01", "2020-01-01"), "Swap"),
        (("01/02/2020", "2021-01-01"), "tuning_from='01/02/2020'"),
        (("2020-01-01", 2021), "held_out_from=2021"),
        (("2020-01-01", "2021-01-01", 30), "gap=30"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        TemporalSplit(*settings)


@pytest.fixture
def years(tmp_path):
    return Cohort(
        rows(
            (1, None, "F"),
            (1, 1, "A"),
            (1, day(10) - TICK, "B"),
            (1, 10, "LATE"),
            (2, 2, "A"),
            (3, -9000, "MEDS_BIRTH"),
            (3, 12, "A"),
            (3, 20, "B"),
            (4, 25, "B"),
            (4, 900, "LATE"),
            (5, None, "F"),
            (5, -9000, "MEDS_BIRTH"),
        ),
        labels=labels(
            (1, 7.9, True),
            (1, 8, True),
            (1, 15, True),
            (3, 17, False),
            (3, 19, True),
            (4, 999, True),
        ),
    ).write(tmp_path)


def test_records_are_cut_at_their_period_and_a_cut_one_has_no_end(years):
    data = years.data(split=TemporalSplit(day(10), day(20)), transforms=[TimelineTokens()])
    start, end = "TIMELINE//START", "TIMELINE//END"
    with pytest.warns(UserWarning, match=r"1 subject\(s\) in no split"):
        assert list(data.vocabulary) == ["A", "B", "F", end, start]
    assert histories(data, "train") == [[start, "A", "B"], [start, "A", end]]
    assert histories(data, "tuning") == [[start, "<unk>", "A"]]
    assert histories(data, "held_out") == [[start, "B", "<unk>", end]]
    assert "2 rows cut at the end of their split's period" in report(data)


@pytest.mark.parametrize(
    ("gap", "n_cut", "kept"), [("0d", 1, [7.9, 8, 17, 19, 999]), ("2d", 3, [7.9, 17, 999])]
)
def test_labels_past_the_period_or_within_the_gap_are_cut(years, gap, n_cut, kept):
    data = years.data(labelled=True, split=TemporalSplit(day(10), day(20), gap))
    with pytest.warns(UserWarning, match=rf"{n_cut} label\(s\) past their split's period"):
        found = data.dataset("all").labels_df
    assert found["prediction_time"].to_list() == [day(number) for number in kept]


def test_rows_stamped_with_the_birth_do_not_start_a_record(tmp_path):
    """As data converted from OMOP has sex and race."""
    births = [(subject, -9000, code) for subject in (1, 2) for code in ("SEX//F", "MEDS_BIRTH")]
    cohort = Cohort(rows(*births, (1, 1, "A"), (2, 25, "A"))).write(tmp_path)
    data = cohort.data(split=TemporalSplit(day(10), day(20)))
    assert data.fit_split["n_subjects"] == {"train": 1, "held_out": 1}
