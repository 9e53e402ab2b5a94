"""The base of the callbacks that we add to a Trainer ourselves."""

from typing import Any, Self

import lightning.pytorch
import pytorch_lightning

from meds_lightning.trainer.privates import check_lightning


class OwnCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        is_old_name = isinstance(trainer, pytorch_lightning.Trainer)
        check_lightning(trainer, "pytorch_lightning" if is_old_name else "lightning.pytorch")
        self.trainer = trainer

    @classmethod
    def of(cls, trainer: Any) -> Self:
        """The Trainer's own. It follows the user's callbacks, and precedes those that save."""
        for callback in trainer.callbacks:
            if isinstance(callback, cls):
                return callback
        added = cls(trainer)
        callbacks = trainer.callbacks
        at = len(callbacks) - len(trainer.checkpoint_callbacks)
        # A new list, since a hook may be going through the old one.
        trainer.callbacks = [*callbacks[:at], added, *callbacks[at:]]
        return added
