"""A dataset as people write it is served exactly as the clean one is."""

import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meds_lightning import PredefinedSplit
from meds_lightning.source import shards
from tests.checks import assert_same_batches
from tests.cohorts import random_cohort, write
from tests.source.serving import batches, rewrite

_RANDOM = random_cohort(seed=5, n_subjects=15)
# Whole values, so that every numeric type can hold them.
CLEAN = replace(_RANDOM, rows=_RANDOM.rows.with_columns(pl.col("numeric_value").round()))
SPLITS = "metadata/subject_splits.parquet"
SPLIT_TABLE = pl.DataFrame({"subject_id": list(CLEAN.splits), "split": list(CLEAN.splits.values())})
FORMS = {}


def form(change):
    """Registers a change to the clean dataset. It may return the arguments that it calls for."""
    FORMS[change.__name__] = change
    return change


def reshard(root, name_of, rows=CLEAN.rows):
    shutil.rmtree(root / "data")
    names = pl.Series([name_of(subject) for subject in rows["subject_id"]])
    for name in names.unique():
        write(rows.filter(names == name), root / name)


def retype(name, kind):
    def change(frame):
        table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
        column = table[name].dictionary_encode() if pa.types.is_dictionary(kind) else table[name]
        return table.set_column(table.column_names.index(name), name, column.cast(kind))

    return change


def shuffled(rows, seed):
    """In any order, except that each event's rows keep theirs."""
    place = pl.Series(np.random.default_rng(seed).permutation(len(rows)))
    return rows.with_columns(place=place).sort(pl.col("place").sort().over("subject_id", "time"))


def as_csv(path, change=lambda text: text, **options):
    text = pl.read_parquet(path).write_csv(**options)
    path.unlink()
    path.with_suffix(".csv").write_bytes(change(text).encode())


def both_as_csv(root, change=lambda text: text, **options):
    as_csv(root / SPLITS, change, **options)
    as_csv(root / "labels/0.parquet", change, **options)


@form
def shards_nested_deeply(root):
    reshard(root, lambda subject: f"data/a/b{subject % 2}/c/part-{subject % 3}.snappy.parquet")


@form
def other_suffixes(root):
    names = ["0.PARQUET", "1.pq", "2.parquet.gzip"]
    reshard(root, lambda subject: f"data/{names[subject % 3]}")


@form
def one_shard(root):
    reshard(root, lambda _: "data/all.parquet")


@form
def a_shard_for_each_subject(root):
    reshard(root, lambda subject: f"data/{sorted(CLEAN.splits).index(subject)}.parquet")


@form
def folders_that_disagree_with_the_split_file(root):
    reshard(root, lambda subject: f"data/{['train', 'held_out'][subject % 2]}/0.parquet")


def _only_paths(pattern, **names):
    def change(root):
        reshard(root, lambda s: pattern.format(names.get(CLEAN.splits[s], CLEAN.splits[s])))
        shutil.rmtree(root / "metadata")

    return change


FORMS["split_folders"] = _only_paths("data/{}/0.parquet")
FORMS["split_folders_respelled"] = _only_paths("{}/0.parquet", tuning="Val", held_out="TEST")
FORMS["split_partitions"] = _only_paths("data/split={}/0.parquet", tuning="validation")
FORMS["split_named_files"] = _only_paths("data/{}.snappy.parquet", held_out="test")


@form
def no_data_folder(root):
    reshard(root, lambda subject: f"{subject % 2}.parquet")
    write(CLEAN.rows.select("code").unique(), root / "metadata/codes.parquet")
    write(CLEAN.rows, root / "metadata/copy.parquet")
    batches(root, cache_dir=root / "visible cache")


@form
def everything_in_one_folder(root):
    reshard(root, lambda _: "events.parquet")
    (root / SPLITS).rename(root / "subject_splits.parquet")
    write(CLEAN.rows.select("code").unique(), root / "codes.parquet")
    write(CLEAN.labels, root / "mortality.parquet")


