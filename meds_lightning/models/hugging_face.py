"""Building a Hugging Face causal model, and feeding it a batch so that no two windows mix."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.attention import Attend, Windows
from meds_lightning.models.reference import at_cells
from meds_lightning.settings.arguments import import_extra, one_of

PACKABLE = ("llama", "gpt2", "gpt_neox", "mistral", "qwen2", "qwen3")
"""Tested to pass nothing between tokens but through attention, and to have a plain linear head."""

_THEIRS = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4)))
"""Those that find windows by their positions. Others, such as the paged ones, would ignore them."""

_OURS = "meds_lightning"
"""The name under which transformers knows `_attend`."""

_BITS = "_bits"
_LENGTH_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def build(
    vocab_size: int, architecture: str, given: Mapping[str, Any], attention: str | None
) -> Any:
    """A model with new weights. Nothing is downloaded."""
    one_of("attn_implementation", attention, (None, *_THEIRS))
    for name in given:
        if "attn_implementation" in name:
            raise SettingError(
                f"config has {name!r}, which would be replaced. Pass attn_implementation="
                f"{given[name]!r} beside config, and not inside it."
            )
    transformers = import_extra("transformers", "hf")
    register_attention()
    known = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if architecture not in known:
        similar = ", ".join(get_close_matches(architecture, known) or PACKABLE)
        raise SettingError(
            f"architecture={architecture!r} is not valid: use the model_type of a causal model in "
            f"transformers, such as {similar}."
        )
    config = _config(transformers.CONFIG_MAPPING[architecture], vocab_size, given)
    model = transformers.AutoModelForCausalLM.from_config(config)
    _keep_frequencies(model)
    if architecture in PACKABLE:
        attention = attention or _OURS
    elif _sees_ahead(model):
        raise SettingError(
            f"With this config, {architecture!r} lets a token see those after it, which it is to "
            "predict. Make it causal, as is_decoder does for some, or use another architecture."
        )
    if attention:  # Only now, since flash attention could not run that check on a CPU.
        try:
            model.set_attn_implementation(attention)
        except (ValueError, ImportError) as error:
            raise SettingError(
                f"attn_implementation={attention!r} is not valid: {error}"
            ) from error
    return model


def register_attention() -> None:
    """Make `_attend` known to transformers in this process."""
    transformers = import_extra("transformers", "hf")
    transformers.AttentionInterface.register(_OURS, _attend)
    masks = transformers.AttentionMaskInterface
    masks.register(_OURS, masks()["sdpa"])


def _keep_frequencies(model: nn.Module) -> None:
    """True half precision and FSDP round every float buffer, so keep the rotary ones as bits."""
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        names = [name for name in buffers if name.endswith("inv_freq")]
        for name in names:
            bits = buffers[name].float().view(torch.int32).clone()
            module.register_buffer(name + _BITS, bits, persistent=False)
        if names:
            module.register_forward_pre_hook(_restore_frequencies)


def _restore_frequencies(module: nn.Module, _: object) -> None:
    for name, bits in list(module.named_buffers(recurse=False)):
        rounded = name.removesuffix(_BITS)
        if name != rounded and getattr(module, rounded).dtype in (torch.float16, torch.bfloat16):
            setattr(module, rounded, bits.view(torch.float32))


def run(model: Any, batch: MEDSBatch, attend: Attend | None = None) -> Tensor:
    """[B, L, ...]: the logits of a whole model, or the last hidden states of its `base_model`.

    `attend` takes the place of a packable model's attention, whichever it has.
    """
    config = model.config
    position = batch.positions()
    _check_length(model, position, continues=attend is not None)
    inputs: dict[str, Any] = {"input_ids": batch.code, "position_ids": position}
    attention = _OURS if attend else config._attn_implementation  # noqa: SLF001
    if config.model_type not in PACKABLE:
        _check_layout(config.model_type, batch)
        del inputs["position_ids"]
    elif attention == _OURS:  # A mask with four axes is passed on as it is, so none gets built.
        inputs |= {
            "attend": attend or Windows(batch).attend,
            "attention_mask": batch.mask[:, None, None],
        }
    elif "flash" in attention:
        return _run_unpadded(model, inputs, Windows(batch))
    # Transformers finds windows by their positions, unless it gets a mask of padding or a cache.
    with _attending(config, attention):
        return model(**inputs, use_cache=False)[0].reshape(*batch.code.shape, -1)


def _run_unpadded(model: Any, inputs: dict[str, Tensor], windows: Windows) -> Tensor:
    """All windows in one row. FlashAttention would make a sequence of each cell of padding."""
    found = model(
        **{name: at_cells(each, windows.cells)[None] for name, each in inputs.items()},
        cu_seq_lens_q=windows.bounds,
        cu_seq_lens_k=windows.bounds,
        max_length_q=windows.longest,
        max_length_k=windows.longest,
        use_cache=False,
    )[0][0]
    shape = inputs["input_ids"].shape
    padded = found.new_zeros(shape.numel(), found.shape[-1])
    return padded.index_copy(0, windows.cells, found).unflatten(0, shape)


@contextmanager
def _attending(config: Any, attention: str) -> Iterator[None]:
    """`set_attn_implementation` walks every module, which is too slow for each new token."""
    own = config._attn_implementation  # noqa: SLF001
    if own == attention:
        yield
        return
    config._attn_implementation = attention  # noqa: SLF001
    try:
        yield
    finally:
        config._attn_implementation = own  # noqa: SLF001


def differences(model: Any, architecture: str, given: Mapping[str, Any]) -> list[str]:
    """How a model differs from the one that these settings build. Dropout may differ."""
    kind = import_extra("transformers", "hf").CONFIG_MAPPING[architecture]
    now = model.config.to_dict()
    then = _config(kind, model.config.vocab_size, given).to_dict()
    return [
        f"{name}={now.get(name)!r} in place of {value!r}"
        for name, value in then.items()
        if now.get(name) != value and "drop" not in name and name != "dtype"
    ]


def _config(kind: Any, vocab_size: int, given: Mapping[str, Any]) -> Any:
    """Sizes that are not given are small, where those of transformers make billions of weights."""

    def spelled(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {kind.attribute_map.get(name, name): value for name, value in settings.items()}

    given = spelled(given)
    takes = inspect.signature(kind).parameters
    if given.get("vocab_size", vocab_size) != vocab_size:
        raise SettingError(
            f"config has vocab_size={given['vocab_size']}, and the data {vocab_size}. Leave it out."
        )
    small = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = {name: given.get(kind.attribute_map.get(name, name), n) for name, n in small.items()}
    defaults = sizes | {
        "intermediate_size": 4 * sizes["hidden_size"],
        "num_key_value_heads": sizes["num_attention_heads"],
        "pad_token_id": MEDSBatch.PAD_INDEX,
        "bos_token_id": None,  # The usual ids belong to a text tokenizer, and are codes here.
        "eos_token_id": None,
    }
    defaults = {name: value for name, value in spelled(defaults).items() if name in takes}
    try:
        config = kind(**defaults | given | {"vocab_size": vocab_size})
    except Exception as error:  # Its checks raise classes of their own, with no common base.
        raise SettingError(f"config is not valid for {kind.model_type!r}: {error}") from error
    # Transformers keeps a name that it does not know, and ignores it.
    unknown = sorted(given.keys() & vars(config).keys() - vars(kind()).keys())
    if unknown:
        raise SettingError(
            f"config has {unknown[0]!r}, which {kind.model_type!r} would ignore. Its settings are "
            f"{', '.join(takes)}."
        )
    return config


def _sees_ahead(model: Any) -> bool:
    with torch.no_grad():
        ids = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 2]], device=model.device)
        first, second = model.eval()(input_ids=ids % model.config.vocab_size, use_cache=False)[0]
    model.train()
    return not torch.allclose(first[:-1], second[:-1], atol=1e-6)


def _check_layout(architecture: str, batch: MEDSBatch) -> None:
    if batch.mode == "packed" or (batch.mask[:, 1:] & ~batch.mask[:, :-1]).any():
        raise SettingError(
            f"{architecture!r} is not known to keep a window apart from what is before it in its "
            "row, so it could mix patients. Use batch_mode='SM' and padding_side='right', with "
            f"group_by_length=True to save padding, or one of {', '.join(PACKABLE)}."
        )


def _check_length(model: Any, position: Tensor, continues: bool) -> None:
    """Learned positions have an end. Rotary ones have none.

    Unless the batch `continues` earlier tokens, its width bounds its positions, and costs no wait.
    """
    config = model.config
    setting = next((name for name in _LENGTH_SETTINGS if getattr(config, name, None)), None)
    if setting is None or hasattr(config, "rope_parameters") or getattr(config, setting) < 0:
        return
    # RoBERTa and its kin number their positions from after the id of padding.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    n_unused = 0 if padding is None else padding + 1
    limit = getattr(config, setting) - n_unused
    may_be_too_long = continues or position.shape[1] > limit
    if may_be_too_long and (length := int(position.max()) + 1) > limit:
        raise SettingError(
            f"A window has {length} tokens, and the model {limit} positions. Set {setting} in its "
            f"config to the data's max_seq_len{f' plus {n_unused}' if n_unused else ''}."
        )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Through `attend`. Without that, as in `generate`, it is transformers' own sdpa."""
    attend = options.get("attend")
    if attend is None:
        sdpa = import_extra("transformers", "hf").AttentionInterface()["sdpa"]
        return sdpa(module, query, key, value, mask, **options)
    heads = (each.transpose(1, 2) for each in (query, key, value))
    settings = options.get("scaling"), options.get("dropout", 0.0), options.get("sliding_window")
    return attend(*heads, *settings), None
