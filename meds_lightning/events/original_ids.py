"""The subjects of a pooled dataset under the ids that they had at their own sites."""

from pathlib import Path

import polars as pl

from meds_lightning.cohort.source import Source
from meds_lightning.source.columns import Columns, require
from meds_lightning.source.files import read_table

ORIGINAL_IDS = "original_ids.parquet"


def find_original_ids(source: Source) -> Path | None:
    beside = source.paths.split_file or source.paths.codes_file
    path = beside.with_name(ORIGINAL_IDS) if beside else None
    return path if path and path.is_file() else None


def at_their_sites(source: Source, subjects: pl.DataFrame) -> list[pl.DataFrame]:
    """For each site that was renumbered: its subjects with their old ids, and each one's `row`."""
    path = find_original_ids(source)
    if path is None:
        return []
    columns = Columns(path, read_table(path))
    require(path, columns.table.column_names, "subject_id", "site", "original_id")
    ids = pl.DataFrame(
        [columns.subject_ids(), columns.text("site"), columns.integers("original_id")]
    )
    renumbered = ids.filter(pl.col("subject_id") != pl.col("original_id"))
    found = subjects.with_row_index("row").join(renumbered, on="subject_id")
    return found.sort("site", "row").with_columns(subject_id="original_id").partition_by("site")
