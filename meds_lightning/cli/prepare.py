"""`meds-lightning prepare`, and how any command without a model gets its data."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace

import meds_lightning
from meds_lightning.config import parse_data
from meds_lightning.loading.provider import Provider

_MODULE = "MEDSDataModule"
_NAMES = (_MODULE, f"meds_lightning.{_MODULE}", f"meds_lightning.datamodule.{_MODULE}")


def _without_lightning(class_path: str) -> str:
    if class_path in _NAMES:
        return "meds_lightning.data.MEDSData"
    meds_lightning._register()
    return class_path


def data_of(parser: ArgumentParser, args: list[str]) -> tuple[Provider[Any, Any], Namespace]:
    """The data that `fit` would use with these arguments, and the values of the parser's own."""
    base: Any = Provider
    return parse_data(args, base, default=_MODULE, rename=_without_lightning, parser=parser)


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(prog=f"meds-lightning {command}", description="Build the cache.")
    data, _ = data_of(parser, args)
    print(data._report())
