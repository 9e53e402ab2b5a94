"""A DataModule's arguments: its front end, its `hparams`, and what assigning to them does."""

import inspect
import sys
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Self

import lightning.pytorch
import pytorch_lightning

from meds_lightning.errors import SettingWarning, warn_user
from meds_lightning.loading.front_end import D, FrontEnd, signature_of
from meds_lightning.loading.inputs import input_settings
from meds_lightning.settings.config import parse_data
from meds_lightning.trainer.hyperparameters import (
    Hyperparameters,
    for_loggers,
    from_command_line,
    storable,
)

_ASSIGNABLE = ("batch_size", "test_split", "predict_split")
"""The arguments that are attributes too. Lightning's Tuner assigns to the first."""


def _not_overridden(hook: str) -> Any:
    """A hook as the running Trainer's own base class has it.

    We inherit from both of Lightning's packages. A Trainer of one would take the other's hook for
    an override, and call it in place of the model's.
    """

    def bind(self: Any) -> Any:
        legacy = isinstance(self.trainer, pytorch_lightning.Trainer)
        base = (pytorch_lightning if legacy else lightning.pytorch).LightningDataModule
        return getattr(base, hook).__get__(self)

    return property(bind)


class ConfiguredDataModule(  # type: ignore[misc]
    lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule, Generic[D]
):
    """With both of Lightning's bases, either Trainer accepts it."""

    front_end: FrontEnd[Any, D]
    batch_size: int
    test_split: str
    predict_split: str
    _saved_names: set[str] | None = None

    on_before_batch_transfer = _not_overridden("on_before_batch_transfer")
    transfer_batch_to_device = _not_overridden("transfer_batch_to_device")
    on_after_batch_transfer = _not_overridden("on_after_batch_transfer")

    def __init__(self, front_end: Callable[..., FrontEnd[Any, D]], /, *args: Any, **kwargs: Any):
        logs = vars(self).get("_log_hyperparams", True)  # A subclass may have chosen already.
        super().__init__()
        kwargs.pop("_class_path", None)  # From a checkpoint, through a subclass's `**kwargs`.
        given = signature_of(front_end).bind(self, *args, **kwargs)
        given.apply_defaults()
        del given.arguments["self"]
        self.front_end = front_end(**given.arguments)
        self._arguments = storable(given.arguments)
        self.hparams.record(self._arguments | self.hparams.originals)
        from_cli = from_command_line(type(self))
        if from_cli:
            self._set_hparams(from_cli)
        self._log_hyperparams = logs
        vars(self).update({name: getattr(self.front_end.options, name) for name in _ASSIGNABLE})
        if given.arguments.get("fitted_from") is None:  # That file is read later.
            self._record_inputs()

    @classmethod
    def from_config(cls, yaml_path: str | Path) -> Self:
        """The DataModule that the `data` section of a command-line YAML file describes."""
        return parse_data(["--config", str(yaml_path)], cls)[0]

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's, but never through its parser, which imports the classes a file names."""
        return super().load_from_checkpoint(*args, **kwargs, _instantiator=None)

    @property
    def hparams(self) -> Hyperparameters:
        found = vars(self).get("_hparams", {})
        if not isinstance(found, Hyperparameters):
            found = vars(self)["_hparams"] = Hyperparameters(self._assign, found)
        return found

    @property
    def hparams_initial(self) -> Any:
        """What Lightning hands to the loggers."""
        model = getattr(self.trainer, "lightning_module", None)
        return for_loggers(self.hparams.originals, getattr(model, "hparams_initial", {}))

    def save_hyperparameters(self, *args: Any, frame: Any = None, **kwargs: Any) -> None:
        """As Lightning's. A subclass's arguments take the place of ours of the same name."""
        super().save_hyperparameters(*args, frame=frame or sys._getframe(1), **kwargs)
        if args or kwargs.get("ignore"):  # Some of its arguments cannot rebuild it alone.
            self._saved_names = None

    def _set_hparams(self, hp: Any) -> None:
        """Record the values of `save_hyperparameters`, without changing the DataModule."""
        saved = self._to_hparams_dict(hp)
        self.hparams.record(saved)
        self._saved_names = set(saved)

    def __setattr__(self, name: str, value: Any) -> None:
        value = self._assign(name, value)
        if name in _ASSIGNABLE and name in self.hparams.originals:
            self.hparams.record({name: value})
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        own = {"front_end": copy(self.front_end), "_hparams": copy(self.hparams)}
        return vars(self) | own

    def _assign(self, name: str, value: Any) -> Any:
        """Have an argument's new value take effect, or warn that it cannot. Returns it, checked."""
        given = vars(self).get("_arguments", {})
        if name in given and name in _ASSIGNABLE:
            self.front_end.options = replace(self.front_end.options, **{name: value})
            value = vars(self)[name] = getattr(self.front_end.options, name)
        elif name in given and storable({name: value})[name] != given[name]:
            warn_user(
                f"Assigning to {name} changes nothing that is served: it was read at construction. "
                f"Make a new DataModule with that {name}.",
                SettingWarning,
            )
        return value

    def _seal_hyperparameters(self) -> None:
        """Leave what `load_from_checkpoint` can rebuild this class from."""
        self._record_inputs()
        if self.hparams.get("seed", 0) is None:
            self.hparams.record({"seed": self.front_end.seed})
            if self._saved_names is not None:
                self._saved_names.add("seed")
        without = {"executor"}
        takes_any = inspect.getfullargspec(type(self).__init__).varkw
        if self._saved_names is not None and takes_any:  # It may pass some of ours on itself.
            without |= set(self._arguments) - self._saved_names
        self.hparams.seal(self._arguments, without)

    def _record_inputs(self) -> None:
        """Put in `hparams` the value of each input setting that was not given."""
        for name, value in input_settings(self.front_end.inputs).items():
            if self.front_end.given[name] is None and self.hparams.get(name, 0) is None:
                self.hparams.record({name: value})
                self._arguments |= storable({name: value})
