"""The private parts of Lightning that we rely on. Without one, a run would go wrong in silence."""

from importlib import import_module
from operator import attrgetter
from typing import Any

from meds_lightning.errors import MismatchError

_OF_TRAINER = (
    "_active_loop",
    "_logger_connector._callback_metrics",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._restarting",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.val_loop._has_run",
)
_OF_COMBINED_LOADER = ("_iterator", "_mode")
_OF_SAVING = ("_load_from_checkpoint",)

NOT_WRAPPED: list[str] = []
"""The functions that `patches.install` did not find."""


def check_lightning(trainer: Any, package: str) -> None:
    """Refuse a Trainer of `package`, `lightning.pytorch` or `pytorch_lightning`, that lacks one."""
    missing = [name for name in NOT_WRAPPED if name.startswith(f"{package}.")]
    missing += _missing(trainer, _OF_TRAINER)
    missing += _missing(import_module(f"{package}.core.saving"), _OF_SAVING)
    combined = import_module(f"{package}.utilities").CombinedLoader([[0]])
    missing += _missing(combined, _OF_COMBINED_LOADER)
    if missing:
        raise unsupported(", ".join(missing))


def unsupported(missing: str) -> MismatchError:
    return MismatchError(
        f"This version of Lightning lacks {missing}, on which exact resumes and the guard rest. "
        "Install a version that meds-lightning supports: pip install 'lightning<2.7' "
        "'pytorch-lightning<2.7', or upgrade meds-lightning."
    )


def _missing(owner: object, paths: tuple[str, ...]) -> list[str]:
    found = []
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            found.append(path)
    return found
