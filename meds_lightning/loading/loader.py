"""DataLoaders over whole steps. The training loader knows its position, and resumes from it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from torch.utils.data import DataLoader

from meds_lightning.loading.dataset import BatchDataset
from meds_lightning.loading.identity import Signature, check_fit, check_run
from meds_lightning.loading.sampler import Cursor, StepBatchSampler, StepSampler
from meds_lightning.settings.versions import check_format

FORMAT, VERSION = "meds_lightning.loader", 1

L = TypeVar("L", bound=DataLoader[Any])


class Start(NamedTuple):
    epoch: int
    step: int = 0
    is_aside: bool = False
    """Someone else's pass, such as a hook's. It must leave the training loop's pass alone."""


class Driver(Protocol):
    """Speaks for a training loop that keeps the position itself, while one is running."""

    def greet(self) -> None:
        """An iterator was asked for. Its first batch may be asked for much later."""

    def start(self, loader: "TrainingLoader") -> Start | None:
        """Where the pass that is beginning starts, or None to leave that to the loader."""

    def finish(self, loader: "TrainingLoader", epoch: int) -> None:
        """A pass that was not aside has run to its end."""

    def state(self) -> dict[str, Any]:
        """What to keep with the loader's state."""

    def load_state(self, state: Mapping[str, Any]) -> None: ...

    @property
    def checks_state(self) -> bool:
        """Whether the loop has checked by other means that a state belongs with this data."""


def show_batching(loader: L) -> L:
    """Give a loader over a StepBatchSampler the attributes that a stock loader has.

    Models ask for `batch_size`, and Lightning shards again unless it sees our `sampler`. DataLoader
    takes none of the three beside a batch sampler, and then refuses their assignment.
    """
    names = ("sampler", "batch_size", "drop_last")
    vars(loader).update({name: getattr(loader.batch_sampler, name) for name in names})
    return loader


def describe_run(dataset: BatchDataset[Any], sampler: StepSampler) -> dict[str, Any]:
    """What a resumed job must not change. Checkpoints store these keys, so never rename one."""
    plan = sampler.plan
    return {
        "seed": plan.seed,
        "global batch size": plan.global_batch_size,
        "steps per epoch": len(plan),
        "drop_last": plan.drop_last,
        **dataset.identity(),
    }


class TrainingLoader(DataLoader[Any]):
    """A DataLoader that knows its epoch and step, and can continue from them.

    In a loop of your own, a pass that ends moves on to the next epoch, and `set_epoch` chooses one.
    """

    dataset: BatchDataset[Any]
    sampler: StepSampler
    batch_sampler: StepBatchSampler

    def __init__(
        self, dataset: BatchDataset[Any], fit: Signature, driver: Driver, **kwargs: Any
    ) -> None:
        super().__init__(dataset, **kwargs)
        self.fit, self.driver = fit, driver  # `predict` rebuilds a loader from such attributes.
        show_batching(self)

    @property
    def epoch(self) -> int:
        """The epoch of the pass that is under way, or else of the next one."""
        return self.sampler.cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.driver.greet()
        return self._one_pass()

    def _one_pass(self) -> Iterator[Any]:
        # A generator, because Lightning makes the iterator before it has restored its position.
        cursor = self.sampler.cursor
        start = self.driver.start(self)
        if start and start.is_aside:
            self.sampler.cursor = Cursor(start.epoch)
            try:
                batches = self._batches(share_workers=False)
            finally:
                self.sampler.cursor = cursor
            yield from batches
            return
        if start:
            cursor.move(start.epoch, start.step)
        elif cursor.restored:
            cursor.move(cursor.epoch, cursor.step)
        else:
            # A caller that counts its batches, as `zip` does, never lets the last pass end.
            cursor.move(cursor.epoch + (cursor.step == len(self)), 0)
        epoch = cursor.epoch
        # Counted here, since the sampler runs ahead by what the workers prefetch.
        for batch in self._batches(share_workers=True):
            cursor.step += 1
            yield batch
        cursor.move(epoch + 1, 0)
        self.driver.finish(self, epoch)

    def _batches(self, share_workers: bool) -> Iterator[Any]:
        if self.num_workers or self.pin_memory:
            return super().__iter__() if share_workers else self._get_iterator()
        # The stock iterator would add only its profiler marks, at a tenth of the cost of a batch.
        return map(self.collate_fn, self.batch_sampler)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. It is the same on every rank."""
        return {
            "format": FORMAT,
            "version": VERSION,
            "epoch": self.epoch,
            "step": self.sampler.cursor.step,
            "fit": list(self.fit),
            "run": describe_run(self.dataset, self.sampler),
            **self.driver.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass continue from `state`, or refuse if that cannot be exact."""
        if self.driver.checks_state:
            return
        check_format(state, FORMAT, VERSION)
        check_fit(Signature(*state["fit"]), self.fit, "Use the data and settings it was made with.")
        check_run(state["run"], describe_run(self.dataset, self.sampler))
        self.sampler.cursor.offset = 0
        self.sampler.cursor.move(state["epoch"], state["step"], restored=True)
        self.driver.load_state(state)
