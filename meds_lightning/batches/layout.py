"""The shape of a batch, and where its real positions are."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from meds_lightning.arguments import flag, one_of, whole
from meds_lightning.arrays import Array, ranges

BatchMode = Literal["SM", "SEM", "packed"]
StaticMode = Literal["include", "prepend", "omit"]
PaddingSide = Literal["right", "left"]


@dataclass(frozen=True)
class Layout:
    batch_mode: BatchMode
    static_inclusion_mode: StaticMode
    padding_side: PaddingSide
    pad_to_multiple_of: int
    include_numeric_value: bool
    include_time_delta: bool
    include_time: bool

    def __post_init__(self) -> None:
        one_of("batch_mode", self.batch_mode, get_args(BatchMode))
        one_of("static_inclusion_mode", self.static_inclusion_mode, get_args(StaticMode))
        one_of("padding_side", self.padding_side, get_args(PaddingSide))
        whole("pad_to_multiple_of", self.pad_to_multiple_of, 1)
        for name in ("include_numeric_value", "include_time_delta", "include_time"):
            flag(name, getattr(self, name))

    def width(self, lengths: Array) -> int:
        """Of an axis that holds runs of these lengths. It is never 0."""
        return -(-int(lengths.max(initial=1)) // self.pad_to_multiple_of) * self.pad_to_multiple_of

    def rows(self, lengths: Array, side: PaddingSide | None = None) -> "Grid":
        """A grid with one run of real positions in each row."""
        width = self.width(lengths)
        positions = np.arange(width, dtype=np.int32)
        if (side or self.padding_side) == "left":
            positions = positions[::-1].copy()
        mask = positions < lengths.astype(np.int32)[:, None]
        return Grid(mask, mask.reshape(-1))

    def cells(self, events: "Grid", sizes: Array) -> "Grid":
        """A grid one axis deeper, with a run of measurements at each real position of `events`."""
        width = self.width(sizes)
        starts = np.flatnonzero(events.mask) * width
        real = ranges(starts + width - sizes if self.padding_side == "left" else starts, sizes)
        # These grids are nearly empty, so indices beat a mask.
        mask = np.zeros((*events.mask.shape, width), bool)
        mask.reshape(-1)[real] = True
        return Grid(mask, real)


@dataclass(slots=True)
class Grid:
    mask: Array
    real: Array
    """Selects the real positions of the flattened grid, in reading order."""

    def fill(self, values: Array, dtype: DTypeLike | None = None) -> Array:
        """A new array with the values on the real positions, and zeros between."""
        result = np.zeros(self.mask.size, dtype or values.dtype)
        result[self.real] = values
        return result.reshape(self.mask.shape)
