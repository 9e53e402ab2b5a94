"""A clone needs nothing beside it but the data that docs/data.md fetches."""

import re

import polars as pl

from benchmarks.cohort import write_cohort
from tests.conftest import REPOSITORY


def test_configs_read_the_folders_that_the_docs_fill():
    texts = "".join(path.read_text() for path in REPOSITORY.glob("configs/*.yaml"))
    folders = set(re.findall(r"data_dir: (\S+)", texts))
    fetched = set(re.findall(r"\| `(data/\w+)`", (REPOSITORY / "docs/data.md").read_text()))
    of_how_to = {"data/physionet2019"}
    assert {folder for folder in folders if not folder.startswith("runs/")} | of_how_to == fetched
    assert "../" not in texts


def test_the_benchmarks_cohort_stays_the_same(tmp_path):
    n_rows = write_cohort(tmp_path, 30, per_shard=10)
    rows, labels = pl.read_parquet("data"), pl.read_parquet("labels/task")
    found = n_rows, rows["code"].n_unique(), rows["time"].max().year, labels["boolean_value"].sum()
    assert found == (23597, 4838, 2012, 7)
