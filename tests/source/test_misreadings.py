"""Tables that could be taken for something else, each beside its clean twin."""

import gzip
import warnings
from dataclasses import replace
from functools import partial

import polars as pl
import pytest

from meds_lightning import PatientSplit, PredefinedSplit
from meds_lightning.errors import DataError, DataWarning, MismatchError
from meds_lightning.labels.files import VALUE_COLUMNS, find_label_files
from meds_lightning.labels.joining import read_labels
from meds_lightning.settings.split_names import misspelled_splits
from meds_lightning.source.files import read_table
from tests.checks import as_version_1, assert_same_batches
from tests.cohorts import labels, random_cohort, write
from tests.source.serving import batches
from tests.source.test_refusals import COHORT, EARLY, LATE, read

pytestmark = pytest.mark.filterwarnings("error::meds_lightning.errors.MEDSWarning")

OPPOSITE = EARLY.with_columns(~pl.col("boolean_value"))


@pytest.mark.parametrize("second", [EARLY, OPPOSITE, LATE], ids=["same", "opposite", "later"])
@pytest.mark.parametrize(
    "folders",
    [
        ("01_mortality", "02_sepsis"),
        ("los_3", "los_7"),
        ("los-3/train", "los-7/train"),
        ("train/1.death", "train/2.sepsis"),
        ("2019_death", "2019_sepsis"),
        ("horizon=30", "horizon=90"),
        ("task1", "task2"),
        ("0", "1"),
    ],
    ids="+".join,
)
def test_folders_of_two_tasks_are_refused_however_they_are_numbered(tmp_path, folders, second):
    with pytest.raises(DataError, match=f"{folders[0]}/.* and .*{folders[1]}/.* two tasks"):
        read(tmp_path, {f"{folders[0]}/0.parquet": EARLY, f"{folders[1]}/0.parquet": second})


@pytest.mark.parametrize("names", [("01_mortality", "02_sepsis"), ("los_3", "los_7")])
def test_so_are_their_files(tmp_path, names):
    first, second = (f"{name}.parquet" for name in names)
    with pytest.raises(DataError, match=f"{first} and .*{second}"):
        read(tmp_path, {first: EARLY, second: OPPOSITE})
    differ_in_words = "mortality" in first
    expect = (
        partial(pytest.raises, DataError) if differ_in_words else partial(pytest.warns, DataWarning)
    )
    with expect(match=f"{first} and .*{second}"):
        read(tmp_path, {first: EARLY, second: EARLY})


@pytest.mark.parametrize(
    "names",
    [
        ("2019/11/0", "2019/12/0"),
        ("year=2019/month=1/0", "year=2019/month=2/0"),
        ("labels_2019Q4/0", "labels_2020Q1/0"),
        ("shard_0/labels", "shard_1/labels"),
        ("mortality_0", "mortality_1"),
        ("test_0", "train_0"),
        ("train-00000-of-00002", "train-00001-of-00002"),
    ],
)
def test_periods_and_parts_may_share_subjects(tmp_path, names):
    files = {f"{names[0]}.parquet": EARLY, f"{names[1]}.parquet": LATE}
    assert read(tmp_path, files).frame.equals(pl.concat([EARLY, LATE]))


def test_numbered_folders_of_different_subjects_are_one_task(tmp_path):
    assert read(tmp_path, {"0/a.parquet": EARLY[:1], "1/a.parquet": EARLY[1:]}).frame.equals(EARLY)


def as_text(frame, path):
    content = frame.write_csv(separator="\t" if ".tsv" in path.name.lower() else ",").encode()
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


