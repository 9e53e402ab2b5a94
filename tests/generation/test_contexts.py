"""What a model is given, with a cache and without."""

from pathlib import Path

import pytest
import torch

from meds_lightning import NextCodeModel, QuantileBins, TimeGapTokens
from meds_lightning.errors import SettingError
from meds_lightning.models import CausalLM
from meds_lightning.models.hugging_face import PACKABLE
from meds_lightning.models.key_values import KeyValueCache
from tests.generation.chains import DAY, TOKENS, files, generate, trajectories, ward_chain

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")


def test_the_first_batch_is_the_datas_own_without_its_labels(cohort):
    settings = {"padding_side": "left", "pad_to_multiple_of": 4, "include_time": True}
    settings["batch_size"] = 7
    data = cohort.data(
        labelled=True, transforms=[QuantileBins(2), *TOKENS], max_seq_len=10, **settings
    )
    model = Recorded(data.vocab_size)
    generate(model, data, max_new_tokens=2, n_futures=3)
    served, (first, second) = next(iter(data.predict_dataloader())), model.batches[:2]
    served.boolean_value = None
    torch.testing.assert_close(dict(first.items()), dict(served.items()), rtol=0, atol=0)
    assert second.keys() == first.keys()
    assert second.mask[:, -1].all()
    assert second.code.shape[1] % 4 == 0
    assert torch.equal(second.static_code, first.static_code[second.sample_index])
    assert (second.time[:, -1] > second.prediction_time).all()
    assert not second.numeric_value_mask[:, -1].any()


class Recorded(NextCodeModel):
    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.batches = []

    def next_logits(self, batch):
        self.batches.append(batch)
        return super().next_logits(batch)


def test_a_full_context_slides_and_its_statics_stay(ward):
    settings = {"static_inclusion_mode": "prepend", "max_seq_len": 9, "include_time": True}
    data = ward.data(labelled=True, transforms=TOKENS, batch_size=1, **settings)
    model = ward_chain(data, 0, 0)
    generate(model, data, max_new_tokens=12, n_futures=1, max_rows=1)
    batches = [batch for batch in model.batches if batch.subject_id == 2]
    assert [batch.code.shape[1] for batch in batches] == [7, 8, 9, *[8, 9] * 4, 8]
    whole = ["TIMELINE//START", *["ROUND", DAY] * 10]
    for n_new, batch in enumerate(batches):
        [codes], start = data.vocabulary.decode(batch.code), int(batch.window_start)
        assert codes == ["F", *whole[start : 6 + n_new]]
        assert batch.static_mask[0].tolist() == [code == "F" for code in codes]
        assert batch.time_delta_days[0].tolist() == [code == DAY for code in codes]
        assert torch.equal(
            batch.time[0, 1:].diff(), batch.time_delta_days[0, 2:].long() * 86400 * 10**6
        )


@pytest.mark.parametrize("n_futures", [3, 10, 50])
def test_the_rows_are_bounded_and_futures_that_end_leave(data, n_futures):
    model = ward_chain(data)
    out = generate(model, data, n_futures=n_futures, max_rows=10, outcome="DEATH", horizon="9d")
    assert max(len(batch.code) for batch in model.batches) in (9, 10)
    found = trajectories(out)
    n_rows = (~found["code"].str.starts_with("FUTURE_END")).sum()
    n_late = (found["code"] == "FUTURE_END//horizon").sum()
    is_prompt = [b.window_start + b.mask.sum(1) == 2 * b.subject_id + 2 for b in model.batches]
    # A gap and a code for each row, and a gap past the horizon. The first needs only the prompt.
    assert (~torch.cat(is_prompt)).sum() == 2 * n_rows + n_late - 7 * n_futures
    assert torch.cat(is_prompt).sum() == 7 or n_futures > 10


