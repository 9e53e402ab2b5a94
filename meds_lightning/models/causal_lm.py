"""A Hugging Face causal language model over codes."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from meds_lightning.errors import SettingWarning, warn_user
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.events.datamodule import MEDSDataModule
from meds_lightning.models import hugging_face
from meds_lightning.models.attention import Attend
from meds_lightning.models.next_token import NextTokenModel
from meds_lightning.models.reference import at_cells, true_cells
from meds_lightning.settings import arguments
from meds_lightning.trainer.optimizers import ScheduledAdamW


class CausalLM(NextTokenModel):
    """A Hugging Face causal model, built from a config and kept as `model`. Needs the `hf` extra.

    It takes `SM` and `packed` batches, and reads codes alone: make tokens of values and times.
    It logs `loss` and `accuracy`, over the tokens of `target_mask()`, under `val/` and `test/`.

    Args:
        vocab_size: The number of token ids: `data.vocab_size`.
        architecture: A `model_type` of transformers. Only llama, gpt2, gpt_neox, mistral, qwen2
            and qwen3 take packed or left-padded batches.
        config: Arguments of that architecture's config. By default it has a `hidden_size` of 64,
            2 layers and 2 heads.
        attn_implementation: One of transformers, such as "eager", "sdpa" or "flash_attention_2".
            By default ours, which attends within each window and spends nothing on the rest of
            its row.
        learning_rate: AdamW's rate rises to this in a line, then falls along half a cosine.
        weight_decay: For AdamW, on all weights but norms and biases.
        warmup_steps: The steps over which the rate rises. By default 5% of all, and at most 2,000.
        total_steps: The step at which the rate's decay ends. By default the Trainer's last.
        final_rate_ratio: The rate from then on, as a share of the peak. 1 means no decay.
    """

    def __init__(
        self,
        vocab_size: int,
        architecture: str = "llama",
        config: dict[str, Any] | None = None,
        attn_implementation: str | None = None,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.1,
        warmup_steps: int | None = None,
        total_steps: int | None = None,
        final_rate_ratio: float = 0.1,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self._adamw = ScheduledAdamW(
            learning_rate, weight_decay, warmup_steps, total_steps, final_rate_ratio
        )
        self.model = hugging_face.build(vocab_size, architecture, config or {}, attn_implementation)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned rank only unpickles the model, and transformers' registry is per process."""
        hugging_face.register_attention()
        super().__setstate__(state)

    def forward(self, batch: MEDSBatch, attend: Attend | None = None) -> Tensor:
        """[B, L, hidden_size]: the last hidden states, for a head of your own."""
        return hugging_face.run(self.model.base_model, batch, attend)

    def logits(self, batch: MEDSBatch, at: Tensor) -> Tensor:
        cells = true_cells(at)
        head = self._plain_head()
        if head is None:
            return at_cells(hugging_face.run(self.model, batch), cells)
        return head(at_cells(self(batch), cells))

    def on_fit_start(self) -> None:
        warn_of_unread_values(self)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self._adamw.configure(self)

    def save_pretrained(self, directory: str | Path) -> None:
        """Write what `AutoModelForCausalLM.from_pretrained` reads.

        It does not say which code each id stands for. Keep `data.save_fit(...)` beside it.
        """
        self.model.save_pretrained(arguments.path("directory", directory))

    def _plain_head(self) -> nn.Module | None:
        """Other architectures may scale or cap their logits."""
        is_plain = self.model.config.model_type in hugging_face.PACKABLE
        return self.model.get_output_embeddings() if is_plain else None


def warn_of_unread_values(model: LightningModule) -> None:
    """For a model that starts to train. A subclass with a `forward` of its own may read them."""
    data = getattr(model.trainer, "datamodule", None)
    is_ours = type(model).forward.__module__.startswith("meds_lightning.")
    if not (is_ours and isinstance(data, MEDSDataModule)):
        return
    are_served = data.front_end.serving.layout.include_numeric_value
    if are_served and data.front_end.prepared.events.fit.timed_values.any():
        warn_user(
            f"{type(model).__name__} reads codes alone, so it ignores every numeric value of this "
            "data. Make tokens of them with QuantileBins or, if you mean to leave them out, pass "
            "include_numeric_value=False.",
            SettingWarning,
        )
