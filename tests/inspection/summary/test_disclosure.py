import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meds_lightning.inspection.summary.disclosure import Disclosure
from tests.cohorts import Cohort, labels, rows
from tests.inspection.summary.wards import FIRST_ID, messages, summary_of, ward

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12)), min_size=1, max_size=60))
def test_no_bin_and_no_tail_holds_few_subjects(pairs):
    values, owner = np.array(pairs).T
    disclosure = Disclosure(4)
    edges = disclosure.edges(values, owner, list(range(11)))
    sizes = [len(set(owner[np.digitize(values, edges) == at])) for at in range(1, len(edges))]
    assert len(sizes) == 1 or all(size == 0 or size >= 4 for size in sizes)
    for q in disclosure.quantiles(values, owner, [0, 0.1, 0.5, 0.9, 1]):
        assert q is None or min(len(set(owner[values <= q])), len(set(owner[values >= q]))) >= 4


def test_a_small_class_does_not_follow_from_the_total(tmp_path):
    summary = summary_of(ward([True] * 3 + [False] * 47), tmp_path / "a")
    assert summary["splits"]["samples"].to_list() == [50]
    assert summary["labels"].drop("split").rows() == [("False", None, None), ("True", None, None)]
    assert list(messages(summary, "small_class")) == ["train"]

    classes = ["a"] * 30 + ["b"] * 12 + ["secret"] * 2
    summary = summary_of(ward(classes, kind="categorical_value"), tmp_path / "b")
    expected = [("a", 30), ("b", None), ("<rare>", None)]
    assert summary["labels"].select("label", "samples").rows() == expected


def test_many_samples_of_few_subjects_are_hidden(tmp_path):
    entries = [(subject, day, "HR", day) for subject in range(3) for day in range(30)]
    marks = [(subject, day, day % 2 == 0) for subject in range(3) for day in range(30)]
    summary = summary_of(Cohort(rows(*entries), None, labels(*marks)), tmp_path)
    assert summary["splits"].row(0)[:3] == ("train", None, None)
    assert summary["labels"]["samples"].to_list() == [None, None]
    assert summary["lengths"].row(0)[1:4] == (None, None, None)
    assert summary["length_bins"]["samples"].drop_nulls().sum() == 0
    for name in ("padding", "codes", "values", "value_bins", "shifts"):
        assert summary[name].is_empty()


def test_rare_codes_and_values_appear_nowhere(tmp_path):
    def plant(number, _):
        rare = [(1, "SECRET", 123_456)] * 50 * (number < 9)
        return [
            *rare,
            (2, "COMMON", 987_654 if number == 0 else number),
            (3, "VALUED_IN_FEW", *[555_555] * (number < 9)),
        ]

    cohort = ward([True, False] * 60, plant, splits=["train"] * 80 + ["tuning"] * 40)
    text = str([frame.rows() for frame in summary_of(cohort, tmp_path).values()])
    assert "COMMON" in text
    assert "VALUED_IN_FEW" in text
    for secret in ("SECRET", "123456", "987654", "555555", str(FIRST_ID)[:5]):
        assert secret not in text


def test_the_few_who_lack_a_code_or_are_cut_do_not_follow_from_a_share(tmp_path):
    def plant(number, _):
        return [(None, "NEARLY_ALL")] * (number > 1) + [(1, "NOISE//0")] * 20 * (number == 7)

    summary = summary_of(ward([True, False] * 20, plant), tmp_path, max_seq_len=10)
    assert summary["codes"].filter(code="NEARLY_ALL").row(0)[2:] == (None, None)
    assert summary["lengths"].row(0) == ("train", 5, 5, None, None, None)
    assert summary["length_bins"].filter(longest=10).is_empty()


def test_the_few_left_out_do_not_follow_from_the_rest(tmp_path):
    entries = [(s, day, "HR") for s in range(30) for day in range(1 if s < 2 else 3)]
    summary = summary_of(Cohort(rows(*entries)), tmp_path, min_seq_len=2)
    assert summary["splits"].row(0)[:3] == ("train", 28, 28)
    assert summary["left_out"].rows() == [("train", None, "samples shorter than min_seq_len")]


def test_warnings_give_no_small_count(tmp_path):
    cohort = ward([True, False] * 20, lambda number, _: [(5, "MEDS_DEATH")] * (number < 3))
    assert messages(summary_of(cohort, tmp_path), "after_death")["train"].startswith(
        "train has labels"
    )
