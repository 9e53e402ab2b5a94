"""From splits to datasets to loaders: all of a DataModule that needs no Lightning."""

import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader

from meds_lightning.arguments import flag, optional_path, path, whole
from meds_lightning.cache import Cache, Entry
from meds_lightning.cache.building import default_cache_dir
from meds_lightning.cache.executors import check_executor
from meds_lightning.errors import SettingError
from meds_lightning.loading.batch import TensorBatch, as_function
from meds_lightning.loading.dataset import BatchDataset
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.loader import Driver, TrainingLoader, Workers
from meds_lightning.loading.plan import Ranks
from meds_lightning.loading.ranks import agree, current_ranks
from meds_lightning.loading.sampler import FixedSampler, StepSampler
from meds_lightning.split_names import ALL, HELD_OUT, TRAIN, TUNING, resolve_split


class Prepared(Protocol):
    """A front end's data, cached and ready to serve."""

    @property
    def key(self) -> str:
        """Changes with any byte or setting that went into the data."""

    @property
    def signature(self) -> Signature:
        """Identifies what was fitted, which a trained model depends on."""

    @property
    def splits(self) -> Collection[str]:
        """The names of the splits that have subjects."""


P = TypeVar("P", bound=Prepared)
D = TypeVar("D", bound=BatchDataset[Any])


def _global_seed() -> int | None:
    return int(seed) if (seed := os.environ.get("PL_GLOBAL_SEED")) else None


