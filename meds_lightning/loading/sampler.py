"""Samplers that yield whole steps, already cut for this rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from meds_lightning.errors import SettingError, SettingWarning, warn_user
from meds_lightning.loading.orders import Order
from meds_lightning.loading.plan import Plan, Ranks, Step
from meds_lightning.settings.arguments import whole


@dataclass(frozen=True, slots=True)
class StepIndices(Sequence[int]):
    """What a batch sampler yields. It reads as the indices of a step's samples."""

    step: Step
    place: tuple[str, int, int, int]
    """Training or evaluation, the epoch, the step's number, and the rank."""

    def __len__(self) -> int:
        return len(self.step.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.step.samples[index].tolist()


@dataclass
class Cursor:
    """Where a training loader stands: `step` batches into `epoch`."""

    epoch: int = 0
    step: int = 0
    restored: bool = False
    """The next pass starts at `step`. Any other pass starts at 0."""
    offset: int = 0

    def set_epoch(self, epoch: int) -> None:
        if self.restored and epoch == 0:
            # Fabric numbers its passes from 0 again in a resumed job.
            self.offset = self.epoch
        if not self.restored or epoch + self.offset != self.epoch:
            self.move(epoch + self.offset, 0, self.restored)

    def move(self, epoch: int, step: int, restored: bool = False) -> None:
        self.epoch, self.step, self.restored = epoch, step, restored


class StepSampler(DistributedSampler[Any]):
    """Yields the steps of a plan from its cursor on.

    It is a DistributedSampler because Lightning and Fabric shard every other sampler again. The
    ranks are looked up on use, so a loader may be made before the process group is.
    """

    def __init__(
        self,
        order: Order,
        batch_size: int,
        ranks: Callable[[], Ranks],
        seed: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self.cursor = Cursor()
        self.shuffle = seed is not None
        self.drop_last = drop_last
        self._order, self.batch_size, self._ranks, self._seed = order, batch_size, ranks, seed
        self._plans: dict[int, Plan] = {}
        self._has_served = False

    @property
    def plan(self) -> Plan:
        size = self._ranks().size
        if size not in self._plans:
            plan = Plan(self._order, self.batch_size * size, self._seed, self.drop_last)
            self._plans[size] = _not_empty(plan)
        return self._plans[size]

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[StepIndices]:
        if not self._has_served:
            self._has_served = True
            _warn_of_fillers(self.plan, self._ranks())
        ranks = self._ranks()
        epoch = self.cursor.epoch
        first = self.cursor.step
        stage = "train" if self.shuffle else "eval"
        steps = enumerate(self.plan.steps(ranks, epoch, first), first)
        return (StepIndices(step, (stage, epoch, number, ranks.rank)) for number, step in steps)

    def keeping_last(self) -> "StepSampler":
        """The same, without `drop_last`."""
        return StepSampler(self._order, self.batch_size, self._ranks, self._seed)

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(whole("epoch", epoch))


class FixedSampler(StepSampler, SequentialSampler):  # type: ignore[misc]
    """The same steps on every pass. As a SequentialSampler, `overfit_batches` leaves it alone."""

    def set_epoch(self, epoch: int) -> None:
        """Lightning tells evaluation samplers the epoch too."""


class StepBatchSampler(BatchSampler):
    """A StepSampler in the place where Lightning, DeepSpeed and models look for the batch size.

    `predict` makes one anew from these arguments, with `drop_last=False`.
    """

    sampler: StepSampler

    def __init__(self, sampler: StepSampler, batch_size: int, drop_last: bool) -> None:
        as_asked = sampler if sampler.drop_last == drop_last else sampler.keeping_last()
        super().__init__(as_asked, batch_size, drop_last)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sampler)


def _not_empty(plan: Plan) -> Plan:
    if not len(plan):
        raise SettingError(
            f"drop_last=True leaves nothing: {plan.order.n_rows} rows do not fill one global batch "
            f"of {plan.global_batch_size}. Lower batch_size, or set drop_last=False."
        )
    return plan


def _warn_of_fillers(plan: Plan, ranks: Ranks) -> None:
    n_fillers = plan.n_fillers(ranks.size)
    if n_fillers and ranks.rank == 0:
        warn_user(
            f"{plan.order.n_rows} rows cannot be shared between {ranks.size} ranks at this batch "
            f"size, so {n_fillers} batch(es) an epoch repeat a row. They are marked in "
            "batch.is_filler: leave them out of losses and metrics.",
            SettingWarning,
        )
