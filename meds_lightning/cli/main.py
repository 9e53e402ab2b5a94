"""The `meds-lightning` command. Each subcommand imports only what it needs."""

import argparse
import signal
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from traceback import walk_tb
from typing import Any

import meds_lightning
from meds_lightning.cli.hints import hint_for
from meds_lightning.errors import LIBRARIES, Refusal, printable
from meds_lightning.settings.config import explain, read_configs

_MISTAKES = (Refusal, FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_COMMANDS = {
    "fit": ("training", "Train a model."),
    "validate": ("training", "Score a model on the tuning split."),
    "test": ("training", "Score a model on the test split."),
    "predict": ("training", "Run a model over the predict split."),
    "generate": ("generate", "Simulate patients' futures with a model, and predict from them."),
    "evaluate": ("evaluate", "Score predictions, with intervals from resampling subjects."),
    "embed": ("embed", "Write a model's embedding of each label, or of each window."),
    "prepare": ("prepare", "Build the cache. Takes the --data arguments or the YAML of fit."),
    "inspect": ("inspect", "Describe the data before training. Takes the same as prepare."),
    "cache": ("cache", "List or remove what a cache folder holds."),
    "reshard": ("reshard", "Write a MEDS dataset from files that spread a subject's rows."),
    "pool": ("pool", "Write one MEDS dataset from those of several sites."),
    "synthesize": ("synthesize", "Write a small synthetic hospital cohort, with labels."),
}
_WITH_TRAINER = ("training", "generate", "embed")


def main() -> None:
    args = sys.argv[1:]
    command = next((word for word in args if word in _COMMANDS), None)
    if command is None or args[0] not in (command, "-c", "--config"):
        parser = argparse.ArgumentParser("meds-lightning", description="Train on MEDS data.")
        parser.add_argument("--version", action="version", version=meds_lightning.__version__)
        commands = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, (_, description) in _COMMANDS.items():
            commands.add_parser(name, help=description)
        parser.parse_args(args[:1])
        return
    # As under `python -m`, so that YAML can name a user's classes.
    sys.path.append(str(Path.cwd()))
    args.remove(command)
    try:
        read_configs(args)  # Lightning would read them later, less strictly and with no file name.
        module = import_module(f"meds_lightning.cli.{_COMMANDS[command][0]}")
        # Only now, since importing Lightning sets a format of its own.
        warnings.formatwarning = _format_warning
        module.run(command, args)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        bug = _users_bug(error)
        if bug is not None:
            raise bug from bug.__cause__  # Without the parser's errors around it.
        mistake = _users_mistake(error)
        if mistake is None:
            raise
        hint = hint_for(mistake, args, trains=_COMMANDS[command][0] in _WITH_TRAINER)
        if hint:
            mistake = f"{mistake.rstrip('.')}. {hint}"
        sys.exit(printable(f"Error: {mistake}"))


def _format_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> str:
    """Without a place in the code, since the command has no line of the user's."""
    return f"{category.__name__}: {message}\n"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that jsonargparse wrapped in it."""
    while error is not None:
        yield error
        is_wrapper = _packages(error)[-1:] == ["jsonargparse"]
        error = error.__cause__ or (error.__context__ if is_wrapper else None)


def _packages(error: BaseException) -> list[str]:
    return [module.partition(".")[0] for module in _modules(error)]


def _modules(error: BaseException) -> list[str]:
    """Those that the error passed through, from where it was caught to where it was raised."""
    return [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]


def _users_bug(error: BaseException) -> BaseException | None:
    """An error that passed through the user's own code, which only its traceback can explain."""
    for cause in _causes(error):
        if isinstance(cause, Refusal) or _is_of_trainer_settings(cause):
            break
        if set(_packages(cause)) - LIBRARIES:
            return cause
    return None


def _users_mistake(error: BaseException) -> str | None:
    """The message of an error that a user can put right. A bug keeps its traceback."""
    for cause in _causes(error):
        if isinstance(cause, _MISTAKES) or _is_of_trainer_settings(cause):
            return str(cause)
    is_wrapped = str(error).startswith("Does not validate against")  # Older ones keep no cause.
    return explain(error) if is_wrapped or isinstance(error, argparse.ArgumentError) else None


def _is_of_trainer_settings(error: BaseException) -> bool:
    """Told by names, so as not to import Lightning."""
    is_hardware = any(module.endswith(".accelerator_connector") for module in _modules(error)[-1:])
    return is_hardware or type(error).__name__ == "MisconfigurationException"
