import math
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn import functional

from meds_lightning import MEDSCLI
from meds_lightning.errors import MissingExtraError, SettingError
from meds_lightning.models import CausalLM, PretrainedWeights
from meds_lightning.models.hugging_face import PACKABLE
from tests.distributed.ranks import launch
from tests.trainer.probes import QUIET, Probe, fit, trainer, windows
from tests.trainer.test_resume import Saver

pytestmark = pytest.mark.filterwarnings(
    "ignore:LightningCLI's args parameter", "ignore::meds_lightning.errors.LeakageWarning"
)

PACKED = {"batch_mode": "packed"}
LEFT = {"padding_side": "left"}
# Large weights, so that a token which saw another patient would show it in the loss.
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5}
SPECIAL = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 4, "num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


needs_transformers = pytest.mark.usefixtures("transformers")


def small(data, architecture="llama", **settings):
    torch.manual_seed(0)
    config = SMALL | SPECIAL.get(architecture, {})
    return CausalLM(data.vocab_size, architecture, config, **settings)


def loss(model, data, **settings):
    return trainer(**settings).test(model, data, verbose=False)[0]["test/loss"]


def loss_of_each_window_alone(model, data):
    """By transformers' own forward pass, given nothing but the ids."""
    ids = [torch.tensor(codes) for batch in data.test_dataloader() for *_, codes in windows(batch)]
    ids = [each for each in ids if len(each) > 1]
    with torch.no_grad():
        logits = torch.cat([model.eval()(each[None]).logits[0, :-1] for each in ids])
    return functional.cross_entropy(logits, torch.cat([each[1:] for each in ids])).item()


@pytest.fixture(scope="module")
def layouts(cohort):
    kinds = {}, LEFT, PACKED, PACKED | LEFT
    return [
        cohort.data(max_seq_len=48, test_split="all", accept=["leakage"], **kind) for kind in kinds
    ]


@needs_transformers
@pytest.mark.parametrize("attention", [None, "sdpa", "eager"])
@pytest.mark.parametrize("architecture", PACKABLE)
def test_the_loss_is_the_same_alone_packed_and_padded(layouts, architecture, attention):
    data = layouts[0]
    reference = small(data, architecture, attn_implementation="eager").model
    expected = loss_of_each_window_alone(reference, data)
    model = small(data, architecture, attn_implementation=attention)
    assert [loss(model, each) for each in layouts] == pytest.approx([expected] * 4, abs=1e-5)


def losses_of_ranks(cohort, n_ranks):
    data = cohort.data(max_seq_len=48, batch_size=2, **PACKED)
    models = [small(data, "llama"), small(data, "gpt2")]
    untrained = [loss(model, data, devices=n_ranks) for model in models]
    data.batch_size = 4 // n_ranks
    fit(data, models[0], devices=n_ranks, max_epochs=1)
    data.batch_size = 2
    return [*untrained, loss(models[0], data, devices=n_ranks)]


@pytest.mark.slow
@needs_transformers
def test_the_loss_is_the_same_on_one_rank_and_two(cohort):
    expected = pytest.approx(losses_of_ranks(cohort, 1), abs=1e-4)
    assert launch(2, losses_of_ranks, cohort, 2) == [expected] * 2


@needs_transformers
@pytest.mark.parametrize("architecture", ["mamba", "rwkv"])
def test_a_recurrent_model_takes_rows_of_one_window_and_refuses_others(cohort, architecture):
    data = cohort.data(max_seq_len=12)
    model = CausalLM(data.vocab_size, architecture, {"hidden_size": 8})
    assert loss(model, data) == pytest.approx(
        loss_of_each_window_alone(model.model, data), abs=1e-5
    )
    for layout in (PACKED, LEFT):
        with pytest.raises(SettingError, match="could mix patients"):
            fit(cohort.data(max_seq_len=48, **layout), model, max_epochs=1)


@needs_transformers
def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(SettingError, match="see those after it"):
        CausalLM(10, "bert")
    assert CausalLM(10, "bert", {"is_decoder": True}).model.training


