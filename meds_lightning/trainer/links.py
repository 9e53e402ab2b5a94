"""The LightningCLI that sizes a model from its data.

Lightning saves even an idle link as a hyperparameter, and passes it on when loading. So the
arguments are parsed twice: first to learn the classes, then with only the links that those need.
"""

import inspect
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from meds_lightning.errors import SettingWarning, warn_user
from meds_lightning.trainer.checkpoints import read_checkpoint
from meds_lightning.trainer.datamodule import fetch_source

_FROM_ANY_DATA = ("vocab_size", "num_classes", "class_counts")
# Only from a class that has them: for other data, a model's `state_dim` is the user's to set.
_FROM_SOME_DATA = ("n_patches", "state_dim", "action_sizes", "task_info", "field_info")


class LinkingCLI(LightningCLI):
    """Passes each of the data's sizes to the model's argument of that name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._linked = [*_FROM_ANY_DATA, *_FROM_SOME_DATA]
        self._saved_hyperparameters: dict[str, Any] = {}
        """Those of the model in `ckpt_path`."""
        self._given: dict[str, Any] = {}
        """The values that the user gave to arguments that we link."""
        self._kept: list[str] = []
        """The names among those whose value the model got."""
        super().__init__(*args, **kwargs)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        options = {action.dest for action in parser._actions}
        for name in self._linked:
            model_may_take = self.subclass_mode_model or self._option(name) in options
            data_may_offer = self.subclass_mode_data or _offers(self.datamodule_class, name)
            if model_may_take and data_may_offer:
                supply = partial(self._supply, name)
                supply.__name__ = name  # type: ignore[attr-defined]
                parser.link_arguments("data", self._option(name), supply, apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        path = self._section.get("ckpt_path")
        if path and Path(path).is_file():
            self._saved_hyperparameters = read_checkpoint(Path(path)).get("hyper_parameters", {})
        self._linked = list(filter(self._is_needed, self._linked))
        self._given = self._given_values(args)
        self._remake_parser()
        super().parse_arguments(self.parser, args)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self._kept:  # A saved config leaves out whatever is linked, and must have these.
            self._linked = [name for name in self._linked if name not in self._kept]
            self._remake_parser()
        return super().instantiate_trainer(**kwargs)

    @property
    def _section(self) -> Namespace:
        """The parsed arguments of the subcommand or, without one, all of them."""
        command = self.config.get("subcommand")
        return self.config[command] if command else self.config

    def _option(self, name: str) -> str:
        """The parser's name for an argument of the model."""
        return f"model.init_args.{name}" if self.subclass_mode_model else f"model.{name}"

    def _is_needed(self, name: str) -> bool:
        """Whether the data's class offers this size, and the model's may take it."""
        section = self._section
        named = section.get("data.class_path") if section.get("data") else None
        data_class = resolve_name(named) if named else self.datamodule_class
        model_may_take = self._option(name) in section or not self.subclass_mode_model
        return _offers(data_class, name) and model_may_take

    def _remake_parser(self) -> None:
        has_commands = bool(self.config.get("subcommand"))
        self.setup_parser(has_commands, *self._setup_parser_kwargs(self.parser_kwargs))

    def _given_values(self, args: ArgsType) -> dict[str, Any]:
        """The linked arguments that the user wrote, or that differ from the model's default."""
        named = self._section.get("model.class_path") if self.subclass_mode_model else None
        model_class = resolve_name(named) if named else self._model_class
        parameters = inspect.signature(model_class).parameters
        written = self._parse_without_defaults(args)
        given = {}
        for name in self._linked:
            value = self._section.get(self._option(name))
            is_written = self._option(name) in written
            is_changed = name in parameters and value != parameters[name].default
            if value is not None and (is_written or is_changed):
                given[name] = value
        return given

    def _parse_without_defaults(self, args: ArgsType) -> Namespace:
        """Only this tells `num_classes: 2` from a default of 2."""
        command = self.config.get("subcommand")
        self.parser.exit_on_error = self._parser(command).exit_on_error = False
        parse: Any = self.parser.parse_args
        if isinstance(args, dict | Namespace):
            parse = self.parser.parse_object
        with suppress(ArgumentError):  # It fails if the defaults hold something that is required.
            written = parse(args, defaults=False)
            return written[command] if command else written
        return Namespace()

    def _supply(self, name: str, data: object) -> Any:
        """The value that the model gets for a linked argument."""
        value = self._look_up(name, data)
        if name in self._given:
            value = self._settle(name, value, self._given[name])
        # The model saves this as its hyperparameters, and Lightning 2.5.0 leaves links out of it.
        saved = getattr(self, "config_dump", {}).setdefault("model", {})
        if self.subclass_mode_model:
            saved = saved.setdefault("init_args", {})
        saved[name] = value
        return value

    def _look_up(self, name: str, data: object) -> Any:
        """A checkpoint comes first: its model is built as it was, and the data checked later."""
        if name in self._saved_hyperparameters:
            return self._saved_hyperparameters[name]
        if name in dir(data):  # `hasattr` would hide an AttributeError from within the property.
            fetch_source(data)
            return getattr(data, name)
        return self._section.get(self._option(name))

    def _settle(self, name: str, found: Any, given: Any) -> Any:
        """The user's value counts only where nothing else was found."""
        if found in (None, {}) or found == given:
            self._kept.append(name)
            return given
        warn_user(
            f"The model gets {name}={found!r} from the data or the checkpoint, and not the "
            f"{given!r} that you gave. Leave it out.",
            SettingWarning,
        )
        return found


def _offers(data_class: object, name: str) -> bool:
    return data_class is not None and (name in _FROM_ANY_DATA or hasattr(data_class, name))
