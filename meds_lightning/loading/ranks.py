"""What the ranks of a job need to know about each other."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from meds_lightning.errors import MismatchError
from meds_lightning.loading.identity import differences
from meds_lightning.loading.plan import Ranks

T = TypeVar("T")

_PATIENCE = timedelta(days=21)  # Under 2**31 milliseconds.


def current_ranks() -> Ranks:
    """This process's place in the default process group, if there is one."""
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    return Ranks()


def patient_group(ranks: Ranks) -> Any:
    """A process group in which a rank may wait for weeks, where the default allows 30 minutes.

    All ranks must call this. It is None for a single rank.
    """
    return dist.new_group(timeout=_PATIENCE) if ranks.size > 1 else None


def exchange(ranks: Ranks, value: T, group: Any = None) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * ranks.size
    if ranks.size > 1:
        dist.all_gather_object(values, value, group)
    return values


def collect(ranks: Ranks, value: T) -> list[T]:
    """Every rank's value on rank 0, and none elsewhere."""
    values = [value] * ranks.size if ranks.rank == 0 else []
    if ranks.size > 1:
        dist.gather_object(value, values or None)
    return values


def agree(ranks: Ranks, work: Callable[[], dict[str, Any]], group: Any = None) -> None:
    """Do `work` on every rank, and stop them all unless it returns the same everywhere.

    A rank on which it raises still takes part in the exchange, so that no other waits for it.
    """
    try:
        outcome = work()
    except Exception as error:
        exchange(ranks, f"{type(error).__name__}: {error}", group)
        raise
    outcomes: list[Any] = exchange(ranks, outcome, group)
    for rank, other in enumerate(outcomes):
        if isinstance(other, str):
            raise MismatchError(f"Rank {rank} could not go on. {other}")
    for rank, other in enumerate(outcomes):
        found = differences(outcomes[0], other, "on rank 0", f"on rank {rank}")
        if found:
            raise MismatchError(
                f"The ranks disagree, so samples would be repeated or lost:\n{found}\n"
                "Give every rank the same data, settings and seed."
            )
