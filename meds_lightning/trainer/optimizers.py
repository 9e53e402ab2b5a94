"""AdamW as language models are trained with it."""

import math
from dataclasses import dataclass

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from meds_lightning.settings.arguments import optional, share, whole

_WARMUP_SHARE, _LONGEST_WARMUP = 0.05, 2000


@dataclass(frozen=True)
class ScheduledAdamW:
    """A rate that rises in a line, then falls along half a cosine. `CausalLM` has the details."""

    learning_rate: float
    weight_decay: float
    warmup_steps: int | None = None
    total_steps: int | None = None
    final_rate_ratio: float = 0.1

    def __post_init__(self) -> None:
        optional(whole, "warmup_steps", self.warmup_steps)
        optional(whole, "total_steps", self.total_steps, 1)
        share("final_rate_ratio", self.final_rate_ratio)

    def configure(self, model: LightningModule) -> OptimizerLRScheduler:
        spared = _norms_and_biases(model)
        decayed = [each for each in model.parameters() if each not in spared]
        undecayed = [each for each in model.parameters() if each in spared]
        groups = []
        for parameters, decay in ((decayed, self.weight_decay), (undecayed, 0.0)):
            if parameters:
                groups.append({"params": parameters, "weight_decay": decay})
        optimizer = AdamW(groups, self.learning_rate, betas=(0.9, 0.95))
        total = self.total_steps or _steps_in_run(model.trainer)
        schedule = LambdaLR(optimizer, lambda step: self._factor(step, total))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _factor(self, step: int, total: float) -> float:
        warmup = self.warmup_steps
        if warmup is None:
            warmup = int(min(total * _WARMUP_SHARE, _LONGEST_WARMUP))
        if step < warmup:
            return (step + 1) / warmup
        progress = min((step - warmup) / max(total - warmup, 1), 1)
        return 1 - (1 - self.final_rate_ratio) * (1 - math.cos(math.pi * progress)) / 2


def _steps_in_run(trainer: Trainer) -> float:
    steps = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else steps


def _norms_and_biases(model: nn.Module) -> set[nn.Parameter]:
    """By name and not by shape, since FSDP and ZeRO have flattened the parameters by now."""
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "Norm" in type(module).__name__ or name.endswith("bias")
    }
