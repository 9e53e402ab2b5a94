"""A mean loss whose gradient does not depend on how ranks and batches share the samples."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meds_lightning.errors import SettingWarning, warn_user
from meds_lightning.loading.ranks import current_ranks
from meds_lightning.trainer.callbacks import OwnCallback
from meds_lightning.trainer.stack import running_trainer


def mean_over_ranks(losses: Tensor) -> Tensor:
    """The loss to return from a `training_step`: this rank's sum over the ranks' mean count.

    Ranks average their gradients. If each took its own mean, one with few tokens would weigh as
    much as one with many. Every rank must call this in every step. It takes one all-reduce, with no
    barrier and no wait of the host.

    Args:
        losses: One for each sample or token that counts, in any shape. There may be none.
    """
    return _sum(losses) / _divisor(_mean_count(losses))


def mean_over_step(losses: Tensor, trainer: Any, batch_idx: int) -> Tensor:
    """As `mean_over_ranks`, and over the batches whose gradients are accumulated too."""
    if trainer.accumulate_grad_batches == 1:
        return mean_over_ranks(losses)
    if trainer.strategy.handles_gradient_accumulation:
        warn_user(
            f"{type(trainer.strategy).__name__} accumulates gradients itself, so each accumulated "
            "batch weighs the same, however many tokens or labels it has. Use batch_mode='packed' "
            "to even them out, or accumulate_grad_batches=1.",
            SettingWarning,
        )
        return mean_over_ranks(losses)
    return _Accumulation.of(trainer).loss(losses, batch_idx)


class _Accumulation(OwnCallback):
    """Divides the batches of a step by one guess of their count, then corrects the gradients.

    The guess only keeps half precision in range. It is a power of two, so it changes no digit of
    the result, and a resumed job needs no record of it.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._guess: Tensor | None = None
        self._counts: list[Tensor] = []

    def loss(self, losses: Tensor, batch_idx: int) -> Tensor:
        """It has the value of this batch's mean, and the gradient of its sum over the guess."""
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._counts = []
        total = _sum(losses)
        count = _mean_count(losses)
        self._counts.append(count)
        if self._guess is None:
            self._guess = _power_of_two(count)
        return total.detach() / _divisor(count) + (total - total.detach()) / self._guess

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._guess is None or not self._counts or trainer.fit_loop._should_accumulate():
            return
        counts = torch.stack(self._counts)
        # Lightning has divided each loss by `accumulate_grad_batches`, even in a shorter last step.
        factor = self._guess * trainer.accumulate_grad_batches / _divisor(counts.sum())
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.grad.mul_(factor.to(parameter.grad.device))
        self._guess = _power_of_two(counts.mean())
        self._counts = []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._guess, self._counts = None, []


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mean_count(losses: Tensor) -> Tensor:
    """float32, on the device of the losses. `strategy.reduce` would call a barrier first."""
    count = torch.full((), losses.numel(), dtype=torch.int64, device=losses.device)
    n_ranks = count_ranks()
    if n_ranks > 1:
        dist.all_reduce(count)
    return count.float() / n_ranks


def count_ranks() -> int:
    """A rank of a larger job may run a Trainer of its own, on one device."""
    n_ranks = current_ranks().size
    trainer = running_trainer() if n_ranks > 1 else None
    return n_ranks if trainer is None else trainer.world_size


def _sum(losses: Tensor) -> Tensor:
    return losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))


def _divisor(count: Tensor) -> Tensor:
    """With no loss on any rank, the mean is 0."""
    return count.masked_fill(count == 0, 1)


def _power_of_two(count: Tensor) -> Tensor:
    return _divisor(count).log2().round().exp2()
