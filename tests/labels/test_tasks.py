"""Several named tasks on the same samples."""

from datetime import UTC

import polars as pl
import pytest
import torch
import yaml
from polars.testing import assert_frame_equal

from meds_lightning import Labels, MEDSDataModule, Survival, TemporalSplit
from meds_lightning.errors import DataError, DataWarning, MismatchError, SettingError
from meds_lightning.events import tables as index
from tests.checks import assert_same_batch
from tests.cohorts import Cohort, day, labels, rows, write
from tests.transforms.reading import whole_batch

pytestmark = pytest.mark.filterwarnings("ignore:Among the labels")

OUTCOMES = pl.DataFrame(
    {
        "subject_id": [4, 3, 2, 1],
        "prediction_time": [day(1)] * 4,
        "died": [True, None, False, True],
        "score": [7, 2**40, None, -1],
        "stay": [0.5, float("nan"), 2.0, None],
        "ward": ["new", "b", None, "a"],
        "drugs": [["x", "new"], [], None, ["y", "x", "y"]],
        "seen": [day(3.5), day(1), day(2), day(11)],
    }
)
COLUMNS = ("died", "score", "stay", "ward", "drugs")


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    splits = {1: "train", 2: "train", 3: "train", 4: "held_out"}
    frame = rows(*((subject, 0, "A") for subject in splits))
    return Cohort(frame, splits).write(tmp_path_factory.mktemp("four"))


@pytest.fixture
def tasks(tmp_path):
    path = write(OUTCOMES, tmp_path / "outcomes.parquet")
    return {name: Labels(path, name) for name in COLUMNS} | {"life": Survival(path, "seen", "died")}


@pytest.mark.parametrize("mapped", [False, True])
def test_every_kind_worked_out_by_hand(four, tasks, tmp_path, monkeypatch, mapped):
    monkeypatch.setattr(index, "MAPPED_FROM", 0 if mapped else 100)
    data = four.data(tasks=tasks, cache_dir=tmp_path / "cache")
    batch, yes, no = whole_batch(data, "all"), True, False
    expected = {
        "died": ([yes, no, no, yes], torch.bool, [yes, yes, no, yes]),
        "score": ([-1, 0, 2**40, 7], torch.int64, [yes, no, yes, yes]),
        "stay": ([0, 2, 0, 0.5], torch.float32, [no, yes, no, yes]),
        "ward": ([0, 0, 1, 0], torch.int64, [yes, no, yes, no]),
        "drugs": ([[yes, yes], [no, no], [no, no], [yes, no]], torch.bool, [yes, no, yes, yes]),
        "life": ([10, 1, 0, 2.5], torch.float32, [yes, yes, no, yes]),
    }
    found = {n: (batch[n].tolist(), batch[n].dtype, batch[f"{n}_mask"].tolist()) for n in tasks}
    assert (batch.subject_id.tolist(), found) == ([1, 2, 3, 4], expected)
    assert batch["life_event"].tolist() == [yes, no, no, yes]
    assert {*tasks, "life_event", "ward_mask"} <= set(batch.keys())
    assert (batch.label, data.num_classes, data.class_counts) == (None, None, None)
    assert data.task_info == {
        "died": {"kind": "boolean", "classes": None},
        "score": {"kind": "integer", "classes": None},
        "stay": {"kind": "float", "classes": None},
        "ward": {"kind": "categorical", "classes": ["a", "b"]},
        "drugs": {"kind": "multilabel", "classes": ["x", "y"]},
        "life": {"kind": "survival", "classes": None},
    }
    frame = data.dataset("all").labels_df
    assert frame["ward", "life", "life_event", "drugs"].rows() == [
        ("a", 10, yes, ["x", "y"]),
        (None, 1, no, None),
        ("b", None, None, []),
        ("new", 2.5, yes, ["new", "x"]),
    ]
    assert data.dataset("all")[0]["drugs"] == [yes, yes]


def test_samples_are_the_distinct_pairs_in_order_and_gaps_are_counted(four, tmp_path):
    first = write(labels((2, 5, True), (1, 9, False), (2, 5, True)), tmp_path / "a.parquet")
    second = labels((2, 5, 1.5), (2, 5, None), (1, 3, 2.5), kind="float_value")
    data = four.data(tasks={"a": first, "b": str(write(second, tmp_path / "b" / "0.parquet"))})
    with pytest.warns(DataWarning, match="1 of 'a' are masked, as they are missing; 1 of 'b'"):
        found = data.train_dataset.labels_df.rows()
    assert found == [(1, day(3), None, 2.5), (1, day(9), False, None), (2, day(5), True, 1.5)]


