"""`NextOccurrence`, against polars on the source's rows, one point at a time."""

from collections import defaultdict

import numpy as np
import polars as pl
import pytest
import torch
from lightning.pytorch.plugins import HalfPrecision

from meds_lightning import (
    ByLength,
    DropCodes,
    NextOccurrence,
    QuantileBins,
    TemporalSplit,
    TimeGapTokens,
    TimelineTokens,
)
from meds_lightning.errors import SettingError
from meds_lightning.loading.plan import Step
from tests.checks import assert_resumes_exactly, assert_same_batches
from tests.cohorts import Cohort, day, random_cohort, rows

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.MEDSWarning")

CUTS = {"train": day(450), "tuning": day(700), "held_out": None}
TEMPORAL = TemporalSplit(CUTS["train"], CUTS["tuning"])
LAYOUTS = [
    {},
    {"padding_side": "left", "pad_to_multiple_of": 8, "static_inclusion_mode": "prepend"},
    {"batch_mode": "packed", "seq_sampling_strategy": "balanced_random", "max_seq_len": 20},
    {"batch_mode": "packed", "static_inclusion_mode": "prepend", "padding_side": "left"},
    {"seq_sampling_strategy": "step_through", "step_through_overlap": 2},
    {"draws": ByLength(), "group_by_length": True, "static_inclusion_mode": "omit"},
]


def days(span):
    return span.total_seconds() / 86_400


def points_of(batch):
    """For each window: its timed cells, and its points by their cells."""
    window = batch.token_windows()
    timed = batch.mask if batch.static_mask is None else batch.mask & ~batch.static_mask
    cells = list(zip(batch["next_row"].tolist(), batch["next_position"].tolist(), strict=True))
    assert cells == sorted(set(cells))
    for number in range(len(batch.subject_id)):
        own = [tuple(cell) for cell in (timed & (window == number)).nonzero().tolist()]
        yield own, {cell: point for point, cell in enumerate(cells) if window[cell] == number}


def check_against_source(source, batch, columns, cut, n_points):
    """Returns the number of points."""
    found = batch.next_occurrences("next")
    assert found.shape == (len(batch["next_row"]), len(columns))
    assert found.dtype == batch["next_follow_up"].dtype == torch.float32
    for number, (cells, points) in enumerate(points_of(batch)):
        record = source.filter(subject_id=batch.subject_id[number].item()).drop_nulls("time")
        known = record if cut is None else record.filter(pl.col("time") < cut)
        end = cut if len(known) < len(record) else known["time"].max()
        times, start = known["time"].to_list(), batch.window_start[number].item()
        eligible = {}
        for cell, row in zip(cells, range(start, len(times)), strict=False):
            ends_event = row + 1 == len(times) or times[row + 1] > times[row]
            if ends_event and times[row] < end:
                eligible[cell] = times[row]
        assert points.keys() <= eligible.keys()
        assert len(points) == min(n_points, len(eligible))
        for cell, point in points.items():
            now = eligible[cell]
            later = known.filter(pl.col("time") > now).group_by("code").agg(pl.col("time").min())
            first = {code: days(time - now) for code, time in later.iter_rows()}
            expected = [first.get(code, np.inf) for code in columns]
            np.testing.assert_allclose(found[point], expected, rtol=1e-6)
            assert batch["next_follow_up"][point] == pytest.approx(days(end - now), rel=1e-6)
    assert ((found <= batch["next_follow_up"][:, None]) | found.isinf()).all()
    return len(found)


@pytest.mark.parametrize("is_temporal", [False, True])
@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_targets_equal_a_slow_reference(tmp_path, seed, layout, is_temporal):
    cohort, n_points = random_cohort(seed).write(tmp_path / "meds"), [2, 100][seed % 2]
    data = cohort.data(
        fields={"next": NextOccurrence(max_targets=[1024, 5, 9][seed % 3], points=n_points)},
        split=TEMPORAL if is_temporal else None,
        transforms=[TimelineTokens()] if seed in (1, 2, 4) else [],
        **{"max_seq_len": 11, "batch_size": 5} | layout,
    )
    source = cohort.rows
    if data.hparams["transforms"]:
        starts = source.drop_nulls("time").group_by("subject_id").agg(pl.col("time").min())
        source = pl.concat([starts.with_columns(code=pl.lit("start")), source], how="diagonal")
    source = source.sort("subject_id", "time", maintain_order=True)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    for cut, loader in zip(CUTS.values(), loaders, strict=True):
        settings = data.field_info["next"]["columns"], cut if is_temporal else None, n_points
        assert sum(check_against_source(source, batch, *settings) for batch in loader) > 0


