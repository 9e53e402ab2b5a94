"""Split files and code descriptions."""

from pathlib import Path

import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.settings.split_names import standardize
from meds_lightning.source.columns import Columns, id_column, require
from meds_lightning.source.files import read_table
from meds_lightning.source.participants import read_participants, subject_ids


def read_split_file(path: Path, known: pl.Series | None = None) -> pl.DataFrame:
    """`subject_id`, in the form of the `known` ids, and `split`, once for each subject in one."""
    columns = read_participants(path)
    names = columns.table.column_names
    require(path, names, id_column(names), "split")
    ids = subject_ids(columns, known)
    frame = pl.DataFrame({"subject_id": ids, "split": columns.words("split")})
    frame = frame.filter(pl.col("split").str.strip_chars() != "")
    standard = standardize(frame["split"].unique())
    frame = frame.with_columns(pl.col("split").replace(standard)).unique().sort(pl.all())
    twice = frame.filter(pl.col("subject_id").is_duplicated())
    if len(twice):
        subject = twice["subject_id"][0]
        raise DataError(
            f"{path} puts subject {subject} in two splits, {twice['split'][0]!r} and "
            f"{twice['split'][1]!r}. Give each subject one row."
        )
    return frame


def read_descriptions(path: Path | None) -> pl.DataFrame:
    """`code` and `description`, for the codes that have one."""
    if path is not None:
        columns = Columns(path, read_table(path, ["code"]))
        if {"code", "description"} <= set(columns.table.column_names):
            frame = pl.DataFrame([columns.text("code"), columns.text("description")])
            return frame.drop_nulls().unique("code", keep="first", maintain_order=True)
    return pl.DataFrame(schema={"code": pl.String, "description": pl.String})
