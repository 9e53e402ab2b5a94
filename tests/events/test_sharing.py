"""Many labels in one window."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from meds_lightning import MEDSDataModule, MEDSEncoder
from meds_lightning.errors import SettingError
from tests.checks import assert_every_sample_once, assert_resumes_exactly, assert_same_batch
from tests.cohorts import random_cohort, write
from tests.reference import Reference
from tests.transforms.reading import whole_batch

SHARED = {"labelled": True, "seq_sampling_strategy": "shared"}


def at_every_event(cohort):
    """Labels in no order: one at each event, and the cohort's own, some of which see nothing."""
    times = cohort.rows.select("subject_id", prediction_time="time").drop_nulls()
    times = pl.concat([times, cohort.labels[:, :2]]).unique(maintain_order=True)
    rng = np.random.default_rng(0)
    return times.with_columns(boolean_value=rng.random(len(times)) < 0.4)[
        rng.permutation(len(times))
    ]


@pytest.fixture(scope="module")
def hourly(tmp_path_factory):
    cohort = random_cohort(seed=1)
    return replace(cohort, labels=at_every_event(cohort)).write(tmp_path_factory.mktemp("hourly"))


def contexts(batch):
    """For each label's number, the ids that a causal model has read by its cell."""
    allowed = batch.causal_mask()[:, 0] & batch.mask[:, None]
    seen = batch.at_labels(allowed * batch.code[:, None])
    return {
        n: ids[ids > 0].tolist() for n, ids in zip(batch.label_index.tolist(), seen, strict=True)
    }


@pytest.mark.parametrize("mode", ["SM", "packed"])
@pytest.mark.parametrize("statics", ["include", "prepend"])
@pytest.mark.parametrize(("side", "width"), [("right", 4), ("right", 9)])
def test_a_label_sees_the_earliest_window_that_holds_it(hourly, mode, statics, side, width):
    layout = {"batch_mode": mode, "static_inclusion_mode": statics, "padding_side": side}
    data = hourly.data(
        **SHARED, **layout, max_seq_len=width, batch_size=5, test_split="all", accept=["leakage"]
    )
    reference, expected, found = Reference(hourly, nested=False), {}, {}
    for number, (subject, time, _) in enumerate(hourly.labels.rows()):
        first = reference.prepended(subject) if statics == "prepend" else []
        history, room = reference.history(subject, until=time), width - len(first)
        start = next(s for s in range(0, 999, max(room // 2, 1)) if s + room >= len(history))
        expected[number] = [position.tokens[0].code for position in first + history[start:]]
    with pytest.warns(UserWarning, match="trained the fit"):
        loader = data.test_dataloader()
    for batch in loader:
        found |= contexts(batch)
        own = hourly.labels[batch.label_index.numpy()]
        assert batch.subject_id[batch.label_window].tolist() == own["subject_id"].to_list()
        assert batch.prediction_time.tolist() == own["prediction_time"].to_physical().to_list()
        assert batch.label.tolist() == own["boolean_value"].to_list()
        assert (batch.label_position == -1).tolist() == [
            not expected[n] for n in batch.label_index.tolist()
        ]
        ends = replace(batch, label_row=None).at_labels(batch.code)
        assert ends.tolist() == [
            (expected[batch.label_index[batch.label_window == w][-1].item()] or [0])[-1]
            for w in range(len(ends))
        ]
    assert found == expected
    assert len(loader.dataset) < len(expected) == sum(len(batch.label) for batch in loader)
    assert_frame_equal(loader.dataset.labels_df, hourly.labels)
    assert len(loader.dataset.schema_df) == len(loader.dataset)


def test_what_a_label_sees_does_not_depend_on_other_labels(hourly, tmp_path):
    chosen = np.arange(0, len(hourly.labels), 7)
    fewer = write(hourly.labels[chosen], tmp_path / "fewer.parquet")
    settings = {"seq_sampling_strategy": "shared", "max_seq_len": 8}
    every = contexts(whole_batch(hourly.data(labelled=True, **settings), "all"))
    some = contexts(whole_batch(hourly.data(task_labels_dir=fewer, **settings), "all"))
    assert some == {number: every[row] for number, row in enumerate(chosen)}


@pytest.mark.parametrize("layout", [{}, {"batch_mode": "packed"}, {"group_by_length": True}])
def test_each_window_is_served_once_and_resumes(hourly, layout):
    def loader():
        return hourly.data(**SHARED, max_seq_len=8, batch_size=3, **layout).train_dataloader()

    assert_every_sample_once(loader(), len(loader().dataset))
    served = torch.cat([batch.label_index for batch in loader()])
    assert sorted(served.tolist()) == list(range(len(loader().dataset.labels_df)))
    assert_resumes_exactly(loader)


def test_a_checkpoint_brings_shared_windows_to_the_encoder(hourly, tmp_path):
    index = hourly.labels[:, :2].sort("subject_id", "prediction_time")
    path = write(index, tmp_path / "index.parquet")
    data = hourly.data(
        task_labels_dir=path, seq_sampling_strategy="shared", max_seq_len=8, fit_in_checkpoint=True
    )
    torch.save({"MEDSDataModule": data.state_dict()}, tmp_path / "model.ckpt")
    encoder, served = MEDSEncoder(tmp_path / "model.ckpt"), whole_batch(data, "all")
    assert_same_batch(encoder.encode(hourly.rows, index), served)
    backwards = encoder.encode(hourly.rows, index.reverse())
    assert backwards.label_index.tolist() == list(range(len(index)))
    assert list(contexts(backwards).values())[::-1] == list(contexts(served).values())


def test_inspect_counts_labels_and_not_windows(hourly):
    shared, alone = (
        hourly.data(**each).summary(min_count=1) for each in (SHARED, {"labelled": True})
    )
    for name in ("flow", "labels", "splits", "leaks"):
        assert_frame_equal(shared[name], alone[name])
    assert shared["padding"]["steps"][0] < alone["padding"]["steps"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labelled": False}, "needs task_labels_dir or tasks"),
        ({"max_history": "1d"}, "max_history='1d' does not go with 'shared'"),
        ({"batch_mode": "SEM"}, "'SEM' does not go with 'shared'"),
    ],
)
def test_refusals(hourly, settings, message):
    with pytest.raises(SettingError, match=message):
        hourly.data(**SHARED | settings)


def test_the_mimic_demo_is_read_far_fewer_times(real_data, tmp_path):
    root = real_data / "mimic_iv_demo"
    events = pl.read_parquet(root / "data", columns=["subject_id", "time"]).drop_nulls().unique()
    events = events.sort("subject_id", "time").rename({"time": "prediction_time"})
    every_20th = events.filter(pl.int_range(pl.len()).over("subject_id") % 20 == 19)
    settings = {"task_labels_dir": write(every_20th, tmp_path / "y.parquet"), "max_seq_len": 2048}

    def tokens(strategy):
        data = MEDSDataModule(root, cache_dir=tmp_path, seq_sampling_strategy=strategy, **settings)
        return sum(b.mask.sum().item() for b in data.train_dataset.get_dataloader(batch_size=64))

    assert tokens("to_end") / tokens("shared") >= 4.7


@pytest.mark.parametrize("strategy", ["seq_sampling_strategy", "eval_seq_sampling_strategy"])
def test_padding_on_the_left_would_tell_how_long_a_record_goes_on(hourly, strategy):
    with pytest.raises(SettingError, match="padding_side='left' does not go with 'shared'"):
        hourly.data(labelled=True, padding_side="left", **{strategy: "shared"})
