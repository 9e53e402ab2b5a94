import polars as pl
import pytest

from meds_lightning.errors import CacheError, DataError, SettingError
from meds_lightning.source.resharding import reshard
from tests.cohorts import day, rows, write


def beside_floats(folder, value):
    """What `reshard` makes of a value whose column another file has as empty floats."""
    source, out = folder / "tables", folder / "out"
    write(rows((1, 0, "A")).with_columns(more=pl.lit(None, pl.Float64)), source / "a.parquet")
    write(rows((1, 1, "B")).with_columns(more=value), source / "b.parquet")
    reshard(source, out)
    return pl.read_parquet(out / "data" / "00000.parquet")["more"][1]


@pytest.mark.parametrize("value", [2**53 + 1, day(2), day(2).date(), day(2) - day(1)])
def test_a_value_that_floats_would_change_is_refused(tmp_path, value):
    with pytest.raises(DataError, match=r"'more' of .*b\.parquet holds .* not survive as Float64"):
        beside_floats(tmp_path, value)


def test_an_integer_that_floats_hold_is_kept(tmp_path):
    assert beside_floats(tmp_path, 2**53 - 1) == 2**53 - 1


def resharded(folder, **tables):
    for name, frame in tables.items():
        write(frame, folder / "tables" / f"{name}.parquet")
    done = reshard(folder / "tables", folder / "out")
    report = "\n".join(map(str, done.tally.findings()))
    return pl.read_parquet(folder / "out" / "data" / "00000.parquet"), report


ONE = rows((1, 0, "A"))
FINE = day(0).replace(microsecond=123456)


def test_a_second_id_and_the_metadata_are_kept(tmp_path):
    (metadata := tmp_path / "tables" / "metadata").mkdir(parents=True)
    for name in ("dataset.json", "sites.csv"):
        (metadata / name).write_text('{"dataset_name": "ours"}')
    found, report = resharded(tmp_path, a=ONE.with_columns(patient_id=7), b=ONE)
    assert found["patient_id"].to_list() == [7, None]
    assert "1 subject(s) joined" in report
    for path in metadata.iterdir():
        assert (tmp_path / "out" / "metadata" / path.name).read_text() == path.read_text()


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_times_keep_their_finest_unit_and_their_zone(tmp_path, zone):
    ends = [pl.Series([FINE]).cast(pl.Datetime(unit, zone)) for unit in ("ms", "us")]
    found, _ = resharded(tmp_path, a=ONE.with_columns(end=ends[0]), b=ONE.with_columns(end=ends[1]))
    assert found["end"].dt.microsecond().to_list() == [123000, 123456]
    assert found["end"].dtype == ends[1].dtype


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (pl.lit(FINE).dt.replace_time_zone("UTC"), pl.lit(FINE), "have a zone in"),
        (pl.lit(["x"]), pl.lit("x"), "Rename the column"),
        (pl.lit(FINE).cast(pl.Datetime("ns")), pl.lit(FINE.replace(year=2300)), "not survive"),
    ],
)
def test_columns_that_do_not_go_together(tmp_path, first, second, cause):
    with pytest.raises(DataError, match=cause):
        resharded(tmp_path, a=ONE.with_columns(more=first), b=ONE.with_columns(more=second))


def test_rows_as_text_are_not_skipped(tmp_path):
    (tmp_path / "tables").mkdir()
    ONE.write_csv(tmp_path / "tables" / "labs.csv", separator=";")
    with pytest.raises(DataError, match=r"labs\.csv holds rows as text"):
        resharded(tmp_path, a=ONE)


def test_a_table_called_test_is_no_split(tmp_path):
    _, report = resharded(tmp_path, test=ONE, vitals=ONE)
    assert not (tmp_path / "out" / "metadata" / "subject_splits.parquet").exists()
    assert "named like a split" in report


def test_people_who_only_share_an_id_are_not_merged(tmp_path):
    with pytest.raises(DataError, match="different people who share ids"):
        resharded(tmp_path, a=rows((1, 0, "MEDS_BIRTH")), b=rows((1, 900, "MEDS_BIRTH")))


def test_what_a_killed_run_left_is_removed_and_nothing_else(tmp_path):
    write(ONE, tmp_path / "out.unfinished" / "_meds_lightning_work" / "out" / "0.parquet")
    mine = write(ONE, tmp_path / "out.unfinished" / "mine.parquet")
    with pytest.raises(SettingError, match="Move it away"):
        resharded(tmp_path, a=ONE)
    mine.unlink()
    resharded(tmp_path, a=ONE)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "tables"]


def test_a_full_disk(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pyarrow.parquet.ParquetWriter", fail)
    with pytest.raises(CacheError, match=r"out cannot be written .*No space left"):
        resharded(tmp_path, a=ONE)
    assert [path.name for path in tmp_path.iterdir()] == ["tables"]
