"""The likely right form of an argument that the parser did not take."""

import difflib
import re
from pathlib import Path
from pkgutil import resolve_name

from jsonargparse import ArgumentParser

from meds_lightning.settings.config import data_keys, named_classes

_UNRECOGNIZED = re.compile(r"unrecognized arguments: (--[\w.-]+|.+?(?= --|$))", re.IGNORECASE)
_EVENTS = "meds_lightning.events.front_end:EventFrontEnd"  # It needs no Lightning.
_FILES = {".yaml": "--config", ".yml": "--config", ".ckpt": "--ckpt_path"}


def hint_for(message: str, args: list[str], trains: bool) -> str:
    """A sentence to follow the parser's message, or nothing. `trains` commands have a Trainer."""
    unrecognized = _UNRECOGNIZED.search(message)
    if unrecognized:
        word = unrecognized[1]
        form = _option_like(word, trains) if word.startswith("--") else _with_option(word)
        return f"Did you mean {form}?" if form else "--help lists the options."
    if re.match('Parser key "data"', message):
        return _hint_for_data(message, args)
    if re.match('Parser key "model"', message):
        return "--model.help CLASS lists a model's arguments."
    return ""


def _with_option(word: str) -> str | None:
    """A path, behind the option that it is probably meant for."""
    path = Path(word).expanduser()
    if path.suffix in _FILES:
        return f"{_FILES[path.suffix]} {word}"
    return f"--data.data_dir {word}" if path.exists() else None


def _option_like(word: str, trains: bool) -> str | None:
    """The option with this name or a close one, in whichever section."""
    options = {name: f"--data.{name}" for name in _parameters(_EVENTS)}
    if trains:
        options |= {name: f"--trainer.{name}" for name in _parameters("lightning.pytorch:Trainer")}
        options["ckpt_path"] = "--ckpt_path"
    name = word.removeprefix("--").rpartition(".")[2]
    close = difflib.get_close_matches(name, options, n=1, cutoff=0.75)
    return options[close[0]] if close else None


def _hint_for_data(message: str, args: list[str]) -> str:
    if any(not name.endswith("MEDSDataModule") for name in named_classes(args)):
        return "--data.help CLASS lists the data's arguments."
    known = _parameters(_EVENTS)
    for name in data_keys(args):
        close = difflib.get_close_matches(name, known, n=1)
        if close and name not in known and name in message:
            return f"Did you mean {close[0]}?"
    return ""


def _parameters(name: str) -> list[str]:
    """With those that the class passes on to its base."""
    return ArgumentParser().add_class_arguments(resolve_name(name), fail_untyped=False)