class Provider(ABC, Generic[P, D]):
    """A front end says how to prepare its data and make a dataset. The rest happens here.

    Args:
        arguments: The front end's constructor arguments, by name. The shared ones are read here.
        batch_type: What its datasets return.
    """

    def __init__(self, arguments: Mapping[str, Any], batch_type: type[TensorBatch]) -> None:
        super().__init__()
        self._data_dir = path("data_dir", arguments["data_dir"])
        self._cache_dir = optional_path("cache_dir", arguments["cache_dir"])
        self._executor = check_executor(arguments["executor"])
        self.batch_size: int = arguments["batch_size"]
        self.test_split: str = arguments["test_split"]
        self.predict_split: str = arguments["predict_split"]
        self._drop_last = flag("drop_last", arguments["drop_last"])
        seed = arguments["seed"]
        self._given_seed = _global_seed() if seed is None else whole("seed", seed)
        self._workers = Workers(**{name: arguments[name] for name in Workers.__dataclass_fields__})
        self._transform = as_function(arguments["batch_transform"], batch_type)
        self._current: P | None = None
        self._datasets: dict[tuple[str, bool], D] = {}
        self._agreed = False
        self._pid = os.getpid()

    @abstractmethod
    def _prepare(self) -> P:
        """Look at the source afresh, and build the cache if it has to be. A hit must be cheap."""

    @abstractmethod
    def _make_dataset(self, split: str, training: bool) -> D:
        """The dataset of a split that exists, or of `ALL`, from `self._data`."""

    @abstractmethod
    def _entries(self, data: P) -> Sequence[Entry]:
        """The cache entries whose files `data` maps. One that was rebuilt must be mapped anew."""

    @abstractmethod
    def _account(self, data: P) -> str:
        """A few lines on what the preparation read, kept and left out."""

    def _adopt(self, data: P) -> None:
        """Serve `data` from now on. Front ends add their warnings about it here."""
        if self._current is not None and not self._current.signature.matches(data.signature):
            warnings.warn(
                "The source has changed since this DataModule last read it, and so has the fit. "
                "A model that was built or trained before now will misread its input.",
                stacklevel=2,
            )
        self._current, self._datasets = data, {}

    def prepare_data(self) -> None:
        """Build the cache, unless it is there already."""
        self._latest()

    def setup(self, stage: str | None = None) -> None:
        """Make the datasets of a stage, or of every split that exists. All ranks must call this."""
        if self._is_distributed():
            agree(current_ranks(), lambda: self._set_up(stage))
            self._agreed = True
        else:
            self._set_up(stage)

    def dataset(self, split: str) -> D:
        """The samples of any split, or of "all". Only "train" is served as for training."""
        split = self._resolve(split)
        return self._dataset(split, training=split == TRAIN)

    @property
    def train_dataset(self) -> D:
        return self.dataset(TRAIN)

    @property
    def val_dataset(self) -> D:
        return self.dataset(TUNING)

    @property
    def test_dataset(self) -> D:
        return self._dataset(self._resolve(self.test_split), training=False)

    @property
    def predict_dataset(self) -> D:
        return self._dataset(self._resolve(self.predict_split), training=False)

    def train_dataloader(self) -> DataLoader[Any]:
        if self._is_distributed() and not self._agreed:
            Provider.setup(self, "fit")
        dataset = _not_empty(self.train_dataset, TRAIN)
        arguments = self._workers.arguments(self._transform, self._on_cuda())
        fit, sampler = self._data.signature, self._training_sampler()
        return TrainingLoader(dataset, fit, self._driver(), sampler=sampler, **arguments)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._fixed_loader(TUNING)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._fixed_loader(self.test_split)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._fixed_loader(self.predict_split)

    def _report(self) -> str:
        """What `meds-lightning prepare` prints."""
        data = self._data
        sizes = (f"{len(self._make_dataset(s, s == TRAIN)):,} {s}" for s in data.splits)
        samples = f"Samples: {', '.join(sizes) or 'none in any split'}"
        return samples if self._is_new(data) else f"{self._account(data)}\n{samples}"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, ASSIGNABLE[name](name, value) if name in ASSIGNABLE else value)

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the cache for itself."""
        address = self._executor if isinstance(self._executor, str) else None
        afresh: dict[str, Any] = {"_current": None, "_datasets": {}, "_agreed": False}
        return self.__dict__ | afresh | {"_executor": address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _pid=os.getpid())

    @property
    def _data(self) -> P:
        if self._current is None:
            self._adopt(self._latest())
        assert self._current is not None
        return self._current

    @property
    def _seed(self) -> int:
        if self._given_seed is None:
            self._given_seed = _global_seed() or 0
        return self._given_seed

    def _latest(self) -> P:
        """The data as the source has it now or, after a fork, as the parent had it."""
        if self._current is not None and self._pid != os.getpid():
            return self._current
        self._refuse_after_fork()
        data = self._prepare()
        if self._is_new(data):
            print(self._account(data), file=sys.stderr)
        return data

    def _is_new(self, data: P) -> bool:
        return any(entry.is_new for entry in self._entries(data))

    def _cache(self) -> Cache:
        return Cache(self._cache_dir or default_cache_dir(self._data_dir))

    def _refuse_after_fork(self) -> None:
        if self._pid != os.getpid():
            raise SettingError(
                "This process was forked, as ddp_fork and ddp_notebook do, and preparing data here "
                "would deadlock in polars. Call the DataModule's setup() before the Trainer "
                "starts, as in data.setup('fit'), or use the ddp or ddp_spawn strategy."
            )

    def _set_up(self, stage: str | None) -> dict[str, Any]:
        """Make the stage's datasets, and return what all ranks must agree on."""
        data, old = self._latest(), self._current
        if old is None or old.key != data.key or self._entries(old) != self._entries(data):
            self._adopt(data)
        facts = {"data": data.key, "fit": self._data.signature.digest, "seed": self._seed}
        for name, dataset in self._stage_datasets(stage).items():
            facts |= {f"{name} {key}": value for key, value in dataset._identity().items()}
        return facts | {"batch_size": self.batch_size, "drop_last": self._drop_last}

    def _stage_datasets(self, stage: str | None) -> dict[str, D]:
        splits = self._data.splits
        match stage:
            case None:
                return {split: self.dataset(split) for split in sorted(splits)}
            case "fit":
                tuning = {TUNING: self.val_dataset} if TUNING in splits else {}
                return {TRAIN: self.train_dataset, **tuning}
            case "validate":
                return {TUNING: self.val_dataset}
            case "test":
                return {"test": self.test_dataset}
            case "predict":
                return {"predict": self.predict_dataset}
        raise SettingError(f"stage={stage!r} is not valid: use fit, validate, test or predict.")

    def _resolve(self, split: str) -> str:
        return resolve_split(split, self._data.splits)

    def _dataset(self, split: str, training: bool) -> D:
        if (split, training) not in self._datasets:
            self._refuse_after_fork()
            dataset = self._make_dataset(split, training)
            self._datasets[split, training] = dataset
        return self._datasets[split, training]

    def _training_sampler(self) -> StepSampler:
        order = self.train_dataset._order()
        return StepSampler(order, self.batch_size, self._ranks(), self._seed, self._drop_last)

    def _fixed_loader(self, split: str, training: bool = False) -> DataLoader[Any]:
        dataset = _not_empty(self._dataset(self._resolve(split), training), split)
        sampler = FixedSampler(dataset._order(), self.batch_size, self._ranks())
        arguments = self._workers.arguments(self._transform, self._on_cuda())
        # A stock DataLoader, since `predict` makes it anew from its constructor's arguments.
        return DataLoader(dataset, sampler=sampler, **arguments)

    # A Trainer, where there is one, knows the following better.

    def _is_distributed(self) -> bool:
        return current_ranks().size > 1

    def _ranks(self) -> Callable[[], Ranks]:
        return current_ranks

    def _on_cuda(self) -> bool:
        return torch.cuda.is_available()

    def _driver(self) -> Driver | None:
        return None


def _split_name(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise SettingError(
            f"{name}={value!r} is not valid: use a split's name, such as {HELD_OUT!r}, or {ALL!r}."
        )
    return value


ASSIGNABLE: dict[str, Callable[[str, Any], Any]] = {
    "batch_size": partial(whole, least=1),  # Lightning's Tuner assigns to this one.
    "test_split": _split_name,
    "predict_split": _split_name,
}
"""The arguments that are attributes too, read anew for each loader, with their checks."""


def _not_empty(dataset: D, split: str) -> D:
    if not len(dataset):
        raise SettingError(
            f"The {split!r} split has subjects but no samples. Check that the labels cover it, "
            "and that no length setting leaves everything out."
        )
    return dataset