@pytest.mark.parametrize(
    ("column", "values"),
    [("died", [True, False]), ("drugs", [["x"], ["x", "y"]]), ("seen", [day(2), day(3)])],
)
def test_two_labels_for_one_pair_are_refused(four, tmp_path, column, values):
    frame = OUTCOMES[[0, 0]].with_columns(pl.Series(column, values))
    path = write(frame, tmp_path / "twice.parquet")
    task = Survival(path, "seen", "died") if column == "seen" else Labels(path, column)
    with pytest.raises(DataError, match="'t' has different labels for subject_id 4"):
        four.data(tasks={"t": task}).setup()


def test_a_lone_task_is_also_a_meds_label(four, tasks):
    data = four.data(tasks={"ward": tasks["ward"]})
    batch = whole_batch(data, "all")
    assert (batch.label.tolist(), batch["ward"].tolist()) == ([0, -100, 1, -100], [0, 0, 1, 0])
    assert (data.num_classes, data.classes, data.class_counts) == (2, ["a", "b"], [1, 1])
    frame = data.dataset("all").labels_df
    assert frame["categorical_value"].to_list() == frame["ward"].to_list()


def test_follow_up_is_censored_at_a_temporal_cut(tmp_path):
    cohort = Cohort(rows((1, 0, "A"), (2, 0, "A"), (3, 0, "A"), (4, 15, "A"), (5, 25, "A")))
    frame = labels((1, 1), (2, 1), (3, 1), (4, 16), (5, 26)).with_columns(
        seen=pl.Series([day(9), day(10), day(90), day(90), day(90)]), died=True
    )
    task = Survival(write(frame, tmp_path / "life.parquet"), "seen", "died")
    data = cohort.write(tmp_path / "d").data(
        tasks={"t": task}, split=TemporalSplit(day(10), day(20))
    )
    with pytest.warns(DataWarning, match="3 of 't' are censored at their split's cut"):
        batch = whole_batch(data, "all")
    assert batch["t"].tolist() == [8, 9, 9, 4, 64]
    assert batch["t_event"].tolist() == [True, False, False, False, True]


@pytest.mark.parametrize(
    ("cells", "kind", "served"),
    [
        (["TRUE", "NA", "false"], "boolean", [True, None, False]),
        ([" 3", "", "-4"], "integer", [3, None, -4]),
        (["1.0", "n/a", "2e1"], "float", [1, None, 20]),
        (["low", "NaN", "3+"], "categorical", ["low", None, "3+"]),
        (["5%", "2%", "3.5%"], "seems to hold numbers, but it has '5%'", None),
        (["1", "unknown", "3"], "seems to hold numbers, but it has 'unknown'", None),
        (["0389", "4280", "486"], "seems to hold numbers, but it has '0389'", None),
        (["True", "False", "?"], r"seems to hold true and false, but it has '\?'", None),
        (["true", "0"], "seems to hold numbers, but it has 'true'", None),
        (["1", "2", "x", "y"], "categorical", ["1", "2", "x"]),
        (["['a']", "[]", "['b']"], "holds lists as text", None),
        (["1.5", "inf", "2"], "infinite", None),
        (["", "NA", ""], "holds no value at all", None),
    ],
)
@pytest.mark.parametrize("per_file", [4, 1])
def test_a_csv_column_has_the_type_that_its_cells_agree_on(
    four, tmp_path, cells, kind, served, per_file
):
    lines = [f"{subject},2020-01-02,{cell}" for subject, cell in enumerate(cells, 1)]
    for start in range(0, len(lines), per_file):
        own = ["subject_id,prediction_time,Y", *lines[start : start + per_file]]
        (tmp_path / f"{start}.csv").write_text("\r\n".join(own))
    data = four.data(tasks={"y": Labels(tmp_path, "Y")})
    if served is None:
        with pytest.raises(DataError, match=kind):
            data.setup()
    else:
        assert (data.task_info["y"]["kind"], data.train_dataset.labels_df["y"].to_list()) == (
            kind,
            served,
        )


def test_survival_from_csv_and_shards_of_unequal_types_read_as_one_clean_file(
    four, tasks, tmp_path
):
    OUTCOMES.drop("drugs").write_csv(table := tmp_path / "o.csv", null_value="NA")
    for n, part in enumerate(OUTCOMES.iter_slices(1)):
        empty = (pl.lit(None).alias(c.name) for c in part if c.has_nulls())
        whole = pl.col("stay").cast(pl.Int8) if n == 2 else "stay"
        write(part.with_columns(empty).with_columns(whole), tmp_path / "parts" / f"{n}.parquet")
    other = {name: Labels(tmp_path / "parts", name) for name in COLUMNS}
    other["life"] = Survival(table, "seen", "died")
    assert_same_batch(*(whole_batch(four.data(tasks=each), "all") for each in (tasks, other)))


