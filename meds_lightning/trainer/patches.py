"""Where a stamp enters and leaves Lightning, which has no hook that a user's class cannot replace.

Each wrapper leaves alone a model, a checkpoint or a loader that has nothing of ours. This module
is imported while Lightning is, so it imports nothing that needs Lightning until that is called for.
"""

import json
import os
import tempfile
import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from meds_lightning.errors import MEDSWarning, SettingWarning, warn_user
from meds_lightning.loading.dataset import Served
from meds_lightning.loading.sampler import StepIndices
from meds_lightning.loading.stamp import FORMAT, Stamp
from meds_lightning.migrations.checkpoints import upgrade_arguments
from meds_lightning.trainer.checkpoints import ARGUMENTS, stamp_in, state_in
from meds_lightning.trainer.privates import NOT_WRAPPED
from meds_lightning.trainer.stamps import (
    CheckpointData,
    joint_stamp,
    own_stamp,
    set_stamp,
    set_stamp_of_training,
)

_Wrapped = Callable[..., Any]
_TUNERS_FILES = (".scale_batch_size_", ".lr_find_")
_BEFORE_TUNING = "_meds_stamp_before_tuning"


def install(lightning: ModuleType) -> None:
    """Wrap the functions of `lightning.pytorch`, or of `pytorch_lightning`."""
    connector = "trainer.connectors.checkpoint_connector"
    launchers = "strategies.launchers.multiprocessing"
    predicting = "loops.prediction_loop"
    for module, name, wrapper in (
        ("core.saving", "_load_state", _load_from_checkpoint),
        (connector, "_CheckpointConnector.restore_model", _restore_model),
        (connector, "_CheckpointConnector.dump_checkpoint", _dump_checkpoint),
        ("trainer.trainer", "Trainer.save_checkpoint", _save_checkpoint),
        ("strategies.strategy", "Strategy.process_dataloader", _process_dataloader),
        (launchers, "_MultiProcessingLauncher.get_extra_results", _send_to_parent),
        (launchers, "_MultiProcessingLauncher.update_main_process_results", _take_from_rank),
        (predicting, "_PredictionLoop._store_data_for_prediction_writer", _list_batch_indices),
    ):
        path = f"{lightning.__name__}.{module}"
        try:
            wrapt.wrap_function_wrapper(path, name, wrapper)
        except (AttributeError, ImportError):  # The import goes on. A Trainer is refused our data.
            NOT_WRAPPED.append(f"{path}.{name}")
    wrapt.wrap_function_wrapper(warnings, "formatwarning", _format_warning)


def _format_warning(wrapped: _Wrapped, _: None, args: Any, kwargs: Any) -> Any:
    """Lightning's format hides the class of any warning from a path with "lightning" in it."""
    if len(args) < 4 or not issubclass(args[1], MEDSWarning):
        return wrapped(*args, **kwargs)
    message, category, filename, line_number = args[:4]
    return f"{filename}:{line_number}: {category.__name__}: {message}\n"


def without_codes(hyperparameters: Any) -> Any:
    """A model's hyperparameters with the sizes of its `field_info`, and none of its codes."""
    if not isinstance(hyperparameters, dict):
        return hyperparameters
    cleaned = copy(hyperparameters)
    if isinstance(cleaned.get("field_info"), dict):
        cleaned["field_info"] = {
            name: info | {"columns": None} if isinstance(info, dict) and "columns" in info else info
            for name, info in cleaned["field_info"].items()
        }
    if "init_args" in cleaned:  # As the command line may save them.
        cleaned["init_args"] = without_codes(cleaned["init_args"])
    return cleaned


def _load_from_checkpoint(wrapped: _Wrapped, _: None, args: Any, kwargs: Any) -> Any:
    cls, checkpoint = args[:2]
    state = state_in(checkpoint)
    if state is None:
        return wrapped(*args, **kwargs)
    from meds_lightning.trainer.stack import path_being_loaded

    stamp = Stamp.from_state(state, path_being_loaded())
    if issubclass(cls, CheckpointData):
        checkpoint[ARGUMENTS] = upgrade_arguments(state, checkpoint[ARGUMENTS])
    loaded = wrapped(*args, **kwargs)
    if isinstance(loaded, CheckpointData):
        loaded._restore(state, stamp)
    elif hasattr(loaded, "parameters"):
        set_stamp(loaded, stamp)
    return loaded


