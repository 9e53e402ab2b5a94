"""The LightningCLI that sizes a model from its data."""

import inspect
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from meds_lightning.errors import Refusal, SettingError, SettingWarning
from meds_lightning.settings.config import gives_data, named_classes
from meds_lightning.trainer.checkpoints import read_checkpoint
from meds_lightning.trainer.downloads import fetch_source
from meds_lightning.trainer.predictions.writer import MEDSPredictionWriter

_FROM_ANY_DATA = ("vocab_size", "num_classes", "class_counts")
# Only from a class that has them: for other data, a model's `state_dim` is the user's to set.
_FROM_SOME_DATA = ("n_patches", "state_dim", "action_sizes", "task_info", "field_info")


class MEDSCLI(LightningCLI):
    """A LightningCLI that sizes the model from the data.

    A model that takes `vocab_size`, `num_classes` or `class_counts` gets it from the DataModule.
    The same goes for `task_info`, `field_info`, `n_patches`, `state_dim` and `action_sizes`, if the
    DataModule has them. The arguments are those of LightningCLI.

    The seed is 0 unless given: Lightning's default is a new one each run, which cannot resume.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {
            "seed_everything_default": 0,
            "save_config_kwargs": {"overwrite": True},  # A requeued job writes to its old folder.
        }
        self._linked = [*_FROM_ANY_DATA, *_FROM_SOME_DATA]
        self._saved_hyperparameters: dict[str, Any] = {}
        self._given: dict[str, Any] = {}
        """The values that the user gave to arguments that we link."""
        self._kept: list[str] = []
        words = sys.argv[1:] if kwargs.get("args") is None else kwargs["args"]
        self._needs_default_data = isinstance(words, list) and _has_nameless_data(words)
        self._names_ckpt_path = _names_ckpt_path(words)
        super().__init__(*args, **(defaults | kwargs))

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._needs_default_data and self.datamodule_class is None:
            parser.set_defaults({"data": {"class_path": "meds_lightning.MEDSDataModule"}})
        options = {action.dest for action in parser._actions}
        for name in self._linked:
            may_take = self.subclass_mode_model or self._target(name) in options
            if may_take and (self.subclass_mode_data or _offers(self.datamodule_class, name)):
                supply = partial(self._supply, name)
                supply.__name__ = name  # type: ignore[attr-defined]
                parser.link_arguments("data", self._target(name), supply, apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Parse again once the classes are known, with only the links that they need.

        Lightning saves even an idle link as a hyperparameter, and passes it on when loading.
        """
        super().parse_arguments(parser, args)
        command = self.config.get("subcommand")
        config = self.config[command] if command else self.config
        if (path := config.get("ckpt_path")) and Path(path).is_file():
            self._saved_hyperparameters = read_checkpoint(Path(path)).get("hyper_parameters", {})
        named = config.get("data.class_path") if config.get("data") else None
        data = resolve_name(named) if named else self.datamodule_class
        self._linked = [
            name
            for name in self._linked
            if _offers(data, name)
            and (self._target(name) in config or not self.subclass_mode_model)
        ]
        self._given = self._given_values(args, command)
        self._remake_parser()
        super().parse_arguments(self.parser, args)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self._kept:  # A saved config leaves out whatever is linked.
            self._linked = [name for name in self._linked if name not in self._kept]
            self._remake_parser()
        return super().instantiate_trainer(**kwargs)

    def before_validate(self) -> None:
        self._require_checkpoint()

    def before_test(self) -> None:
        self._require_checkpoint()

    def before_predict(self) -> None:
        self._require_checkpoint()
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        settings = self.config_init["predict"]
        if not any(isinstance(callback, MEDSPredictionWriter) for callback in callbacks):
            warnings.warn(
                "No MEDSPredictionWriter will keep these predictions. To have them in a file, add "
                "--trainer.callbacks+=MEDSPredictionWriter --trainer.callbacks.output_path=FILE",
                SettingWarning,
                stacklevel=2,
            )
        elif settings["return_predictions"] is None:
            settings["return_predictions"] = False  # Or Lightning would hold them all in memory.

    def _require_checkpoint(self) -> None:
        """A config's `ckpt_path: null` does not count as leave to go on: `fit` saves one."""
        has_weights = any(True for _ in self.model.parameters())
        if has_weights and not (self._get(self.config, "ckpt_path") or self._names_ckpt_path):
            raise SettingError(
                f"`{self.subcommand}` has no checkpoint, so it would run an untrained model. Add "
                "--ckpt_path FILE or, if the model loads its weights itself, --ckpt_path null."
            )

    def _remake_parser(self) -> None:
        has_commands = bool(self.config.get("subcommand"))
        self.setup_parser(has_commands, *self._setup_parser_kwargs(self.parser_kwargs))

    def _given_values(self, args: ArgsType, command: str | None) -> dict[str, Any]:
        config = self.config[command] if command else self.config
        named = config.get("model.class_path") if self.subclass_mode_model else None
        takes = inspect.signature(resolve_name(named) if named else self._model_class).parameters
        written = self._written(args, command)
        return {
            name: value
            for name in self._linked
            if (value := config.get(self._target(name))) is not None
            and (self._target(name) in written or (name in takes and value != takes[name].default))
        }

    def _written(self, args: ArgsType, command: str | None) -> Namespace:
        """Only a parse without defaults tells `num_classes: 2` from a default of 2."""
        self.parser.exit_on_error = self._parser(command).exit_on_error = False
        parse: Any = self.parser.parse_args
        if isinstance(args, dict | Namespace):
            parse = self.parser.parse_object
        with suppress(ArgumentError):  # It fails if the defaults hold something that is required.
            written = parse(args, defaults=False)
            return written[command] if command else written
        return Namespace()

    def _target(self, name: str) -> str:
        return f"model.init_args.{name}" if self.subclass_mode_model else f"model.{name}"

    def _supply(self, name: str, data: object) -> Any:
        """A checkpoint's model is built as it was trained, and the data then checked against it."""
        if name in self._saved_hyperparameters:
            value = self._saved_hyperparameters[name]
        elif name in dir(data):  # `hasattr` would hide an AttributeError from within the property.
            fetch_source(data)
            value = getattr(data, name)
        else:
            value = self._get(self.config, self._target(name))
        if value in (None, {}) and name in self._given:
            value = self._given[name]
        if name in self._given and value == self._given[name]:
            self._kept.append(name)
        elif name in self._given:
            warnings.warn(
                f"The model gets {name}={value!r} from the data or the checkpoint, and not the "
                f"{self._given[name]!r} that you gave. Leave it out.",
                SettingWarning,
                stacklevel=2,
            )
        # The model saves this as its hyperparameters, and Lightning 2.5.0 leaves links out of it.
        saved = getattr(self, "config_dump", {}).setdefault("model", {})
        (saved.setdefault("init_args", {}) if self.subclass_mode_model else saved)[name] = value
        return value


def _has_nameless_data(words: list[str]) -> bool:
    with suppress(Refusal):  # The parser will say what is wrong, or knows a form that we do not.
        return gives_data(words) and not named_classes(words)
    return False


def _names_ckpt_path(args: ArgsType) -> bool:
    """Whether the arguments themselves, and not a file that they name, have a `ckpt_path`."""
    if isinstance(args, list):
        return any(word.partition("=")[0] == "--ckpt_path" for word in args)
    given = Namespace(args) if isinstance(args, dict) else args
    sections = [
        given,
        *(value for value in vars(given).values() if isinstance(value, dict | Namespace)),
    ]
    return any("ckpt_path" in section for section in sections if section is not None)


def _offers(data_class: object, name: str) -> bool:
    return data_class is not None and (name in _FROM_ANY_DATA or hasattr(data_class, name))
