"""What becomes of a step in the process that fills it: a batch, transformed and ready to send."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from meds_lightning.arrays import noise
from meds_lightning.loading.batch import Picker
from meds_lightning.loading.dataset import BatchDataset
from meds_lightning.loading.sampler import StepIndices
from meds_lightning.loading.transfer import SharedBatch


@dataclass(frozen=True)
class Collate:
    """The `collate_fn` of our loaders. Like a stock one, it also takes a list of samples."""

    dataset: BatchDataset[Any]
    transform: Callable[[Any], Any] | None
    seed: int

    def __call__(self, items: Sequence[Any]) -> Any:
        batch = self.dataset.collate(items)
        if isinstance(items, StepIndices):
            batch.training = items.place[0] == "train"
        if isinstance(items, StepIndices) and not isinstance(self.transform, Picker | None):
            with _seeded("batch_transform", self.seed, *items.place):
                batch = self.transform(batch)
        elif self.transform is not None:
            batch = self.transform(batch)
        return batch if get_worker_info() is None else SharedBatch(batch)


@contextmanager
def _seeded(*key: object) -> Iterator[None]:
    """Within this, the global generators of torch, NumPy and `random` depend on `key` alone."""
    generator = torch.default_generator  # Not `torch.manual_seed`, which would also reset CUDA's.
    before = generator.get_state(), np.random.get_state(legacy=False), random.getstate()
    for_torch, for_numpy, for_random = noise(np.arange(3), *key).tolist()
    generator.manual_seed(for_torch)
    np.random.seed(for_numpy % 2**32)
    random.seed(for_random)
    try:
        yield
    finally:
        generator.set_state(before[0])
        np.random.set_state(before[1])
        random.setstate(before[2])