@needs_transformers
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "gpt-2"}, "such as gpt2"),
        ({"config": {"num_layers": 1}}, "'num_layers', which 'llama' would ignore"),
        ({"config": {"is_causal": False}}, "'is_causal'"),
        ({"config": {"vocab_size": 11}}, "Leave it out"),
        ({"config": {"num_attention_heads": 5}}, "not valid for 'llama'"),
        ({"config": {"hidden_size": "wide"}}, "not valid for 'llama'"),
        ({"attn_implementation": "paged|eager"}, "use None, 'eager', 'sdpa'"),
        ({"config": {"attn_implementation": "eager"}}, "beside config"),
        ({"warmup_steps": 0.1}, "warmup_steps"),
        ({"final_rate_ratio": 2}, "final_rate_ratio"),
    ],
    ids=str,
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        CausalLM(10, **settings)


@needs_transformers
def test_a_size_may_go_by_either_name_and_those_left_out_are_small():
    for name in ("n_embd", "hidden_size"):
        config = CausalLM(10, "gpt2", {name: 8}).model.config
        assert (config.n_embd, config.n_layer, config.eos_token_id) == (8, 2, None)
    config = CausalLM(10, "qwen2", {"num_attention_heads": 4, "rope_theta": 99.0}).model.config
    assert (config.num_key_value_heads, config.intermediate_size) == (4, 256)
    assert config.rope_parameters["rope_theta"] == 99


@needs_transformers
def test_batches_that_it_cannot_read_are_refused(cohort):
    data = cohort.data(max_seq_len=9, test_split="all", accept=["leakage"])
    assert loss(CausalLM(data.vocab_size, "gpt2", {"n_positions": 9}), data) > 0
    with pytest.raises(SettingError, match="9 tokens, and the model 8 positions"):
        loss(CausalLM(data.vocab_size, "gpt2", {"n_positions": 8}), data)
    with pytest.raises(SettingError, match="'SM' or 'packed'"):
        loss(small(data), cohort.data(batch_mode="SEM"))


class Rates(Callback):
    def __init__(self):
        self.rates = []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])


@needs_transformers
def test_the_rate_warms_up_and_decays_and_a_resumed_run_ends_the_same(cohort):
    def run(ckpt_path, *callbacks):
        data, noted = cohort.data(max_seq_len=24, batch_size=2, **PACKED), Rates()
        model = small(data, learning_rate=0.01, warmup_steps=2, final_rate_ratio=0.2)
        settings = {"max_epochs": 2, "limit_val_batches": 0, "callbacks": [noted, *callbacks]}
        return fit(data, model, ckpt_path, **settings).state_dict(), noted.rates

    weights, rates = run(None, Saver(on_train_batch_end=3))
    n = len(rates) - 2
    falling = [0.006 + 0.004 * math.cos(math.pi * step / n) for step in range(n)]
    assert rates == pytest.approx([0.005, 0.01, *falling])
    resumed, later = run("on_train_batch_end.ckpt")
    assert later == rates[3:]
    torch.testing.assert_close(resumed, weights)


@needs_transformers
def test_a_run_with_no_end_warms_up_and_does_not_decay(cohort):
    model = small(cohort.data(), learning_rate=1.0)
    model.trainer = trainer(max_epochs=-1)
    factor = model.configure_optimizers()["lr_scheduler"]["scheduler"].lr_lambdas[0]
    assert [factor(step) for step in (999, 1999, 10**9)] == [0.5, 1, 1]


