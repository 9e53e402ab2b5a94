"""meds_reader, the C++ reader behind FEMR: its conversion, and batches like ours from it.

It has no collate of its own. This one looks only at the events of a window, keeps the loops over
them in C, and leaves the arithmetic to NumPy. It is handed our vocabulary, at no cost to its time.
"""

import shutil
import sys
from collections.abc import Iterator
from datetime import timedelta
from importlib.util import find_spec
from itertools import repeat, takewhile
from operator import attrgetter, sub
from os import cpu_count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Cohort, Usage, in_new_process, run
from benchmarks.loading import BATCH_SIZE, rates
from benchmarks.preparation import typical

WINDOW = 512
_CONVERT = "import sys, meds_reader; sys.exit(meds_reader.meds_reader_convert())"
_CODE, _VALUE, _TIME = map(attrgetter, ("code", "numeric_value", "time"))


class Windows:
    """An epoch of random windows of these subjects, with their statics, as `SM` serves them."""

    def __init__(self, path: Path, subjects: np.ndarray, vocabulary: Any) -> None:
        from meds_reader import SubjectDatabase

        self._database, self._subjects = SubjectDatabase(str(path)), subjects
        self._rng, self._unknown = np.random.default_rng(0), vocabulary.unknown_index
        table = vocabulary.to_frame()
        self._ids = dict(zip(table["code"], table["index"], strict=True))
        self._center, self._scale = table["center"].to_numpy(), table["scale"].to_numpy()

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        order = self._rng.permutation(self._subjects).tolist()
        for first in range(0, len(order), BATCH_SIZE):
            chosen = order[first : first + BATCH_SIZE]
            yield self.collate(chosen, self._rng.random(len(chosen)).tolist())

    def collate(self, subjects: list[int], places: list[float]) -> dict[str, torch.Tensor]:
        """A place from 0 to 1 says where each window lies in its subject's history."""
        statics, windows, deltas = [], [], []
        for subject, place in zip(subjects, places, strict=True):
            events = self._database[subject].events
            statics.append(list(takewhile(lambda event: event.time is None, events)))
            first = len(statics[-1])
            start = first + int(place * (max(len(events) - first - WINDOW, 0) + 1))
            windows.append(events[start : start + WINDOW])
            times = list(map(_TIME, windows[-1]))
            before = [events[start - 1].time] if start > first else times[:1]
            deltas += map(timedelta.total_seconds, map(sub, times, before + times))
        arrays = self._padded(windows)
        arrays["time_delta_days"] = _spread(np.array(deltas) / 86_400, arrays["mask"], np.float32)
        arrays |= {f"static_{name}": array for name, array in self._padded(statics).items()}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _padded(self, rows: list[Any]) -> dict[str, np.ndarray]:
        lengths = np.array(list(map(len, rows)))
        mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
        codes, values = [], []
        for events in rows:
            codes += map(self._ids.get, map(_CODE, events), repeat(self._unknown))
            values += map(_VALUE, events)
        code = np.array(codes, np.int64)
        value = (np.array(values, np.float64) - self._center[code]) / self._scale[code]
        return {
            "code": _spread(code, mask, np.int64),
            "mask": mask,
            "numeric_value": _spread(np.nan_to_num(value), mask, np.float32),
            "numeric_value_mask": _spread(~np.isnan(value), mask, bool),
        }


def _spread(values: np.ndarray, mask: np.ndarray, dtype: Any) -> np.ndarray:
    padded = np.zeros(mask.shape, dtype)
    padded[mask] = values
    return padded


def _convert(cohort: Cohort) -> Usage:
    shutil.rmtree(cohort / "reader", ignore_errors=True)
    words = cohort / "meds", cohort / "reader", "--num_threads", cpu_count()
    return run(sys.executable, "-c", _CONVERT, *words)


def _loading(cohort: Cohort) -> list[float]:
    """Our rate and theirs, once their collate has been seen to give our tensors."""
    torch.set_num_threads(1)
    data = cohort.ours(batch_size=BATCH_SIZE, max_seq_len=WINDOW)
    theirs = Windows(cohort / "reader", data.dataset("train").subject_ids(), data.vocabulary)
    starts = cohort.ours(
        batch_size=BATCH_SIZE, max_seq_len=WINDOW, seq_sampling_strategy="from_start"
    )
    batch = next(iter(starts.train_dataloader()))
    found = theirs.collate(batch.subject_id.tolist(), [0.0] * BATCH_SIZE)
    del found["static_mask"]  # We serve none beside included statics.
    torch.testing.assert_close(found, {name: batch[name] for name in found})
    return rates(data.train_dataloader(), theirs)


def compare(cohort: Cohort) -> list[tuple[str, str]]:
    first, converted = cohort.prepare_ours(), _convert(cohort)
    prepared = typical([first, cohort.prepare_ours(), cohort.prepare_ours()])
    ours, theirs = in_new_process(_loading, cohort)
    shutil.rmtree(cohort / "reader")
    return [
        (
            "Cold `prepare`, beside meds_reader",
            f"{prepared}; `meds_reader_convert` {converted}: "
            f"{converted.seconds / prepared.seconds:.1f} times",
        ),
        (
            f"Samples a second, `SM` {WINDOW}, random",
            f"{ours:,.0f}; meds_reader {theirs:,.0f}: {ours / theirs:.0f} times",
        ),
    ]


def measure(workdir: Path) -> list[tuple[str, str]]:
    if find_spec("meds_reader") is None:
        return [("meds_reader", "not run: install it with `pip install meds_reader==0.2.0`")]
    return compare(Cohort(workdir))
