"""A pooled network that predicts a label of any kind."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.embedding import MeasurementEmbedding, sample_of_each
from meds_lightning.models.reference import at_cells, true_cells
from meds_lightning.models.supervised import SupervisedModel


class MEDSClassifier(SupervisedModel):
    """Embeds each measurement, pools them, and predicts every task. It takes any batch mode.

    Under `val/` and `test/` it logs `loss`, with `auroc` and `accuracy` for classes, `mae` and `r2`
    for numbers, and `concordance` for survival.

    Args:
        vocab_size: The number of token ids: `data.vocab_size`.
        num_classes: `data.num_classes`, or your own for integer labels. None means regression.
        class_counts: `data.class_counts`. The model then starts from the classes' base rates.
        width: The size of the embeddings.
        dropout: The share of the pooled vector that training zeroes.
        learning_rate: For AdamW.
        weight_decay: For AdamW.
        task_info: `data.task_info`, if the data has `tasks`. The model then has outputs for each
            task, and needs no `num_classes`.
    """

    def __init__(
        self,
        vocab_size: int,
        num_classes: int | None = 2,
        class_counts: list[int] | None = None,
        width: int = 64,
        dropout: float = 0.2,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.05,
        task_info: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(num_classes, task_info)
        self.save_hyperparameters()
        self.vocab_size = vocab_size
        self.embed = MeasurementEmbedding(vocab_size, width)
        output = nn.Linear(width, self.n_outputs)
        self.head = nn.Sequential(
            nn.LayerNorm(3 * width),
            nn.Dropout(dropout),
            nn.Linear(3 * width, width),
            nn.GELU(),
            output,
        )
        self.start_from(output, class_counts)

    def forward(self, batch: MEDSBatch) -> Tensor:
        """[samples, classes] logits, or [samples, 1] estimates, for each task in turn."""
        if batch.label_window is not None:
            raise SettingError(
                "MEDSClassifier pools a whole window, and under seq_sampling_strategy='shared' "
                "that holds the future of its earlier labels. Use CausalClassifier, or 'to_end'."
            )
        cells = true_cells(batch.mask)
        n_axes = batch.mask.ndim
        n = len(batch.subject_id)
        sample = sample_of_each(batch, len(cells))
        days = _days_before_end(batch, sample)
        code = at_cells(batch.code, cells, n_axes)
        value = batch.numeric_value
        if value is not None:
            value = at_cells(value, cells, n_axes)
        timed = functional.gelu(self.embed(code, value, days))
        # First within each code, so that a lab drawn once counts as much as an hourly vital sign.
        pairs, pair = (sample * self.vocab_size + code).unique(return_inverse=True)
        pooled = []
        for weights in (torch.ones_like(days), (days + 0.05) ** -2):  # All alike, then the latest.
            by_code = _mean(timed, weights, pair, len(pairs))
            pooled.append(_mean(by_code, torch.ones_like(pairs), pairs // self.vocab_size, n))
        return self.head(torch.cat([*pooled, self.embed.statics(batch)], dim=1))


def _days_before_end(batch: MEDSBatch, sample: Tensor) -> Tensor:
    """For each real measurement, the days from it to the last one of its window."""
    if batch.time_delta_days is None:
        return torch.zeros_like(sample, dtype=torch.float32)
    deltas = batch.time_delta_days.float()
    real = batch.mask
    if batch.cu_seqlens is not None:  # A row for each window, so that none adds to another.
        real = (
            torch.arange(batch.max_seqlen or 0, device=real.device)
            < batch.cu_seqlens.diff()[:, None]
        )
        deltas = deltas.new_zeros(real.shape).masked_scatter(real, deltas[batch.mask])
    # Summed from the end of each row, so that a birth decades ago costs recent gaps no precision.
    later = functional.pad(deltas[:, 1:], (0, 1)).flip(1).cumsum(1).flip(1)
    return (later[..., None].expand_as(real) if batch.mode == "SEM" else later)[real]


def _mean(vectors: Tensor, weights: Tensor, group: Tensor, n_groups: int) -> Tensor:
    """Each group's weighted mean vector, and zeros for a group that has none."""
    shares = weights / weights.new_zeros(n_groups).index_add(0, group, weights)[group]
    total = vectors.new_zeros(n_groups, vectors.shape[1])
    return total.index_add(0, group, vectors * shares[:, None].to(vectors))
