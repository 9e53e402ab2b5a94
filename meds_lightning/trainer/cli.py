"""The LightningCLI behind `fit`, `validate`, `test` and `predict`."""

import glob
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from jsonargparse import Namespace
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.cli import ArgsType, LightningArgumentParser

from meds_lightning.errors import Refusal, SettingError, SettingWarning, printable, warn_user
from meds_lightning.settings.config import gives_data, named_classes
from meds_lightning.trainer.checkpoints import read_checkpoint
from meds_lightning.trainer.datamodule import DataModule
from meds_lightning.trainer.links import LinkingCLI
from meds_lightning.trainer.predictions.writer import MEDSPredictionWriter

T = TypeVar("T")

_OUTPUTS = {"predict": "predictions.parquet", "embed": "embeddings.parquet"}
_AUTO = "auto"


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
        self._chooses_output = False
        self._names_ckpt_path = _names_ckpt_path(words)
        super().__init__(*args, **(defaults | kwargs))

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._needs_default_data and self.datamodule_class is None:
            parser.set_defaults({"data": {"class_path": "meds_lightning.MEDSDataModule"}})
        super().add_arguments_to_parser(parser)

    def before_fit(self) -> None:
        self._check_ckpt_path()

    def before_validate(self) -> None:
        self._require_checkpoint()

    def before_test(self) -> None:
        self._require_checkpoint()

    def before_predict(self) -> None:
        self._require_checkpoint()
        self._choose_writer()
        settings = self.config_init["predict"]
        if self._callbacks(MEDSPredictionWriter) and settings["return_predictions"] is None:
            settings["return_predictions"] = False  # Or Lightning would hold them all in memory.

    def after_fit(self) -> None:
        for saver in self._callbacks(ModelCheckpoint):
            self._tell("Best checkpoint" if saver.monitor else "Checkpoint", saver.best_model_path)
            self._tell("Last checkpoint", saver.last_model_path)
        for logger in self.trainer.loggers:
            self._tell("Logs", logger.log_dir)

    def after_predict(self) -> None:
        for writer in self._callbacks(MEDSPredictionWriter):
            self._tell("Output", writer.output_path)

    def _prepare_subcommand_parser(
        self, klass: type, subcommand: str, **kwargs: Any
    ) -> LightningArgumentParser:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        is_taken = "--output_path" in parser._option_string_actions  # By a user's subclass.
        if subcommand in _OUTPUTS and not is_taken:
            self._chooses_output = True
            parser.add_argument(
                "--output_path",
                type=str | None,
                default=_AUTO,
                help=f"The file to write, or null. auto is {_OUTPUTS[subcommand]}.",
            )
        return parser

    def _choose_writer(self) -> None:
        """Write to `--output_path`, in place of the file of any writer in the config.

        The default file is not beside the logs or the checkpoints, which people pass on.
        """
        if not self._chooses_output:
            return
        command = str(self.subcommand)
        path = self.config_init[command]["output_path"]
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if path == _AUTO:
            writers = MEDSPredictionWriter | BasePredictionWriter
            has_writer = any(isinstance(callback, writers) for callback in callbacks)
            is_ours = isinstance(self.datamodule, DataModule)
            if command == "predict" and (has_writer or not is_ours):
                return
            path = _OUTPUTS[command]
        for writer in self._callbacks(MEDSPredictionWriter):
            callbacks.remove(writer)
        if path:
            callbacks.append(MEDSPredictionWriter(path))

    def _require_checkpoint(self) -> None:
        """A config's `ckpt_path: null` does not count as leave to go on: `fit` saves one."""
        path = self._section.get("ckpt_path")
        has_weights = any(True for _ in self.model.parameters())
        if has_weights and not (path or self._names_ckpt_path):
            raise SettingError(
                f"`{self.subcommand}` has no checkpoint, so it would run an untrained model. Add "
                "--ckpt_path FILE or, if the model loads its weights itself, --ckpt_path null."
            )
        if str(path) == "last" and not self._has_last_checkpoint():
            raise SettingError(f"--ckpt_path last finds no last.ckpt. {self._remedy()}")
        self._check_ckpt_path()
        if path:
            _warn_of_later_run(Path(path))

    def _check_ckpt_path(self) -> None:
        path = self._section.get("ckpt_path")
        if str(path) == "best":
            raise SettingError(f"--ckpt_path best is unknown to a new run. {self._remedy()}")
        if path and Path(path).is_dir():
            read_checkpoint(Path(path))  # It refuses any folder but that of a sharded checkpoint.

    def _has_last_checkpoint(self) -> bool:
        savers = self._callbacks(ModelCheckpoint)
        return any(saver._find_last_checkpoints(self.trainer) for saver in savers)

    def _remedy(self) -> str:
        folders = [saver.dirpath for saver in self._callbacks(ModelCheckpoint) if saver.dirpath]
        saved = [path for folder in folders for path in Path(folder).glob("*.ckpt")]
        newest = max(saved, key=os.path.getmtime, default=None)
        example = f", such as {os.path.relpath(newest)}" if newest else ", which `fit` prints"
        return f"Name the checkpoint's file{example}."

    def _callbacks(self, kind: type[T]) -> list[T]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return [callback for callback in callbacks if isinstance(callback, kind)]

    def _tell(self, what: str, path: str | Path | None) -> None:
        if path and self.trainer.is_global_zero:
            print(printable(f"{what}: {path}"), file=sys.stderr)


def _warn_of_later_run(path: Path) -> None:
    """By default a second run leaves `best.ckpt` alone, and writes `best-v1.ckpt`."""
    versions = path.parent.glob(f"{glob.escape(path.stem)}-v[0-9]*{path.suffix}")
    newest = max(versions, key=os.path.getmtime, default=None)
    if newest and path.exists() and newest.stat().st_mtime > path.stat().st_mtime:
        warn_user(
            f"{path} is older than {newest}, which a later run may have saved. Name that one, or "
            "give ModelCheckpoint `enable_version_counter: false`, to have one file.",
            SettingWarning,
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
