"""Generation with a cache, without one, and by transformers, on one Llama with random weights."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl
import torch
from lightning.pytorch import Trainer

from benchmarks.harness import Cohort, verdict
from meds_lightning import FilterRareCodes, QuantileBins, TimeGapTokens, TimelineTokens
from meds_lightning.generation import Futures
from meds_lightning.models import CausalLM

CONTEXT, N_FUTURES, N_PROMPTS = 512, 20, 12
BUDGET = CONTEXT // 4
"""A full context slides by this much, so every future runs from 384 tokens to at most 512."""
MEAN_LENGTH = 64
RECIPE = [FilterRareCodes(max_codes=1_000), QuantileBins(), TimeGapTokens(), TimelineTokens()]
LLAMA = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}


class Timed(torch.nn.Module):
    """Adds up the time in a model's calls. Copying rows of its cache counts as outside."""

    def __init__(self, model: CausalLM, cached: bool) -> None:
        super().__init__()
        self.model, self.cached, self.seconds = model, cached, 0.0
        self.next_logits = self._timed(model.next_logits)

    def new_cache(self, n_rows: int, length: int) -> Any:
        if not self.cached:
            return None
        cache = self.model.new_cache(n_rows, length)
        cache.read, cache.extend = self._timed(cache.read), self._timed(cache.extend)
        return cache

    def _timed(self, function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(*args: Any) -> torch.Tensor:
            start, logits = time.perf_counter(), function(*args)
            self.seconds += time.perf_counter() - start
            return logits

        return call


def ours(model: Timed, data: Any, outcome: str) -> tuple[float, int, list[pl.DataFrame]]:
    """The seconds of the whole of `predict`, its tokens, and its trajectories."""
    with tempfile.TemporaryDirectory() as out:
        # A model with random weights leaves many futures unresolved.
        budget = {"max_new_tokens": BUDGET, "max_unresolved": 1}
        futures = Futures(model, out, n_futures=N_FUTURES, outcome=outcome, **budget)
        trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        start = time.perf_counter()
        trainer.predict(futures, datamodule=data)
        seconds = time.perf_counter() - start
        counts = pl.read_json(Path(out, "futures.json"))["counts"].item()
        paths = sorted(Path(out, "trajectories").rglob("*.parquet"))
        return seconds, counts["n_tokens"], [pl.read_parquet(path) for path in paths]


def theirs(model: CausalLM, data: Any, ends: list[int]) -> tuple[float, int]:
    """With its own attention and cache, and neither top-k nor any of our bookkeeping."""
    model.model.set_attn_implementation("sdpa")
    settings = {"do_sample": True, "top_k": 0, "eos_token_id": ends, "suppress_tokens": [0]}
    prompts = [batch.code[:, BUDGET:] for batch in data.predict_dataloader()]
    start, n_tokens = time.perf_counter(), 0
    with torch.inference_mode():
        for ids in prompts:
            drawn = model.model.generate(
                ids, max_new_tokens=BUDGET, num_return_sequences=N_FUTURES, **settings
            )
            n_tokens += int(drawn[:, ids.shape[1] :].count_nonzero())
    return time.perf_counter() - start, n_tokens


def full_prompts(cohort: Cohort, n_prompts: int) -> Any:
    """One prompt at a time, so that both sides have the same 20 rows."""
    settings = {"transforms": RECIPE, "max_seq_len": CONTEXT, "batch_size": 1}
    dataset = cohort.ours(task_labels_dir=cohort.labels, **settings).predict_dataset
    is_full = dataset.reader.planned_lengths == CONTEXT
    path = cohort / f"{n_prompts}_prompts.parquet"
    dataset.labels_df.filter(is_full).head(n_prompts).write_parquet(path)
    data = cohort.ours(task_labels_dir=path, **settings)
    data.setup("predict")
    return data


def measure(workdir: Path, n_subjects: int = 20_000) -> list[tuple[str, str]]:
    cohort = Cohort(workdir, n_subjects)
    one, many = full_prompts(cohort, 1), full_prompts(cohort, N_PROMPTS)
    torch.manual_seed(0)
    model = CausalLM(many.vocab_size, config=LLAMA).eval()
    # New weights draw all tokens about equally often, so the lengths are about geometric.
    tokens = many.vocabulary.to_frame().drop_nulls("source_code")
    codes = tokens["source_code"].head(many.vocab_size // MEAN_LENGTH).unique()
    outcome = "|".join(f"^{pl.escape_regex(code)}$" for code in codes)
    ends = tokens.filter(pl.col("source_code").str.contains(outcome))["index"].to_list()

    ours(Timed(model, True), one, outcome)  # The first call pays for what torch sets up.
    cached, _, first = ours(Timed(model, True), one, outcome)
    plain, _, second = ours(Timed(model, False), one, outcome)
    is_same = all(a.equals(b) for a, b in zip(first, second, strict=True))
    seconds, n_tokens, _ = ours(timed := Timed(model, True), many, outcome)
    their_seconds, their_tokens = theirs(model, many, ends)
    gain, outside = (
        (n_tokens / seconds) / (their_tokens / their_seconds),
        1 - timed.seconds / seconds,
    )
    return [
        (
            f"Generation, a cache against none, {N_FUTURES} futures at a context of {CONTEXT}",
            f"{cached:.1f} s against {plain:.1f} s, {plain / cached:.0f} times, with "
            f"{'the same' if is_same else 'OTHER'} futures; "
            f"{verdict(is_same and plain / cached >= 10, '10 times')}",
        ),
        (
            f"Generation, against transformers' `generate`, {many.vocab_size:,} ids",
            f"{n_tokens / seconds:,.0f} tokens a second against {their_tokens / their_seconds:,.0f}"
            f", {gain:.1f} times; {verdict(gain >= 1.5, '1.5 times')}",
        ),
        (
            "Generation, time outside the model",
            f"{outside:.1%} of {seconds:.1f} s; {verdict(outside < 0.1, '10%')}",
        ),
    ]
