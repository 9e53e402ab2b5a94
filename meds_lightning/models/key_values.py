"""The key-value cache with which our models generate."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from meds_lightning.events.batch import MEDSBatch
from meds_lightning.models.attention import Attend, Windows
from meds_lightning.trainer.kernels import without_cudnn_attention


class KeyValueCache:
    """Each layer's keys and values for `n_rows` contexts, which may differ in length.

    It takes the place of a model's attention: `next_logits(batch, attend)` must call `attend` once
    in each layer, in order. Its memory is taken once, and written in place.
    """

    def __init__(
        self, next_logits: Callable[[MEDSBatch, Attend], Tensor], n_rows: int, length: int
    ) -> None:
        self._next_logits, self._n_rows, self._length = next_logits, n_rows, length
        self._layers: list[Tensor] = []
        """Each [2, n_rows, heads, length, size]."""
        self._longest = 0

    def read(self, batch: MEDSBatch, rows: Tensor) -> Tensor:
        """The logits after whole contexts, which these rows hold from now on."""
        windows = Windows(batch)
        layers = count()
        real = batch.mask.nonzero(as_tuple=True)
        cells = rows[real[0]], slice(None), batch.positions()[real]
        self._longest = max(self._longest, batch.code.shape[1])

        def attend(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
            self._store(next(layers), cells, key[real], value[real])
            return windows.attend(query, key, value, *options)

        return self._next_logits(batch, attend)

    @without_cudnn_attention()
    def extend(self, batch: MEDSBatch) -> Tensor:
        """The logits after one more token in each of the first rows."""
        layers = count()
        position = batch.positions()
        n_rows = len(batch.code)
        cells = torch.arange(n_rows, device=position.device), slice(None), position[:, 0]
        length = int(position.max()) + 1
        self._longest = max(self._longest, length)
        distance = (position - torch.arange(length, device=position.device))[:, None, None]
        is_past = distance >= 0

        def attend(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            scale: float | None = None,
            dropout: float = 0.0,
            reach: int | None = None,
        ) -> Tensor:
            layer = self._store(next(layers), cells, key[:, 0], value[:, 0])
            keys, values = layer[:, :n_rows, :, :length]
            # The heads that share a key are put where the queries of several tokens would be.
            shared = query.to(keys.dtype).reshape(n_rows, keys.shape[1], -1, keys.shape[-1])
            seen = is_past & (distance < reach) if reach and reach < length else is_past
            result = functional.scaled_dot_product_attention(
                shared, keys, values, seen, scale=scale
            )
            return result.reshape(query.shape)

        return self._next_logits(batch, attend)

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Row by row, since indexing by tensors would copy each twice, a number at a time."""
        pairs = list(zip(source.tolist(), target.tolist(), strict=True))
        for layer in self._layers:
            used = layer[:, :, :, : self._longest]
            for old, new in pairs:
                used[:, new] = used[:, old]

    def _store(
        self, number: int, cells: tuple[Tensor, slice, Tensor], key: Tensor, value: Tensor
    ) -> Tensor:
        """Write [tokens, heads, size] to a layer's cells, and return the layer."""
        if number == len(self._layers):
            _, n_heads, size = value.shape
            self._layers.append(value.new_zeros(2, self._n_rows, n_heads, self._length, size))
        layer = self._layers[number]
        layer[0][cells], layer[1][cells] = key.to(value.dtype), value
        return layer
