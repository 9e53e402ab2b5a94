"""Asking a model for the next token of each context, through its cache if it keeps one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from meds_lightning.arrays import Array, Ints
from meds_lightning.errors import SettingError
from meds_lightning.events.batch import MEDSBatch
from meds_lightning.generation.contexts import Contexts

_READ_TOKENS = 2**14
"""About how many tokens of whole contexts a model reads in one call."""


class ContextCache(Protocol):
    """What a model's optional `new_cache(n_rows, length)` returns: its state for each row."""

    def read(self, batch: MEDSBatch, rows: Tensor) -> Tensor:
        """As `next_logits(batch)`. The state of each row of the batch replaces that in `rows`."""

    def extend(self, batch: MEDSBatch) -> Tensor:
        """The logits after one more token for each of the first rows, at its `position_ids`."""

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Give each row in `target` the state of its counterpart in `source`."""


@dataclass(frozen=True)
class Model:
    """A user's model, and how its inputs get to it."""

    next_logits: Callable[[MEDSBatch], Tensor]
    new_cache: Callable[[int, int], ContextCache | None] | None
    vocab_size: int
    device: torch.device
    cast: Callable[[MEDSBatch], MEDSBatch]
    """To the precision of its weights."""
    max_rows: int


class Predictor:
    """Keeps a model's cache in step with the contexts. Logits are [rows, vocab_size]."""

    def __init__(self, model: Model, contexts: Contexts, cache: ContextCache | None) -> None:
        self._model, self._contexts, self._cache = model, contexts, cache

    def start(self, prompts: Ints, rows: Ints) -> Tensor:
        """Put a prompt in each of these rows, ready to be copied for its other futures."""
        self._contexts.load(prompts, rows)
        logits = self._read(rows)
        self._make_room(rows)
        return logits

    def copy(self, source: Ints, target: Ints) -> None:
        self._contexts.copy(source, target)
        if self._cache is not None and len(source):
            self._cache.copy(self._tensor(source), self._tensor(target))

    def advance(self, code: Ints, gap: Ints, time: Ints) -> Tensor:
        """The logits after one more token in each of the first rows."""
        rows = np.arange(len(code))
        self._make_room(rows)
        latest = self._contexts.append(code, gap, time)
        if self._cache is None:
            return self._read(rows)
        return self._checked(self._cache.extend(self._batch(latest)), len(rows))

    def _make_room(self, rows: Ints) -> None:
        slid = self._contexts.slide(rows)
        if len(slid) and self._cache is not None:
            self._read(slid)

    def _read(self, rows: Ints) -> Tensor:
        size = max(_READ_TOKENS // self._contexts.lengths[rows].max(initial=1), 1)
        logits = []
        for some in np.split(rows, range(size, len(rows), size)):
            batch = self._batch(self._contexts.whole(some))
            if self._cache is None:
                found = self._model.next_logits(batch)
            else:
                found = self._cache.read(batch, self._tensor(some))
            logits.append(self._checked(found, len(some)))
        return torch.cat(logits)

    def _batch(self, arrays: dict[str, Array]) -> MEDSBatch:
        batch = MEDSBatch.of(arrays)
        on_cpu = self._model.device.type == "cpu"
        return self._model.cast(batch if on_cpu else batch.to(self._model.device))

    def _tensor(self, rows: Ints) -> Tensor:
        return torch.from_numpy(rows).to(self._model.device)

    def _checked(self, logits: object, n_rows: int) -> Tensor:
        if not isinstance(logits, Tensor) or logits.shape != (n_rows, self._model.vocab_size):
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise SettingError(
                f"The model gave logits of {found}, and a tensor of [{n_rows}, "
                f"{self._model.vocab_size}] is needed: a column for each of the data's ids. "
                "If it was trained with another vocabulary, pass its checkpoint as fitted_from."
            )
        return logits