class Uncached(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.next_logits = model, model.next_logits


def sharpened(model):
    """So that the context matters to each draw."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    return model


def assert_the_cache_changes_nothing(model, data, **options):
    settings = {"n_futures": 3, "max_new_tokens": 14, "stop_codes": "^C[2-4]$", "max_rows": 8}
    assert isinstance(model.new_cache(1, 1), KeyValueCache)
    cached = trajectories(generate(model, data, "cached", options, **settings))
    assert cached.equals(
        trajectories(generate(Uncached(model), data, "plain", options, **settings))
    )
    assert {"FUTURE_END//budget", "FUTURE_END//stop_code"} <= set(cached["code"])


@pytest.mark.parametrize(
    "layout",
    [
        {"max_seq_len": 8},
        {"max_seq_len": 1},
        {"max_seq_len": 10**9, "include_time_delta": False},
        {"max_seq_len": 9, "static_inclusion_mode": "prepend", "padding_side": "left"},
        {"max_seq_len": 7, "pad_to_multiple_of": 4, "max_history": "30d"},
    ],
)
def test_a_cache_gives_the_same_futures(cohort, layout):
    data = cohort.data(labelled=True, transforms=[QuantileBins(2), TimeGapTokens()], **layout)
    assert_the_cache_changes_nothing(sharpened(NextCodeModel(data.vocab_size, 16)), data)


@pytest.mark.parametrize(
    ("architecture", "config", "attention"),
    [
        *((name, {}, None) for name in PACKABLE),
        (
            "mistral",
            {"sliding_window": 3, "num_attention_heads": 4, "num_key_value_heads": 2},
            None,
        ),
        ("llama", {}, "eager"),
    ],
)
def test_so_does_that_of_a_language_model(cohort, architecture, config, attention):
    pytest.importorskip("transformers")
    data = cohort.data(labelled=True, transforms=[TimeGapTokens()], max_seq_len=12, batch_size=14)
    model = CausalLM(data.vocab_size, architecture, {"hidden_size": 16} | config, attention)
    assert_the_cache_changes_nothing(sharpened(model), data)
    assert model.model.config._attn_implementation == (attention or "meds_lightning")


def test_next_logits_are_those_of_transformers_after_each_last_token(cohort):
    pytest.importorskip("transformers")
    data = cohort.data(transforms=TOKENS, max_seq_len=8)
    model, [batch] = sharpened(CausalLM(data.vocab_size)).eval(), data.test_dataloader()
    for found, code, mask in zip(model.next_logits(batch), batch.code, batch.mask, strict=True):
        ids = code[mask] if mask.any() else code[:1]
        torch.testing.assert_close(found, model.model(ids[None]).logits[0, -1], atol=1e-4, rtol=0)


def test_an_architecture_without_our_cache_still_generates(data):
    pytest.importorskip("transformers")
    model = CausalLM(data.vocab_size, "opt", {"ffn_dim": 16, "hidden_size": 16})
    assert model.new_cache(1, 1) is None
    assert len(trajectories(generate(model, data, n_futures=2, max_new_tokens=3))) >= 14


def test_a_prompt_is_read_once_for_all_of_its_futures(ward):
    data = ward.data(labelled=True, transforms=TOKENS, max_seq_len=12)
    model, shapes = NextCodeModel(data.vocab_size), []
    model.embed.register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    generate(model, data, max_new_tokens=2)
    # Three prompts fill the context, so they are read once more after their slide.
    assert [tuple(shape) for shape in shapes if shape[1] > 1] == [(7, 12), (3, 9)]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions(data, precision):
    model, options = sharpened(NextCodeModel(data.vocab_size, 16)), {"precision": precision}
    first, second = (generate(model, data, out, options, max_new_tokens=9) for out in "ab")
    assert files(first) == files(second)
    assert trajectories(first)["code"].n_unique() > 3


def test_a_model_that_reads_values_needs_them_binned_or_left_out(cohort):
    data = cohort.data(labelled=True, transforms=TOKENS)
    model = NextCodeModel(data.vocab_size)
    with pytest.raises(SettingError, match=r"NextCodeModel reads numeric values.*QuantileBins"):
        generate(model, data, max_new_tokens=2)
    assert not Path("out").exists()
    data = cohort.data(labelled=True, transforms=TOKENS, include_numeric_value=False)
    assert (generate(model, data, max_new_tokens=2) / "trajectories").exists()
