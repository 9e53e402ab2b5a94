"""The reference models, the encoder and `Futures` on a device that only says it is a GPU."""

from copy import deepcopy
from dataclasses import replace

import polars as pl
import pytest
import torch
from lightning.pytorch import Callback

from meds_lightning import (
    MEDSEncoder,
    NextCodeModel,
    NextOccurrence,
    TimeGapTokens,
    mean_over_ranks,
)
from meds_lightning.models import (
    CausalClassifier,
    CausalLM,
    CausalLMClassifier,
    Embeddings,
    TimeToEventModel,
)
from tests.generation.chains import generate
from tests.models.test_reference import MODELS, pair
from tests.simulated_cuda import CUDA, IS_POSSIBLE, on_simulated_cuda, simulated_cuda
from tests.trainer.probes import trainer

pytestmark = [
    pytest.mark.skipif(not IS_POSSIBLE, reason="needs torch 2.13's CPU build on Linux"),
    pytest.mark.filterwarnings("ignore::meds_lightning.errors.MEDSWarning"),
]

MOST_WAITS = {
    "llama": 2,
    "gpt2": 2,
    "NextCodeModel": 2,
    "CausalClassifier": 2,
    "CausalLMClassifier": 2,
    "MEDSClassifier": 4,
    "BehaviorCloning": 1,
    "SignalClassifier": 1,
    "SignalEncoder": 1,
}
PACKING = ("llama", "gpt2", "NextCodeModel", "CausalClassifier", "CausalLMClassifier")


def data_and_model(twins, name, **settings):
    if name in MODELS:
        return pair(twins, name, **settings)
    labelled = name.endswith("Classifier")
    data, _ = pair(twins, "MEDSClassifier" if labelled else "NextCodeModel", **settings)
    if name == "CausalClassifier":
        return data, CausalClassifier(data.vocab_size, width=16, n_layers=1)
    pytest.importorskip("transformers")
    if labelled:
        return data, CausalLMClassifier(data.vocab_size, config={"hidden_size": 16})
    return data, CausalLM(data.vocab_size, name, {"hidden_size": 16})


class TrainingSteps(Callback):
    """Runs the forward half of a training step on each validation batch, and notes its waits."""

    def __init__(self, device):
        self.device, self.waits = device, []

    def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
        before = len(self.device.waits)
        with trainer.precision_plugin.train_step_context():
            assert model.training_step(batch, batch_idx).is_cuda
        self.waits.append(self.device.waits[before:])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-true"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in MOST_WAITS), *((name, {"batch_mode": "packed"}) for name in PACKING)],
    ids=str,
)
def test_a_model_scores_as_on_the_cpu_and_seldom_waits(twins, name, settings, precision):
    data, model = data_and_model(twins, name, **settings)
    [expected] = trainer().validate(model, data, verbose=False)
    with simulated_cuda() as device:
        steps = TrainingSteps(device)
        running = trainer(**on_simulated_cuda(precision), callbacks=[steps])
        [found] = running.validate(model, data, verbose=False)
        assert trainer(**on_simulated_cuda(precision)).predict(model, data)
    tolerance = 1e-5 if precision == "32-true" else 0.05
    assert found["val/loss"] == pytest.approx(expected["val/loss"], abs=tolerance)
    assert len(steps.waits[-1]) <= MOST_WAITS[name], steps.waits[-1]
    if name in ("llama", "gpt2"):
        assert bool(device.n_flash_calls) == (precision != "32-true")


def test_the_device_notes_waits_and_refuses_mixed_devices():
    with simulated_cuda() as device:
        numbers = torch.arange(3, device=CUDA)
        assert numbers[numbers > 0].sum().item() == 3
        assert len(device.waits) == 2
        with pytest.raises(RuntimeError, match="expected one device"):
            numbers + torch.arange(3)


def test_neither_the_mean_over_ranks_nor_keeping_a_label_precise_waits(twins):
    batch = next(iter(twins["trajectories"]().train_dataloader()))
    batch.rewards += 7.3315
    with simulated_cuda() as device:
        moved = batch.to(CUDA)
        rewards = replace(moved, rewards=moved.rewards.bfloat16()).rewards
        mean = mean_over_ranks(rewards)
        assert device.waits == []
        assert torch.equal(rewards.cpu(), batch.rewards)
        assert mean.item() == pytest.approx(batch.rewards.mean().item())


def test_an_encoded_record_scores_as_on_the_cpu(cohort):
    data = cohort.data()
    data.save_fit("fit.zip")
    rows = pl.read_parquet(next(cohort.root.glob("data/**/*.parquet")))
    batch, model = MEDSEncoder("fit.zip").encode(rows), NextCodeModel(data.vocab_size, 16)
    with torch.no_grad():
        expected = model.next_logits(batch)
        with simulated_cuda():
            found = model.to(CUDA).next_logits(batch.to(CUDA)).cpu()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("estimator", ["count", "reach"])
def test_futures_are_those_that_the_cpu_draws(cohort, estimator):
    data = cohort.data(
        True, transforms=[TimeGapTokens()], max_seq_len=16, include_numeric_value=False
    )
    torch.manual_seed(0)
    model = NextCodeModel(data.vocab_size, 16, n_layers=1)
    task = {"max_new_tokens": 4, "n_futures": 2, "outcome": "^C1$", "max_unresolved": 1}
    expected = generate(model, data, "cpu", estimator=estimator, **task)
    with simulated_cuda():
        found = generate(model, data, "cuda", on_simulated_cuda(), estimator=estimator, **task)
    risks = [
        pl.read_parquet(out / "predictions.parquet")["predicted_boolean_probability"].to_list()
        for out in (found, expected)
    ]
    assert risks[0] == pytest.approx(risks[1], abs=1e-5)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-true"])
def test_the_time_to_event_model_and_its_embeddings_run_as_on_the_cpu(twins, precision):
    data = twins["events"](fields={"next": NextOccurrence()})
    torch.manual_seed(0)
    model = TimeToEventModel(data.vocab_size, data.field_info, width=16, n_layers=1)
    trainer(max_steps=2, limit_val_batches=0).fit(model, data)
    [expected] = trainer().validate(model, data, verbose=False)
    embedded = trainer().predict(Embeddings(model), data)
    batch = next(iter(data.train_dataloader()))
    tolerance = 1e-5 if precision == "32-true" else 0.05
    training = deepcopy(model)  # A step would change the base rates.
    with simulated_cuda() as device:
        training.train().to(CUDA)
        device.waits.clear()
        training._losses(batch.to(CUDA))
        assert len(device.waits) <= 1, device.waits
        [found] = trainer(**on_simulated_cuda(precision)).validate(model, data, verbose=False)
        on_device = trainer(**on_simulated_cuda(precision)).predict(Embeddings(model), data)
    assert found == pytest.approx(expected, abs=tolerance)
    torch.testing.assert_close(on_device, embedded, atol=tolerance, rtol=tolerance)
