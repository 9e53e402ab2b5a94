"""What every front end does with its data: prepare it, notice changes, and make datasets.

torch is imported late here, since it takes longer to load than a warm `prepare` takes in all.
"""

import inspect
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, get_args

from meds_lightning.cache import Access, Entry, Storage
from meds_lightning.errors import SettingError, ShiftWarning, printable, warn_user
from meds_lightning.findings import (
    Finding,
    warn,
)
from meds_lightning.loading.guard import Accept, Guard, Objection, Watched
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.inputs import input_settings, recorded_inputs
from meds_lightning.loading.options import BatchTransform, LoaderOptions, Workers
from meds_lightning.loading.stamp import Stamp
from meds_lightning.loading.subjects import Subjects
from meds_lightning.settings.arguments import flag, is_list, one_of, optional, whole
from meds_lightning.settings.recipes import storable
from meds_lightning.settings.split_names import ALL, TRAIN, misspelled_splits, resolve_split

if TYPE_CHECKING:
    from meds_lightning.loading.batch import TensorBatch
    from meds_lightning.loading.dataset import BatchDataset


class Prepared(Protocol):
    """A front end's data, cached and ready to serve."""

    @property
    def key(self) -> str:
        """Changes with any byte or setting that went into the data."""

    @property
    def source_digest(self) -> str:
        """Changes with the bytes of the source alone. Checkpoints hold it."""

    @property
    def signature(self) -> Signature:
        """Identifies what was fitted, which a trained model depends on."""

    @property
    def splits(self) -> Collection[str]:
        """The names of the splits that have subjects."""

    @property
    def entries(self) -> Sequence[Entry]:
        """The cache entries whose files it maps."""

    @property
    def stamp(self) -> Stamp:
        """The fit, as it is saved, with those who trained it."""

    @property
    def fit_path(self) -> Path | None:
        """The saved fit in the cache, if anything is fitted."""

    @property
    def identities(self) -> Subjects:
        """Who is in the source."""

    @property
    def flaws(self) -> Sequence[Objection]:
        """What would make any model's result wrong on this data."""

    @property
    def source_paths(self) -> Sequence[Path]:
        """The files with patients' data that it was made from."""

    def report(self) -> str:
        """A few lines on what the preparation read, kept and left out."""

    def findings(self) -> Iterator[Finding]:
        """What a user must know before trusting results from this data."""


class BorrowedFit(Protocol):
    @property
    def stamp(self) -> Stamp | None: ...

    @property
    def holder(self) -> Path: ...


class Console:
    """Shows what a front end finds, as it finds it."""

    def report(self, text: str) -> None:
        print(printable(text), file=sys.stderr)

    def warn(self, findings: Iterable[Finding]) -> None:
        warn(findings)


class NoConsole(Console):
    """For a caller that shows `FrontEnd.findings` in its own way."""

    def report(self, text: str) -> None:
        pass

    def warn(self, findings: Iterable[Finding]) -> None:
        pass


P = TypeVar("P", bound=Prepared)
D = TypeVar("D", bound="BatchDataset[Any]")


