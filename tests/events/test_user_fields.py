"""The fields that users add, against values worked out from the rows one at a time."""

import pickle
import statistics
import zipfile
from dataclasses import dataclass, replace
from datetime import timedelta
from io import BytesIO

import numpy as np
import polars as pl
import pytest
import torch
import yaml

from meds_lightning import (
    Column,
    DropCodes,
    FilterRareCodes,
    Grid,
    MEDSDataModule,
    MEDSEncoder,
    QuantileBins,
    TimeGapTokens,
    TimelineTokens,
    TokenAge,
    Transform,
    VisitIndex,
)
from meds_lightning.errors import DataError, MismatchError, SettingError, SettingWarning
from meds_lightning.events.fields import clock_columns
from tests.checks import assert_resumes_exactly, assert_same_batch
from tests.cohorts import Cohort, labels, random_cohort, rows, write
from tests.reference import Reference, microseconds
from tests.transforms.reading import whole_batch

START = "^C(2|[1-6][0-9])$"  # Many of these are rare, or not in training at all.
FIELDS = {
    "age": TokenAge(),
    "visit": VisitIndex(START),
    "unit": Column("unit", min_subjects=3),
    "order": Column("order"),
    "dose": Column("dose"),
    "grid": Grid("10d", 6, aggregate="mean"),
}


def with_columns(cohort):
    rng, n = np.random.default_rng(0), len(cohort.rows)
    units = [rng.choice(["mg", "mL", None, f"note {i}"], p=[0.4, 0.3, 0.2, 0.1]) for i in range(n)]
    known = pl.when(pl.Series(rng.random(n) < 0.7))
    extra = {
        "unit": pl.Series(units, dtype=pl.String),
        "order": known.then(pl.Series(rng.integers(-1, 2, n) * (2**40 + 1))),
        "dose": known.then(pl.Series(rng.integers(0, 4, n) / 2)),
    }
    return replace(cohort, rows=cohort.rows.with_columns(**extra))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return with_columns(random_cohort(seed=3)).write(tmp_path_factory.mktemp("home"))


@pytest.mark.parametrize("mode", ["SM", "SEM", "packed"])
@pytest.mark.parametrize("mapped", [False, True])
def test_clocks_count_from_before_the_window(home, tmp_path, monkeypatch, mode, mapped):
    monkeypatch.setattr(clock_columns, "MAPPED_FROM", 0 if mapped else 10**6)
    settings = {
        "batch_mode": mode,
        "max_seq_len": 7,
        "static_inclusion_mode": "prepend",
        "padding_side": "left",
        "include_time": True,
        "transforms": [FilterRareCodes(min_subjects=4), TimeGapTokens()],
        "cache_dir": tmp_path,
    }
    home.data(**settings).setup()
    entries = set(tmp_path.glob("events-*"))
    batch = whole_batch(
        home.data(fields={n: FIELDS[n] for n in ("age", "visit")}, **settings), "all"
    )
    assert (set(tmp_path.glob("events-*")), any(tmp_path.glob("clocks-*"))) == (entries, mapped)

    real = batch.event_mask if mode == "SEM" else batch.mask
    lengths = real.sum(1) if mode != "packed" else batch.cu_seqlens.diff()
    subjects, ages, visits = batch.subject_id.repeat_interleave(lengths).tolist(), [], []
    for subject, time, is_static in zip(
        subjects, batch.time[real].tolist(), batch.static_mask[real], strict=True
    ):
        past = home.rows.filter(pl.col("time").to_physical() <= time, subject_id=subject)
        births = [] if is_static else past.filter(code="MEDS_BIRTH")["time"].to_list()
        ages.append((time - microseconds(births[0])) / 86_400e6 / 365.25 if births else -1)
        visits.append(
            0 if is_static else past.filter(pl.col("code").str.contains(START))["time"].n_unique()
        )
    assert batch["age"][real].tolist() == pytest.approx(ages)
    assert (batch["visit"][real].tolist(), batch["visit"].dtype) == (visits, torch.int64)
    assert not batch["age"][~real].any()
    assert max(visits) > 3