@needs_transformers
@pytest.mark.parametrize("architecture", PACKABLE)
def test_weight_decay_spares_norms_and_biases(architecture):
    model = CausalLM(10, architecture, total_steps=10)
    decayed, spared = model.configure_optimizers()["optimizer"].param_groups
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0)
    assert set(decayed["params"]) == {each for each in model.parameters() if each.ndim == 2}
    assert set(spared["params"]) == {each for each in model.parameters() if each.ndim == 1}


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_from_yaml_to_transformers_and_to_a_backbone(cohort, transformers, architecture):
    Path("run.yaml").write_text(f"""
    data: {{data_dir: {cohort.root}, cache_dir: cache, batch_mode: packed, max_seq_len: 24}}
    model:
      class_path: CausalLM
      init_args: {{architecture: {architecture}, config: {{hidden_size: 16}}}}
    trainer: {QUIET | {"max_steps": 2}}
    """)
    cli = MEDSCLI(args=["fit", "--config=run.yaml"])
    cli.trainer.save_checkpoint("run.ckpt")
    expected = loss(cli.model, cli.datamodule)

    CausalLM.load_from_checkpoint("run.ckpt").save_pretrained("exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    assert loss_of_each_window_alone(exported, cli.datamodule) == pytest.approx(expected, abs=1e-5)

    data, tuned = cohort.data(True, fitted_from="run.ckpt"), Probe()
    tuned.backbone = CausalLM(data.vocab_size, architecture, {"hidden_size": 16})
    fit(data, tuned, max_steps=1, callbacks=[PretrainedWeights(modules={"backbone": ""})])
    batch = next(iter(data.val_dataloader()))
    assert torch.equal(tuned.backbone.eval()(batch), cli.model.eval()(batch))


@needs_transformers
def test_transformers_own_generation_works_on_a_padded_batch(cohort):
    data = cohort.data(max_seq_len=24, **LEFT)
    batch = next(iter(data.val_dataloader()))
    ours, eager = (
        small(data, attn_implementation=name)
        .model.eval()
        .generate(batch.code, attention_mask=batch.mask.long(), max_new_tokens=4)
        for name in (None, "eager")
    )
    has_history = batch.mask.any(1)
    assert torch.equal(ours[has_history], eager[has_history])


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingExtraError, match=r"\[hf\]"):
        CausalLM(10)


@pytest.mark.slow
@needs_transformers
def test_it_trains_in_spawned_ranks(cohort):
    data = cohort.data(max_seq_len=24)
    model = small(data)
    before = model.model.lm_head.weight.clone()
    fit(data, model, strategy="ddp_spawn", devices=1, max_steps=1, limit_val_batches=0)
    assert not torch.equal(model.model.lm_head.weight, before)


@needs_transformers
@pytest.mark.parametrize(
    ("architecture", "setting", "n_unused", "more"),
    [
        ("roberta", "max_position_embeddings", 1, {"is_decoder": True}),
        ("mpt", "max_seq_len", 0, {}),
    ],
)
def test_the_longest_window_is_taken_and_a_longer_one_refused(
    cohort, architecture, setting, n_unused, more
):
    data = cohort.data(max_seq_len=9, test_split="all", accept=["leakage"])
    assert loss(CausalLM(data.vocab_size, architecture, {setting: 9 + n_unused} | more), data) > 0
    with pytest.raises(SettingError, match=f"9 tokens, and the model 8 positions. Set {setting}"):
        loss(CausalLM(data.vocab_size, architecture, {setting: 8 + n_unused} | more), data)


def test_flash_attention_gets_one_sequence_for_each_window(layouts, transformers, monkeypatch):
    """With a stand-in that has its contract, since the kernel itself needs a GPU."""
    lengths = []

    def flash(module, query, key, value, mask, cu_seq_lens_q, position_ids, **options):
        lengths[:] = cu_seq_lens_q.diff().tolist()
        assert (mask, (position_ids == 0).sum()) == (None, len(lengths))
        sees = torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool().tril()
        found = functional.scaled_dot_product_attention(query, key, value, sees)
        return found.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", flash)
    for data in layouts:
        batch, model = next(iter(data.test_dataloader())), small(data)
        expected = model(batch)[batch.mask]
        model.model.config._attn_implementation = "flash_attention_2"
        torch.testing.assert_close(model(batch)[batch.mask], expected, atol=1e-4, rtol=1e-4)
        assert lengths == [len(codes) for *_, codes in windows(batch) if codes]
