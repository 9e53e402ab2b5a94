"""The base of the LightningModules that only run another model."""

from typing import Any

from lightning.pytorch import LightningModule

from meds_lightning.trainer.stamps import ModelHolder


class HoldingModule(LightningModule, ModelHolder):
    """It is judged by its `model`, and loads that model's checkpoints."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Have `ckpt_path` take a checkpoint of the model, and not one of this wrapper."""
        if isinstance(self.model, LightningModule):
            self.model.on_load_checkpoint(checkpoint)
        checkpoint.pop("callbacks", None)  # Or Lightning asks for those of training.
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {f"model.{name}": each for name, each in weights.items()}
