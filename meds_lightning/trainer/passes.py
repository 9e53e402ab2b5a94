"""Where each pass over a training loader starts, when a Trainer is fitting."""

import math
from collections.abc import Mapping
from typing import Any

from meds_lightning.loading.dataset import Served
from meds_lightning.loading.loader import Start, TrainingLoader
from meds_lightning.trainer.guarding import GuardCallback
from meds_lightning.trainer.resume import ResumeCallback, fetches_in_step, is_running
from meds_lightning.trainer.stack import fitting_trainer, is_fetching


class TrainerDriver:
    """Follows the Trainer in the passes that its training loop makes, and in no others.

    Args:
        owner: The Trainer whose DataModule made the loader, if one was fitting.
    """

    def __init__(self, owner: Any = None) -> None:
        self._owner = owner
        self._driving: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TrainerDriver, ()

    @property
    def checks_state(self) -> bool:
        return is_running(self._owner, "fit")

    def greet(self) -> None:
        trainer = fitting_trainer()
        if trainer:
            ResumeCallback.of(trainer)

    def start(self, loader: TrainingLoader) -> Start | None:
        caller = fitting_trainer()
        trainer = caller or self._owner
        if not is_running(trainer, "fit") or trainer.fit_loop._data_fetcher is None:
            return None
        loop = trainer.fit_loop
        is_direct = any(each is loader for each in loop._combined_loader.flattened)
        # With no Trainer on this thread's stack, a wrapper is prefetching for it.
        is_prefetched = caller is None and not is_direct
        if not (is_fetching(trainer) or is_prefetched):
            is_its_loader = is_direct or trainer is self._driving
            return Start(trainer.current_epoch, is_aside=True) if is_its_loader else None

        self._driving = trainer
        served = Served.by(loader)
        if served:  # A wrapper may hide it from the callback.
            GuardCallback.of(trainer).trains_on(trainer, served)
        if is_direct:  # Beside a longer loader, it repeats its epoch or else falls silent.
            n_steps = len(loader)
            n_taken = _n_taken(trainer)
            repeats = loop._combined_loader._mode == "max_size_cycle"
            return Start(trainer.current_epoch, n_taken % n_steps if repeats else n_taken)
        return _wrapped_start(trainer, loader)

    def finish(self, loader: TrainingLoader, epoch: int) -> None:
        if is_running(self._driving, "fit"):  # A generator may outlast the Trainer's epoch.
            ResumeCallback.of(self._driving).rounds[loader.dataset.lineage] = epoch

    def state(self) -> dict[str, Any]:
        """Without our DataModule, no callback of ours will be there to load the bookmark."""
        if self._driving is None or self._owner is not None:
            return {}
        return {"bookmark": ResumeCallback.of(self._driving).saved()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        trainer = fitting_trainer()
        if trainer and state.get("bookmark"):
            ResumeCallback.of(trainer).load_late(state["bookmark"])


def _wrapped_start(trainer: Any, loader: TrainingLoader) -> Start:
    """The Trainer counts a wrapper's items. They are a loader's steps only if it has no other."""
    resume = ResumeCallback.of(trainer)
    lineage = loader.dataset.lineage
    rounds = resume.rounds
    if lineage in rounds:
        start = Start(rounds[lineage] + 1)
    else:
        n_taken = _n_taken(trainer) if resume.is_continuing and not rounds else 0
        n_passes, step = divmod(n_taken, len(loader))
        start = Start(_passes_in_earlier_epochs(trainer, len(loader)) + n_passes, step)
    rounds[lineage] = start.epoch
    return start


def _n_taken(trainer: Any) -> int:
    """The batches of this epoch that come before the one that is being fetched."""
    loop = trainer.fit_loop
    fetched, begun = loop._data_fetcher.fetched, loop.epoch_loop.batch_progress.current.ready
    # On a resume, Lightning may prefetch before it has moved its fetcher on.
    fetcher_may_lag = loop.restarting and not fetches_in_step(trainer)
    return max(fetched, begun) if fetcher_may_lag else fetched


def _passes_in_earlier_epochs(trainer: Any, n_steps: int) -> int:
    """A wrapper may go round several times in each of the Trainer's epochs."""
    batches, n_epochs = trainer.fit_loop.epoch_loop.batch_progress, trainer.current_epoch
    earlier = batches.total.ready - batches.current.ready
    if n_epochs == 0:
        return 0
    passes_per_epoch = max(math.ceil(earlier / n_epochs / n_steps), 1)
    return n_epochs * passes_per_epoch
