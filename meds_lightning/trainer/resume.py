"""Resuming a Lightning Trainer exactly. Alone, it restores its counters but skips no data.

Its counters cannot be trusted either. They count batches whose gradients were still being
accumulated, and they close an epoch that `max_steps` or `max_time` cut short. After one resume from
inside a step they are out of line, and the next resume repeats a batch or an epoch. So each
checkpoint gets a bookmark, and loading sets the counters from that.
"""

import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device

from meds_lightning.errors import SettingWarning, warn_user
from meds_lightning.settings.versions import check_format
from meds_lightning.trainer.callbacks import OwnCallback

FORMAT, VERSION = "meds_lightning.bookmark", 1
_AVERAGING = (
    lightning.pytorch.callbacks.StochasticWeightAveraging,
    pytorch_lightning.callbacks.StochasticWeightAveraging,
)


def is_running(trainer: Trainer | None, stage: str | None = None) -> bool:
    """A DataModule keeps its `trainer` after a run, so having one says nothing."""
    if trainer is None or trainer.state.status != "running":
        return False
    return stage is None or trainer.state.fn == stage


def epoch_length(trainer: Trainer, n_steps: int) -> int:
    """How many of a loader's steps the Trainer takes."""
    limit = trainer.limit_train_batches
    return min(n_steps, limit) if isinstance(limit, int) else int(n_steps * limit)


def fetches_in_step(trainer: Any) -> bool:
    """Whether `training_step` takes a `dataloader_iter`, and so any number of batches."""
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


class Bookmark(NamedTuple):
    """The batches that the weights have learnt from: `step` of `epoch`, and `total` in all."""

    epoch: int
    step: int
    total: int
    ends_epoch: bool = False
    validated: bool = False
    """A validation ran to its end after the last of them."""
    n_extra: int = 0
    """How many more batches than steps the epoch has had, under `dataloader_iter`."""


class _Marks(NamedTuple):
    """The bookmarks on either side of the batch that is under way.

    They are one value, since a signal handler may save a checkpoint between any two statements.
    """

    before: Bookmark | None = None
    after: Bookmark | None = None
    clock: tuple[int, int] | None = None
    """`_clock` when the batch began. Once that has moved on, `after` holds."""