@form
def data_dir_is_a_file(root):
    reshard(root, lambda _: "all.parquet")
    return {"data_dir": root / "all.parquet"}


@form
def data_dir_is_the_data_folder(root):
    return {"data_dir": root / "data"}


@form
def labels_with_times_and_codes_among_the_shards(root):
    timed = CLEAN.labels.with_columns(time="prediction_time")
    write(timed, root / "data/mortality.parquet")
    write(timed.with_columns(code=pl.lit("ADMIT")), root / "data/labels/0.parquet")
    return {"task_labels_dir": root / "data/labels"}


@form
def incomplete_codes_file(root):
    codes = pl.DataFrame({"code": ["C1", "UNUSED"], "description": ["One", None]})
    write(codes, root / "metadata/codes.parquet")
    (root / "metadata/dataset.json").write_text("not even JSON")


@form
def meds_0_3_0(root):
    rewrite(root, lambda frame: frame.rename({"subject_id": "patient_id"}))
    (root / SPLITS).rename(root / "metadata/patient_splits.parquet")


TYPES = {
    "subject_id": [pa.int32(), pa.uint16(), pa.float64(), pa.decimal128(20), pa.string()],
    "time": [pa.timestamp("ns"), pa.timestamp("ms"), pa.timestamp("s")],
    "code": [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())],
    "numeric_value": [pa.float64(), pa.int16(), pa.int64(), pa.decimal128(9, 2)],
}
for _name, _kinds in TYPES.items():
    for _kind in _kinds:
        FORMS[f"{_name} as {_kind}"] = lambda root, change=retype(_name, _kind): rewrite(  # noqa: B008
            root / "data/1.parquet", change
        )


@form
def ids_as_text_everywhere(root):
    rewrite(root, retype("subject_id", pa.dictionary(pa.int32(), pa.string())))


@form
def spark_times_without_dictionaries(root):
    options = {"use_deprecated_int96_timestamps": True, "use_dictionary": False}
    rewrite(root, lambda frame: frame, **options)


@form
def tiny_row_groups(root):
    rewrite(root, lambda frame: frame, row_group_size=7)


@form
def extra_columns(root):
    def change(frame):
        extras = {
            "__index_level_0__": pa.array(range(len(frame))),
            "value": pa.array(["high"] * len(frame)),
            "code.system": pa.array([[{"a": b"x"}]] * len(frame)),
            "map": pa.array([[("k", 1)]] * len(frame), pa.map_(pa.string(), pa.int8())),
            "huge": pa.array([1] * len(frame), pa.decimal256(60)),
            "seen": pa.array([0] * len(frame), pa.timestamp("us", "+05:30")),
            "nothing": pa.nulls(len(frame)),
        }
        return pa.table(extras | {name: frame[name].to_arrow() for name in frame.columns[::-1]})

    rewrite(root, change)


@form
def a_shard_with_label_like_columns(root):
    extras = {"prediction_time": "time", "split": pl.lit("train")}
    rewrite(root / "data/0.parquet", lambda frame: frame.with_columns(**extras))


@form
def zones_on_both_sides(root):
    def zoned(name, zone):
        time = pl.col(name).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
        return lambda frame: frame.with_columns(time)

    rewrite(root / "data", zoned("time", "America/New_York"))
    rewrite(root / "data/0.parquet", retype("time", pa.timestamp("ns", "+05:30")))
    rewrite(root / "labels", zoned("prediction_time", "Asia/Tokyo"))


@form
def zoned_csv_labels(root):
    zones_on_both_sides(root)
    as_csv(root / "labels/0.parquet")


@form
def statics_last(root):
    order = {"by": ["subject_id", "time"], "nulls_last": True, "maintain_order": True}
    rewrite(root / "data", lambda frame: frame.sort(**order))


@form
def subjects_descending(root):
    rewrite(root / "data", lambda f: f.sort("subject_id", descending=True, maintain_order=True))


