"""`meds-lightning generate`: `Futures` from the YAML of `fit`, with a `futures` section."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from meds_lightning.cli.holding import NOT_ARGUMENTS, HoldingCLI
from meds_lightning.cli.training import start
from meds_lightning.generation import Futures


class GenerateCLI(HoldingCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"generate": NOT_ARGUMENTS}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_class_arguments(Futures, "futures", skip={"model"}, instantiate=False)

    def generate(self, model: LightningModule, **arguments: Any) -> None:
        self.predict_with(Futures(model, **self.config_init["generate.futures"]), arguments)


def run(command: str, args: list[str]) -> None:
    start(GenerateCLI, generate={"description": "Simulate futures, and predict from them."})
