"""The `meds-lightning` command. Each subcommand imports only what it needs."""

import argparse
import sys
import warnings
from importlib import import_module
from pathlib import Path

from meds_lightning.errors import Refusal

_COMMANDS = {
    "fit": ("training", "Train a model."),
    "validate": ("training", "Score a model on the tuning split."),
    "test": ("training", "Score a model on the test split."),
    "predict": ("training", "Run a model over the predict split."),
    "prepare": ("prepare", "Build the cache. Takes the --data arguments or the YAML of fit."),
    "synthesize": ("synthesize", "Write a small synthetic hospital cohort, with labels."),
}


def main() -> None:
    args = sys.argv[1:]
    command = next((word for word in args if word in _COMMANDS), None)
    if command is None or args[0] not in (command, "-c", "--config"):
        parser = argparse.ArgumentParser("meds-lightning", description="Train on MEDS data.")
        commands = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, (_, description) in _COMMANDS.items():
            commands.add_parser(name, help=description)
        parser.parse_args(args[:1])
        return
    sys.path.append(
        str(Path.cwd())
    )  # As under `python -m`, so that YAML can name a user's classes.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    args.remove(command)
    try:
        import_module(f"meds_lightning.cli.{_COMMANDS[command][0]}").run(command, args)
    except Exception as error:
        if (mistake := _users_mistake(error)) is None:
            raise
        sys.exit(f"Error: {mistake}")


def _users_mistake(error: BaseException | None) -> BaseException | None:
    """Ours or a path's, even where jsonargparse has wrapped it in an error of its own."""
    while error is not None and not isinstance(
        error, Refusal | FileNotFoundError | PermissionError
    ):
        error = error.__cause__
    return error
