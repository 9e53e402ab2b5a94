import numpy as np
import polars as pl
import pytest

from meds_lightning import QuantileBins, TimelineTokens
from meds_lightning.inspection.summary import duplicates
from tests.cohorts import Cohort, rows
from tests.inspection.summary.wards import messages, summary_of


def with_copies(n_events, change=lambda copies: copies, n_copies=12):
    """Subjects 0 to 59 train, and 60 to 79 are held out, as are copies of the first few."""
    rng = np.random.default_rng(0)
    entries = [(s, None, "HEIGHT", 170) for s in range(80)]
    entries += [(s, t, c, rng.normal()) for s in range(80) for t in range(n_events) for c in "AB"]
    originals = rows(*entries)
    copies = originals.filter(pl.col("subject_id") < n_copies).with_columns(pl.nth(0) + 100)
    everyone = pl.concat([originals, change(copies)])
    splits = {s: "train" if s < 60 else "held_out" for s in everyone["subject_id"]}
    return Cohort(everyone, splits)


def later(copies):
    return copies.with_columns(pl.col("time") + pl.duration(days=400))


def one_value(copies):
    is_last = pl.col("subject_id").is_last_distinct()
    return copies.with_columns(pl.col("numeric_value") + is_last.cast(pl.Float32))


@pytest.mark.parametrize(
    ("n_events", "change", "is_found"),
    [
        (3, pl.DataFrame.clone, True),
        (3, pl.DataFrame.reverse, True),
        (20, later, True),
        (3, later, False),
        (2, pl.DataFrame.clone, False),
        (20, one_value, False),
    ],
)
def test_records_under_two_ids(tmp_path, monkeypatch, n_events, change, is_found):
    monkeypatch.setattr(duplicates, "_BLOCK_ROWS", 50)
    summary = summary_of(with_copies(n_events, change), tmp_path)
    assert summary["duplicates"].rows() == [("held_out", "train", 12)] * is_found
    assert len(messages(summary, "duplicates")) == is_found


def test_a_few_are_found_through_transforms_and_not_counted(tmp_path):
    transforms = [QuantileBins(), TimelineTokens()]
    summary = summary_of(with_copies(9, n_copies=3), tmp_path, transforms=transforms)
    assert summary["duplicates"].rows() == [("held_out", "train", None)]
    assert messages(summary, "duplicates")["held_out"].startswith("held_out has subjects whose")
