"""`meds-lightning embed`: `Embeddings` from the YAML of `fit`, into a parquet file."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from meds_lightning.cli.holding import NOT_ARGUMENTS, HoldingCLI
from meds_lightning.cli.training import start
from meds_lightning.models import Embeddings


class EmbedCLI(HoldingCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"embed": NOT_ARGUMENTS}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_class_arguments(Embeddings, "embeddings", skip={"model"}, instantiate=False)

    def embed(self, model: LightningModule, **arguments: Any) -> None:
        self._choose_writer()
        self.predict_with(Embeddings(model, **self.config_init["embed.embeddings"]), arguments)
        self.after_predict()


def run(command: str, args: list[str]) -> None:
    start(EmbedCLI, embed={"description": "Write a model's embedding of each label or window."})
