"""The epoch plan: which samples each step holds. It is cut by rank only at the very end."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from meds_lightning.arrays import Ints
from meds_lightning.loading.orders import Order

T = TypeVar("T")

FIRST_BLOCK_SAMPLES, BLOCK_SAMPLES = 256, 4096
"""A block of steps ends with the one that brings it to this many samples.

Blocks grow from the first size to the second, so that a short pass plans and reads little ahead.
"""


class Ranks(NamedTuple):
    """This process's place among the data-parallel processes."""

    rank: int = 0
    size: int = 1


@dataclass(frozen=True, slots=True)
class Step:
    """All that a dataset needs to fill one rank's batch.

    The epoch travels with the indices because persistent workers never see it change otherwise.
    """

    samples: Ints
    epoch: int = 0
    is_filler: bool = False
    """The step had no row left for this rank, so the batch repeats another rank's."""
    row_bounds: Ints | None = None
    """When packed, row `r` holds `samples[row_bounds[r]:row_bounds[r + 1]]`."""
    block: "Block | None" = field(default=None, compare=False, repr=False)
    number: int = 0
    """The step's place in its block."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the block: a worker gets only some of its steps, so it plans each alone."""
        return Step, (self.samples, self.epoch, self.is_filler, self.row_bounds)

    def planned(self, plan: Callable[[Sequence["Step"]], T]) -> tuple[T, int]:
        """What `plan` makes of this step and its neighbours, and the step's place among them."""
        if self.block is None:
            return plan([self]), 0
        return self.block.planned(plan), self.number


class Block:
    """Consecutive steps of one rank and epoch, which a dataset may plan in one go.

    A NumPy call costs about as much for thousands of samples as for one batch's.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._last: tuple[object, Any] = None, None

    def __iter__(self) -> Iterator[Step]:
        for number, step in enumerate(self._steps):
            yield Step(step.samples, step.epoch, step.is_filler, step.row_bounds, self, number)

    def planned(self, plan: Callable[[Sequence[Step]], T]) -> T:
        """`plan` of all the steps. It is kept for as long as one of them is."""
        planner, result = self._last
        if planner != plan:
            result = plan(self._steps)
            self._last = plan, result
        return cast(T, result)


@dataclass(frozen=True)
class Plan:
    """Global batches as a pure function of seed, epoch and step. No seed means a fixed order."""

    order: Order
    global_batch_size: int
    seed: int | None = None
    drop_last: bool = False

    @cached_property
    def cuts(self) -> Ints:
        """Step `k` holds rows `cuts[k]` to `cuts[k + 1]`."""
        n_rows, size = self.order.n_rows, self.global_batch_size
        cuts = np.arange(0, n_rows + 1, size)
        if self.drop_last or cuts[-1] == n_rows:
            return cuts
        cuts = np.append(cuts, n_rows)
        if len(cuts) > 2:  # The last two steps share their rows, so neither is under half full.
            cuts[-2] = (cuts[-3] + n_rows + 1) // 2
        return cuts

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def n_fillers(self, n_ranks: int) -> int:
        """How many batches of an epoch, over all ranks, have to repeat a row."""
        return int(np.maximum(n_ranks - np.diff(self.cuts[-3:]), 0).sum())

    def steps(self, ranks: Ranks, epoch: int = 0, start: int = 0) -> Iterator[Step]:
        """One rank's share of each step from `start` on, in blocks."""
        steps, n_samples, limit = [], 0, FIRST_BLOCK_SAMPLES
        for step in self._shares(ranks, epoch, start):
            steps.append(step)
            n_samples += len(step.samples)
            if n_samples >= limit:
                yield from Block(steps)
                steps = []
                n_samples = 0
                limit = min(4 * limit, BLOCK_SAMPLES)
        yield from Block(steps)

    def _shares(self, ranks: Ranks, epoch: int, start: int) -> Iterator[Step]:
        rows = self.order.arrange(None if self.seed is None else (self.seed, epoch), self.cuts)
        cuts = self.cuts.tolist()
        for step in range(start, len(self)):
            share, n_extra = divmod(cuts[step + 1] - cuts[step], ranks.size)
            size = share + (ranks.rank < n_extra)
            first = cuts[step]  # A rank without a row repeats the step's first.
            if size:
                first += ranks.rank * share + min(ranks.rank, n_extra)
            last = first + max(size, 1)
            if rows.bounds is None:
                yield Step(rows.samples[first:last].copy(), epoch, size == 0)
            else:
                bounds = rows.bounds[first : last + 1]
                samples = rows.samples[bounds[0] : bounds[-1]].copy()
                yield Step(samples, epoch, size == 0, bounds - bounds[0])
