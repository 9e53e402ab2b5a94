"""`meds-lightning prepare`, and how any command without a model gets its data."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace

from meds_lightning.events.front_end import EventFrontEnd
from meds_lightning.loading.front_end import FrontEnd
from meds_lightning.settings.config import named_classes, parse_data

_MODULE = "MEDSDataModule"
_NAMES = {_MODULE, f"meds_lightning.{_MODULE}"}


def front_end_of(parser: ArgumentParser, args: list[str]) -> tuple[FrontEnd[Any, Any], Namespace]:
    """The front end that `fit` would use with these arguments, and the parsed arguments."""
    wants_help = any(word.startswith("--data.help") for word in args)
    if named_classes(args) <= _NAMES and not wants_help:  # Lightning takes seconds to import.
        return parse_data(args, EventFrontEnd, replace_classes=True, parser=parser)
    import lightning.pytorch.cli  # noqa: F401  Importing it makes our short names known.

    from meds_lightning.trainer.datamodule import DataModule, fetch_source

    data, given = parse_data(args, DataModule, default=_MODULE, parser=parser)
    fetch_source(data)
    return data.front_end, given


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(prog=f"meds-lightning {command}", description="Build the cache.")
    front_end, _ = front_end_of(parser, args)
    print(front_end.report())
