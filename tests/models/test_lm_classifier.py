import warnings

import pytest
import torch

from meds_lightning.errors import SettingWarning
from meds_lightning.models import CausalLM, CausalLMClassifier, PretrainedWeights
from tests.trainer.probes import fit, trainer

pytest.importorskip("transformers")

CONFIG = {"hidden_size": 16, "initializer_range": 0.5}


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_every_weight_that_ddp_waits_for_gets_a_gradient(cohort, architecture):
    data = cohort.data(True, batch_mode="packed", max_seq_len=48)
    model = CausalLMClassifier(data.vocab_size, architecture=architecture, config=CONFIG)
    model(next(iter(data.train_dataloader()))).sum().backward()
    assert all((each.grad is not None) == each.requires_grad for each in model.parameters())
    assert model.backbone.model.get_input_embeddings().weight.grad.any()


def test_the_scores_are_the_same_alone_packed_and_in_shared_windows(cohort):
    def scores(**settings):
        data = cohort.data(True, max_seq_len=100, static_inclusion_mode="prepend", **settings)
        return trainer().test(model, data, verbose=False)[0]

    torch.manual_seed(0)
    model = CausalLMClassifier(cohort.data().vocab_size, config=CONFIG)
    expected = pytest.approx(scores(batch_size=1), abs=1e-5)
    assert scores(batch_mode="packed") == expected
    assert scores(seq_sampling_strategy="shared") == expected


def test_weights_that_fit_but_were_trained_with_another_config_are_warned_of(cohort):
    def tune(**config):
        data = cohort.data(True, fitted_from="lm.ckpt", include_numeric_value=False)
        model = CausalLMClassifier(data.vocab_size, config=CONFIG | config)
        fit(data, model, max_steps=1, callbacks=[PretrainedWeights(modules={"backbone": ""})])

    data = cohort.data(include_numeric_value=False)
    fit(data, CausalLM(data.vocab_size, config=CONFIG), max_steps=1).trainer.save_checkpoint(
        "lm.ckpt"
    )
    with warnings.catch_warnings(action="error", category=SettingWarning):
        tune(attention_dropout=0.1, num_attention_heads=2)
    with pytest.warns(SettingWarning, match="num_attention_heads=4 in place of 2"):
        tune(num_attention_heads=4)
