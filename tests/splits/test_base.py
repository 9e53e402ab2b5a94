from dataclasses import dataclass
from datetime import date

import polars as pl
import pytest

from meds_lightning import PatientSplit, PredefinedSplit, Split
from meds_lightning.errors import DataError, MissingPathError, SettingError
from meds_lightning.splits import assign_checked
from tests.cohorts import Cohort, day, rows
from tests.splits.subjects import parts, subjects


class Answers(Split):
    def __init__(self, **columns):
        self.columns = columns

    def assign(self, subjects):
        return pl.DataFrame(self.columns)


@dataclass(frozen=True)
class ByRemainder(Split):
    calibrating: int = 0

    def assign(self, subjects):
        calibrates = pl.col("subject_id") % 3 == self.calibrating
        name = pl.when(calibrates).then(pl.lit("calibration")).otherwise(pl.lit("train"))
        return subjects.select("subject_id", split=name)


@pytest.fixture
def six(tmp_path):
    return Cohort(rows(*((s, s, f"C{s}") for s in range(1, 7)))).write(tmp_path / "meds")


def members(data, split):
    return data.dataset(split).schema_df["subject_id"].to_list()


def test_an_answer_is_completed_and_its_names_made_standard():
    split = Answers(subject_id=[3, 1, 1, 2, 99], split=["Test", "TRAIN", "TRAIN", None, "val"])
    assert parts(split, subjects([4, 3, 2, 1])) == {1: "train", 2: None, 3: "held_out", 4: None}


def test_labels_end_with_the_rows_at_the_latest():
    until, labels_until = [date(2020, 1, 3)] * 3 + [None], [None, day(1), day(9), day(9)]
    split = Answers(subject_id=[1, 2, 3, 4], split="train", until=until, labels_until=labels_until)
    found = assign_checked(split, subjects([1, 2, 3, 4]))
    assert found["until"].to_list() == [day(2), day(2), day(2), None]
    assert found["labels_until"].to_list() == [day(2), day(1), day(2), day(9)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"subject_id": [1, 1], "split": ["train", "tuning"]}, "subject 1 in two splits"),
        ({"subject_id": [1], "fold": ["train"]}, "with subject_id and split"),
        ({"subject_id": [1], "split": ["All"]}, "means every subject"),
        ({"subject_id": [1], "split": ["train"], "until": [2021]}, "until as Int64"),
    ],
)
def test_a_wrong_answer_is_refused(columns, message):
    with pytest.raises(SettingError, match=message):
        assign_checked(Answers(**columns), subjects([1, 2]))


def test_a_users_split_shapes_the_fit_and_the_cache_key(six):
    data = six.data(split=ByRemainder(), test_split="calibration")
    assert data.test_dataset.schema_df["subject_id"].to_list() == [3, 6]
    assert list(data.vocabulary) == ["C1", "C2", "C4", "C5"]
    assert list(six.data(split=ByRemainder(1)).vocabulary) == ["C2", "C3", "C5", "C6"]
    assert data.fit_split == {
        "class_path": f"{__name__}.ByRemainder",
        "init_args": {"calibrating": 0},
        "version": 1,
        "n_subjects": {"calibration": 2, "train": 4},
    }


def test_the_loaders_seed_has_no_effect_on_the_split(six):
    first, second = (six.data(split=PatientSplit((0.5, 0.5)), seed=seed) for seed in (1, 2))
    assert members(first, "train") == members(second, "train")


def test_another_split_file_counts_by_its_content(six, tmp_path):
    path = tmp_path / "mine.csv"
    for first, second in ((1, 2), (2, 1)):
        others = "".join(f"{subject},test\n" for subject in (second, 3, 4, 5, 6, 77))
        path.write_text(f"subject_id,split\n{first},train\n{others}")
        data = six.data(split=PredefinedSplit(path))
        assert list(data.vocabulary) == [f"C{first}"]
        assert members(data, "held_out") == [second, 3, 4, 5, 6]


def test_a_split_file_that_is_missing_or_of_other_subjects_is_refused(six, tmp_path):
    path = tmp_path / "mine.csv"
    with pytest.raises(MissingPathError, match=r"mine\.csv"):
        six.data(split=PredefinedSplit(path)).setup()
    path.write_text("subject_id,split\n77,train\n")
    with pytest.raises(DataError, match="no training subjects"):
        six.data(split=PredefinedSplit(path)).setup()
