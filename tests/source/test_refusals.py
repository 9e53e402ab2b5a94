"""What cannot be read without guessing is refused, naming the file, the cause and the remedy."""

import shutil

import polars as pl
import pyarrow as pa
import pytest

from meds_lightning import MEDSDataModule
from meds_lightning.errors import DataError, SettingError
from meds_lightning.findings import warn
from meds_lightning.labels.files import find_label_files
from meds_lightning.labels.joining import read_labels
from tests.cohorts import Cohort, labels, rows, write
from tests.source.serving import rewrite

COHORT = Cohort(
    rows(*((subject, time, "A", 1.0) for subject in (11, 12, 13, 14) for time in (0, 1))),
    {11: "train", 12: "train", 13: "tuning", 14: "held_out"},
    labels((11, 1, True), (12, 1, False), (13, 1, True)),
)
SHARD, SPLITS, LABELS = "data/1.parquet", "metadata/subject_splits.parquet", "labels/0.parquet"


def change(**columns):
    return lambda frame: frame.with_columns(**columns)


def rename(**names):
    return lambda frame: frame.rename(names)


def first_null(name):
    return change(**{name: pl.when(pl.int_range(pl.len()) > 0).then(name)})


def zoned(name):
    return change(**{name: pl.col(name).dt.replace_time_zone("UTC")})


def twice(name):
    return lambda frame: frame.to_arrow().append_column(name, frame[name].to_arrow())


@pytest.fixture
def root(tmp_path):
    return COHORT.write(tmp_path / "meds", n_shards=2).root


def refusal(root, error=DataError, **settings):
    with pytest.raises(error) as caught:
        MEDSDataModule(root, **settings).setup()
    return str(caught.value)


SOURCE_FAULTS = [
    (SHARD, change(subject_id=11), "Subject 11 is in two shards"),
    (SHARD, first_null("subject_id"), "no subject_id (null)"),
    (SHARD, change(subject_id=None), "no subject_id (null)"),
    (SHARD, first_null("code"), "no code (null)"),
    (SHARD, change(code=None), "no code (null)"),
    (SHARD, change(code=1.5), "Write it as text"),
    (SHARD, change(code=pl.concat_list("code")), "Write it as text"),
    (SHARD, change(subject_id=pl.lit("P12")), "holds 'P12'"),
    (SHARD, change(subject_id=pl.lit("012")), "text such as '012'"),
    (SHARD, change(subject_id=12.5), "not exact whole numbers"),
    (SHARD, change(subject_id=2.0**53), "not exact whole numbers"),
    (SHARD, change(subject_id=pl.lit(2**63, pl.UInt64)), "64-bit integers"),
    (SHARD, rename(time="timestamp"), "no 'time' column. It has ['subject_id', 'timestamp', "),
    (SHARD, rename(subject_id="id"), "no 'subject_id' column"),
    (SHARD, rename(time="prediction_time"), "no 'time' column"),
    (SHARD, twice("time"), "two columns called 'time'"),
    (SHARD, lambda _: pa.table({"patient_id": [1], "events": [[{"time": 1}]]}), "MEDS 0.2"),
    (SHARD, change(time=pl.col("time").cast(pl.String)), "holds text. Write it as timestamps"),
    (SHARD, change(time=pl.col("time").cast(pl.Int64)), "Write it as timestamps"),
    (SHARD, change(time=pl.duration(hours=1)), "Write it as timestamps"),
    (SHARD, zoned("time"), "have a zone and those in"),
    (SHARD, change(numeric_value=pl.lit("1,5")), "Write it as numbers"),
    (SHARD, rename(numeric_value="value"), "every number would be lost"),
    (SHARD, rename(numeric_value="numerical_value"), "every number would be lost"),
    (SHARD, rename(numeric_value="Numeric_Value"), "every number would be lost"),
    (SPLITS, change(subject_id=12), "puts subject 12 in two splits"),
    (SPLITS, first_null("subject_id"), "no subject_id (null)"),
    (SPLITS, rename(split="fold"), "no 'split' column"),
    (SPLITS, change(split=pl.lit("held_out")), "no training subjects"),
    (SPLITS, change(subject_id=pl.col("subject_id") + 100), "no training subjects"),
    (SPLITS, pl.DataFrame.clear, "no training subjects"),
]


