import numpy as np
import polars as pl
import pytest

from meds_lightning.source import CodedRows
from meds_lightning.transforms.statistics import summarize_codes


@pytest.mark.parametrize("dtype", [pl.String, pl.Enum(["unused", "B", "also unused", "A"])])
def test_codes_are_summarized_alike_as_text_and_as_categories(dtype):
    rows = pl.DataFrame(
        {
            "subject_id": [7, 7, 7, 9, 9],
            "code": pl.Series(["A", "B", "A", "A", None], dtype=dtype),
            "numeric_value": pl.Series([1, None, 2, 6, 100], dtype=pl.Float32),
        }
    )
    summary = summarize_codes(CodedRows.from_frame(rows)).sort("code")
    assert summary.rows() == [("A", 3, 2, 3, 3, 3, 3.0, 14.0), ("B", 1, 1, 1, 0, 0, 0.0, 0.0)]


def test_subjects_are_counted_when_subjects_times_codes_pass_32_bits():
    subject = np.arange(50_000).repeat(3)
    code = (subject + np.tile([0, 0, 1], 50_000)) % 50_000
    rows = pl.DataFrame({"subject_id": subject, "code": code.astype(str)})
    summary = summarize_codes(CodedRows.from_frame(rows))
    assert summary.select("count", "n_subjects").unique().rows() == [(3, 2)]
    assert len(summary) == 50_000
