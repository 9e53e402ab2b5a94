"""Class names that look the same, and differ in their encoding."""

import polars as pl
import pytest

from meds_lightning import Labels
from meds_lightning.labels.targets import TaskTarget
from tests.cohorts import Cohort, labels, rows, write

COMPOSED, DECOMPOSED, UNBROKEN = "\xe9tat a", "e\u0301tat a", "\xe9tat\xa0a"


def data_of(root, values, **settings):
    """The last subject is for tuning."""
    subjects = range(len(values))
    splits = dict.fromkeys(subjects, "train") | {subjects[-1]: "tuning"}
    cohort = Cohort(rows(*((s, 0, "A") for s in subjects)), splits).write(root / "meds")
    table = labels(*((s, 1) for s in subjects)).with_columns(y=pl.Series(values))
    data = cohort.data(tasks={"y": Labels(write(table, root / "y.parquet"), "y")}, **settings)
    data.setup()
    return data


def served(data):
    [batch] = data.dataset("all").get_dataloader(batch_size=8)
    return batch["y"].tolist()


@pytest.mark.filterwarnings("error::meds_lightning.errors.DataWarning")
def test_they_are_one_class(tmp_path):
    data = data_of(tmp_path, [DECOMPOSED, COMPOSED, UNBROKEN, "home", DECOMPOSED])
    assert data.classes == ["home", COMPOSED]
    assert served(data) == [1, 1, 1, 0, 1]
    assert data.dataset("tuning").labels_df["y"].to_list() == [COMPOSED]


def test_also_in_lists(tmp_path):
    data = data_of(tmp_path, [[DECOMPOSED, COMPOSED], ["home"], [], [DECOMPOSED]])
    assert served(data) == [[False, True], [True, False], [False, False], [False, True]]


def test_trainings_own_spelling_and_order_stay(tmp_path):
    data = data_of(tmp_path, [DECOMPOSED, "home", COMPOSED])
    assert data.classes == [DECOMPOSED, "home"]
    assert served(data) == [0, 1, 0]


def test_a_checkpoint_with_both_spellings_keeps_both(tmp_path):
    data = data_of(tmp_path, [DECOMPOSED, COMPOSED, "home", DECOMPOSED])
    classes = [DECOMPOSED, "home", COMPOSED]
    data.front_end.follow({"task_info": {"y": {"kind": "categorical", "classes": classes}}})
    assert data.classes == classes
    assert served(data) == [0, 2, 1, 0]


def test_a_missing_list_stays_missing():
    given = pl.Series("y", [None, [DECOMPOSED]])
    target = TaskTarget.of(given, {"kind": "multilabel", "classes": [COMPOSED]})
    assert target.given.to_list() == [None, [COMPOSED]]


def test_shots_count_them_as_one_class(tmp_path):
    data = data_of(tmp_path, [DECOMPOSED, COMPOSED, UNBROKEN, "home", DECOMPOSED], shots=1)
    assert data.class_counts == [1, 1]
