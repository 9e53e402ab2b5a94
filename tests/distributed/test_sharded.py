"""Training, resuming and fine-tuning under the strategies that shard a model."""

import pytest
import torch
from lightning.pytorch import Callback

from meds_lightning import MEDSClassifier, NextCodeModel
from meds_lightning.models import PretrainedWeights
from meds_lightning.trainer.weights import read_weights
from tests.distributed.ranks import joined, launch
from tests.distributed.sharded import strategy
from tests.models.test_reference import one_label_each
from tests.trainer.probes import fit, windows
from tests.trainer.test_means import uneven
from tests.trainer.test_resume import Saver

pytestmark = pytest.mark.slow
SETTINGS = {"max_seq_len": 6, "batch_size": 3}


class Noting(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.batches.append(windows(batch))


def train(cohort, name, out, ckpt_path=None, fitted_from=None, learning_rate=1e-2):
    """Two epochs on this rank. The final checkpoint goes to `out`."""
    torch.manual_seed(0)
    data, noting = cohort.data(**SETTINGS, fitted_from=fitted_from), Noting()
    model = NextCodeModel(data.vocab_size, width=8, n_layers=1, learning_rate=learning_rate)
    more = PretrainedWeights(modules=[""]) if fitted_from else Saver(on_train_batch_end=5)
    callbacks = [noting] if ckpt_path else [noting, more]
    fit(
        data,
        model,
        ckpt_path,
        strategy=strategy(name),
        devices=2,
        max_epochs=2,
        callbacks=callbacks,
    )
    model.trainer.save_checkpoint(out)
    return noting.batches


@pytest.mark.parametrize("name", ["zero2", "zero3", "fsdp"])
def test_train_resume_and_fine_tune(cohort, tmp_path, name):
    if name != "fsdp":
        pytest.importorskip("deepspeed")
    whole = joined(launch(2, train, cohort, name, "whole.ckpt"))
    assert whole == fit(cohort.data(max_seq_len=6, batch_size=6), max_epochs=2).trained
    assert (tmp_path / "whole.ckpt").is_dir()
    weights = read_weights(tmp_path / "whole.ckpt")

    resumed = launch(2, train, cohort, name, "resumed.ckpt", "on_train_batch_end.ckpt")
    assert joined(resumed) == whole[5:]
    torch.testing.assert_close(read_weights(tmp_path / "resumed.ckpt"), weights)

    # At a rate of 0, each step writes the optimizer's own copy of the weights back unchanged.
    launch(2, train, cohort, name, "tuned.ckpt", None, "whole.ckpt", 0.0)
    torch.testing.assert_close(read_weights(tmp_path / "tuned.ckpt"), weights)


def labels_under_fsdp(cohort):
    class Keeping(MEDSClassifier):
        def _losses(self, batch):
            seen.append((batch.numeric_value.dtype, batch.label.dtype, batch.label[0].item()))
            return super()._losses(batch)

    data, seen = cohort.data(True, batch_size=2), []
    settings = {"devices": 2, "max_steps": 1, "limit_val_batches": 0, "precision": "bf16-mixed"}
    fit(data, Keeping(data.vocab_size, None, width=8), strategy=strategy("fsdp"), **settings)
    return seen


def test_mixed_precision_under_fsdp_spares_the_labels(tmp_path):
    cohort = one_label_each(tmp_path, [7.3315] * 20, "float_value")
    expected = [(torch.bfloat16, torch.float32, pytest.approx(7.3315, abs=1e-6))]
    assert launch(2, labels_under_fsdp, cohort) == [expected] * 2


def weights_after_sgd(cohort, out, **settings):
    class Plain(NextCodeModel):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    torch.manual_seed(0)
    data = cohort.data(batch_size=1 if settings else 13, max_seq_len=64)
    model = Plain(data.vocab_size, width=8, n_layers=1)
    fit(data, model, max_epochs=2, limit_val_batches=0, **settings).trainer.save_checkpoint(out)


def accumulate_under_fsdp(cohort):
    settings = {"strategy": strategy("fsdp"), "devices": 2, "accumulate_grad_batches": 8}
    weights_after_sgd(cohort, "accumulated.ckpt", **settings)


def test_fsdp_accumulates_to_the_gradient_of_one_batch(tmp_path):
    cohort = uneven(tmp_path / "meds")
    weights_after_sgd(cohort, "whole.ckpt")
    launch(2, accumulate_under_fsdp, cohort)
    found, expected = (read_weights(tmp_path / f"{n}.ckpt") for n in ("accumulated", "whole"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