@form
def subjects_interleaved_by_time(root):
    rewrite(root / "data", lambda frame: frame.sort("time", maintain_order=True))


@form
def rows_in_any_order(root):
    rewrite(root / "data", lambda frame: shuffled(frame, seed=0))


@form
def empty_and_hidden_files(root):
    for folder, frame in {"data": CLEAN.rows, "labels": CLEAN.labels}.items():
        write(frame.clear(), root / folder / "00.parquet")
        write(frame, root / folder / "_temporary/0.parquet")
        write(frame, root / folder / ".ipynb_checkpoints/0.parquet")
        for name in ("_SUCCESS", ".0.parquet.crc", "0.parquet.crc", "._0.parquet", "README.md"):
            (root / folder / name).write_text("junk")
        (root / folder / "last.ckpt").symlink_to("nowhere")


@form
def odd_letters_in_paths(root):
    reshard(root, lambda subject: f"data/[{subject % 2}] é*/? 数.parquet")
    odd = root.rename(root.with_name("my [data] * ü {a}"))
    return {"data_dir": odd, "task_labels_dir": odd / "labels"}


@form
def under_home(root):
    return {"data_dir": "~/meds", "task_labels_dir": "~/meds/labels", "cache_dir": "~/cache"}


@form
def relative_paths(root):
    return {"data_dir": "meds/", "task_labels_dir": "./meds/data/../labels"}


@form
def symlinks(root):
    (root / "data").rename(root.with_name("elsewhere"))
    (root / "data").symlink_to(root.with_name("elsewhere"))
    (root / "data/loop").symlink_to(root / "data")
    root.with_name("link").symlink_to(root)
    return {"data_dir": root.with_name("link")}


@form
def all_four_value_columns(root):
    empty = {
        "integer_value": pl.lit(None, pl.Int64),
        "float_value": pl.lit(float("nan")),
        "categorical_value": pl.lit(None, pl.String),
    }
    rewrite(root / "labels", lambda frame: frame.with_columns(**empty))


@form
def booleans_as_integers(root):
    rewrite(root / "labels", retype("boolean_value", pa.int8()))


@form
def booleans_as_floats(root):
    rewrite(root / "labels", retype("boolean_value", pa.float64()))


@form
def labels_in_twelve_files(root):
    shutil.rmtree(root / "labels")
    names = sorted(f"{number}.parquet" for number in range(12))
    for name, index in zip(names, np.array_split(range(len(CLEAN.labels)), 12), strict=True):
        write(CLEAN.labels[index], root / "labels" / name)


@form
def csv(root):
    both_as_csv(root)


@form
def csv_from_a_spreadsheet(root):
    def change(text):
        header, _, body = text.replace("true", "TRUE").replace("false", "FALSE").partition("\n")
        return f"\ufeff{header.title()}\n{body},\n\n".replace("\n", ",,\r\n")

    both_as_csv(root, change, datetime_format="%Y-%m-%d %H:%M:%S")


@form
def csv_with_old_mac_line_ends(root):
    both_as_csv(root, lambda text: text.replace("\n", "\r"))


@form
def csv_typed_by_hand(root):
    both_as_csv(root, lambda text: "\n" + text.replace(",", ", ").replace("\n", " \n\n").strip())


@form
def csv_from_pandas(root):
    rewrite(root / "labels", lambda f: f.with_row_index("").cast({"boolean_value": pl.Float64}))
    rewrite(root / SPLITS, lambda frame: frame.cast({"subject_id": pl.Float64}))
    both_as_csv(root, quote_style="always", datetime_format="%Y-%m-%d %H:%M:%S%.9f")


@form
def split_file_elsewhere(root):
    rewrite(root / SPLITS, lambda frame: frame.with_columns(split=pl.lit("train")))
    SPLIT_TABLE.write_csv(root / "mine.csv")
    return {"split": PredefinedSplit("~/meds/mine.csv")}