def test_targets_are_the_commonest_timed_ids_that_match(tmp_path):
    entries = [(subject, None, "STATIC") for subject in range(4)]
    entries += [(subject, 1, "LAB", float(subject // 2)) for subject in range(4)]
    entries += [(0, 2, "A"), (0, 3, "A"), (0, 4, "A"), (0, None, "BOTH"), (9, 0, "UNSEEN")]
    entries += [(subject, 5, code) for subject in (1, 2, 3) for code in ("BOTH", "Z")]
    cohort = Cohort(rows(*entries), dict.fromkeys(range(4), "train") | {9: "tuning"})
    cohort = cohort.write(tmp_path / "meds")

    def columns(**settings):
        transforms = [QuantileBins(2), TimeGapTokens(), TimelineTokens()]
        data = cohort.data(transforms=transforms, fields={"next": NextOccurrence(**settings)})
        assert data.field_info["next"]["size"] == len(data.field_info["next"]["columns"])
        return data.field_info["next"]["columns"]

    assert columns() == ["A", "BOTH", "LAB//BIN_0", "LAB//BIN_1", "Z"]
    assert columns(max_targets=3) == ["BOTH", "LAB//BIN_0", "Z"]
    assert columns(codes="^LAB$") == ["LAB//BIN_0", "LAB//BIN_1"]
    with pytest.raises(SettingError, match="has no target"):
        columns(codes="STATIC|TIME")


def test_dropped_rows_are_no_points_and_no_follow_up(tmp_path):
    entries = (1, 0, "A"), (1, 1, "X"), (1, 3, "A"), (1, 9, "X")
    cohort = Cohort(rows(*entries)).write(tmp_path / "meds")
    data = cohort.data(transforms=[DropCodes("X")], fields={"next": NextOccurrence()})
    [batch] = data.train_dataloader()
    assert batch["next_follow_up"].tolist() == pytest.approx([3])
    assert batch.next_occurrences("next").tolist() == [[pytest.approx(3)]]


def drawn(batches):
    found = defaultdict(list)
    for batch in batches:
        for subject, (cells, points) in zip(batch.subject_id, points_of(batch), strict=True):
            found[subject.item()] += [cells.index(cell) for cell in points]
    return found


def test_points_are_new_each_epoch_and_fixed_in_evaluation(cohort):
    settings = {"fields": {"next": NextOccurrence(points=2)}, "batch_size": 4}
    data = cohort.data(**settings)
    loader = data.train_dataloader()
    first = drawn(loader)
    assert first != drawn(loader)
    assert first != drawn(cohort.data(**settings, seed=1).train_dataloader())
    other = cohort.data(**settings | {"batch_size": 3, "batch_mode": "packed"})
    assert first == drawn(other.train_dataloader())
    data.val_dataset.set_epoch(3)
    assert drawn(data.val_dataset.get_dataloader(batch_size=2)) == drawn(other.val_dataloader())
    assert_resumes_exactly(lambda: cohort.data(**settings).train_dataloader())
    in_workers = cohort.data(**settings, num_workers=1).train_dataloader()
    assert_same_batches(in_workers, cohort.data(**settings).train_dataloader())


def test_points_do_not_depend_on_what_follows(tmp_path):
    def points(name, n_events):
        entries = [(s, time, f"C{time % 3}") for s in range(9) for time in range(n_events + s)]
        cohort = Cohort(rows(*entries)).write(tmp_path / name)
        window = {"max_seq_len": 10, "seq_sampling_strategy": "from_start"}
        data = cohort.data(fields={"next": NextOccurrence(points=3)}, **window)
        return drawn(data.train_dataloader())

    assert points("short", 11) == points("long", 40)


def test_a_filler_and_a_record_without_events_have_no_points(cohort):
    dataset = cohort.data(fields={"next": NextOccurrence()}).dataset("all")
    empty = np.flatnonzero(dataset.schema_df["end_event_index"].to_numpy() == 0)
    for step in (Step(np.arange(5), is_filler=True), Step(empty)):
        batch = dataset.gather(step)
        assert batch.next_occurrences("next").shape == (0, len(batch["next_ids"]))
        assert len(batch["next_follow_up"]) == 0


def test_half_precision_rounds_no_target(cohort):
    batch = next(iter(cohort.data(fields={"next": NextOccurrence()}).train_dataloader()))
    cast = HalfPrecision("bf16-true").convert_input(batch)
    assert cast.numeric_value.dtype == torch.bfloat16
    assert cast["next_follow_up"].equal(batch["next_follow_up"])
    assert cast.next_occurrences("next").equal(batch.next_occurrences("next"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"labelled": True}, "'next' is a Target"), ({"batch_mode": "SEM"}, "batch_mode='SEM'")],
)
def test_what_cannot_work_is_refused(cohort, settings, message):
    with pytest.raises(SettingError, match=message):
        cohort.data(fields={"next": NextOccurrence()}, **settings)
