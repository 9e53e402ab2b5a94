"""The settings that shape a batch."""

from dataclasses import dataclass
from typing import Literal, get_args

from meds_lightning.arguments import flag, one_of, whole
from meds_lightning.arrays import Array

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
