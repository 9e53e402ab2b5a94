"""Labels that are legal but probably wrong: a warning at `setup`, and a finding in `inspect`."""

import warnings
from dataclasses import replace

import polars as pl
import pytest

from meds_lightning.errors import MEDSWarning
from meds_lightning.loading.front_end import NoConsole
from tests.cohorts import Cohort, labels, rows, write
from tests.inspection.summary.wards import FIRST_ID, data_of, messages, ward

WARD = ward([True, False] * 20)


def warned(data):
    with warnings.catch_warnings(record=True, action="always") as caught:
        data.setup()
    return [str(each.message) for each in caught if issubclass(each.category, MEDSWarning)]


def inspected(cohort, kind, **settings):
    """The finding of `inspect`, which raises no warning of its own for it."""
    data = data_of(cohort, **settings)
    data.front_end.console = NoConsole()
    assert warned(data) == []
    return list(messages(data.summary(), kind).values())


@pytest.mark.parametrize(
    ("kind", "values"),
    [("boolean_value", [True, False]), ("float_value", [1.5, 2]), ("categorical_value", "ab")],
)
def test_contradictions_are_counted_across_files(tmp_path, kind, values):
    cohort = ward([values[0]] * 40, kind=kind).write(tmp_path)
    write(cohort.labels[:20], tmp_path / "labels" / "1.parquet")
    assert warned(data_of(cohort)) == []
    other = cohort.labels[:3].with_columns(pl.lit(values[1], cohort.labels[kind].dtype).alias(kind))
    write(other, tmp_path / "labels" / "2.parquet")
    [message] = warned(data_of(cohort))
    assert message.startswith("Labels contradict each other at 3 prediction time")
    assert inspected(cohort, "contradiction")[0].startswith("Labels contradict each other at some")


@pytest.mark.parametrize(("n_early", "is_warned"), [(40, True), (38, True), (20, False)])
def test_labels_before_the_first_event(tmp_path, n_early, is_warned):
    births = rows(*((FIRST_ID + n, -9_000, "MEDS_BIRTH") for n in range(40)))
    marks = labels(*((FIRST_ID + n, -1 if n < n_early else 0, n % 2 == 0) for n in range(40)))
    cohort = replace(WARD, rows=pl.concat([births, WARD.rows]), labels=marks).write(tmp_path)
    assert ["before its subject's first" in m for m in warned(data_of(cohort))] == [
        True
    ] * is_warned
    assert len(inspected(cohort, "too_early")) == is_warned


def test_statics_alone_are_not_too_early(tmp_path):
    cohort = Cohort(rows((1, None, "SEX")), None, labels((1, 0, True))).write(tmp_path)
    assert warned(data_of(cohort)) == []


@pytest.mark.parametrize("twin", ["Home", "HOME ", "HO_ME", "HOME\u00a0"])
def test_classes_that_look_alike(tmp_path, twin):
    cohort = ward(["HOME"] * 20 + ["A+", "A-"] * 10 + [twin], kind="categorical_value")
    cohort = cohort.write(tmp_path)
    [message] = warned(data_of(cohort))
    assert f"spaces: 'HOME' and {twin!r}. Each" in message
    [finding] = inspected(cohort, "lookalikes")  # One subject has the twin, so it is not named.
    assert "HO" not in finding


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    """Of 40 subjects, 30 have a row a day, and 10 have one a week."""
    entries = [(s, day, "HR") for s in range(40) for day in range(0, 60, 1 if s < 30 else 7)]
    marks = labels(*((s, 60, s % 2 == 0) for s in range(40)))
    return Cohort(rows(*entries), None, marks).write(tmp_path_factory.mktemp("month"))


@pytest.mark.parametrize("batch_mode", ["SM", "SEM"])
def test_a_window_that_is_much_shorter_than_max_history(month, batch_mode):
    settings = {"max_history": "30d", "max_seq_len": 14, "batch_mode": batch_mode}
    [message] = warned(data_of(month, **settings))
    assert message.startswith("max_seq_len=14 cuts 75% of the train samples")
    assert inspected(month, "short_window", **settings) == [message]
    for twin in ({"max_seq_len": 15}, {"max_history": None}):
        assert warned(data_of(month, **settings | twin)) == []


def test_a_max_history_that_holds_no_event(month):
    [message] = warned(data_of(month, max_history="12h"))
    assert message.startswith("max_history leaves nearly all train samples without any event")
