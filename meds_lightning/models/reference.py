"""The training loop's side of our reference models."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(method: F) -> F:
    """For what `torch.compile` cannot trace, such as `self.log`."""
    return torch.compiler.disable(method)


class ReferenceModel(LightningModule):
    """Trains on the mean of `_losses`, and logs means of its scores under `val/` and `test/`."""

    def __init__(self, scores: tuple[str, ...] = ("loss",)) -> None:
        super().__init__()
        # Metric objects are exact across ranks. `self.log(..., sync_dist=True)` of a mean is not.
        names = (f"{stage}/{name}" for stage in ("val", "test") for name in scores)
        self.means = nn.ModuleDict({name: MeanMetric() for name in names})

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        losses = self._losses(batch)
        self._log("train/loss", losses.detach().sum() / max(len(losses), 1), len(losses))
        return losses.sum() / self._mean_count(len(losses))

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._widen_metrics()
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._widen_metrics()
        self._evaluate(batch, "test")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings = {name: self.hparams[name] for name in self.hparams.keys() & {"weight_decay"}}
        return torch.optim.AdamW(self.parameters(), self.hparams["learning_rate"], **settings)

    def _losses(self, batch: Any) -> Tensor:
        """One loss for each sample, token or step that counts. Fillers and padding do not."""
        raise NotImplementedError

    def _evaluate(self, batch: Any, stage: str) -> None:
        self._log_means(stage, loss=self._losses(batch))

    @uncompiled
    def _log_means(self, stage: str, **scores: Tensor) -> None:
        for name, values in scores.items():
            mean: Any = self.means[f"{stage}/{name}"]
            mean.update(values)
            self._log(f"{stage}/{name}", mean)

    @uncompiled
    def _log(self, name: str, value: Tensor | Metric, batch_size: int = 1) -> None:
        self.log(name, value, prog_bar=True, batch_size=batch_size)

    @uncompiled
    def _mean_count(self, count: int) -> Tensor:
        """The ranks' mean number of losses, which is what each must divide its sum by.

        Ranks average their gradients. If each took its own mean, one with few tokens would weigh
        as much as one with many, and the gradient would depend on the number of ranks.
        """
        total, n_ranks = torch.tensor(count, device=self.device), 1
        if self._trainer is not None:
            total, n_ranks = (
                self.trainer.strategy.reduce(total, reduce_op="sum"),
                self.trainer.world_size,
            )
        return total.clamp(min=1).float() / n_ranks

    @uncompiled
    def _widen_metrics(self) -> None:
        """True half precision casts the metrics' running sums, which then stop growing."""
        for metric in self.modules():
            if not isinstance(metric, Metric):
                continue
            dtypes = {getattr(state, "dtype", None) for state in metric.metric_state.values()}
            if dtypes & {torch.float16, torch.bfloat16}:
                metric.to(torch.float32)
