"""The base of the commands that predict with a wrapper around the model of `fit`'s YAML."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from meds_lightning.trainer.checkpoints import read_stamp
from meds_lightning.trainer.cli import MEDSCLI
from meds_lightning.trainer.holder import HoldingModule
from meds_lightning.trainer.stamps import set_stamp
from meds_lightning.trainer.weights import read_weights

NOT_ARGUMENTS = {"model", "dataloaders", "datamodule", "return_predictions"}


class _Trainer(Trainer):
    # A subcommand takes its arguments from the method of its name.
    generate = embed = Trainer.predict


class HoldingCLI(MEDSCLI):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(trainer_class=_Trainer, save_config_callback=None, **kwargs)

    def predict_with(self, holder: HoldingModule, arguments: dict[str, Any]) -> None:
        self._require_checkpoint()
        path = arguments["ckpt_path"]
        if path and Path(path).is_dir():
            # Lightning opens a folder only under the strategy that wrote it.
            set_stamp(holder.model, read_stamp(Path(path)))
            holder.model.load_state_dict(read_weights(Path(arguments.pop("ckpt_path"))))
        self.trainer.predict(holder, return_predictions=False, **arguments)
