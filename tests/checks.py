"""The strong checks that many tests share."""

import torch


def assert_same_batch(first, second, exact=True):
    assert first.keys() == second.keys()
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(dict(first.items()), dict(second.items()), **tolerance)


def assert_same_batches(first, second, exact=True):
    first, second = list(first), list(second)
    assert len(first) == len(second) > 0
    for pair in zip(first, second, strict=True):
        assert_same_batch(*pair, exact=exact)


def served(batches):
    """The numbers of the samples that count, in the order of serving."""
    return [i for batch in batches for i in batch.sample_index[~batch.is_filler].tolist()]


def assert_every_sample_once(batches, n_samples):
    assert sorted(served(batches)) == list(range(n_samples))


def assert_resumes_exactly(make_loader, epoch=1, step=2):
    """A new training loader continues from another's state, into the following epoch."""
    original = make_loader()
    original.set_epoch(epoch)
    batches = iter(original)
    for _ in range(step):
        next(batches)
    resumed = make_loader()
    resumed.load_state_dict(original.state_dict())
    assert_same_batches([*batches, *original], [*resumed, *resumed])


def as_version_1(state):
    """The least that the first release kept of a DataModule."""
    return {"format": state["format"], "version": 1, "fit": state["fit"]}
