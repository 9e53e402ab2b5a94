"""One order for the rows of an event, whatever wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.settings.recipes import stored_as
from meds_lightning.source import CodedRows
from meds_lightning.transforms.base import Traits, Transform
from meds_lightning.transforms.coded import CodedTransform


@stored_as("meds_lightning.SortEvents")
@dataclass(frozen=True)
class SortEvents(CodedTransform):
    """Orders the rows of each event, and the statics, by code and then by value.

    The same records then give the same batch from any export or live feed. It runs before the
    transforms that make tokens, wherever it stands in the list, so a token keeps its place.
    """

    pipeline_traits = Traits(is_coded=True, keeps_events=True, sorts_events=True)

    def apply_coded(self, rows: CodedRows, summary: Any) -> CodedRows:
        sizes = np.diff(rows.timeline.rows)
        event = np.repeat(np.arange(len(sizes)), sizes)
        rank = rows.codes.rank("dense").fill_null(len(rows.codes) + 1).to_numpy()
        place = event * (len(rows.codes) + 2) + rank.take(rows.code)
        order = np.argsort(place, kind="stable")

        # Few rows share their event and code, so only those are sorted by the slower keys.
        is_repeat = np.diff(place[order]) == 0
        is_tied = np.zeros(len(rows), bool)
        is_tied[1:] |= is_repeat
        is_tied[:-1] |= is_repeat
        tied = order[is_tied]
        others = [] if rows.extra is None else _ranks(rows.extra[tied])
        order[is_tied] = tied[np.lexsort((*reversed(others), rows.value[tied], place[tied]))]

        extra = None if rows.extra is None else rows.extra[order]
        return replace(rows, code=rows.code[order], value=rows.value[order], extra=extra)


def _ranks(columns: pl.DataFrame) -> list[Any]:
    """For each column that has an order, by name: its rows' ranks, with nulls first."""
    ranks = []
    for name in sorted(columns.columns):
        column = columns[name]
        if column.dtype in (pl.Categorical, pl.Enum):
            column = column.cast(pl.String)
        if not (column.dtype.is_nested() or column.dtype in (pl.Null, pl.Object)):
            ranks.append(column.rank("dense").fill_null(0).to_numpy())
    return ranks


def sorting_before_tokens(transforms: Sequence[Transform]) -> tuple[Transform, ...]:
    """Sorted later, a gap's token would leave the start of its event, and a bin its code."""
    for first, transform in enumerate(transforms):
        traits = transform.pipeline_traits
        if traits.bins_values or traits.makes_time_tokens:
            rest = sorted(transforms[first:], key=lambda it: not it.pipeline_traits.sorts_events)
            return (*transforms[:first], *rest)
    return tuple(transforms)
