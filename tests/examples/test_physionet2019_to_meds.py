"""The converter of PhysioNet 2019, on a stay worked out by hand."""

import runpy

import polars as pl

from tests.conftest import REPOSITORY

STAY = """HR|Age|Gender|Unit1|Unit2|HospAdmTime|ICULOS|SepsisLabel
NaN|70|0|1|0|-3|2|0
90|70|0|1|0|-3|3|1
"""


def test_a_stay_becomes_rows_and_hourly_labels(tmp_path):
    (tmp_path / "p000007.psv").write_text(STAY)
    convert = runpy.run_path(REPOSITORY / "examples/physionet2019_to_meds.py")["convert"]
    convert(tmp_path, tmp_path / "out", seed=0)
    rows = pl.read_parquet("out/data").select(pl.col("time").dt.hour(), "code", "numeric_value")
    assert rows.rows() == [
        (None, "Age", 70),
        (None, "HospAdmTime", -3),
        (None, "SEX//F", None),
        (None, "UNIT//MICU", None),
        (2, "ICULOS", 2),
        (3, "ICULOS", 3),
        (3, "HR", 90),
    ]
    assert pl.read_parquet("out/labels/sepsis_hourly")["boolean_value"].to_list() == [False, True]
    assert pl.read_parquet("out/outcomes.parquet")["onset_hour"].item() == 9
