"""Causal attention that costs each window its own length, and not its row's."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from meds_lightning.arrays import offsets
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.reference import uncompiled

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
        position, real = batch.positions().flatten(), batch.mask.flatten().clone()
        real[0] |= ~real.any()  # Under DDP, even a batch of padding must use every parameter.
        self._cells = real.nonzero()[:, 0]
        starts = (position[self._cells] == 0).nonzero()[:, 0]
        self._first = self._cells[starts].numpy(force=True)
        self._lengths = np.diff(starts.numpy(force=True), append=len(self._cells))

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
        if (n_sharing := query.shape[2] // key.shape[2]) > 1:
            key, value = key.repeat_interleave(n_sharing, 2), value.repeat_interleave(n_sharing, 2)
        heads = [each.flatten(0, 1).to(value.dtype) for each in (query, key, value)]
        if not dropout and _suits_flash(value):
            cells, attended = self._cells, self._in_one_call(heads, scale, reach)
        else:
            cells = self._groups.cells[self._groups.real]
            attended = self._in_groups(heads, scale, dropout, reach)
        # Padding attends to itself alone, which gives its own value.
        return heads[2].index_copy(0, cells, attended.to(value.dtype)).view(value.shape)

    def _in_one_call(self, heads: list[Tensor], scale: float | None, reach: int | None) -> Tensor:
        bounds, longest = self._bounds, int(self._lengths.max())
        return import_module("torch.nn.attention.varlen").varlen_attn(
            *(each.index_select(0, self._cells) for each in heads),
            *(bounds, bounds, longest, longest),
            scale=scale,
            window_size=(reach - 1 if reach and reach < longest else -1, 0),
        )

    def _in_groups(
        self, heads: list[Tensor], scale: float | None, dropout: float, reach: int | None
    ) -> Tensor:
        """Causal attention needs no mask for padding on the right, so any fast kernel serves."""
        shapes, cells, real = self._groups
        sizes, attended = [n * length for n, length in shapes], []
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

    @cached_property
    def _bounds(self) -> Tensor:
        return torch.from_numpy(offsets(self._lengths)).to(self._cells.device, torch.int32)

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
        return _Groups(shapes, *(torch.from_numpy(each).to(self._cells.device) for each in arrays))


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