@pytest.mark.parametrize(("name", "fault", "cause"), SOURCE_FAULTS)
def test_a_faulty_source_is_refused_and_leaves_no_entry(root, name, fault, cause):
    rewrite(root / name, fault)
    message = refusal(root)
    assert cause in message
    assert str(root / name) in message
    assert not list(root.glob(".meds_lightning/events-*"))


@pytest.mark.parametrize("name", [SHARD, SPLITS, LABELS])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-20],
        lambda content: b"",
        lambda content: b"subject_id,time,code\n",
        lambda content: content[:4] + bytes(100) + content[104:],
    ],
)
def test_a_file_that_is_not_whole_parquet(root, name, damage):
    (root / name).write_bytes(damage((root / name).read_bytes()))
    message = refusal(root, task_labels_dir=root / "labels")
    assert f"{root / name} is not a readable parquet file" in message


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (first_null("subject_id"), "no subject_id (null)"),
        (first_null("prediction_time"), "no prediction_time (null)"),
        (first_null("boolean_value"), "no boolean_value (null)"),
        (change(boolean_value=2), "holds 2. Write it as true and false"),
        (change(integer_value=1), "values in boolean_value and integer_value"),
        (change(boolean_value=None, integer_value=1.5), "not exact whole numbers"),
        (change(boolean_value=None, float_value=float("inf")), "infinite"),
        (change(prediction_time=pl.lit("2020-01-01")), "holds text"),
        (rename(prediction_time="time"), "no 'prediction_time' column"),
        (rename(boolean_value="label"), "its labels would be lost"),
        (rename(boolean_value="bool_value"), "its labels would be lost"),
        (zoned("prediction_time"), "have a zone, and the data's are naive"),
        (change(subject_id=99), "matches any subject"),
        (pl.DataFrame.clear, "no rows"),
    ],
)
def test_faulty_labels(root, fault, cause):
    rewrite(root / LABELS, fault)
    message = refusal(root, task_labels_dir=root / LABELS)
    assert cause in message
    assert str(root / LABELS) in message


def test_naive_labels_for_zoned_data(root):
    rewrite(root / "data", zoned("time"))
    assert "are naive, and the data's have a zone" in refusal(root, task_labels_dir=root / "labels")


HEADER = "subject_id,prediction_time,boolean_value\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "It has []"),
        (HEADER.encode(), "no rows"),
        (HEADER.encode("utf-16"), "UTF-8"),
        (HEADER.replace(",", " ").encode(), "or tabs between them"),
        (b"11,2020-01-01,true\n", "one line names the columns"),
        (f"{HEADER[:-1]},boolean_value\n11,2020-01-01,1,0\n".encode(), "two columns called"),
        (f"{HEADER}11,01/02/2020,1\n".encode(), "ISO times"),
        (f"{HEADER}11,43831,1\n".encode(), "ISO times"),
        (f"{HEADER}11,2020-01-01T00:00Z,1\n12,2020-01-01T00:00,1\n".encode(), "all with a zone"),
        (f"{HEADER}1.1E+01,2020-01-01,1\n".encode(), "holds '1.1E+01'"),
        (f"{HEADER}11,2020-01-01,maybe\n".encode(), "holds 'maybe'"),
        (f"{HEADER}11,2020-01-01,1\n12,2020-01-01\n".encode(), "no boolean_value (null)"),
        (f"{HEADER}11,2020-01-01,1,0\n".encode(), "has 4 cells, and the header has 3"),
    ],
)
def test_faulty_csv_labels(tmp_path, content, cause):
    (path := tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(DataError) as caught:
        read_labels([path])
    assert cause in str(caught.value)
    assert str(path) in str(caught.value)


def read(folder, files):
    for name, frame in files.items():
        write(frame, folder / name)
    labels = read_labels(find_label_files(folder))
    warn(labels.findings)
    return labels


EARLY, LATE = labels((1, 0, True), (2, 0, False)), labels((1, 9, True))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"death/train/0.parquet": EARLY, "stay/train/0.parquet": LATE}, "like two tasks"),
        ({"death_24h/0.parquet": EARLY, "death_48h/0.parquet": LATE}, "like two tasks"),
        ({"task=a/0.parquet": EARLY[:, :2], "task=b/0.parquet": LATE[:, :2]}, "like two tasks"),
        ({"death.parquet": EARLY, "stay.parquet": labels((2, 0, True))}, "both label subject 2"),
        ({"0.parquet": EARLY, "1.parquet": labels((3, 0, 1.5), kind="float_value")}, "one task"),
        ({"0.parquet": EARLY, "1.parquet": LATE[:, :2]}, "null or no labels"),
        ({"0.parquet": EARLY, "1.parquet": zoned("prediction_time")(LATE)}, "with a zone"),
        ({"0.parquet": EARLY, "0.csv": EARLY}, "both parquet and CSV"),
        ({"0.parquet": EARLY, "s.parquet": pl.DataFrame({"split": ["train"]})}, "a split file"),
    ],
)
def test_a_labels_folder_that_holds_more_than_one_task(tmp_path, files, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, files)


