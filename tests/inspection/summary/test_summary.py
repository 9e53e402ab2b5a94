from dataclasses import replace

import numpy as np
import pytest

from meds_lightning import MEDSDataModule, TemporalSplit
from meds_lightning.inspection.summary import codes
from tests.cohorts import Cohort, day, labels, rows
from tests.inspection.summary.wards import data_of, messages, summarize, summary_of, ward

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")

BY_HAND = Cohort(
    rows(
        (1, None, "SEX"),
        *[(1, number, "HR", 60 + 10 * number) for number in range(5)],
        (2, 0, "HR", 0),
        (2, 1, "MEDS_DEATH"),
        (3, 3, "HR", 80),
        (4, 0, "HR", 80),
        (5, 0, "HR", 70),
        (5, 1, "NEW"),
        (5, 2, "NEW"),
        (5, 3, "SEX"),
        (6, 0, "HR", 70),
        (7, 0, "HR", 70),
    ),
    {1: "train", 2: "train", 3: "train", 4: "train", 5: "held_out", 6: "tuning"},
    labels(
        *[(1, 9, True), (1, 1, False), (2, 1, True), (3, 0, False)],
        *[(5, 9, False), (7, 0, True), (8, 0, True), (8, 1, True)],
    ),
)


def test_figures_worked_out_by_hand(tmp_path):
    summary = summary_of(BY_HAND, tmp_path, min_count=1, max_seq_len=3)
    assert summary["splits"].rows() == [
        ("train", 3, 4, 0.0),
        ("tuning", 0, 0, 0.0),
        ("held_out", 1, 1, 0.5),
    ]
    assert summary["labels"].rows() == [
        ("train", "False", 2, 0.5),
        ("train", "True", 2, 0.5),
        ("held_out", "False", 1, 1.0),
        ("held_out", "True", 0, 0.0),
    ]
    assert set(summary["left_out"].rows()) >= {
        ("train", 1, "subjects without a usable label"),
        ("tuning", 1, "subjects without a usable label"),
        ("all", 1, "subjects in no split"),
        ("all", 1, "labels of subjects in no split"),
        ("all", 2, "labels for subjects without data"),
    }
    # Training's histories hold 5, 2, 2 and 0 measurements.
    assert summary["lengths"].row(0) == ("train", 2, 5, 5, 1 / 4, 2 / 9)
    assert summary["codes"].drop("description").rows() == [
        ("HR", 6, 2 / 3),
        ("MEDS_DEATH", 1, 1 / 3),
        ("SEX", 1, 1 / 3),
    ]
    assert summary["values"].rows() == [("HR", 0, 60, 70, 90, 100)]
    assert set(summary["warnings"].select("kind", "split").rows()) == {
        ("after_death", "train"),
        ("no_history", "train"),
        ("no_samples", "tuning"),
        ("one_class", "held_out"),
        ("unknown_codes", "held_out"),
    }
    assert messages(summary, "after_death")["train"].startswith("train has 1 label at")
    assert messages(summary, "no_history")["train"].startswith("train has 1 sample with")


def test_dropped_codes_count_as_unknown(tmp_path):
    summary = summary_of(BY_HAND, tmp_path, min_count=1, unknown_codes="drop")
    assert summary["splits"]["unknown_share"].to_list() == [0, 0, 0.5]


def test_what_training_alone_leaves_out(tmp_path):
    cohort = ward([True, False] * 20, lambda number, _: [(4, "EXTRA")] * (number % 4 > 0))
    settings = {"train_fraction": 0.5, "min_seq_len": 6, "drop_last": True, "batch_size": 11}
    data = data_of(cohort.write(tmp_path), **settings)
    n_served = len(data.train_dataset)
    assert summarize(data, 1)["left_out"].select("count", "what").rows() == [
        (20, "subjects outside train_fraction"),
        (20 - n_served, "samples shorter than min_seq_len"),
        (n_served - 11, "batch rows that drop_last skips in each epoch, on one rank"),
    ]


def test_labels_that_a_temporal_split_cuts(tmp_path):
    entries = rows((1, 0, "A"), (2, 0, "A"), (3, 15, "A"), (4, 25, "A"))
    marks = labels((1, 1, True), (1, 11, True), (2, 12, True), (3, 21, True), (4, 26, True))
    split = TemporalSplit(day(10).isoformat(), day(20).isoformat(), "0d")
    summary = summary_of(Cohort(entries, None, marks), tmp_path, min_count=1, split=split)
    cut = summary["left_out"].filter(what="labels past their split's period")
    assert cut.select("split", "count").rows() == [("train", 2), ("tuning", 1)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"static_inclusion_mode": "prepend", "pad_to_multiple_of": 8, "drop_last": True},
        {"task_labels_dir": None, "seq_sampling_strategy": "balanced_random"},
        {"batch_mode": "SEM", "max_seq_len": 6},
        {"batch_mode": "SEM", "static_inclusion_mode": "prepend", "pad_to_multiple_of": 2},
    ],
    ids=str,
)
def test_padding_is_that_of_the_real_loaders(cohort, settings):
    settings = {"max_seq_len": 24, "batch_size": 4, "seed": 3} | settings
    ways = {"plain": {}, "grouped": {"group_by_length": True}, "packed": {"batch_mode": "packed"}}
    found = summarize(data_of(cohort, **settings))["padding"]
    assert found["batching"].to_list() == list(ways)[: 2 if "batch_mode" in settings else 3]
    sizes = []
    for way, current, steps, padding, saved in found.rows():
        masks = [b.mask for b in data_of(cohort, **settings | ways[way]).train_dataloader()]
        sizes.append(sum(mask.numel() for mask in masks))
        assert (current, steps) == (way == "plain", len(masks))
        assert padding == pytest.approx(1 - sum(mask.sum().item() for mask in masks) / sizes[-1])
        assert saved == pytest.approx(1 - sizes[-1] / sizes[0])


