"""`fit`, `validate`, `test` and `predict`."""

import warnings
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from meds_lightning.predictions import MEDSPredictionWriter

_FROM_DATA = ("vocab_size", "num_classes", "class_counts", "n_patches")


class MEDSCLI(LightningCLI):
    """A LightningCLI that passes `vocab_size`, `num_classes` and `class_counts` to the model.

    The seed is 0 unless given: Lightning's default is a new one each run, which cannot resume.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {
            "seed_everything_default": 0,
            "save_config_kwargs": {"overwrite": True},  # A requeued job writes to its old folder.
        }
        super().__init__(*args, **(defaults | kwargs))

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name in _FROM_DATA:
            if self.subclass_mode_model or any(a.dest == f"model.{name}" for a in parser._actions):
                supply = partial(self._supply, name)
                supply.__name__ = name  # type: ignore[attr-defined]
                parser.link_arguments("data", self._target(name), supply, apply_on="instantiate")

    def before_predict(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        settings = self.config_init["predict"]
        if not any(isinstance(callback, MEDSPredictionWriter) for callback in callbacks):
            warnings.warn(
                "No MEDSPredictionWriter will keep these predictions. To have them in a file, add "
                "--trainer.callbacks+=MEDSPredictionWriter --trainer.callbacks.output_path=FILE",
                stacklevel=2,
            )
        elif settings["return_predictions"] is None:
            settings["return_predictions"] = False  # Or Lightning would hold them all in memory.

    def _target(self, name: str) -> str:
        return f"model.init_args.{name}" if self.subclass_mode_model else f"model.{name}"

    def _supply(self, name: str, data: object) -> Any:
        """A checkpoint's model is built as it was trained, and the data then checked against it."""
        if name in self._saved_hyperparameters:
            return self._saved_hyperparameters[name]
        # Not `hasattr`, which would also hide an AttributeError from within the property.
        return (
            getattr(data, name) if name in dir(data) else self._get(self.config, self._target(name))
        )

    @cached_property
    def _saved_hyperparameters(self) -> dict[str, Any]:
        path = self._get(self.config, "ckpt_path")
        if not (path and Path(path).is_file()):
            return {}
        return torch.load(path, "cpu", weights_only=True, mmap=True).get("hyper_parameters", {})


def run(command: str, args: list[str]) -> None:
    MEDSCLI(parser_kwargs={"prog": "meds-lightning"})
