"""What our reference models share: the training loop's side, and choosing cells to score."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import Metric

from meds_lightning.trainer.means import mean_over_ranks, mean_over_step

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(method: F) -> F:
    """For what `torch.compile` cannot trace, such as `self.log`."""
    return torch.compiler.disable(method)


class _Mean(Metric):
    """NaN if any value is. `MeanMetric` drops those, and waits for the device to find them."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0, dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        self.total = self.total + values.sum(dtype=torch.float32)
        self.count = self.count + values.numel()

    def compute(self) -> Tensor:
        return self.total / self.count


class ReferenceModel(LightningModule):
    """Trains on the mean of `_losses`, and logs means of its scores under `val/` and `test/`."""

    def __init__(self, scores: tuple[str, ...] = ("loss",)) -> None:
        super().__init__()
        # Metric objects are exact across ranks. `self.log(..., sync_dist=True)` of a mean is not.
        names = (f"{stage}/{name}" for stage in ("val", "test") for name in scores)
        self.means = nn.ModuleDict({name: _Mean() for name in names})
        self._metrics_of_later_loaders = nn.ModuleDict()
        self._loader_number = 0

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        losses = self._losses(batch)
        self._log("train/loss", losses.detach().sum() / max(len(losses), 1), len(losses))
        return self._mean_loss(losses, batch_idx)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._turn_to(dataloader_idx)
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._turn_to(dataloader_idx)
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
            self._log_metric(f"{stage}/{name}", self.means[f"{stage}/{name}"], values)

    @uncompiled
    def _log_metric(self, name: str, metric: Any, *inputs: Tensor) -> None:
        """Update and log `metric` or, for a loader after the first, that loader's copy of it."""
        if self._loader_number:
            key, copies = f"{self._loader_number}/{name}", self._metrics_of_later_loaders
            if key not in copies:
                with torch.inference_mode(False):  # A later `fit` updates it too.
                    copies[key] = metric.clone()
                    copies[key].reset()  # type: ignore[operator]
                self._metric_attributes = None  # Lightning's list of the metrics that it may log.
            metric = copies[key]
        metric.update(*inputs)
        self._log(name, metric)

    @uncompiled
    def _log(self, name: str, value: Tensor | Metric, batch_size: int = 1) -> None:
        # Lightning waits for each value that is meant for the bar, even where there is no bar.
        has_bar = self._trainer is not None and self.trainer.progress_bar_callback is not None
        self.log(name, value, prog_bar=has_bar, batch_size=batch_size)

    @uncompiled
    def _mean_loss(self, losses: Tensor, batch_idx: int) -> Tensor:
        # Accumulation rescales the whole gradient, with any term that a subclass adds to the loss.
        is_whole_loss = type(self).training_step is ReferenceModel.training_step
        if is_whole_loss and self._trainer is not None:
            return mean_over_step(losses, self.trainer, batch_idx)
        return mean_over_ranks(losses)

    @uncompiled
    def _turn_to(self, loader_number: int) -> None:
        self._loader_number = loader_number
        # True half precision casts the metrics' running sums, which then stop growing.
        for metric in self.modules():
            if not isinstance(metric, Metric):
                continue
            dtypes = {getattr(state, "dtype", None) for state in metric.metric_state.values()}
            if dtypes & {torch.float16, torch.bfloat16}:
                metric.to(torch.float32)


def true_cells(mask: Tensor) -> Tensor:
    """int64 [N]: where the flattened mask is True.

    The host waits for the device to learn N. So ask before the forward pass, and only once:
    `tensor[mask]` waits each time, and again in the backward pass.
    """
    return mask.flatten().nonzero()[:, 0]


def at_cells(tensor: Tensor, cells: Tensor, n_axes: int = 2) -> Tensor:
    """What `tensor[mask]` gives, for the `true_cells` of a mask over the first `n_axes` axes."""
    return tensor.flatten(0, n_axes - 1).index_select(0, cells)
