"""The base of our DataModules, and what it keeps in a checkpoint."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from meds_lightning.cache import Access, check_replaceable, write_atomically
from meds_lightning.cache.entries import hash_of
from meds_lightning.cache.locks import locked
from meds_lightning.errors import DataError, DataWarning, MismatchError, MissingPathError, warn_user
from meds_lightning.loading.front_end import D
from meds_lightning.loading.identity import check_run, differences
from meds_lightning.loading.stamp import Stamp, is_saved_fit
from meds_lightning.migrations.checkpoints import upgrade_state
from meds_lightning.settings import arguments
from meds_lightning.settings.split_names import TUNING
from meds_lightning.trainer.resume import Bookmark
from meds_lightning.trainer.serving import ServingDataModule
from meds_lightning.trainer.stamps import CheckpointData, joint_stamp


class DataModule(ServingDataModule[D], CheckpointData):  # type: ignore[misc]
    """Saves a model's stamp and the run's place with a checkpoint, and checks them on loading."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Not inherited, since jsonargparse would then list its arguments twice, and fail.
        super().__init__(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data, in built-in types."""
        stamp = self._stamp_to_save()
        state = stamp.to_state(stamp.fit_in_checkpoint)
        # No run before the first batch: the Tuner saves then, and restores at another batch size.
        has_started = self.trainer and self.trainer.fit_loop.total_batch_idx >= 0
        if self._run and has_started:
            state |= {"run": self._run, "data": self._describe_data()}
            trainer: Any = self.trainer
            if trainer.reload_dataloaders_every_n_epochs:
                state["reload"] = {
                    "last epoch": max(trainer.fit_loop._last_train_dl_reload_epoch, 0),
                    "next global batch size": self.batch_size * self._ranks()().size,
                }
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuse a checkpoint that does not belong with this data, or cannot resume exactly."""
        if not (self._running and self._is_restored):
            state = upgrade_state(state_dict, {})
            self._restore(state, Stamp.from_state(state))

    def _save_fit(self, path: str | Path) -> None:
        target = arguments.path("path", path)
        check_replaceable("path", target, "a saved fit", is_saved_fit)
        target.parent.mkdir(parents=True, exist_ok=True)
        access = self.front_end.access_in(target.parent)
        borrowed = self.front_end.fitted_from
        if borrowed:
            access &= Access.of([borrowed.holder], target.parent)
        write_atomically(target, self.front_end.prepared.stamp.private.fit, access)

    def _stamp_to_save(self) -> Stamp:
        model = getattr(self.trainer, "lightning_module", None)
        stamp = None if model is None else joint_stamp(model)
        if stamp is None:  # All that can be said is that it may have trained on this data.
            stamp = self._presumed_stamp()
        return replace(stamp, fit_in_checkpoint=self.front_end.fit_in_checkpoint)

    def _presumed_stamp(self) -> Stamp:
        guard = self.front_end.guard
        return guard.stamp_after_training([], guard.subjects.ids[guard.subjects.trains])

    def _restore(self, state: dict[str, Any], stamp: Stamp) -> None:
        self._is_restored = True
        front_end = self.front_end
        front_end.guard.refuse(front_end.guard.judge_fit(stamp))
        front_end.compare(stamp.facts)
        front_end.follow(stamp.facts)
        resume = self._resume_callback() if "run" in state else None
        if resume:
            check_run(state["run"], self._describe_run(resume))
            self._run = state["run"]
            resume.on_resuming = partial(self._continue_run, resume.trainer, state)
            _warn_of_other_data(state.get("data", {}), self._describe_data())
        if not self._running:
            self._restored_stamps = [stamp]
            front_end.guard.enforce(front_end.guard.judge_inputs(stamp, warns=True), front_end.said)

    def _continue_run(self, trainer: Any, state: dict[str, Any], mark: Bookmark) -> None:
        """Keep `reload_dataloaders_every_n_epochs` in step with the job that is resumed.

        A resumed job makes its loader anew, in an epoch in which the first job may not have.
        """
        period = trainer.reload_dataloaders_every_n_epochs
        reload = state.get("reload", {})
        on_schedule = mark.epoch - mark.epoch % period if period else 0
        last = reload.get("last epoch", on_schedule)
        is_reload_due = period and mark.step == 0 and mark.epoch - last >= period
        if not is_reload_due:
            check_run(state["run"], self._run or {})

        size = state["run"]["global batch size"]
        next_size = reload.get("next global batch size", size)
        is_change_pending = period and next_size != size
        if is_change_pending:
            self.batch_size = _share_of(next_size, self._ranks()().size)
        if is_change_pending or not is_reload_due:
            trainer.fit_loop._last_train_dl_reload_epoch = last

    def _describe_data(self) -> dict[str, Any]:
        """What may change the outcome of a resumed job, though its epochs keep their plan."""
        prepared = self.front_end.prepared
        tuning = None
        if TUNING in prepared.splits:
            tuning = self.front_end.dataset(TUNING).identity()["samples"]
        return {"source files": prepared.source_digest, "tuning samples": tuning}


def _share_of(global_batch_size: int, n_ranks: int) -> int:
    if global_batch_size % n_ranks:
        raise MismatchError(
            f"The checkpoint's job was about to change to a global batch of {global_batch_size}, "
            f"which {n_ranks} ranks cannot share. Resume on as many ranks as that job had."
        )
    return global_batch_size // n_ranks


def _warn_of_other_data(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    named = {name: current.get(name) for name in saved}
    found = differences(saved, named, "in the checkpoint", "now")
    if found:
        warn_user(
            f"The data has changed since the checkpoint was saved:\n{found}\n"
            "Unless the files were only rewritten or resharded, this job will not learn or "
            "validate as the first would have. Restore the data, or start a new run.",
            DataWarning,
        )


def fetch_source(data: object) -> None:
    """Before a Trainer exists, let a subclass's `prepare_data` bring a source that is missing.

    Every process of a job may get here at once, so those of one machine take turns.
    """
    if not isinstance(data, DataModule) or type(data).prepare_data is DataModule.prepare_data:
        return
    name = hash_of([str(data.front_end.storage.data_dir)])[:24]
    with locked(Path(tempfile.gettempdir(), f"meds_lightning-{name}"), wait=True):
        try:
            _ = data.front_end.prepared
        except (MissingPathError, DataError):
            data.prepare_data()
