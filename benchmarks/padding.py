"""How much of a batch is real, and what that is worth to a small transformer."""

import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Cohort, verdict
from meds_lightning import FilterRareCodes, MEDSClassifier, NextCodeModel

WIDTH = 2048
MODES = {
    "padded": {},
    "`group_by_length`": {"group_by_length": True},
    "`packed`": {"batch_mode": "packed"},
}
TARGETS = {"`group_by_length`": 0.90, "`packed`": 0.98}


def _real_share(batches: Iterable[Any]) -> float:
    counts = [(int(batch.code.count_nonzero()), batch.code.numel()) for batch in batches]
    real, total = map(sum, zip(*counts, strict=True))
    return real / total


def _train(model_class: Any, data: Any, n_steps: int) -> tuple[float, float]:
    """Real tokens a second, and the share of that time spent waiting for a batch."""
    torch.manual_seed(0)
    model = model_class(data.vocab_size)
    model.log = lambda *args, **kwargs: None  # There is no Trainer to log to.
    optimizer, batches = model.configure_optimizers(), iter(data.train_dataloader())
    steps = []
    for step in range(n_steps + 1):
        start = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - start
        model.training_step(batch, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append((int(batch.mask.sum()), waited, time.perf_counter() - start))
    tokens, waited, seconds = map(sum, zip(*steps[1:], strict=True))
    return tokens / seconds, waited / seconds


def measure(workdir: Path) -> list[tuple[str, str]]:
    cohort, rows = Cohort(workdir), []
    theirs = cohort.theirs(max_seq_len=WIDTH).get_dataloader(batch_size=64, shuffle=True)
    for name, settings in MODES.items():
        data = cohort.ours(max_seq_len=WIDTH, batch_size=64, **settings)
        share, target = _real_share(data.train_dataloader()), TARGETS.get(name)
        if target:
            remark = verdict(share >= target, f"{target:.0%}")
        else:
            remark = f"meds-torch-data {_real_share(islice(theirs, 50)):.1%}"
        rows.append((f"Real tokens in windows of {WIDTH:,}, {name}", f"{share:.1%}; {remark}"))

    common = {
        "max_seq_len": WIDTH,
        "batch_size": 8,
        "transforms": [FilterRareCodes(max_codes=1000)],
    }
    trained = {
        name: _train(NextCodeModel, cohort.ours(**common, **settings), n_steps=20)
        for name, settings in MODES.items()
    }
    for name, (rate, waiting) in trained.items():
        gain = rate / trained["padded"][0]
        figure = f"{rate:,.0f} ({gain:.1f} times padded); {waiting:.2%} of a step waits for data"
        rows.append((f"`NextCodeModel`, real tokens a second, {name}", figure))
    task = cohort.ours(task_labels_dir=cohort.labels, max_seq_len=512, batch_size=64)
    rate, waiting = _train(MEDSClassifier, task, n_steps=100)
    figure = f"{rate:,.0f}; {waiting:.2%} of a step waits for data"
    return [*rows, ("`MEDSClassifier`, real tokens a second, `SM` 512", figure)]
