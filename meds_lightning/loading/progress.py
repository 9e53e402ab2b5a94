"""Following a Lightning Trainer, which restores its counters on resume but skips no data."""

import math
from typing import Any

from lightning.pytorch import Trainer

from meds_lightning.loading.loader import TrainingLoader


def _batches_done(trainer: Trainer) -> tuple[int, int]:
    """Training batches completed in all, and in this epoch. Lightning has no public way to ask."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return progress.total.completed, progress.current.completed


def is_running(trainer: Trainer | None, stage: str | None = None) -> bool:
    """A DataModule keeps its `trainer` after a run, so having one says nothing."""
    if trainer is None or trainer.state.status != "running":
        return False
    return stage is None or trainer.state.fn == stage


def epoch_length(trainer: Trainer, n_steps: int) -> int:
    """How many of a loader's steps the Trainer takes."""
    limit = trainer.limit_train_batches
    return min(n_steps, limit) if isinstance(limit, int) else int(n_steps * limit)


class Follower:
    """Works out the epoch and step from the Trainer's batch counters.

    `trainer.current_epoch` will not do: it also advances when `max_steps` stops a run mid-epoch.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.run: dict[str, Any] | None = None
        """What a resumed job must not change."""
        self.anchor = (0, 0)
        """The latest epoch served, and the batches done before it. Epochs may be cut short."""

    def drives(self, loader: TrainingLoader) -> bool:
        if not is_running(self.trainer, "fit"):
            return False
        loaders = getattr(self.trainer.fit_loop._combined_loader, "flattened", [])
        ours = [each for each in loaders if isinstance(each, TrainingLoader)]
        # With none of ours among the Trainer's loaders, the user has wrapped this one.
        return loader in ours or not ours

    def position(self) -> tuple[int, int] | None:
        total, step = _batches_done(self.trainer)
        length = self.trainer.num_training_batches
        if step >= length:
            return None
        before = total - step
        epoch, known = self.anchor if before >= self.anchor[1] else (0, 0)
        epoch += math.ceil((before - known) / length)
        self.anchor = (epoch, before)
        return epoch, step

    def state(self) -> dict[str, Any]:
        """Nothing before the first batch: the Tuner saves then, and restores at another size."""
        started = self.trainer.global_step or _batches_done(self.trainer)[0]
        return {"run": self.run, "anchor": list(self.anchor)} if self.run and started else {}
