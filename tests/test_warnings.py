"""Every warning has one of our classes, so that a study can filter by class."""

import warnings

import pytest

from meds_lightning import MEDSDataModule, PatientSplit, errors
from meds_lightning.errors import DataWarning, LeakageWarning, SettingWarning, ShiftWarning
from tests.cohorts import Cohort, labels, rows, write
from tests.conftest import REPOSITORY

TWO = Cohort(rows((71, 0, "A"), (72, 0, "A")), {71: "train", 72: "held_out"})


def another_split(root):
    TWO.write(root).data().save_fit("fit")
    return MEDSDataModule(root, fitted_from="fit", split=PatientSplit((1, 0)))


def other_codes(root):
    TWO.write(root / "first").data().save_fit("fit")
    return Cohort(rows((5, 0, "B"))).write(root / "second").data(fitted_from="fit")


def two_label_files(root):
    write(labels((71, 0, True)), root / "labels" / "los_3.parquet")
    write(labels((71, 0, True)), root / "labels" / "los_7.parquet")
    return TWO.write(root).data(labelled=True)


def no_split(root):
    return MEDSDataModule(write(TWO.rows, root / "rows.parquet"))


@pytest.mark.parametrize(
    ("make", "category"),
    [
        (another_split, LeakageWarning),
        (other_codes, ShiftWarning),
        (two_label_files, DataWarning),
        (no_split, SettingWarning),
    ],
)
def test_a_warning_has_its_class_and_the_users_line_and_names_no_subject(tmp_path, make, category):
    data = make(tmp_path)
    with pytest.warns(errors.MEDSWarning) as caught:
        data.setup()
    assert {each.category for each in caught} == {category}
    assert {each.filename for each in caught} == {__file__}
    assert "71" not in str(caught[0].message).replace(str(tmp_path), "")


def test_clean_data_raises_none(cohort):
    with warnings.catch_warnings(action="error", category=errors.MEDSWarning):
        assert len(cohort.data(labelled=True).train_dataloader()) == 2


def test_every_warning_goes_through_warn_user():
    sources = (REPOSITORY / "meds_lightning").rglob("*.py")
    assert [path.name for path in sources if "warnings.warn(" in path.read_text()] == ["errors.py"]


def test_a_warning_shows_its_class_under_lightnings_format(tmp_path):
    with pytest.warns(SettingWarning) as caught:
        no_split(tmp_path).setup()
    shown = warnings.formatwarning(caught[0].message, SettingWarning, "/lightning/study.py", 7)
    assert shown.startswith("/lightning/study.py:7: SettingWarning: ")