def test_a_clock_that_never_ticks_is_reported(tmp_path):
    cohort = Cohort(rows((1, 0, "A"), (1, None, "VISIT"))).write(tmp_path)
    with pytest.warns(SettingWarning) as caught:
        cohort.data(fields={"age": TokenAge(), "visit": VisitIndex("VISIT")}).setup()
    assert ["everywhere" in str(each.message) for each in caught] == [True, True]


@dataclass(frozen=True)
class Keeps(Transform):
    everything: bool = True

    def apply(self, rows, summary):
        return rows if self.everything else rows[:, :4]


@pytest.mark.parametrize("mode", ["SM", "SEM"])
@pytest.mark.parametrize("transforms", [[], [Keeps(), TimelineTokens()]])
def test_columns_lie_beside_their_codes(home, mode, transforms):
    fields = {name: FIELDS[name] for name in ("unit", "order", "dose")}
    data = home.data(fields=fields, batch_mode=mode, transforms=transforms)
    batch, timed = whole_batch(data, "all"), home.rows.drop_nulls("time")
    made = [data.vocabulary[code] for code in data.vocabulary if code.startswith("TIMELINE")]
    real = batch.mask & ~torch.isin(batch.code, torch.tensor(made, dtype=int))
    ids = [{None: 0, "mL": 1, "mg": 2}.get(unit, 3) for unit in timed["unit"]]
    assert batch["unit"][real].tolist() == ids
    for name, dtype in (("order", torch.int64), ("dose", torch.float32)):
        assert (batch[name][real].tolist(), batch[name].dtype) == (
            timed[name].fill_null(0).to_list(),
            dtype,
        )
        assert batch[f"{name}_mask"][real].tolist() == timed[name].is_not_null().to_list()
    assert not any(
        batch[name][~real].any() for name in ("unit", "order", "order_mask", "dose_mask")
    )
    assert data.field_info["unit"] == {"size": 4, "columns": ["mL", "mg"]}
    with zipfile.ZipFile(BytesIO(data.front_end.prepared.events.saved_fit)) as fit:
        tables = [pl.read_parquet(fit.read(n)) for n in fit.namelist() if n.endswith("parquet")]
    assert not any("note" in str(table.rows()) for table in tables)


def test_a_column_is_the_same_however_each_shard_typed_it(tmp_path):
    frames = [rows((s, 0, "A"), (s, 1, "A")) for s in range(4)]
    frames[0] = frames[0].with_columns(stay=pl.Series([20_000_001, 0], dtype=pl.Int32))
    frames[1] = frames[1].with_columns(stay=pl.Series([20_000_003.0, float("nan")]))
    frames[2] = frames[2].with_columns(stay=None)
    for number, frame in enumerate(frames):
        write(frame, tmp_path / "data" / "train" / f"{number}.parquet")
    batch = whole_batch(MEDSDataModule(tmp_path, fields={"stay": Column("stay")}), "train")
    assert batch["stay"].tolist() == [[20_000_001, 0], [20_000_003, 0], [0, 0], [0, 0]]
    assert batch["stay_mask"].sum(1).tolist() == [2, 1, 0, 0]


@pytest.mark.parametrize(("first", "dtype"), [(20_000_001, torch.int64), (1, torch.float32)])
def test_ids_that_pandas_wrote_as_floats_are_not_rounded(tmp_path, first, dtype):
    frame = rows((1, 0, "A"), (1, 1, "A"), (1, 2, "A"))
    stay = pl.Series([first, first + 1, float("nan")], dtype=pl.Float64)
    write(frame.with_columns(stay=stay), tmp_path / "data" / "train" / "0.parquet")
    batch = whole_batch(MEDSDataModule(tmp_path, fields={"stay": Column("stay")}), "train")
    assert (batch["stay"].tolist(), batch["stay"].dtype) == ([[first, first + 1, 0]], dtype)


