"""Whether the first row or column of a table holds labels or values.

Labels that are read as values become a false channel or time point, and nothing fails. So a line
counts as labels only on good evidence, and one that could be either is refused.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from meds_lightning.errors import DataError

# The names that tools give to a column of labels.
_INDEX_NAME = re.compile(
    r"|unnamed: 0|(t|tr|times?|timestamp|time.?point|sec(ond)?s?|index|frame|volume|sample|row|id"
    r"|roi|region|parcel|channel|label)([ _]?[(\[].*|[ _](s|ms|sec|id|index))?",
    re.IGNORECASE,
)
_MISSING = re.compile(r"|n/?a|null|none|missing|#.*|[-.?]+|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_VALUE_AS_TEXT = re.compile(r"\W{0,2}\d[\d.,' ]*([de][-+]?\d+)?\D{0,3}", re.IGNORECASE)
_NOT_BY_CHANCE = 12  # One in 12! lines of noise rises throughout.


def number(cell: str) -> float | None:
    """NaN for the words that stand for a missing value, and None for any other text."""
    try:
        return float(cell)
    except ValueError:
        return math.nan if _MISSING.fullmatch(cell) else None


def counts_time(name: str, values: Sequence[float] | np.ndarray) -> bool:
    """Whether a column says by name and content that it is no channel."""
    return bool(_INDEX_NAME.fullmatch(name) and (np.diff(values) > 0).all())


@dataclass(frozen=True)
class Edge:
    """The first row or the first column of a table."""

    path: Path
    argument: Literal["header", "index_column"]
    corner: str | None
    """The cell that the row and the column share, where it may be a name."""
    cells: Sequence[str]
    """The others."""
    neighbours: Sequence[str]
    """The cells beside them, in the next row or column."""

    def holds_labels(self, given: bool | None, along_time: bool) -> bool:
        if given is not None:
            return given
        labels = self._verdict()
        line = "first row" if self.argument == "header" else "first column"
        shown = f"The {line} of {self.path} ({', '.join(map(repr, self.cells[:3]))}, ...)"
        if labels is None:
            raise DataError(
                f"{shown} may hold labels or values. Pass {self.argument}=True to leave it out, "
                f"or {self.argument}=False to read it as values."
            )
        if labels and along_time and len({re.sub(r"[\W\d]", "", c) for c in self.cells}) > 1:
            raise DataError(
                f"{shown} seems to name channels, and by time_axis it runs along time. Change "
                f"time_axis or, if these do label time points, pass {self.argument}=True."
            )
        return labels

    def _verdict(self) -> bool | None:
        numbers = [number(cell) for cell in self.cells]
        words = [c for c, found in zip(self.cells, numbers, strict=True) if found is None]
        if words:
            if any(found is not None and math.isfinite(found) for found in numbers):
                return False  # To be refused, with the cell that is no number.
            return None if all(map(_VALUE_AS_TEXT.fullmatch, words)) else True
        values = np.array([*map(number, self.cells)], float)
        beside = np.array([*map(number, self.neighbours)], float)
        if not (len(values) and len(beside) and np.isfinite(values).all()):
            return False
        if self.corner is not None and _INDEX_NAME.fullmatch(self.corner):
            return counts_time(self.corner, values) or None
        are_ids = _whole(self.cells) and len(set(values)) == len(values)
        if are_ids and (beside != beside.round()).any():
            return None
        return None if _is_ramp(values) and not _is_ramp(beside) else False


def _whole(cells: Sequence[str]) -> bool:
    return all(cell.isdigit() for cell in cells)


def _is_ramp(values: np.ndarray) -> bool:
    steps = np.diff(values)
    if not (len(steps) and (steps > 0).all()):
        return False
    if len(steps) == 1:
        return bool(values[0] == 0 and values[1] == 1)
    return len(values) >= _NOT_BY_CHANCE or bool(np.allclose(steps, steps[0], rtol=0.02, atol=0))