def test_length_bins_hold_every_sample(cohort):
    data = data_of(cohort, max_seq_len=8)
    lengths = data.train_dataset.reader.samples.length
    bins = summarize(data, 3)["length_bins"].filter(split="train")
    assert len(bins) > 3
    assert bins["samples"].sum() == len(lengths)
    for _, shortest, longest, count in bins.rows():
        assert (
            count
            == ((lengths >= shortest) & (lengths <= (np.inf if longest is None else longest))).sum()
        )


def test_a_history_counts_once_however_many_windows_it_has(cohort):
    settings = {"task_labels_dir": None, "max_seq_len": 8}
    steps = {"seq_sampling_strategy": "step_through", "step_through_stride": 2}
    whole, stepped = (summarize(data_of(cohort, **settings, **more)) for more in ({}, steps))
    assert stepped["lengths"].equals(whole["lengths"])
    assert stepped["splits"]["samples"][0] > whole["splits"]["samples"][0]


def test_values_are_drawn_when_there_are_many(tmp_path, monkeypatch):
    monkeypatch.setattr(codes, "_MAX_VALUES", 1_000)
    cohort = ward([True] * 40, lambda *_: [(1, "SCORE", score % 11) for score in range(110)])
    summary = summary_of(cohort, tmp_path)
    assert summary["values"].row(0) == ("SCORE", 0, 2, 5, 8, 10)
    bins = summary["value_bins"].filter(code="SCORE")
    assert bins["lower"].to_list() == [score - 0.5 for score in range(11)]
    assert bins["share"].to_list() == pytest.approx([1 / 11] * 11, abs=0.03)
    assert bins["share"].n_unique() > 1


def test_a_code_that_shifts_between_splits(tmp_path):
    splits = ["train"] * 200 + ["tuning"] * 100 + ["held_out"] * 100
    cohort = ward(
        [True, False] * 200,
        lambda n, _: [(1, "OLD")] * (n % 10 < (6 if n < 300 else 1)),
        splits=splits,
    )
    summary = summary_of(cohort, tmp_path)
    clear = summary["shifts"].filter("beyond_chance").drop("description", "beyond_chance")
    assert clear.rows() == [("held_out", "OLD", "rarer", 0.6, 0.1)]
    assert list(messages(summary, "shift")) == ["held_out"]


def test_numeric_labels_and_a_class_that_training_lacks(tmp_path):
    numeric = summary_of(ward(list(range(1, 101)), kind="integer_value"), tmp_path / "a")
    assert numeric["label_values"].rows() == [("train", None, 25, 50, 75, None)]
    assert numeric["labels"].is_empty()
    cohort = ward(list("abac"), kind="categorical_value", splits=["train"] * 2 + ["tuning"] * 2)
    assert list(messages(summary_of(cohort, tmp_path / "b"), "unseen_class")) == ["tuning"]


def test_every_frame_keeps_its_columns(cohort, tmp_path):
    usual = {name: frame.schema for name, frame in data_of(cohort).summary().items()}
    only_statics = Cohort(rows((1, None, "SEX")))
    no_values = replace(BY_HAND, labels=BY_HAND.labels.drop("boolean_value"))
    for number, (odd, settings) in enumerate(
        [
            (only_statics, {"static_inclusion_mode": "omit"}),
            (only_statics, {"min_seq_len": 1}),
            (no_values, {}),
        ]
    ):
        summary = summary_of(odd, tmp_path / str(number), min_count=1, **settings)
        assert {name: frame.schema for name, frame in summary.items()} == usual


@pytest.mark.filterwarnings("ignore::meds_lightning.errors.LeakageWarning")
def test_data_without_splits_under_another_fit(tmp_path):
    first = ward([True, False] * 20).write(tmp_path / "first")
    data_of(first).save_fit(tmp_path / "fit")
    (first.root / "metadata" / "subject_splits.parquet").unlink()
    summary = summarize(data_of(first, fitted_from=tmp_path / "fit"))
    assert summary["splits"].rows() == [("all", 40, 40, 0)]
    assert summary["warnings"]["kind"].to_list() == ["fit_reused"]


def test_the_mimic_demo_has_one_class_in_held_out(real_data, tmp_path):
    root = real_data / "mimic_iv_demo"
    data = MEDSDataModule(
        root, cache_dir=tmp_path, task_labels_dir=root / "labels" / "icu_mortality"
    )
    summary = data.summary()
    assert "held_out" in messages(summary, "one_class")
    assert summary["leaks"].is_empty()