def _restore_model(wrapped: _Wrapped, connector: Any, args: Any, kwargs: Any) -> None:
    trainer, checkpoint = connector.trainer, connector._loaded_checkpoint
    if not checkpoint:
        return wrapped(*args, **kwargs)
    path = Path(trainer.ckpt_path)
    state = state_in(checkpoint)
    stamp = stamp_in(checkpoint, path)
    if state and stamp and isinstance(trainer.datamodule, CheckpointData):
        trainer.datamodule._restore(state, stamp)  # First, since other sizes fail obscurely.
    wrapped(*args, **kwargs)
    if path.name.startswith(_TUNERS_FILES):
        stamp = vars(trainer).get(_BEFORE_TUNING)
    if stamp or own_stamp(trainer.lightning_module):
        set_stamp(trainer.lightning_module, stamp)
    return None


def _dump_checkpoint(wrapped: _Wrapped, connector: Any, args: Any, kwargs: Any) -> Any:
    checkpoint = wrapped(*args, **kwargs)
    stamp = _stamp_to_save(connector.trainer)
    if stamp is None:
        return checkpoint
    if state_in(checkpoint) is None:  # The Trainer got loaders, or a subclass keeps its own state.
        checkpoint[FORMAT] = stamp.to_state(stamp.fit_in_checkpoint)
    if "hyper_parameters" in checkpoint:
        checkpoint["hyper_parameters"] = without_codes(checkpoint["hyper_parameters"])
    return checkpoint


def _save_checkpoint(wrapped: _Wrapped, trainer: Any, args: Any, kwargs: Any) -> None:
    """The fit file comes first, so that no checkpoint is ever without it."""
    path = str(args[0] if args else kwargs["filepath"]).removeprefix("file://")
    stamp = _stamp_to_save(trainer)
    if stamp and Path(path).name.startswith(_TUNERS_FILES):
        vars(trainer)[_BEFORE_TUNING] = own_stamp(trainer.lightning_module)
    elif stamp and stamp.private and stamp.fit_in_checkpoint is None and trainer.is_global_zero:
        _write_fit_file(stamp, path)
    wrapped(*args, **kwargs)


def _stamp_to_save(trainer: Any) -> Stamp | None:
    data = getattr(trainer, "datamodule", None)
    model = trainer.lightning_module
    if isinstance(data, CheckpointData):
        return data._stamp_to_save()
    return None if model is None else joint_stamp(model)


def _write_fit_file(stamp: Stamp, checkpoint: str) -> None:
    if "://" not in checkpoint:
        stamp.private.write_beside(Path(checkpoint))
        return
    warn_user(
        "Checkpoints go to a URL, where no file can be kept private, so the fit is not written "
        "beside them. Keep it with save_fit, or pass fit_in_checkpoint=True or False.",
        SettingWarning,
    )


def _process_dataloader(wrapped: _Wrapped, strategy: Any, args: Any, kwargs: Any) -> Any:
    if Served.by(args[0] if args else kwargs["dataloader"]):
        from meds_lightning.trainer.guarding import GuardCallback

        GuardCallback.of(strategy.lightning_module.trainer)
    return wrapped(*args, **kwargs)


def _list_batch_indices(wrapped: _Wrapped, loop: Any, args: Any, kwargs: Any) -> Any:
    """A `BasePredictionWriter` may save its `batch_indices`, so it gets plain lists."""
    result = wrapped(*args, **kwargs)
    if isinstance(loop.current_batch_indices, StepIndices):
        loop.current_batch_indices = loop.current_batch_indices[:]
    for batches in loop.epoch_batch_indices:
        if batches and isinstance(batches[-1], StepIndices):
            batches[-1] = batches[-1][:]
    return result


def _send_to_parent(wrapped: _Wrapped, _: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Through a file, as the weights go: Lightning's queue blocks on more than a pipe holds."""
    extra = wrapped(*args, **kwargs)
    trainer = args[0]
    stamp = own_stamp(trainer.lightning_module)
    if stamp and trainer.state.fn == "fit":
        descriptor, extra[FORMAT] = tempfile.mkstemp()
        with os.fdopen(descriptor, "w") as file:
            json.dump([stamp.to_state(fit_in_checkpoint=True), stamp.fit_in_checkpoint], file)
    return extra


def _take_from_rank(wrapped: _Wrapped, _: Any, args: Any, kwargs: Any) -> None:
    trainer, extra = args
    if FORMAT in extra:
        path = Path(extra.pop(FORMAT))
        state, fit_in_checkpoint = json.loads(path.read_text())
        path.unlink()
        stamp = replace(Stamp.from_state(state), fit_in_checkpoint=fit_in_checkpoint)
        set_stamp_of_training(trainer.lightning_module, stamp)
    wrapped(*args, **kwargs)
