"""`meds-lightning generate`: `Futures` from the YAML of `fit`, with a `futures` section."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from meds_lightning.generation import Futures
from meds_lightning.trainer.checkpoints import read_stamp
from meds_lightning.trainer.cli import MEDSCLI
from meds_lightning.trainer.stamps import set_stamp
from meds_lightning.trainer.weights import read_weights


class _Trainer(Trainer):
    generate = Trainer.predict  # A subcommand takes its arguments from the method of its name.


class GenerateCLI(MEDSCLI):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(trainer_class=_Trainer, save_config_callback=None, **kwargs)

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"generate": {"model", "dataloaders", "datamodule", "return_predictions"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_class_arguments(Futures, "futures", skip={"model"}, instantiate=False)

    def generate(self, model: LightningModule, **arguments: Any) -> None:
        futures = Futures(model, **self.config_init["generate.futures"])
        self._require_checkpoint()
        if (path := arguments["ckpt_path"]) and Path(path).is_dir():
            # Lightning opens a folder only under the strategy that wrote it.
            set_stamp(model, read_stamp(Path(path)))
            model.load_state_dict(read_weights(Path(arguments.pop("ckpt_path"))))
        self.trainer.predict(futures, return_predictions=False, **arguments)


def run(command: str, args: list[str]) -> None:
    described = {"description": "Simulate patients' futures, and predict from them."}
    settings = {"prog": "meds-lightning", "exit_on_error": False}
    GenerateCLI(parser_kwargs=settings | {command: described})
