"""Measurements as vectors, and whose they are."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from meds_lightning.events.batch import MEDSBatch


class MeasurementEmbedding(nn.Module):
    """A vector for the code, plus one scaled by the value, plus one for a time span."""

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.code = nn.Embedding(vocab_size, width)
        self.value = nn.Embedding(vocab_size, width)
        self.days = nn.Parameter(torch.randn(width))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, code: Tensor, value: Tensor | None, days: Tensor | None) -> Tensor:
        """[..., width]. An input that is None counts as 0, so DDP finds no unused parameter."""
        zeros = self.days.new_zeros(code.shape)
        value = zeros if value is None else value.asinh().to(zeros)  # Tames outliers.
        days = zeros if days is None else days.log1p().to(zeros)
        return self.code(code) + value[..., None] * self.value(code) + days[..., None] * self.days

    def statics(self, batch: MEDSBatch) -> Tensor:
        """[windows, width]: a mean over the statics in their own fields, and 0 without any."""
        if batch.static_code is None:
            return self.days.new_zeros(len(batch.subject_id), len(self.days))
        vectors = functional.gelu(self(batch.static_code, batch.static_numeric_value, None))
        real = (batch.static_code != batch.PAD_INDEX)[..., None]
        return (vectors * real).sum(1) / real.sum(1).clamp(min=1)


def sample_of_each(batch: MEDSBatch, n_real: int | None = None) -> Tensor:
    """For each real measurement, in reading order, the number of its sample in the batch.

    Given their number, `n_real`, the host does not wait for the device.
    """
    counts = batch.mask.flatten(1).sum(1) if batch.cu_seqlens is None else batch.cu_seqlens.diff()
    return torch.repeat_interleave(counts.long(), output_size=n_real)