@pytest.mark.parametrize("suffix", [".tsv", ".csv.gz", ".tsv.gz"])
def test_tables_are_read_by_their_suffix(tmp_path, suffix):
    root = (
        replace(COHORT, labels=labels(*((s, 0, s > 12) for s in COHORT.splits)))
        .write(tmp_path)
        .root
    )
    expected = batches(root, task_labels_dir=root / "labels")
    for path in (root / "labels" / "0.parquet", root / "metadata" / "subject_splits.parquet"):
        table = as_text(pl.read_parquet(path), path.with_suffix(suffix))
        path.unlink()
    assert_same_batches(batches(root, task_labels_dir=root / "labels"), expected)
    mine = PredefinedSplit(table.rename(root / f"MINE{suffix.upper()}"))
    found = batches(root, task_labels_dir=root / "labels" / f"0{suffix}", split=mine)
    assert_same_batches(found, expected)


def test_a_checkpoint_from_before_a_split_file_was_read_is_told_why(tmp_path):
    cohort = random_cohort(seed=0).write(tmp_path)
    path = tmp_path / "metadata" / "subject_splits.parquet"
    as_text(pl.read_parquet(path), path.with_suffix(".tsv"))
    path.unlink()
    state = cohort.data(split=PatientSplit()).state_dict()  # What the first release fell back on.
    with pytest.raises(MismatchError, match=r"overlooked .*subject_splits\.tsv"):
        cohort.data().load_state_dict(as_version_1(state))


def test_a_tsv_with_an_unnamed_index_keeps_its_columns(tmp_path):
    (path := tmp_path / "splits.tsv").write_text("\n\tsubject_id\tsplit\n0\t7\ttrain, mostly\n")
    assert read_table(path).to_pylist() == [{"": "0", "subject_id": "7", "split": "train, mostly"}]


def test_a_table_that_is_not_what_its_suffix_says(tmp_path):
    path = as_text(EARLY, tmp_path / "labels.csv.gz")
    for content in (path.read_bytes()[:-9], EARLY.write_csv().encode()):
        path.write_bytes(content)
        with pytest.raises(DataError, match="is what its suffix says"):
            read_labels([path])
    commas = as_text(EARLY, tmp_path / "commas.csv").rename(tmp_path / "commas.tsv")
    assert read_labels([commas]).frame.equals(EARLY)
    with pytest.raises(DataError, match=r"both TSV and CSV.GZ"):
        find_label_files(tmp_path)


@pytest.mark.parametrize("column", VALUE_COLUMNS)
def test_an_empty_value_column_is_named(tmp_path, column):
    empty = EARLY[:, :2].with_columns(pl.lit(None).alias(column))
    for path in (as_text(empty, tmp_path / "0.csv"), write(empty, tmp_path / "0.parquet")):
        labels = read_labels([path])
        assert f"{path.name} has no values in {column}," in str(labels.findings[0])
        assert labels.kind is None


def test_an_index_without_values_is_quiet(tmp_path):
    old_style = EARLY.with_columns(**dict.fromkeys(VALUE_COLUMNS))
    for frame in (EARLY[:, :2], old_style):
        assert read(tmp_path, {"0.parquet": frame}).kind is None


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *[(name, "train") for name in ("train.", "trian", "trainn", "'train'", "traning")],
        *[(name, "tuning") for name in ("tunning", "valdiation", "val.")],
        *[(name, "held_out") for name in ("held_ot", "hold-out", "tset", "held__out")],
    ],
)
def test_a_misspelled_split_is_named(name, meant):
    [warning] = misspelled_splits(["train", name])
    assert str(warning).startswith(f"{name!r} is read as a split of its own")
    assert f"not in {meant!r}" in str(warning)


def test_other_splits_are_quiet():
    own = ["calibration", "cal", "eval", "external", "pretrain", "test2", "west", "temporal", "?"]
    assert list(misspelled_splits([*own, "val", "tuning"])) == []


def test_the_misspelled_split_is_warned_of_on_a_warm_cache_too(tmp_path):
    cohort = replace(COHORT, splits=COHORT.splits | {12: "trian"}).write(tmp_path)
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            cohort.data().setup()
        assert ["'trian'" in str(each.message) for each in caught] == [True]
