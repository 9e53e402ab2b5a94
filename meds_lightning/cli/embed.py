"""`meds-lightning embed`: `Embeddings` from the YAML of `fit`, into a parquet file."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from meds_lightning.cli.holding import NOT_ARGUMENTS, HoldingCLI
from meds_lightning.errors import SettingError
from meds_lightning.models import Embeddings
from meds_lightning.trainer.predictions.writer import MEDSPredictionWriter


class EmbedCLI(HoldingCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"embed": NOT_ARGUMENTS}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_class_arguments(Embeddings, "embeddings", skip={"model"}, instantiate=False)
        parser.add_argument("--output_path", type=str | None, help="The .parquet file to write.")

    def embed(self, model: LightningModule, **arguments: Any) -> None:
        settings = self.config_init["embed"]
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if settings["output_path"]:
            callbacks.append(MEDSPredictionWriter(settings["output_path"]))
        if not any(isinstance(callback, MEDSPredictionWriter) for callback in callbacks):
            raise SettingError("`embed` has nowhere to write. Add --output_path FILE.parquet.")
        self.predict_with(Embeddings(model, **settings["embeddings"]), arguments)


def run(command: str, args: list[str]) -> None:
    EmbedCLI.run_as(command, "Write a model's embedding of each label, or of each window.")
