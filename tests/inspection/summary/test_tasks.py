"""What `inspect` shows and hides of tasks and their draws."""

import polars as pl
import pytest

from meds_lightning import ByClass, Labels
from tests.cohorts import Cohort, day, rows, write

pytestmark = pytest.mark.filterwarnings("ignore:Among the labels")


@pytest.fixture(scope="module")
def sixty(tmp_path_factory):
    return Cohort(rows(*((s, 0, "A") for s in range(60)))).write(tmp_path_factory.mktemp("sixty"))


def summary(cohort, folder, values, **settings):
    frame = pl.DataFrame({"subject_id": range(60), "prediction_time": day(1), "y": values})
    task = Labels(write(frame, folder / "y.parquet"), "y")
    return cohort.data(tasks={"y": task}, **settings).summary()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None] * 3 + [True] * 20 + [False] * 37, [("False", None, 0.65), ("True", None, 0.35)]),
        ([None] * 10 + [True] * 20 + [False] * 30, [("False", 30, 0.6), ("True", 20, 0.4)]),
        ([["y"]] * 3 + [["x", "y"]] * 27 + [["x"]] * 30, [("x", None, None), ("y", 30, 0.5)]),
    ],
)
def test_no_small_count_follows_from_the_classes_by_subtraction(sixty, tmp_path, values, expected):
    assert (
        summary(sixty, tmp_path, values)["labels"]["label", "samples", "share"].rows() == expected
    )


@pytest.mark.parametrize(
    ("n_true", "balance", "served"), [(15, [45, 15], 90), (3, [None, None], None)]
)
def test_draws_neither_change_the_balance_nor_tell_a_small_class(
    sixty, tmp_path, n_true, balance, served
):
    frames = summary(sixty, tmp_path, [s < n_true for s in range(60)], draws=ByClass())
    assert frames["labels"]["samples"].to_list() == balance
    assert frames["splits"]["samples"].item() == 60
    assert frames["flow"].filter(step="served")["samples"].item() == served
