"""The causal transformer of the small reference models."""

import torch
from torch import Tensor, nn

from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.attention import Attend, Windows
from meds_lightning.settings.arguments import whole


class _Layer(nn.Module):
    def __init__(self, width: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, attend: Attend) -> Tensor:
        query, key, value = self.project(hidden).unflatten(-1, (3, self.n_heads, -1)).unbind(2)
        hidden = hidden + self.mix(attend(query, key, value).flatten(2))
        return hidden + self.feed(hidden)


class Blocks(nn.ModuleList):
    """[B, L, width] for a batch's embedded tokens. Each sees those before it in its window."""

    def __init__(self, width: int, n_layers: int, n_heads: int) -> None:
        super().__init__()
        if width % (2 * whole("n_heads", n_heads, 1)):
            raise SettingError(f"width={width} is not valid: use a multiple of {2 * n_heads}.")
        self.extend(_Layer(width, n_heads) for _ in range(n_layers))

    def forward(self, embed: nn.Module, batch: MEDSBatch, attend: Attend | None = None) -> Tensor:
        attend = attend or Windows(batch).attend
        hidden = embed(batch.code, batch.numeric_value, batch.time_delta_days)
        half = hidden.shape[-1] // 2
        rates = 1e-4 ** (torch.arange(half, device=hidden.device).float() / half)
        angles = batch.positions()[..., None] * rates
        hidden = hidden + 0.3 * torch.cat([angles.sin(), angles.cos()], dim=-1).to(hidden)
        for block in self:
            hidden = block(hidden, attend)
        return hidden
