"""The base of every front end's dataset: a map from whole steps to whole batches."""

import operator
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, SupportsIndex

import numpy as np
import polars as pl
import torch
from torch.utils.data import DataLoader, Dataset, Sampler, Subset

from meds_lightning.arrays import Ints, digest
from meds_lightning.errors import SettingError
from meds_lightning.loading.batch import B
from meds_lightning.loading.guard import Guard, Objection, Use, Watched
from meds_lightning.loading.orders import Order, Shuffled
from meds_lightning.loading.plan import Step
from meds_lightning.loading.sampler import StepIndices
from meds_lightning.loading.stamp import Stamp
from meds_lightning.settings.arguments import whole


class Sample(Mapping[str, Any]):
    """One sample, read only when someone looks. `collate` needs no more than its index."""

    __slots__ = ("_contents", "dataset", "epoch", "index")

    def __init__(self, dataset: "BatchDataset[Any]", index: int, epoch: int) -> None:
        self.dataset, self.index, self.epoch = dataset, index, epoch
        self._contents: dict[str, Any] | None = None

    def _read(self) -> dict[str, Any]:
        if self._contents is None:
            self._contents = self.dataset.read_sample(self.index, self.epoch)
        return self._contents

    def __getitem__(self, key: str) -> Any:
        return self._read()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return f"Sample({self.index}, keys={list(self)})"


class BatchDataset(Dataset[Any], ABC, Generic[B]):
    """A map-style dataset whose batches are filled in one go, never sample by sample.

    Filling a batch must not call polars, which deadlocks in a forked worker.
    """

    def __init__(self) -> None:
        self._epoch = torch.zeros((), dtype=torch.int64)
        self.watched: Watched | None = None
        self.lineage = uuid.uuid4().int  # Shared with pickled copies, and with nothing else.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def gather(self, step: Step) -> B:
        """The batch for one step."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Built-in values that change whenever the samples do, but not with the sharding."""

    @abstractmethod
    def identify(self, samples: Ints) -> pl.DataFrame:
        """For these rows of a file of predictions, the columns that stand beside the outputs."""

    @abstractmethod
    def subject_ids(self, samples: Ints | slice = slice(None)) -> Ints:
        """The distinct subjects of these samples, by the numbers that the guard knows them by."""

    @property
    def n_outputs(self) -> int:
        """The rows of a file of predictions: one for each sample, unless a sample has several."""
        return len(self)

    def outputs_of(self, samples: Ints) -> Ints:
        """The rows that a model's outputs for a batch of these samples stand for, in order."""
        return samples

    def order(self) -> Order:
        return Shuffled(len(self))

    def read_sample(self, index: int, epoch: int) -> dict[str, Any]:
        """What `dataset[index]` holds."""
        batch = self.gather(Step(np.array([index]), epoch))
        return {name: value[0] for name, value in batch.items()}

    def __getitem__(self, index: SupportsIndex) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> Sequence[Any]:
        if isinstance(indices, StepIndices):
            return indices  # `collate` reads a step in one go.
        valid = range(len(self))
        epoch = int(self._epoch)
        return [Sample(self, valid[operator.index(index)], epoch) for index in indices]

    def set_epoch(self, epoch: int) -> None:
        """Choose the random draws behind `dataset[i]`. The DataModule's loaders do not need it."""
        # Shared, so that persistent workers started after the first call see the later ones.
        self._epoch.share_memory_().fill_(whole("epoch", epoch))

    def collate(self, samples: Sequence[Any]) -> B:
        """The batch of these samples: the `collate_fn` for a DataLoader of your own."""
        if isinstance(samples, StepIndices):
            return self.gather(samples.step)
        ours = (isinstance(s, Sample) and s.dataset.lineage == self.lineage for s in samples)
        if not samples or not all(ours):
            raise SettingError(
                "collate takes one or more items of this very dataset, as dataset[i] returned "
                "them. To change what the model gets, transform the batch that collate returns."
            )
        return self.gather(Step(np.array([s.index for s in samples]), samples[0].epoch))

    def get_dataloader(self, **kwargs: Any) -> DataLoader[Any]:
        """A DataLoader with this dataset's `collate`. It does not shard itself or resume."""
        if kwargs.get("persistent_workers"):
            self._epoch.share_memory_()  # Workers may start before the first `set_epoch`.
        return SampleLoader(self, collate_fn=self.collate, **kwargs)


class SampleLoader(DataLoader[Any]):
    """A stock loader, except that an epoch told to its sampler reaches its dataset too.

    A Trainer tells only the sampler. It is a class so that it lasts when Lightning swaps samplers.
    """

    def __init__(self, dataset: BatchDataset[Any], **kwargs: Any) -> None:
        super().__init__(dataset, **kwargs)
        sampler: Any = self.sampler
        if isinstance(sampler, Sampler):  # It may be a plain list.
            own = getattr(sampler, "set_epoch", None)
            vars(sampler)["set_epoch"] = partial(_set_epochs, dataset, own)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Workers start at the first batch: a resuming Trainer tells the epoch after `iter`."""
        yield from super().__iter__()


def _set_epochs(dataset: BatchDataset[Any], own: Callable[[int], None] | None, epoch: int) -> None:
    dataset.set_epoch(epoch)
    if own is not None:
        own(epoch)


@dataclass(frozen=True, eq=False)
class Served:
    """The samples of a watched dataset that a loader serves."""

    dataset: BatchDataset[Any]
    samples: Ints | None = None
    """None for all of them."""

    @classmethod
    def by(cls, loader: object) -> "Served | None":
        """None unless the loader is over a DataModule's dataset, or over a Subset of one."""
        dataset = getattr(loader, "dataset", None)
        samples = None
        while isinstance(dataset, Subset):
            indices = np.asarray(dataset.indices, np.int64)
            dataset = dataset.dataset
            samples = indices if samples is None else indices[samples]
        is_watched = isinstance(dataset, BatchDataset) and dataset.watched is not None
        return cls(dataset, samples) if is_watched else None  # type: ignore[arg-type]

    @property
    def key(self) -> object:
        return self.dataset.lineage, None if self.samples is None else digest(self.samples)

    @property
    def guard(self) -> Guard:
        assert self.dataset.watched is not None
        return self.dataset.watched.guard

    def subject_ids(self) -> Ints:
        return self.dataset.subject_ids(slice(None) if self.samples is None else self.samples)

    def judge(self, stamps: Sequence[Stamp], use: Use) -> Iterator[Objection]:
        """What stands against evaluating a model with these stamps on these samples."""
        assert self.dataset.watched is not None
        guard, split = self.dataset.watched
        yield from guard.judge_model(stamps, use)
        yield from guard.judge_subjects(stamps, use, split, self.subject_ids())
