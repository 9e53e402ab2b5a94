"""One gradient and one logged mean, however ranks and batches share the samples."""

from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback

from meds_lightning import NextCodeModel, mean_over_ranks
from tests.cohorts import Cohort, rows
from tests.distributed.ranks import launch
from tests.trainer.probes import Probe, fit, trainer


def uneven(root):
    """Thirteen training records, of 3 and of 60 tokens."""
    lengths = {subject: 60 if subject % 3 == 0 else 3 for subject in range(13)}
    events = ((s, t, f"C{(s + t) % 7}") for s, length in lengths.items() for t in range(length))
    return Cohort(rows(*events), dict.fromkeys(lengths, "train")).write(root)


class Gradients(Callback):
    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.steps.append(torch.cat([each.grad.flatten() for each in model.parameters()]).tolist())


def gradients(cohort, batch_size, n_accumulated=1, n_ranks=1):
    """Of two epochs, each of one step that has fewer batches than it may accumulate."""
    torch.manual_seed(0)
    data, noted = cohort.data(batch_size=batch_size, max_seq_len=64), Gradients()
    fit(
        data,
        NextCodeModel(data.vocab_size, width=8, n_layers=1, learning_rate=0),
        max_epochs=2,
        limit_val_batches=0,
        accumulate_grad_batches=n_accumulated,
        devices=n_ranks,
        callbacks=[noted],
    )
    return noted.steps


@pytest.mark.parametrize(("batch_size", "n_accumulated"), [(1, 13), (1, 16), (4, 4)])
def test_accumulated_batches_give_the_gradient_of_one(tmp_path, batch_size, n_accumulated):
    cohort = uneven(tmp_path / "meds")
    found = gradients(cohort, batch_size, n_accumulated)
    torch.testing.assert_close(found, gradients(cohort, 13), rtol=1e-4, atol=1e-6)


def on_two_ranks(cohort):
    accumulated = gradients(cohort, 1, 8, 2)
    rank = torch.distributed.get_rank()
    with mock.patch("torch.distributed.barrier", side_effect=AssertionError):
        mean = mean_over_ranks(torch.ones(3 * rank)).item()
    # Each has a Trainer of its own, with another number of batches, so they must not meet.
    alone = gradients(cohort, 13) if rank == 0 else gradients(cohort, 4, 4)
    return accumulated, mean, alone


@pytest.mark.slow
def test_ranks_accumulate_to_that_gradient_too(tmp_path):
    (first, empty, alone), (second, full, other) = launch(
        2, on_two_ranks, uneven(tmp_path / "meds")
    )
    assert (empty, full) == (0, 2)
    torch.testing.assert_close([first, second, other], [alone] * 3, rtol=1e-4, atol=1e-6)


def test_the_mean_takes_any_shape_and_no_losses():
    assert mean_over_ranks(torch.tensor([[1.0, 2.0], [3.0, 6.0]])) == 3
    assert mean_over_ranks(torch.zeros(0, requires_grad=True)) == 0
    assert mean_over_ranks(torch.full((1000,), 100, dtype=torch.float16)) == 100


def test_a_logged_mean_over_packed_samples_is_exact_with_the_documented_size(cohort):
    class Logging(Probe):
        def test_step(self, batch, batch_idx):
            values = batch.sample_index.float()
            self.log("mean", values.mean(), batch_size=len(batch.subject_id))

    data = cohort.data(batch_mode="packed", max_seq_len=48, batch_size=1)
    assert len({len(batch.subject_id) for batch in data.test_dataloader()}) > 1
    [found] = trainer().test(Logging(), data, verbose=False)
    assert found["mean"] == pytest.approx((len(data.test_dataset) - 1) / 2)
