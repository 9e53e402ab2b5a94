"""Steps that are planned in blocks give the batches that they give one at a time."""

import pickle
import weakref
from dataclasses import replace
from itertools import groupby

import pytest

from meds_lightning.events import statics
from meds_lightning.loading import plan
from meds_lightning.loading.orders import Shuffled
from meds_lightning.loading.plan import Plan, Ranks
from tests.checks import assert_same_batch
from tests.cohorts import random_cohort


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return random_cohort(5, n_subjects=90).write(tmp_path_factory.mktemp("blocks"), n_shards=2)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(plan, "FIRST_BLOCK_SAMPLES", 4)
    monkeypatch.setattr(plan, "BLOCK_SAMPLES", 20)
    monkeypatch.setattr(statics, "_FEWEST_SAMPLES_A_SHARD", 4)


def alone(step):
    return replace(step, block=None, number=0)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("multiple", [1, 4, 32])
@pytest.mark.parametrize("static_mode", ["include", "prepend", "omit"])
@pytest.mark.parametrize(
    ("mode", "strategy", "side"),
    [
        ("SM", "random", "left"),
        ("SM", "shared", "right"),
        ("SEM", "balanced_random", "left"),
        ("SEM", "random", "right"),
        ("packed", "random", "left"),
        ("packed", "shared", "right"),
    ],
)
def test_on_any_rank_and_from_any_step(cohort, mode, strategy, static_mode, side, multiple):
    dataset = cohort.data(
        labelled=strategy == "shared",
        seq_sampling_strategy=strategy,
        max_seq_len=9,
        batch_mode=mode,
        static_inclusion_mode=static_mode,
        padding_side=side,
        pad_to_multiple_of=multiple,
        include_time=True,
    ).dataset("train")
    epoch_plan = Plan(dataset.order(), global_batch_size=5, seed=1)
    for ranks, start in ((Ranks(), 0), (Ranks(1, 2), 3), (Ranks(5, 6), 1)):
        steps = list(epoch_plan.steps(ranks, epoch=2, start=start))
        assert any(step.number for step in steps)
        for step in steps:
            assert_same_batch(dataset.gather(step), dataset.gather(alone(step)))


def test_changing_a_batch_in_place_changes_no_other(cohort):
    dataset = cohort.data(labelled=True, max_seq_len=9).dataset("train")
    for step in Plan(dataset.order(), global_batch_size=7, seed=1).steps(Ranks()):
        for tensor in dataset.gather(step):
            assert tensor.is_contiguous()
            tensor.fill_(1)
        assert_same_batch(dataset.gather(step), dataset.gather(alone(step)))


def test_two_datasets_do_not_share_a_plan(cohort):
    datasets = [cohort.data(max_seq_len=length).dataset("train") for length in (3, 9)]
    for step in Plan(datasets[0].order(), global_batch_size=7, seed=1).steps(Ranks()):
        for dataset in datasets:
            assert_same_batch(dataset.gather(step), dataset.gather(alone(step)))


def test_blocks_start_at_the_resumed_step_and_grow_to_a_limit():
    steps = list(Plan(Shuffled(64 * 200), global_batch_size=64).steps(Ranks(), start=10))
    assert [len(list(own)) for _, own in groupby(steps, lambda s: s.block)] == [4, 16, 64, 64, 42]
    first_planned, _ = steps[3].planned(lambda block: block[0].samples[0])
    assert first_planned == 640


def test_a_block_is_freed_with_its_steps_and_never_sent_to_a_worker():
    steps = Plan(Shuffled(1_000), global_batch_size=128).steps(Ranks(), epoch=3)
    step = next(steps)
    block, sent = weakref.ref(step.block), pickle.loads(pickle.dumps(step))
    assert (sent.block, sent.epoch, sent.samples.tolist()) == (None, 3, list(range(128)))
    for _ in range(2):
        step = next(steps)
    assert block() is None