def test_files_with_other_names_that_label_one_subject_are_two_tasks(tmp_path):
    with pytest.raises(DataError, match=r"death.parquet and .*stay.parquet both label subject"):
        read(tmp_path, {"death.parquet": EARLY, "stay.parquet": LATE})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        ("train/0.parquet", "tuning/0.parquet"),
        ("train.parquet", "val.parquet"),
        ("2019/labels_1.parquet", "2020/labels_2.parquet"),
        ("year=2019/part-0001-af3.snappy.parquet", "year=2020/part-0002-b7.snappy.parquet"),
    ],
)
def test_one_tasks_files_may_share_subjects(tmp_path, names):
    assert len(read(tmp_path, dict(zip(names, (EARLY, LATE), strict=True))).frame) == 3


def test_differently_named_files_with_their_own_subjects_are_one_task(tmp_path, recwarn):
    files = {"north/a.parquet": EARLY[:1], "south/b.parquet": EARLY[1:]}
    assert read(tmp_path, files).frame.equals(EARLY)
    assert not recwarn


@pytest.mark.parametrize("argument", ["data_dir", "task_labels_dir", "fitted_from"])
def test_a_missing_path(root, argument):
    with pytest.raises(FileNotFoundError, match=f"{argument} is .*typo"):
        MEDSDataModule(**{"data_dir": root, argument: root / "typo"}).setup()
    assert not (root / "typo").exists()


@pytest.mark.parametrize("name", [SHARD, SPLITS, "data/more"])
def test_a_link_to_nothing(root, name):
    (root / name).unlink(missing_ok=True)
    (root / name).symlink_to("unmounted")
    assert str(root / name) in refusal(root, FileNotFoundError)


def test_no_shards_or_no_rows(root):
    rewrite(root / "data", pl.DataFrame.clear)
    assert "have no rows" in refusal(root)
    shutil.rmtree(root / "data")
    assert f"no MEDS shards in {root}" in refusal(root)


def test_a_folder_above_the_dataset_would_lose_its_split(root):
    assert f"above the dataset {root}" in refusal(root.parent)


def test_statics_that_leave_no_room(tmp_path):
    Cohort(rows((7, None, "A"), (7, None, "B"), (7, 0, "C"))).write(tmp_path)
    message = refusal(tmp_path, SettingError, static_inclusion_mode="prepend", max_seq_len=2)
    assert "subject 7 take 2 of max_seq_len=2" in message


@pytest.mark.parametrize(
    "settings",
    [
        {"max_history": "1d"},
        {"batch_mode": "packed", "group_by_length": True},
        {"step_through_stride": 2},
        {"seq_sampling_strategy": "random", "task_labels_dir": "labels"},
    ],
)
def test_settings_that_contradict_each_other(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        MEDSDataModule("not looked at", **settings)