class FrontEnd(ABC, Generic[P, D]):
    """One kind of data, from its source to its datasets. It needs no Trainer.

    A subclass adds its own arguments to the ones here, and turns them into small frozen objects.
    """

    named_tensors: Sequence[str] | None = ()
    """What the user's tasks and fields add to a batch, or None if `fitted_from` may bring more."""

    given: Mapping[str, Any]
    """The arguments that shape a model's input, as the user gave them."""

    def __init__(
        self,
        data_dir: str | Path,
        *,
        cache_dir: str | Path | None = None,
        batch_size: int = 32,
        drop_last: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        test_split: str = "held_out",
        predict_split: str = "held_out",
        batch_transform: BatchTransform | None = None,
        executor: str | Executor | None = None,
        fit_in_checkpoint: bool | None = None,
        accept: list[Accept] | None = None,
    ) -> None:
        """Takes the arguments that every DataModule has.

        Args:
            cache_dir: Where the prepared data goes. By default `.meds_lightning` with the data.
            batch_size: The rows of a batch, on each rank.
            drop_last: Leaves out the training samples that do not fill a global batch.
            seed: Decides the order of samples and their random windows. By default Lightning's
                global seed, or else 0.
            num_workers: As in DataLoader. Loading is quick enough without any.
            pin_memory: As in DataLoader. By default on when training on CUDA.
            persistent_workers: As in DataLoader.
            prefetch_factor: As in DataLoader.
            test_split: The split that `trainer.test` gets: its name, or all.
            predict_split: The split that `trainer.predict` gets: its name, or all.
            batch_transform: A function of the batch, a mapping from keys to fields for a dict, or a
                list of fields for a tuple.
            executor: Runs the preparation. An Executor, or the address of a Dask scheduler.
            fit_in_checkpoint: Where the fit and the list of who trained go, which hold patients'
                data. By default into a file beside each checkpoint that only its owner can read.
                True puts them into the checkpoint, and False nowhere.
            accept: Refusals to turn into warnings: another fit than the model's (fit), evaluated
                subjects who trained it (leakage), or values in other units (shift).
        """
        self.storage = Storage.checked(data_dir, cache_dir, executor)
        workers = Workers(num_workers, pin_memory, persistent_workers, prefetch_factor)
        transform = None
        if batch_transform is not None:
            from meds_lightning.loading.batch import as_function

            transform = as_function(batch_transform, self.batch_type, self.named_tensors)
        self.options = LoaderOptions(
            batch_size, drop_last, test_split, predict_split, transform, workers
        )
        self.fit_in_checkpoint = optional(flag, "fit_in_checkpoint", fit_in_checkpoint)
        self.accept = _checked_accept(accept)
        self.said: set[str] = set()
        """The warnings since the last `refresh`, which the guard need not repeat."""
        self.console = Console()
        self._split_findings: dict[str, list[Finding]] = {}
        self._seed = _global_seed() if seed is None else whole("seed", seed)
        self._prepared: P | None = None
        self._datasets: dict[tuple[str, bool], D] = {}
        self._guard: Guard | None = None
        self._batch_transform = storable(batch_transform)
        self._pid = os.getpid()

    @property
    @abstractmethod
    def batch_type(self) -> "type[TensorBatch]": ...

    @abstractmethod
    def _prepare(self) -> P:
        """Look at the source afresh, and build the cache if need be. A hit must be cheap."""

    @abstractmethod
    def _make_dataset(self, split: str, training: bool) -> D:
        """The dataset of a split that exists, or of "all"."""

    @property
    def prepared(self) -> P:
        """The data that is being served. It is prepared on first use."""
        if self._prepared is None:
            self._prepared = self._adopt(self.prepare())
        return self._prepared

    @property
    def fitted_from(self) -> BorrowedFit | None:
        return None

    @property
    def stand_in(self) -> Stamp | None:
        """The stamp of `fitted_from`, if that is a checkpoint."""
        return self.fitted_from.stamp if self.fitted_from else None

    @property
    @abstractmethod
    def inputs(self) -> Mapping[str, Any]:
        """As `given`, with a value for each input setting."""

    @property
    def guard(self) -> Guard:
        prepared = self.prepared
        if self._guard is None:
            stamp = replace(
                prepared.stamp,
                inputs=recorded_inputs({**self.inputs, "batch_transform": self._batch_transform}),
                facts=self.facts(),
                fit_in_checkpoint=self.fit_in_checkpoint,
            )
            self._guard = Guard(
                stamp=stamp,
                subjects=prepared.identities,
                is_fit_borrowed=self.fitted_from is not None,
                stand_in=self.stand_in,
                given=frozenset(name for name, value in self.given.items() if value is not None),
                comparable=self._comparable(),
                flaws=tuple(prepared.flaws),
                accept=self.accept,
                fit_remedy=self._explain_other_fit(),
                source_paths=prepared.source_paths,
                fit_path=prepared.fit_path,
            )
        return self._guard

    @property
    def seed(self) -> int:
        if self._seed is None:
            self._seed = _global_seed() or 0
        return self._seed

    def prepare(self) -> P:
        """The data as the source has it now or, after a fork, as the parent had it."""
        if self._prepared is not None and self._pid != os.getpid():
            return self._prepared
        self._refuse_after_fork()
        prepared = self._prepare()
        if _is_new(prepared):
            self.console.report(prepared.report())
        return prepared

    def refresh(self, for_training: bool) -> None:
        """Serve the source as it is now. An entry that was rebuilt must be mapped anew."""
        self.said = set()
        new = self.prepare()
        old = self._prepared
        if old is None or old.key != new.key or old.entries != new.entries:
            self._prepared = self._adopt(new)

    def dataset(self, split: str, training: bool | None = None) -> D:
        """A split's samples. By default, only "train" gets the windows and subset of training."""
        split = resolve_split(split, self.prepared.splits)
        if training is None:
            training = split == TRAIN
        key = split, training
        if key not in self._datasets:
            self._refuse_after_fork()
            dataset = self._make_dataset(*key)
            dataset.watched = Watched(self.guard, split)
            self._datasets[key] = dataset
        return self._datasets[key]

    def findings(self) -> list[Finding]:
        """All that was found in the data, and in the datasets that have been made so far."""
        of_splits = [each for own in self._split_findings.values() for each in own]
        return [*_findings_of(self.prepared), *of_splits]

    def warn_of_trainers(self, split: str) -> None:
        """For a split that is handed to the user: warn if the fit or `fitted_from` has seen it."""
        split = resolve_split(split, self.prepared.splits)
        if self.fitted_from and split not in (TRAIN, ALL):
            subjects = self.dataset(split).subject_ids()
            self.guard.enforce(self.guard.judge_subjects((), "predict", split, subjects), self.said)

    def access_in(self, folder: Path) -> Access:
        """Who may read a file there that holds something of this data."""
        return Access.of(self.prepared.source_paths, folder)

    def report(self) -> str:
        """What `meds-lightning prepare` prints. Building an entry has printed its account."""
        prepared = self.prepared
        sizes = (f"{self._count_samples(s):,} {s}" for s in prepared.splits)
        samples = f"Samples: {', '.join(sizes) or 'none in any split'}"
        return printable(samples if _is_new(prepared) else f"{prepared.report()}\n{samples}")

    def facts(self) -> dict[str, Any]:
        """What a stamp keeps for this front end alone, in built-in types."""
        return {}

    def compare(self, facts: Mapping[str, Any]) -> None:
        """Refuse or warn of whatever in a stamp's facts does not go with this data."""

    def follow(self, facts: Mapping[str, Any]) -> None:
        """Serve the data as a checkpoint's model, whose stamp has these facts, knows it."""

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the cache for itself."""
        opened: dict[str, Any] = {"_prepared": None, "_datasets": {}, "_guard": None}
        opened |= {"_split_findings": {}, "said": set()}
        return vars(self) | opened | {"storage": self.storage.portable()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pid=os.getpid())

    def _comparable(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        """`Guard.comparable`. Datasets hold it, so it must not hold the front end."""
        return input_settings

    @abstractmethod
    def _explain_other_fit(self) -> Callable[[Stamp], str]:
        """`Guard.fit_remedy`, likewise."""

    def _forget_datasets(self) -> None:
        self._datasets, self._split_findings, self._guard = {}, {}, None

    def _found_in(self, split: str, findings: Iterable[Finding]) -> None:
        """For `_make_dataset`: show and keep what it finds."""
        self._split_findings[split] = list(findings)
        self.console.warn(self._split_findings[split])

    def _count_samples(self, split: str) -> int:
        return len(self._make_dataset(split, split == TRAIN))

    def _adopt(self, prepared: P) -> P:
        findings = _findings_of(prepared)
        self.said.update(finding.show() for finding in findings)
        self.console.warn(findings)
        if self._prepared is not None and not self._prepared.signature.matches(prepared.signature):
            warn_user(
                "The source has changed since this DataModule last read it, and so has the fit. "
                "A model that was built or trained before now will misread its input.",
                ShiftWarning,
            )
        self._forget_datasets()
        return prepared

    def _refuse_after_fork(self) -> None:
        if self._pid != os.getpid():
            raise SettingError(
                "This process was forked, as ddp_fork and ddp_notebook do, and preparing data here "
                "would deadlock in polars. Call the DataModule's setup() before the Trainer "
                "starts, as in data.setup('fit'), or use the ddp or ddp_spawn strategy."
            )


@cache
def signature_of(front_end: Any) -> inspect.Signature:
    """A front end's `__init__`, with the arguments that all share in place of `**shared`."""
    own = inspect.signature(front_end.__init__)
    shared = inspect.signature(FrontEnd.__init__)
    named = [*own.parameters.values()][:-1] + [*shared.parameters.values()][2:]
    return own.replace(parameters=named)


def _checked_accept(accept: object) -> frozenset[str]:
    names = [accept] if isinstance(accept, str) else accept or ()
    if not is_list(names):
        raise SettingError(f"accept={accept!r} is not valid: use a list, such as ['shift'].")
    return frozenset(one_of("accept", name, get_args(Accept)) for name in names)


def _findings_of(prepared: Prepared) -> list[Finding]:
    return [*misspelled_splits(prepared.splits), *prepared.findings()]


def _is_new(prepared: Prepared) -> bool:
    return any(entry.is_new for entry in prepared.entries)


def _global_seed() -> int | None:
    """The seed that `seed_everything` left in the environment."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    return int(seed) if seed else None