def slow_grid(cohort, grid, max_history):
    reference, step = Reference(cohort, nested=False), timedelta(days=int(grid.step[:-1]))
    trained = cohort.rows.filter(pl.col("subject_id").is_in(cohort.members("train")))
    codes = sorted(set(trained.drop_nulls(["time", "numeric_value"])["code"]))
    combine = {"last": lambda v: v[-1], "mean": statistics.fmean, "min": min, "max": max}
    shape = len(cohort.labels), grid.n_steps, len(codes)
    values, mask, delta = (
        np.zeros(shape, np.float32),
        np.zeros(shape, bool),
        np.zeros(shape, np.float32),
    )
    for sample, (subject, time, *_) in enumerate(cohort.labels.rows()):
        seen = [r for r in reference.records[subject] if r[0] and r[0] > time - max_history]
        for column, code in enumerate(codes):
            own, latest = [(t, v) for t, c, v in seen if c == code and v is not None], 0
            for number in range(grid.n_steps):
                end = time - (grid.n_steps - 1 - number) * step
                delta[sample, number, column] = (number - latest) * step.days
                if found := [
                    reference.token(code, v).numeric_value for t, v in own if end - step < t <= end
                ]:
                    values[sample, number, column] = combine[grid.aggregate](found)
                    mask[sample, number, column], latest = True, number
    return codes, {"g": values, "g_mask": mask, "g_delta": delta}


@pytest.mark.parametrize(
    ("how", "days", "settings"),
    [
        ("last", None, {}),
        ("mean", 70, {"batch_mode": "SEM"}),
        ("min", None, {"batch_mode": "packed", "seq_sampling_strategy": "shared"}),
        ("max", 20, {"include_numeric_value": False}),
    ],
)
def test_a_grid_equals_a_slow_one(home, how, days, settings):
    grid = Grid("40d", 4, aggregate=how)
    data = home.data(
        labelled=True,
        fields={"g": grid},
        max_seq_len=2,
        max_history=days and f"{days}d",
        **settings,
    )
    batch, (codes, expected) = (
        whole_batch(data, "all"),
        slow_grid(home, grid, timedelta(days or 10**5)),
    )
    order = batch.sample_index if batch.label_index is None else batch.label_index
    assert data.field_info == {"g": {"size": len(codes), "columns": codes}}
    assert "HEIGHT" not in codes
    for name, array in expected.items():
        torch.testing.assert_close(batch[name], torch.from_numpy(array)[order])
    assert batch["g_mask"].sum() > 50


def test_a_step_is_open_at_its_start_and_closed_at_its_end(tmp_path):
    entries = [(1, time, "HR", time + 0.5) for time in range(5)]
    cohort = Cohort(rows(*entries, (1, 3, "BP", 1.0)), labels=labels((1, 3))).write(tmp_path)
    data = cohort.data(
        labelled=True, fields={"g": Grid("1d", 3, "^HR", "min")}, normalization="none"
    )
    assert whole_batch(data, "train")["g"].tolist() == [[[1.5], [2.5], [3.5]]]


@pytest.mark.parametrize("mode", ["SM", "SEM", "packed"])
def test_a_checkpoint_brings_its_fields_to_the_encoder_and_to_another_site(home, tmp_path, mode):
    index, layout = home.labels[:, :2], {"batch_mode": mode, "max_seq_len": 9, "fields": FIELDS}
    layout["task_labels_dir"] = write(index, tmp_path / "index.parquet")
    data = home.data(
        transforms=[DropCodes("^C3$"), TimeGapTokens()], fit_in_checkpoint=True, **layout
    )
    torch.save({"MEDSDataModule": data.state_dict()}, checkpoint := tmp_path / "model.ckpt")
    served, encoder = whole_batch(data, "all"), MEDSEncoder(checkpoint)
    assert_same_batch(encoder.encode(home.rows, index), served)
    assert encoder.field_info == data.field_info

    renamed = home.rows.with_columns(pl.col("code").replace({"C2": "X", "MEDS_BIRTH": "BORN"}))
    (code_map := tmp_path / "map.csv").write_text("code,to\nX,C2\nBORN,MEDS_BIRTH\n")
    site = Cohort(renamed, dict.fromkeys(home.splits, "held_out")).write(tmp_path / "site", 2)
    with pytest.warns(UserWarning, match="trained the fit|under another split"):
        there = whole_batch(
            site.data(fitted_from=checkpoint, code_map=code_map, **layout), "held_out"
        )
    assert_same_batch(there, served)


