"""The LightningCLI behind `fit`, `validate`, `test` and `predict`."""

import sys
import warnings
from contextlib import suppress
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import ArgsType, LightningArgumentParser

from meds_lightning.errors import Refusal, SettingError, SettingWarning
from meds_lightning.settings.config import gives_data, named_classes
from meds_lightning.trainer.links import LinkingCLI
from meds_lightning.trainer.predictions.writer import MEDSPredictionWriter


class MEDSCLI(LinkingCLI):
    """A LightningCLI that sizes the model from the data.

    A model that takes `vocab_size`, `num_classes` or `class_counts` gets it from the DataModule.
    The same goes for `task_info`, `field_info`, `n_patches`, `state_dim` and `action_sizes`, if the
    DataModule has them. The arguments are those of LightningCLI.

    The seed is 0 unless given: Lightning's default is a new one each run, which cannot resume.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {
            "seed_everything_default": 0,
            "save_config_kwargs": {"overwrite": True},  # A requeued job writes to its old folder.
        }
        words = sys.argv[1:] if kwargs.get("args") is None else kwargs["args"]
        self._needs_default_data = isinstance(words, list) and _has_nameless_data(words)
        self._names_ckpt_path = _names_ckpt_path(words)
        super().__init__(*args, **(defaults | kwargs))

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._needs_default_data and self.datamodule_class is None:
            parser.set_defaults({"data": {"class_path": "meds_lightning.MEDSDataModule"}})
        super().add_arguments_to_parser(parser)

    def before_validate(self) -> None:
        self._require_checkpoint()

    def before_test(self) -> None:
        self._require_checkpoint()

    def before_predict(self) -> None:
        self._require_checkpoint()
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        settings = self.config_init["predict"]
        if not any(isinstance(callback, MEDSPredictionWriter) for callback in callbacks):
            warnings.warn(
                "No MEDSPredictionWriter will keep these predictions. To have them in a file, add "
                "--trainer.callbacks+=MEDSPredictionWriter --trainer.callbacks.output_path=FILE",
                SettingWarning,
                stacklevel=2,
            )
        elif settings["return_predictions"] is None:
            settings["return_predictions"] = False  # Or Lightning would hold them all in memory.

    def _require_checkpoint(self) -> None:
        """A config's `ckpt_path: null` does not count as leave to go on: `fit` saves one."""
        has_weights = any(True for _ in self.model.parameters())
        if has_weights and not (self._section.get("ckpt_path") or self._names_ckpt_path):
            raise SettingError(
                f"`{self.subcommand}` has no checkpoint, so it would run an untrained model. Add "
                "--ckpt_path FILE or, if the model loads its weights itself, --ckpt_path null."
            )


def _has_nameless_data(words: list[str]) -> bool:
    with suppress(Refusal):  # The parser will say what is wrong, or knows a form that we do not.
        return gives_data(words) and not named_classes(words)
    return False


def _names_ckpt_path(args: ArgsType) -> bool:
    """Whether the arguments themselves, and not a file that they name, have a `ckpt_path`."""
    if isinstance(args, list):
        return any(word.partition("=")[0] == "--ckpt_path" for word in args)
    given = Namespace(args) if isinstance(args, dict) else args
    if given is None:
        return False
    sections = [value for value in vars(given).values() if isinstance(value, dict | Namespace)]
    return any("ckpt_path" in section for section in (given, *sections))
