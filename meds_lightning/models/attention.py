"""Causal attention that costs each window its own length, and not its row's."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from meds_lightning.arrays import Array, offsets
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.reference import uncompiled
from meds_lightning.trainer.kernels import without_cudnn_attention

Attend = Callable[..., Tensor]
"""`Windows.attend`, or what a cache puts in its place."""

_GROUPS_PER_DOUBLING = 4
"""Windows whose lengths differ by under a fifth share a call. Finer groups mean more calls."""


class _Groups(NamedTuple):
    shapes: list[tuple[int, int]]
    """Each group's number of windows, and its longest."""
    cells: Tensor
    """The cells of each window in turn. Its last is repeated up to the longest of its group."""
    real: Tensor
    """The places in `cells` that are no repeat."""


class Windows:
    """Where the windows of a batch lie among its B * L cells. Make one for all of the layers."""

    @uncompiled
    def __init__(self, batch: MEDSBatch) -> None:
        self._device = batch.mask.device
        # The host waits once, for both masks.
        real, is_start = torch.stack([batch.mask, batch.positions() == 0]).numpy(force=True)
        # Under DDP, even a batch of padding must use every parameter.
        cells = np.flatnonzero(real) if real.any() else np.zeros(1, np.int64)
        starts = np.flatnonzero(is_start.ravel()[cells])
        self._first = cells[starts]
        self._lengths = np.diff(starts, append=len(cells))
        self.cells = self._on_device(cells)
        """int64: the real cells, in reading order."""
        self.bounds = self._on_device(offsets(self._lengths).astype(np.int32))
        """int32: where each window starts among those, and then where the last ends."""
        self.longest = int(self._lengths.max())

    @uncompiled
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None = None,
        dropout: float = 0.0,
        reach: int | None = None,
    ) -> Tensor:
        """What attention under `batch.causal_mask()` gives. All are [B, L, heads, size].

        With a `reach`, a token sees only that many of its window's latest, itself included.
        Keys and values may have fewer heads, each of which then serves several of the query's.
        """
        n_sharing = query.shape[2] // key.shape[2]
        if n_sharing > 1:
            key = key.repeat_interleave(n_sharing, 2)
            value = value.repeat_interleave(n_sharing, 2)
        heads = [each.flatten(0, 1).to(value.dtype) for each in (query, key, value)]
        if not dropout and _suits_flash(value):
            cells = self.cells
            attended = self._in_one_call(heads, scale, reach)
        else:
            cells = self._groups.cells[self._groups.real]
            attended = self._in_groups(heads, scale, dropout, reach)
        # Padding attends to itself alone, which gives its own value.
        return heads[2].index_copy(0, cells, attended.to(value.dtype)).view(value.shape)

    def _in_one_call(self, heads: list[Tensor], scale: float | None, reach: int | None) -> Tensor:
        bounds, longest = self.bounds, self.longest
        return import_module("torch.nn.attention.varlen").varlen_attn(
            *(each.index_select(0, self.cells) for each in heads),
            *(bounds, bounds, longest, longest),
            scale=scale,
            window_size=(reach - 1 if reach and reach < longest else -1, 0),
        )

    @without_cudnn_attention()
    def _in_groups(
        self, heads: list[Tensor], scale: float | None, dropout: float, reach: int | None
    ) -> Tensor:
        """Causal attention needs no mask for padding on the right, so any fast kernel serves."""
        shapes, cells, real = self._groups
        sizes = [n * length for n, length in shapes]
        attended = []
        pieces = (each.index_select(0, cells).split(sizes) for each in heads)
        for (n, length), *group in zip(shapes, *pieces, strict=True):
            query, key, value = (each.unflatten(0, (n, length)).transpose(1, 2) for each in group)
            band = None
            if reach and reach < length:
                band = cells.new_ones(length, length, dtype=torch.bool).tril().triu(1 - reach)
            result = functional.scaled_dot_product_attention(
                query, key, value, band, dropout, is_causal=band is None, scale=scale
            )
            attended.append(result.transpose(1, 2).flatten(0, 1))
        return torch.cat(attended).index_select(0, real)

    def _on_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=self._device.type == "cuda")

    @cached_property
    def _groups(self) -> _Groups:
        group = np.ceil(np.log2(self._lengths) * _GROUPS_PER_DOUBLING)
        shapes, cells, real = [], [], []
        for chosen in group == np.unique(group)[:, None]:
            first, lengths = self._first[chosen, None], self._lengths[chosen, None]
            place = np.arange(lengths.max())
            shapes.append((len(first), len(place)))
            cells.append(first + np.minimum(place, lengths - 1))
            real.append(place < lengths)
        arrays = np.concatenate(cells, None), np.flatnonzero(np.concatenate(real, None))
        return _Groups(shapes, *map(self._on_device, arrays))


def _suits_flash(value: Tensor) -> bool:
    """Whether torch's variable-length FlashAttention takes these values."""
    return (
        value.is_cuda
        and value.dtype in (torch.float16, torch.bfloat16)
        and value.shape[-1] in range(8, 129, 8)
        and torch.__version__ >= "2.13"
        and torch.version.cuda is not None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )
