"""The waits of a device between steps, and of the host within one. `make test-gpu` runs this."""

import argparse
import tempfile
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.cohort import write_cohort
from meds_lightning import MEDSDataModule, TimeGapTokens
from meds_lightning.models import CausalLM


@dataclass(frozen=True)
class Size:
    """By default, a Llama of 12 layers of width 768, on the long records of `benchmarks.cohort`."""

    n_subjects: int = 10_000
    width: int = 768
    n_layers: int = 12
    max_seq_len: int = 2048
    batch_size: int = 16
    n_warmup_steps: int = 10
    n_steps: int = 40


class _Stopwatch(Callback):
    """Marks each step's start and end in the device's own queue, so that it stalls nothing.

    From one step's end to the next one's start, the device can only idle or copy the batch.
    """

    def __init__(self) -> None:
        self.starts: list[Any] = []
        self.ends: list[Any] = []
        self.tokens: list[torch.Tensor] = []
        self.n_rows: list[int] = []

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, _: int) -> None:
        self.starts.append(_mark(model.device))
        self.tokens.append(batch.mask.sum())
        self.n_rows.append(len(batch.mask))

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
        self.ends.append(_mark(model.device))

    def figure(self, n_steps: int) -> str:
        """Of the last steps, each with the wait before it."""
        ends = self.ends[-n_steps - 1 :]
        seconds = _seconds(ends[0], ends[-1])
        waited = sum(map(_seconds, ends, self.starts[-n_steps:]))
        n_tokens = int(sum(self.tokens[-n_steps:]))
        return (
            f"{n_tokens / sum(self.n_rows[-n_steps:]):,.0f} real tokens a row; "
            f"{n_tokens / seconds:,.0f} a second; {waited / seconds:.2%} of a step waits for data"
        )


class _WaitCounter(Callback):
    """Counts the host's waits for the device within one step, by torch's warning of each."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._watching = ExitStack()
        self._warned: list[warnings.WarningMessage] | None = None

    def on_train_batch_start(self, trainer: Any, model: Any, *_: Any) -> None:
        if trainer.global_step != self._step or model.device.type != "cuda":
            return
        self._warned = self._watching.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        self._watching.callback(torch.cuda.set_sync_debug_mode, "default")

    def on_train_batch_end(self, *_: Any) -> None:
        self._watching.close()

    def figure(self) -> str:
        if self._warned is None:
            return "a CPU has no waits of the host"
        n_waits = sum("called a synchronizing" in str(each.message) for each in self._warned)
        return f"the host waits {n_waits} times within a step"


def _mark(device: torch.device) -> Any:
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


def measure(workdir: Path, accelerator: str, size: Size) -> list[tuple[str, str]]:
    write_cohort(workdir / "cohort", size.n_subjects, seed=0)
    config = {
        "hidden_size": size.width,
        "num_hidden_layers": size.n_layers,
        "num_attention_heads": max(size.width // 64, 1),
    }
    modes = {
        "one full window a row": {"min_seq_len": size.max_seq_len},
        "`packed`": {"batch_mode": "packed"},
    }
    rows = []
    for mode, settings in modes.items():
        data = MEDSDataModule(
            workdir / "cohort",
            transforms=[TimeGapTokens()],
            max_seq_len=size.max_seq_len,
            batch_size=size.batch_size,
            **settings,
        )
        model, stopwatch = CausalLM(data.vocab_size, "llama", config), _Stopwatch()
        counter = _WaitCounter(size.n_warmup_steps - 1)  # Before the steps that are timed.
        Trainer(
            accelerator=accelerator,
            devices=1,
            precision="bf16-mixed",
            max_steps=size.n_warmup_steps + size.n_steps,
            limit_val_batches=0,
            callbacks=[stopwatch, counter],
            barebones=True,
        ).fit(model, datamodule=data)
        millions = sum(each.numel() for each in model.parameters()) / 1e6
        name = f"`CausalLM` of {millions:.0f} million parameters, {mode}"
        rows.append((name, f"{stopwatch.figure(size.n_steps)}; {counter.figure()}"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("make test-gpu ARGS=...", description=__doc__)
    parser.add_argument("--batch-size", type=int, default=Size.batch_size)
    size = Size(batch_size=parser.parse_args().batch_size)
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device, so nothing has run on one.")
    with tempfile.TemporaryDirectory() as workdir:
        rows = measure(Path(workdir), "cuda", size)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16-mixed\n")
    print("| Measure | Result |\n|---|---|")
    for what, figure in rows:
        print(f"| {what} | {figure} |")


if __name__ == "__main__":
    main()
