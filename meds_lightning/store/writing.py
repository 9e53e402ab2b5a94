"""Encoded rows as the columns of a shard, and those as a file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.cache import ArrayFile, Content, array_content
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.source import Timeline
from meds_lightning.store import columns


def shard_name(number: int) -> str:
    return f"{number:05}.nrt"


@dataclass(frozen=True)
class EncodedShard:
    columns: dict[str, Array]
    tally: Tally
    """What the report should say of it."""

    def content(self) -> Content:
        return array_content(self.columns, self.tally.to_list())

    @classmethod
    def map(cls, path: Path) -> Self:
        file = ArrayFile.map(path)
        return cls(file.arrays, Tally.of(file.facts))

    @property
    def has_times(self) -> bool:
        return columns.EVENT_TIME in self.columns

    def subjects(self) -> pl.DataFrame:
        """A row for each subject."""
        names = sorted(name for name in self.columns if name.startswith(columns.SUBJECTS))
        return pl.DataFrame(
            {n.removeprefix(columns.SUBJECTS): self.columns[n].copy() for n in names}
        )


def join_values(values: Array) -> Array:
    """Float32 values, NaN where missing, in the form that `split_values` reads. It is in place."""
    values[values == 0] = -0.0
    values[np.isnan(values)] = 0
    return values


def lay_out(
    timeline: Timeline, facts: Mapping[str, Array], code: Array, value: Array
) -> dict[str, Array]:
    """A shard's columns, but for those of time. Without any value, it has no column of values.

    Args:
        timeline: Whose the rows are.
        facts: Numbers to keep for each subject.
        code: Each row's id.
        value: Each row's value, as `join_values` gives it.
    """
    statics, first_row = timeline.events[:-1], timeline.subject_rows[:-1]
    size = np.diff(timeline.rows)
    n_static = size[statics]
    size[statics] = 0
    subjects = {
        **facts,
        "static_event": statics,
        "n_events": np.diff(timeline.events) - 1,
        "static_start": first_row,
        "n_static": n_static,
        "n_measurements": np.diff(timeline.subject_rows) - n_static,
        "widest_event": np.maximum.reduceat(size, statics),
    }
    arrays = {columns.SUBJECTS + name: array for name, array in subjects.items()}
    if value.view(np.int32).any():
        arrays[columns.VALUE] = value
    return arrays | timeline.structure() | {columns.CODE: code}