def test_fields_come_from_yaml_and_survive_workers_and_a_resume(home, tmp_path):
    data = home.data(labelled=True, fields=FIELDS, batch_size=4)
    config = {
        name: data.hparams[name] for name in ("data_dir", "task_labels_dir", "fields", "batch_size")
    }
    config["fields"]["age"] = {"class_path": "TokenAge"}
    (path := tmp_path / "c.yaml").write_text(yaml.safe_dump({"data": {"init_args": config}}))
    assert_resumes_exactly(lambda: MEDSDataModule.from_config(path).train_dataloader())
    copy = pickle.loads(pickle.dumps(data.val_dataset))
    assert_same_batch(copy.collate(list(copy)), whole_batch(data, "tuning"))
    picked = home.data(
        labelled=True,
        fields=FIELDS,
        batch_transform={"X": "grid", "d": "grid_delta"},
        num_workers=1,
    )
    assert torch.equal(
        next(iter(picked.val_dataloader()))["d"], whole_batch(data, "tuning")["grid_delta"]
    )


def test_inspect_finds_a_leak_in_a_column_and_in_a_grid(tmp_path):
    entries = [
        (s, time, code, s % 2 * (code == "OLD"))
        for s in range(80)
        for time, code in ((0, "OLD"), (1, "A"))
    ]
    sick = pl.col("subject_id") % 2 == 1
    frame = rows(*entries).with_columns(ward=pl.when(sick).then(pl.lit("ICU")), cost=sick * 9.5)
    cohort = Cohort(frame, labels=labels(*((s, 1, s % 2 == 1) for s in range(80)))).write(tmp_path)
    fields = {"w": Column("ward"), "c": Column("cost"), "g": Grid("1d", 2)}
    assert cohort.data(labelled=True, max_seq_len=1).summary()["leaks"].is_empty()
    leaks = cohort.data(labelled=True, max_seq_len=1, fields=fields).summary()["leaks"]
    assert set(leaks["code"]) == {"OLD", "Column 'cost'", "Column 'ward' = 'ICU'"}


def test_a_column_is_part_of_the_fit(home, tmp_path):
    plain, fields = home.data(), {"unit": Column("unit")}
    plain.save_fit(tmp_path / "fit")
    with pytest.raises(SettingError, match=r"fitted without Column\('unit', 10\)"):
        home.data(fitted_from=tmp_path / "fit", fields=fields).setup()
    with pytest.raises(MismatchError):
        home.data(fields=fields).load_state_dict(plain.state_dict())


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (
            {"fields": {"g": Grid("1h", 2)}, "labelled": False},
            SettingError,
            "needs task_labels_dir",
        ),
        (
            {"fields": {"g": Grid("1h", 2)}, "transforms": [QuantileBins()]},
            SettingError,
            "replaces",
        ),
        ({"fields": {"g": Grid("1h", 2, "^HEIGHT")}}, SettingError, "has no column"),
        ({"fields": {"g": Grid("1s", 10**8)}}, SettingError, "the limit is 8 GiB"),
        ({"fields": {"c": Column("untis")}}, DataError, "needs the column 'untis'"),
        ({"fields": {"c": Column("unit")}, "transforms": [Keeps(False)]}, SettingError, "dropped"),
        ({"fields": {"time": TokenAge()}}, SettingError, "a batch has that name"),
        ({"fields": {"a": "age"}}, SettingError, "use a Field object"),
    ],
)
def test_refusals(home, settings, error, message):
    with pytest.raises(error, match=message):
        home.data(**{"labelled": True} | settings).setup()


def test_visits_are_never_counted_with_another_code_map_than_the_codes(tmp_path, monkeypatch):
    monkeypatch.setattr(clock_columns, "MAPPED_FROM", 0)
    cohort = Cohort(rows((1, 0, "A"), (1, 1, "BB"))).write(tmp_path / "data")
    path = tmp_path / "map.csv"
    settings = {"code_map": path, "fields": {"visit": VisitIndex("^IN$")}, "cache_dir": tmp_path}
    path.write_text("code,to\nA,IN\n")
    data = cohort.data(**settings)
    assert data.vocab_size == 4
    path.write_text("code,to\nBB,IN\n")
    assert whole_batch(data, "train")["visit"].tolist() == [[1, 1]]
    assert whole_batch(cohort.data(**settings), "train")["visit"].tolist() == [[0, 1]]
    path.write_text("code,to\nA,IN\n")
    assert whole_batch(cohort.data(**settings), "train")["visit"].tolist() == [[1, 1]]