def test_yaml_and_hyperparameters_name_the_same_tasks(four, tasks, tmp_path):
    path = str(tasks["died"].path)
    written = {
        "plain": str(write(labels((1, 1, True)), tmp_path / "plain.parquet")),
        "stay": {"class_path": "Labels", "init_args": {"path": path, "column": "stay"}},
        "life": {
            "class_path": "meds_lightning.Survival",
            "init_args": {"path": path, "time": "seen", "observed": "died"},
        },
    }
    config = {"data_dir": str(four.root), "tasks": written, "batch_transform": ["life_event"]}
    (file := tmp_path / "c.yaml").write_text(yaml.safe_dump({"data": {"init_args": config}}))
    data = MEDSDataModule.from_config(file)
    again = MEDSDataModule(**data.hparams)
    assert_frame_equal(data.train_dataset.labels_df, again.train_dataset.labels_df)
    assert [each.tolist() for each in next(iter(again.test_dataloader()))] == [[True]]


def test_a_checkpoint_keeps_the_classes_and_refuses_another_kind(four, tasks, tmp_path):
    state = four.data(tasks=tasks, fit_in_checkpoint=True).state_dict()
    torch.save({"MEDSDataModule": state}, checkpoint := tmp_path / "model.ckpt")
    only_test = write(OUTCOMES.head(1).with_columns(ward=pl.lit("b")), tmp_path / "test.parquet")
    fewer = {name: Labels(only_test, name) for name in ("ward", "drugs")}
    restored = four.data(tasks=fewer)
    with pytest.warns(DataWarning, match="no training labels to take the classes of"):
        restored.load_state_dict(state)
    for data in (restored, four.data(tasks=fewer, fitted_from=checkpoint)):
        batch = whole_batch(data, "held_out")
        assert (batch["ward"].tolist(), batch["drugs"].tolist()) == ([1], [[True, False]])
    with pytest.raises(MismatchError, match="'ward' is categorical in the checkpoint, and boolean"):
        four.data(tasks={"ward": tasks["died"]}).load_state_dict(state)


def test_labels_keep_their_precision_when_lightning_casts_a_batch(four, tasks):
    from lightning.pytorch.plugins import HalfPrecision

    batch = HalfPrecision("bf16-true").convert_input(whole_batch(four.data(tasks=tasks), "all"))
    assert (batch["life"].dtype, batch.numeric_value.dtype) == (torch.float32, torch.bfloat16)


def test_inspect_reports_on_each_task(four, tasks):
    frames = four.data(tasks=tasks).summary(min_count=1)
    drugs = frames["labels"].filter(task="drugs", split="train")
    assert drugs["label", "samples", "share"].rows() == [
        ("new", 0, 0),
        ("x", 1, 0.5),
        ("y", 1, 0.5),
    ]
    assert frames["label_values"].filter(task="life", split="held_out")["median"].item() == 2.5
    assert ("train", 1, "labels of 'died' masked, as they are missing") in frames["left_out"].rows()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: {"tasks": {"a": p}, "task_labels_dir": p}, SettingError, "both give labels"),
        (lambda p: {"tasks": {"code": p}}, SettingError, "a batch has that name"),
        (lambda p: {"tasks": {"a": p, "a_mask": p}}, SettingError, "'a' has that name"),
        (lambda p: {"tasks": {30: p}}, SettingError, "YAML needs quotes"),
        (lambda p: {"tasks": [p]}, SettingError, "use a mapping"),
        (lambda p: {"tasks": {"a": {"path": p}}}, SettingError, "use a path, Labels"),
        (lambda p: {"tasks": {"a": p}}, DataError, "Name the labels' column"),
        (lambda p: {"tasks": {"a": Labels(p, "dide")}}, DataError, "no 'dide' column"),
        (lambda p: {"tasks": {"a": Labels(p, "seen")}}, DataError, "Datetime"),
        (lambda p: {"tasks": {"a": Survival(p, "stay", "died")}}, DataError, "as timestamps"),
        (lambda p: {"tasks": {"a": Survival(p, "seen", "score")}}, DataError, "true and false"),
        (lambda p: {"tasks": {"a": Survival(p, "zoned", "died")}}, DataError, "with a zone"),
    ],
)
def test_refusals(four, tmp_path, make, error, message):
    frame = OUTCOMES.with_columns(zoned=pl.lit(day(5).replace(tzinfo=UTC)))
    with pytest.raises(error, match=message):
        four.data(**make(write(frame, tmp_path / "o.parquet"))).setup()


def test_a_task_of_other_subjects_is_refused_beside_a_good_one(four, tasks, tmp_path):
    foreign = write(labels((99, 1, True)), tmp_path / "foreign.parquet")
    with pytest.raises(DataError, match="task 'foreign' has a value and matches a subject"):
        four.data(tasks=tasks | {"foreign": foreign}).setup()


def test_blank_text_is_a_missing_label_in_parquet_too(four, tmp_path):
    path = write(OUTCOMES.with_columns(ward=pl.Series(["a", " ", "", "a"])), tmp_path / "l.parquet")
    data = four.data(tasks={"ward": Labels(path, "ward")})
    assert data.classes == ["a"]
    assert whole_batch(data, "all")["ward_mask"].tolist() == [True, False, False, True]
