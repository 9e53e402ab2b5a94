"""A pretrained language model with a head for labels."""

from typing import Any

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.causal_lm import CausalLM, warn_of_unread_values
from meds_lightning.models.supervised import SupervisedModel
from meds_lightning.trainer.optimizers import ScheduledAdamW


class CausalLMClassifier(SupervisedModel):
    """Predicts each label from a `CausalLM`'s state at the last token that the label may see.

    `PretrainedWeights(modules={"backbone": ""})` starts it from that model's checkpoint. It takes
    the same batches, and logs what `MEDSClassifier` logs. Labels may share windows.

    Args:
        vocab_size: The number of token ids: `data.vocab_size`.
        num_classes: `data.num_classes`, or your own for integer labels. None means regression.
        class_counts: `data.class_counts`. The model then starts from the classes' base rates.
        task_info: `data.task_info`, if the data has `tasks`. The model then has outputs for each
            task, and needs no `num_classes`.
        architecture: The `model_type` of transformers that the `CausalLM` was trained with.
        config: The sizes and other settings that it was trained with.
        attn_implementation: How attention is computed, as for `CausalLM`.
        learning_rate: AdamW's highest rate. It warms up and decays as `CausalLM`'s does by default.
        weight_decay: For AdamW, on all weights but norms and biases.
    """

    def __init__(
        self,
        vocab_size: int,
        num_classes: int | None = 2,
        class_counts: list[int] | None = None,
        task_info: dict[str, Any] | None = None,
        architecture: str = "llama",
        config: dict[str, Any] | None = None,
        attn_implementation: str | None = None,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.1,
    ) -> None:
        super().__init__(num_classes, task_info)
        self.save_hyperparameters()
        self._adamw = ScheduledAdamW(learning_rate, weight_decay)
        self.backbone = CausalLM(vocab_size, architecture, config, attn_implementation)
        # Its head for tokens gets no gradient, and DDP would wait for one.
        language = self.backbone.model.requires_grad_(False)
        language.base_model.requires_grad_(True)
        self.head = nn.Linear(language.get_output_embeddings().in_features, self.n_outputs)
        self.start_from(self.head, class_counts)

    def forward(self, batch: MEDSBatch) -> Tensor:
        """[labels, outputs], as `MEDSClassifier` gives them."""
        return self.head(batch.at_labels(self.backbone(batch)))

    def hidden_states(self, batch: MEDSBatch) -> Tensor:
        """[B, L, hidden_size], for `Embeddings`."""
        return self.backbone(batch)

    def on_fit_start(self) -> None:
        warn_of_unread_values(self)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self._adamw.configure(self)
