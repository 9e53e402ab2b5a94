"""Evaluating on the subjects that trained the fit."""

import io
import zipfile
from dataclasses import replace

import polars as pl
import pytest

from meds_lightning import PatientSplit
from meds_lightning.errors import LeakageWarning
from tests.cohorts import labels
from tests.events.test_shift import ABROAD, CODE, VALUE, caught, hospital, released, site
from tests.inspection.summary.wards import messages

SUBJECT = pl.col("subject_id")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    marks = labels(*((subject, 999, subject % 3 == 0) for subject in range(0, 120, 2)))
    cohort = replace(hospital(0), labels=marks).write(tmp_path_factory.mktemp("home"))
    cohort.data().save_fit(cohort.root / "fit")
    return cohort


def leaks(action):
    texts = (str(each) for each in caught(action) if isinstance(each, LeakageWarning))
    return [text.split(" that trained")[0] for text in texts if " that trained" in text]


@pytest.mark.parametrize("split", ["all", "train"])
@pytest.mark.parametrize("fit", [None, "new", "released"])
def test_they_are_counted_once_and_only_when_evaluated(home, fit, split):
    path = {"new": home.root / "fit", "released": released(home.root / "fit")}.get(fit)
    data = home.data(fitted_from=path, test_split=split, accept=["leakage"])
    assert leaks(lambda: (data.setup("fit"), data.dataset("all"), data.predict_dataloader())) == []
    expected = [f"{split!r} has 100 subject(s)"]
    assert leaks(lambda: (data.setup("test"), data.test_dataloader())) == expected


def test_only_those_with_samples_count(home):
    data = home.data(labelled=True, predict_split="all")
    assert leaks(data.predict_dataloader) == ["'all' has 50 subject(s)"]
    assert messages(data.summary(), "trainers")["all"].startswith("'all' has 50 subjects that")


@pytest.mark.parametrize(
    ("change", "count"),
    [
        (lambda rows: rows.with_columns(VALUE * 2), 100),
        (lambda rows: rows.filter(CODE != "VISIT"), 100),
        (lambda rows: rows.with_columns(pl.col("time") + pl.duration(days=9)), 100),
        (lambda rows: rows.filter(SUBJECT >= 70, CODE != "TEMP"), 30),
        (lambda rows: rows.filter(SUBJECT == 7), 1),
        (lambda rows: rows.filter(SUBJECT >= 100), 0),
        (lambda rows: ABROAD, 0),
    ],
    ids=["values", "rows", "dates", "partial", "one", "unseen", "others with the same ids"],
)
def test_a_copy_of_the_source(home, tmp_path, change, count):
    data = site(change(home.rows), tmp_path, home.root / "fit")
    assert leaks(data.test_dataloader) == [f"'all' has {count} subject(s)"] * bool(count)


def test_a_released_fit_knows_an_edited_copy_by_its_split(home, tmp_path):
    copy = replace(home, rows=home.rows.filter(CODE != "VISIT")).write(tmp_path)
    data = copy.data(fitted_from=released(home.root / "fit"), test_split="all", accept=["leakage"])
    assert leaks(data.test_dataloader) == ["'all' has 100 subject(s)"]


def test_validating_on_them_under_a_new_split(home, tmp_path):
    copy = replace(home, rows=home.rows.filter(SUBJECT < 100)).write(tmp_path)
    data = copy.data(fitted_from=home.root / "fit", split=PatientSplit())
    assert leaks(lambda: data.setup("fit")) == ["'tuning' has 10 subject(s)"]


def test_a_fit_holds_no_id_and_no_date(home):
    with zipfile.ZipFile(home.root / "fit") as archive:
        trainers = pl.read_parquet(io.BytesIO(archive.read("trainers_v1.parquet")))
    assert (len(trainers), trainers.dtypes) == (100, [pl.UInt64, *[pl.UInt8] * 3])
    assert trainers["subject"].min() > 10**12
