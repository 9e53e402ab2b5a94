import polars as pl
import pytest

from meds_lightning import TemporalSplit
from tests.cohorts import day
from tests.inspection.summary.test_summary import BY_HAND
from tests.inspection.summary.wards import data_of, summary_of, ward

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")


def test_a_flow_worked_out_by_hand(tmp_path):
    assert summary_of(BY_HAND, tmp_path, min_count=1, min_seq_len=2)["flow"].rows() == [
        ("all", "in the source", 7, 8),
        ("all", "labels for subjects without data", 0, -2),
        ("all", "subjects in no split", -1, -1),
        ("train", "in the split", 4, 4),
        ("train", "subjects without a usable label", -1, 0),
        ("train", "samples shorter than min_seq_len", -1, -1),
        ("train", "served", 2, 3),
        ("tuning", "in the split", 1, 0),
        ("tuning", "subjects without a usable label", -1, 0),
        ("tuning", "served", 0, 0),
        ("held_out", "in the split", 1, 1),
        ("held_out", "served", 1, 1),
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"split": TemporalSplit(day(500), day(750), gap="5d")},
        {
            "task_labels_dir": None,
            "seq_sampling_strategy": "step_through",
            "step_through_stride": 2,
        },
    ],
    ids=["labels", "windows"],
)
def test_the_flow_adds_up_to_what_is_served(cohort, settings):
    data = data_of(cohort, train_fraction=0.7, min_seq_len=4, max_seq_len=6, **settings)
    flow = data.summary(1)["flow"]
    served = flow.filter(step="served")
    for split, _, subjects, samples in served.rows():
        ids = data.dataset(split).schema_df["subject_id"]
        assert (subjects, samples) == (ids.n_unique(), len(ids))
    changes = flow.filter(~pl.col("step").is_in(["in the split", "served"]))
    assert len(changes) > 4
    assert changes[:, 2:].sum().equals(served[:, 2:].sum())
    assert flow.row(0)[2:] == (37, 37 if "task_labels_dir" in settings else len(cohort.labels))


def test_no_total_gives_a_small_loss_away(tmp_path):
    splits = ["train"] * 30 + ["tuning"] * 20
    cohort = ward([True, False] * 25, lambda n, _: [(1, "MORE")] * (n > 2), splits=splits)
    assert summary_of(cohort, tmp_path, min_seq_len=6)["flow"].rows() == [
        ("all", "in the source", None, None),
        ("train", "in the split", None, None),
        ("train", "samples shorter than min_seq_len", None, None),
        ("train", "served", 27, 27),
        ("tuning", "in the split", 20, 20),
        ("tuning", "served", 20, 20),
    ]
