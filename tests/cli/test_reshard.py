import json

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest

from meds_lightning import MEDSDataModule
from meds_lightning.cli import reshard
from meds_lightning.errors import DataError, SettingError
from meds_lightning.source import shards
from tests.checks import assert_same_batches
from tests.cohorts import rows, write
from tests.source.serving import batches


def run(*args):
    reshard.run("reshard", list(map(str, args)))


def read(out):
    return pl.concat(map(pl.read_parquet, sorted((out / "data").iterdir())))


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("part_rows", [10_000, 60])
def test_files_by_year_are_refused_and_then_served_as_the_clean_dataset(
    cohort, tmp_path, monkeypatch, capsys, part_rows
):
    monkeypatch.setattr(shards, "PART_ROWS", part_rows)
    source, out = tmp_path / "years", tmp_path / "out"
    by_time = cohort.rows.sort("time", maintain_order=True)
    for (year,), own in by_time.group_by(pl.col("time").dt.year() // 2):
        write(own, source / f"{year}.parquet")
    splits = pl.DataFrame({"subject_id": list(cohort.splits), "split": cohort.splits.values()})
    splits.write_csv(source / "subject_splits.csv")
    before = files(source)
    with pytest.raises(DataError, match=f"only share ids.*meds-lightning reshard {source} OUT"):
        MEDSDataModule(source, cache_dir=tmp_path / "cache").setup()

    run(source, out)
    assert f"Read {len(cohort.rows):,} rows of 37 subjects" in capsys.readouterr().out
    assert files(source) == before
    assert {path.name for path in tmp_path.iterdir()} == {"years", "out", "cache"}
    assert read(out).equals(cohort.rows.sort("subject_id", "time", maintain_order=True))
    assert (len(list((out / "data").iterdir())) > 1) == (part_rows == 60)
    for schema, pattern in [
        (meds.DataSchema, "data/*"),
        (meds.CodeMetadataSchema, meds.code_metadata_filepath),
        (meds.SubjectSplitSchema, meds.subject_splits_filepath),
    ]:
        for path in list(out.glob(pattern)) or pytest.fail(f"no {pattern}"):
            schema.validate(pq.read_table(path))
    meds.DatasetMetadataSchema.validate(json.loads((out / "metadata/dataset.json").read_text()))
    assert_same_batches(batches(out), batches(cohort.root), exact=False)


def test_tables_keep_their_own_columns_zones_and_the_splits_of_their_folders(tmp_path, capsys):
    def zoned(*entries):
        return rows(*entries).with_columns(pl.col("time").dt.replace_time_zone("Asia/Tokyo"))

    source, out = tmp_path / "tables", tmp_path / "out"
    labs = zoned((1, 1, "LAB", float("inf")), (1, 0, "LAB", 2))
    write(labs.with_columns(visit=pl.Series([7, 8], dtype=pl.Int8)), source / "train/labs.parquet")
    notes = zoned((1, 1, "NOTE")).drop("numeric_value").with_columns(text_value=pl.lit("well"))
    write(notes, source / "train/notes.parquet")
    write(zoned((2, 0, "LAB", 3)).with_columns(visit=2**40), source / "test/labs.parquet")
    run(source, out)
    assert "1 values masked" in capsys.readouterr().out
    assert read(out).select(
        "subject_id", "code", "numeric_value", "visit", "text_value"
    ).rows() == [
        (1, "LAB", 2, 8, None),
        (1, "LAB", None, 7, None),
        (1, "NOTE", None, None, "well"),
        (2, "LAB", 3, 2**40, None),
    ]
    assert read(out)["time"][0] == labs["time"][1]
    splits = pl.read_parquet(out / meds.subject_splits_filepath)
    assert splits.rows() == [(1, "train"), (2, "held_out")]


@pytest.mark.parametrize(
    ("second", "change", "message"),
    [
        ("test/a.parquet", {}, "Subject 1 has rows in the folders of two splits"),
        ("train/b.parquet", {"code": None}, r"b\.parquet has rows with no code"),
        ("train/b.parquet", {"visit": pl.struct(a=1)}, r"b\.parquet has a type that does not go"),
    ],
)
def test_what_is_refused_leaves_nothing(tmp_path, second, change, message):
    own = rows((1, 0, "A")).with_columns(visit=pl.lit([1]))
    write(own, tmp_path / "source/train/a.parquet")
    write(own.with_columns(**change), tmp_path / "source" / second)
    with pytest.raises(DataError, match=message):
        run(tmp_path / "source", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(("out", "message"), [("source/new", "is within"), (".", "not an empty")])
def test_no_file_of_the_user_is_at_risk(tmp_path, out, message):
    write(rows((1, 0, "A")), tmp_path / "source/a.parquet")
    before = files(tmp_path)
    with pytest.raises(SettingError, match=message):
        run(tmp_path / "source", tmp_path / out)
    assert files(tmp_path) == before
