"""What must stay float32 in half precision, and what a NaN does to a score."""

import math
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.plugins import HalfPrecision
from torch.distributed.utils import _cast_forward_inputs

from meds_lightning import NextCodeModel, TokenAge
from meds_lightning.models import CausalLM
from meds_lightning.models.objectives import Hazard
from meds_lightning.models.transformer import Blocks
from tests.models.test_reference import one_label_each
from tests.trainer.probes import trainer

HALVES = ["16-true", "bf16-true"]
CASTS = {
    "Lightning": lambda batch: HalfPrecision("bf16-true").convert_input(batch),
    "FSDP": lambda batch: _cast_forward_inputs(torch.bfloat16, batch)[0][0],
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_labels_and_fields_are_not_cast(tmp_path, cast):
    cohort = one_label_each(tmp_path, [7.3315] * 20, "float_value")
    batch = next(iter(cohort.data(True, fields={"age": TokenAge()}).train_dataloader()))
    batch["age"].fill_(81.2)[0] = math.nan
    found = cast(batch)
    for name in ("float_value", "age", "age_years"):
        torch.testing.assert_close(found[name], batch[name], rtol=0, atol=0, equal_nan=True)
    assert found.numeric_value.dtype == torch.bfloat16
    assert (replace(batch, float_value=batch.float_value.bfloat16() * 0).label == 0).all()


@pytest.mark.parametrize("precision", HALVES)
def test_the_survival_loss_is_that_of_float32(precision):
    inputs = torch.zeros(3, 1), torch.tensor([[0.3, 1], [400, 0], [9000, 1]])
    expected, hazard = Hazard()(*inputs), Hazard()
    with HalfPrecision(precision).forward_context():
        assert torch.equal(hazard(*inputs), expected)


@pytest.mark.parametrize("precision", HALVES)
def test_each_position_has_an_encoding_of_its_own(cohort, precision):
    batch = next(iter(cohort.data().train_dataloader()))
    batch = replace(batch, mask=torch.ones(1, 2048, dtype=torch.bool))
    with HalfPrecision(precision).forward_context():
        encodings = Blocks(64, 0, 2)(lambda *_: torch.zeros(1, 2048, 64), batch)
    assert len(encodings[0].unique(dim=0)) == 2048


@pytest.mark.parametrize("precision", HALVES)
def test_rotary_frequencies_are_not_rounded(cohort, precision):
    pytest.importorskip("transformers")
    data = cohort.data()
    model = CausalLM(data.vocab_size)
    exact, names = model.model.model.rotary_emb.inv_freq.clone(), list(model.state_dict())
    trainer(precision=precision).test(model, data, verbose=False)
    torch.testing.assert_close(model.model.model.rotary_emb.inv_freq, exact, rtol=0, atol=0)
    assert not any("inv_freq" in name for name in names)
    trainer(precision=precision, max_steps=1).fit(model, data)
    assert torch.equal(model.model.model.rotary_emb.inv_freq, exact)


def test_a_nan_in_some_tokens_makes_the_scores_nan(cohort):
    class Broken(NextCodeModel):
        def logits(self, batch, at):
            logits = super().logits(batch, at)
            logits[::3] = math.nan
            return logits

    data = cohort.data()
    [found] = trainer().test(Broken(data.vocab_size, 8), data, verbose=False)
    assert math.isnan(found["test/loss"])
    assert math.isnan(found["test/accuracy"])
