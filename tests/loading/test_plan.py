import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meds_lightning.loading.orders import Grouped, Packed, Shuffled
from meds_lightning.loading.plan import Plan, Ranks

ORDERS = [lambda lengths: Shuffled(len(lengths)), Grouped, lambda lengths: Packed(lengths, 10)]
lengths = st.lists(st.integers(0, 10), min_size=1, max_size=60).map(np.array)


def by_step(plan, n_ranks, epoch=0, start=0):
    shares = (plan.steps(Ranks(rank, n_ranks), epoch, start) for rank in range(n_ranks))
    return list(zip(*shares, strict=True))


def global_batches(*args):
    real = ([step.samples for step in steps if not step.is_filler] for steps in by_step(*args))
    return [np.concatenate(shares).tolist() for shares in real]


@given(lengths, st.sampled_from(ORDERS), st.none() | st.integers(0, 9), st.integers(0, 3))
def test_ranks_only_cut_the_same_global_batches(lengths, order, seed, epoch):
    plan = Plan(order(lengths), 6, seed)
    expected = global_batches(plan, 1, epoch)
    assert len(expected) == len(plan)
    assert sorted(number for batch in expected for number in batch) == list(range(len(lengths)))
    for n_ranks in (2, 3, 6):
        assert global_batches(plan, n_ranks, epoch) == expected
        assert global_batches(plan, n_ranks, epoch, 1) == expected[1:]


@given(st.integers(1, 60), st.integers(1, 5), st.integers(1, 5))
def test_no_batch_is_empty_or_too_large_and_fillers_are_a_last_resort(n, batch_size, n_ranks):
    plan = Plan(Shuffled(n), batch_size * n_ranks, seed=0)
    steps = [step for steps in by_step(plan, n_ranks) for step in steps]
    assert all(1 <= len(step.samples) <= batch_size for step in steps)
    n_fillers = sum(step.is_filler for step in steps)
    assert n_fillers == plan.n_fillers(n_ranks) == max(len(steps) - n, 0)


def test_the_last_two_steps_share_the_tail():
    assert [len(batch) for batch in global_batches(Plan(Shuffled(13), 6), 3)] == [6, 4, 3]
    dropping = Plan(Shuffled(13), 6, seed=0, drop_last=True)
    assert [len(batch) for batch in global_batches(dropping, 3)] == [6, 6]


def test_each_seed_and_epoch_has_an_order_of_its_own():
    orders = [
        str(global_batches(Plan(Shuffled(30), 6, seed), 1, epoch))
        for seed in range(3)
        for epoch in range(3)
    ]
    assert len(set(orders)) == 9


def test_evaluation_goes_in_order_in_every_epoch():
    assert global_batches(Plan(Shuffled(7), 4), 2, 5) == [[0, 1, 2, 3], [4, 5, 6]]