class ResumeCallback(OwnCallback):
    """Keeps a Trainer's bookmark, stores it in checkpoints, and continues from a stored one."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._marks = _Marks()
        self._loaded: dict[str, Any] | None = None
        self._has_metrics = self._starts_over = False
        self._rounds: tuple[object, dict[int, int]] = None, {}
        self.on_resuming: Callable[[Bookmark], None] | None = None
        """Called once, when a resumed job has its loaders and has not yet taken a batch."""

    @property
    def bookmark(self) -> Bookmark | None:
        """Where a job would resume from a checkpoint that is saved now."""
        before, after, clock = self._marks
        weights_have_moved = _clock(self.trainer) != clock
        mark = after if weights_have_moved else before
        if mark is None:
            return None
        if mark is after and clock and fetches_in_step(self.trainer):
            fetcher = self.trainer.fit_loop._data_fetcher
            ends_epoch = mark.ends_epoch or fetcher.done
            mark = mark._replace(ends_epoch=ends_epoch, n_extra=fetcher.fetched - mark.step)
        is_epoch_closed = mark.epoch < self.trainer.fit_loop.epoch_progress.current.processed
        if mark.ends_epoch and is_epoch_closed:
            return Bookmark(mark.epoch + 1, 0, mark.total)
        return mark

    @property
    def rounds(self) -> dict[int, int]:
        """The last epoch begun of each dataset, by lineage, since the loop made its iterator."""
        iterator = getattr(self.trainer.fit_loop._combined_loader, "_iterator", None)
        if self._rounds[0] is not iterator:
            self._rounds = iterator, {}
        return self._rounds[1]

    @property
    def is_continuing(self) -> bool:
        """Whether a wrapper's first batch is the one after the checkpoint's last."""
        return self.trainer.fit_loop.restarting and not (self._marks.clock or self._starts_over)

    def saved(self) -> dict[str, Any] | None:
        """The bookmark as a checkpoint holds it, with what the rest of the epoch will ask for."""
        mark = self.bookmark
        if mark is None:
            return None
        epochs = self.trainer.fit_loop.epoch_progress.total
        metrics = dict(self.trainer.callback_metrics)
        if mark.ends_epoch:  # A resumed job has no batch left from which to log epoch means.
            metrics |= self.trainer.fit_loop.epoch_loop._results.metrics(False)["callback"]
        return {
            "format": FORMAT,
            "version": VERSION,
            "at": list(mark[:-1]),
            "n_extra": mark.n_extra,
            "mixes_datasets": len(self.rounds) > 1,
            "metrics": _storable(metrics),
            # Lightning saves an epoch's checkpoint before it steps ReduceLROnPlateau.
            "owes_plateau_step": mark.step == 0 and epochs.processed > epochs.completed,
        }

    def load_late(self, saved: dict[str, Any]) -> None:
        """Continue from a bookmark although Lightning has restored its counters already."""
        if self._loaded is None:
            loop = self.trainer.fit_loop
            loop.load_state_dict(loop.state_dict() | self._load(saved, self.trainer.global_step))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        saved, self._loaded = self._loaded, None
        on_resuming, self.on_resuming = self.on_resuming, None
        mark = self._marks.after
        self._has_metrics = saved is not None and "metrics" in saved
        if saved is None or mark is None:
            return
        if on_resuming:
            on_resuming(mark)
        _catch_up(trainer, mark, saved)
        if mark.step > 0:
            _restart_averaging(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._marks = _Marks(after=_reached(trainer)._replace(step=0, ends_epoch=False))

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._marks = _Marks(self.bookmark, _reached(trainer), _clock(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        after = self._marks.after
        if after:
            self._marks = self._marks._replace(after=after._replace(validated=True))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.fit_loop.epoch_loop.restarting = False  # It stays set if no batch was left.
        if self._marks.clock or self._has_metrics:
            trainer.fit_loop._restarting = False  # Or ReduceLROnPlateau would miss this epoch.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = self.saved()
        if saved:
            checkpoint[FORMAT] = saved

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self._marks = _Marks()
        self._loaded = None
        if FORMAT in checkpoint and "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"] |= self._load(
                checkpoint[FORMAT], checkpoint["global_step"]
            )

    def _load(self, saved: dict[str, Any], global_step: int) -> dict[str, Any]:
        """Adopt a saved bookmark, and return the counters that go with it."""
        check_format(saved, FORMAT, VERSION)
        mark = Bookmark(*saved["at"])._replace(n_extra=saved.get("n_extra", 0))
        self._marks = _Marks(after=mark)
        self._loaded = saved
        self._starts_over = saved.get("mixes_datasets", False) and mark.step > 0
        if self._starts_over and not mark.ends_epoch:
            warn_user(
                "This resume is not exact: a wrapper draws on several loaders, and all of them "
                "start this epoch again. For an exact one, return a list or dict of loaders, or "
                "save checkpoints at the ends of epochs.",
                SettingWarning,
            )
        is_automatic = self.trainer.lightning_module.automatic_optimization
        return _counters(mark, global_step if is_automatic else mark.total)


def _catch_up(trainer: Any, mark: Bookmark, saved: dict[str, Any]) -> None:
    """Restore what Lightning's own checkpoint lacks."""
    loop = trainer.fit_loop.epoch_loop
    fetcher = trainer.fit_loop._data_fetcher
    fetcher.fetched += mark.n_extra
    metrics = move_data_to_device(saved.get("metrics", {}), trainer.lightning_module.device)
    trainer._logger_connector._callback_metrics.update(metrics)
    if saved.get("owes_plateau_step"):
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    if mark.ends_epoch and not loop._should_check_val_fx(fetcher):
        loop.val_loop._has_run = True  # Or Lightning would fetch one more batch for this epoch.


def _restart_averaging(trainer: Any) -> None:
    """Weight averaging builds its scheduler at an epoch's start, which a resume may skip."""
    for callback in trainer.callbacks:
        if isinstance(callback, _AVERAGING):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)


def _storable(metrics: dict[str, Any]) -> dict[str, Any]:
    """A callback may put anything among the metrics. Tensors and numbers are kept."""
    kept: dict[str, Any] = {}
    for name, value in metrics.items():
        if torch.is_tensor(value):
            kept[name] = value.detach().cpu()
        elif isinstance(value, Real):
            kept[name] = float(value)
    return kept


def _reached(trainer: Trainer) -> Bookmark:
    """The bookmark after the latest batch that was begun. Lightning has no public way to ask."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    step = batches.current.ready
    ends_epoch = batches.is_last_batch or step >= trainer.num_training_batches
    return Bookmark(trainer.current_epoch, step, batches.total.ready, ends_epoch)


def _clock(trainer: Any) -> tuple[int, int]:
    """A value that changes whenever the weights may have: under manual optimization, each batch."""
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step, 0
    return trainer.global_step, trainer.fit_loop.epoch_loop.batch_progress.total.processed


def _counters(mark: Bookmark, n_logged: int) -> dict[str, Any]:
    """The fit loop's state at a bookmark, as a checkpoint has it."""

    def count(begun: int, finished: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": finished, "completed": finished}

    epochs = count(mark.epoch + (mark.step > 0), mark.epoch)
    # With a validation batch begun, Lightning validates first, from the start, if that is due.
    may_validate = mark.step > 0 and not mark.validated
    return {
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.state_dict": {"_batches_that_stepped": n_logged - mark.validated},
        "epoch_loop.batch_progress": {
            "total": count(mark.total, mark.total),
            "current": count(mark.step, mark.step),
            "is_last_batch": mark.ends_epoch,
        },
        "epoch_loop.val_loop.batch_progress": {
            "total": count(int(may_validate), 0),
            "current": count(0, 0),
            "is_last_batch": False,
        },
    }