@form
def split_names_respelled(root):
    names = {"train": " Train", "tuning": "VALIDATION", "held_out": "test"}
    rewrite(root / SPLITS, lambda f: f.with_columns(pl.col("split").replace(names)))
    rewrite(root / SPLITS, retype("split", pa.dictionary(pa.int8(), pa.string())))


@form
def split_file_with_repeats_and_strangers(root):
    stranger = pl.DataFrame({"subject_id": [-1], "split": ["train"]})
    write(pl.concat([SPLIT_TABLE, stranger, SPLIT_TABLE]), root / SPLITS)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    root = CLEAN.write(tmp_path_factory.mktemp("clean")).root
    return batches(root, task_labels_dir=root / "labels")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", FORMS)
def test_a_form_gives_the_batches_of_the_clean_dataset(name, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    root = CLEAN.write(tmp_path / "meds").root
    arguments = {"data_dir": root, "task_labels_dir": root / "labels"} | (FORMS[name](root) or {})
    assert_same_batches(batches(**arguments), expected, exact=False)


def test_a_date_column_means_midnight(tmp_path):
    daily = replace(CLEAN, rows=CLEAN.rows.with_columns(pl.col("time").dt.truncate("1d")))
    stamped, dated = daily.write(tmp_path / "stamped").root, daily.write(tmp_path / "dated").root
    rewrite(dated / "data", retype("time", pa.date32()))
    rewrite(dated / "data/0.parquet", retype("time", pa.date64()))
    assert_same_batches(batches(dated), batches(stamped))


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("numeric_value", lambda frame: frame.drop("numeric_value")),
        ("numeric_value", lambda frame: frame.with_columns(numeric_value=None)),
        ("numeric_value", lambda frame: frame.cast({"numeric_value": pl.String})),
        ("time", lambda frame: frame.with_columns(time=None)),
    ],
)
def test_a_column_without_values_is_all_missing(column, change, tmp_path):
    clean, odd = CLEAN.write(tmp_path / "clean").root, CLEAN.write(tmp_path / "odd").root
    for root in (clean, odd):
        rewrite(root / "data/1.parquet", lambda f: f.with_columns(pl.when(False).then(column)))
    rewrite(odd / "data/1.parquet", change)
    assert_same_batches(batches(odd), batches(clean))


@settings(max_examples=12)
@given(seed=st.integers(0, 2**16), draw=st.data())
def test_any_sharding_order_and_types_give_the_same_batches(tmp_path_factory, seed, draw):
    """Parts and chunks are made tiny, so that files are cut as huge ones would be."""
    cohort, rng = random_cohort(seed, n_subjects=11), np.random.default_rng(seed)
    cohort = replace(cohort, rows=cohort.rows.with_columns(pl.col("numeric_value").round()))
    clean, odd = (cohort.write(tmp_path_factory.mktemp("cohort")).root for _ in range(2))
    orders = [
        lambda rows: rows,
        lambda rows: shuffled(rows, seed),
        lambda rows: rows.sort("time", maintain_order=True),
        lambda rows: rows.sort(pl.col("subject_id").hash(seed), maintain_order=True),
    ]
    n_shards = draw.draw(st.integers(1, 4))
    place = {subject: f"data/{rng.integers(n_shards)}.parquet" for subject in cohort.splits}
    reshard(odd, place.get, draw.draw(st.sampled_from(orders))(cohort.rows))
    for path in sorted((odd / "data").iterdir()):
        for name, kinds in TYPES.items():
            change = retype(name, draw.draw(st.sampled_from(kinds)))
            rewrite(path, change, row_group_size=draw.draw(st.integers(20, 400)))

    task = {"task_labels_dir": clean / "labels"} if draw.draw(st.booleans()) else {}
    task["batch_mode"] = draw.draw(st.sampled_from(["SM", "SEM"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "PART_ROWS", draw.draw(st.integers(25, 200)))
        patch.setattr(shards, "_CHUNK_ROWS", draw.draw(st.integers(15, 100)))
        found = batches(odd, **task)
    assert_same_batches(found, batches(clean, **task), exact=False)
