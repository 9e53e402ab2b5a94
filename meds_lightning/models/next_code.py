"""A small causal transformer that predicts the next code."""

from torch import Tensor, nn

from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.attention import Attend
from meds_lightning.models.embedding import MeasurementEmbedding
from meds_lightning.models.next_token import NextTokenModel
from meds_lightning.models.reference import at_cells, true_cells
from meds_lightning.models.transformer import Blocks


class NextCodeModel(NextTokenModel):
    """Predicts each code from those before it in its window. It takes `SM` and `packed` batches.

    It logs `loss` and `accuracy`, over the tokens of `target_mask()`, under `val/` and `test/`.

    Args:
        vocab_size: The number of token ids: `data.vocab_size`.
        width: The size of the hidden vectors. A multiple of twice `n_heads`.
        n_layers: The number of transformer blocks.
        n_heads: The number of attention heads in each.
        learning_rate: For AdamW.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int = 64,
        n_layers: int = 2,
        n_heads: int = 2,
        learning_rate: float = 3e-3,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embed = MeasurementEmbedding(vocab_size, width)
        self.blocks = Blocks(width, n_layers, n_heads)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, batch: MEDSBatch, attend: Attend | None = None) -> Tensor:
        """[B, L, width] hidden vectors, which `head` turns into logits."""
        return self.blocks(self.embed, batch, attend)

    def logits(self, batch: MEDSBatch, at: Tensor) -> Tensor:
        cells = true_cells(at)
        return self.head(at_cells(self(batch), cells))

    def _plain_head(self) -> nn.Module:
        return self.head
