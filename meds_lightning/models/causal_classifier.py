"""A small causal transformer that predicts at each label of a window."""

from typing import Any

from torch import Tensor, nn

from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.embedding import MeasurementEmbedding
from meds_lightning.models.supervised import SupervisedModel
from meds_lightning.models.transformer import Blocks


class CausalClassifier(SupervisedModel):
    """Predicts each label from the tokens up to it, so labels may share windows.

    It takes `SM` and `packed` batches, and logs what `MEDSClassifier` logs. Its `embed` and
    `blocks` are those of `NextCodeModel`, so `PretrainedWeights` can copy both.

    Args:
        vocab_size: The number of token ids: `data.vocab_size`.
        num_classes: `data.num_classes`, or your own for integer labels. None means regression.
        class_counts: `data.class_counts`. The model then starts from the classes' base rates.
        task_info: `data.task_info`, if the data has `tasks`. The model then has outputs for each
            task, and needs no `num_classes`.
        width: The size of the hidden vectors. A multiple of twice `n_heads`.
        n_layers: The number of transformer blocks.
        n_heads: The number of attention heads in each.
        learning_rate: For AdamW.
    """

    def __init__(
        self,
        vocab_size: int,
        num_classes: int | None = 2,
        class_counts: list[int] | None = None,
        task_info: dict[str, Any] | None = None,
        width: int = 64,
        n_layers: int = 2,
        n_heads: int = 2,
        learning_rate: float = 1e-3,
    ) -> None:
        super().__init__(num_classes, task_info)
        self.save_hyperparameters()
        self.embed = MeasurementEmbedding(vocab_size, width)
        self.blocks = Blocks(width, n_layers, n_heads)
        output = nn.Linear(width, self.n_outputs)
        self.head = nn.Sequential(nn.LayerNorm(width), output)
        self.start_from(output, class_counts)

    def hidden_states(self, batch: MEDSBatch) -> Tensor:
        """[B, L, width], with the statics, for `Embeddings`."""
        return self.blocks(self.embed, batch) + self.embed.statics(batch)[batch.token_windows()]

    def forward(self, batch: MEDSBatch) -> Tensor:
        """[labels, outputs], as `MEDSClassifier` gives them."""
        statics = self.embed.statics(batch)
        if batch.label_window is not None:
            statics = statics[batch.label_window]
        return self.head(batch.at_labels(self.blocks(self.embed, batch)) + statics)
