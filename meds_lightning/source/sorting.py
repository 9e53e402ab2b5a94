"""Bringing each subject's rows together, in linear time and bounded memory.

Segments of files are sorted into runs, which go to disk. A part is then a range of subjects,
merged from a slice of each run. So a row is decoded once, whatever the order of its file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.arrays import offsets, run_starts
from meds_lightning.cache import Content
from meds_lightning.errors import DataError
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.source.coded import CodedRows
from meds_lightning.source.frames import fold
from meds_lightning.source.row_files import RowFile, row_content
from meds_lightning.source.shards import Segment, count_parts, times_are_zoned
from meds_lightning.source.timeline import SUBJECT_ID

MAX_SUBJECT_ROWS = 1_000_000_000  # Positions within a shard are 32-bit.

RunsByFile = dict[Path, list[Path]]
"""The runs of each source file."""


def run_paths(folder: Path, shard: int, segment: Segment) -> tuple[Path, ...]:
    stem = f"run-{shard}-{segment.groups.start}"
    return tuple(folder / f"{stem}-{run}.safetensors" for run in range(segment.n_runs))


def sort_segment(segment: Segment) -> Iterator[Content]:
    """The task that makes a segment's runs."""
    return (row_content(rows, {}, tally.to_list()) for rows, tally in segment.runs())


def count_rows(runs: Sequence[Path], where: Path) -> pl.DataFrame:
    """`subject_id` and `n_rows` over all of these runs, by ascending id."""

    def add_up(counts: list[pl.DataFrame]) -> pl.DataFrame:
        if len(counts) == 1:
            return counts[0]
        return pl.concat(counts).group_by("subject_id").sum().sort("subject_id")

    counts = fold((RowFile(run).count_rows() for run in runs), add_up)
    huge = counts.filter(pl.col("n_rows") > MAX_SUBJECT_ROWS)
    if len(huge):
        raise DataError(
            f"Subject {huge['subject_id'][0]} has {huge['n_rows'][0]:,} rows in {where}, and the "
            f"limit is {MAX_SUBJECT_ROWS:,}. Thin them out."
        )
    return counts


def tally_of(runs: RunsByFile) -> Tally:
    """Over all files, which must agree on whether times have a zone."""
    total = Tally()
    kinds = dict[bool, Path]()
    for path, own in runs.items():
        of_file = Tally.of(*(RowFile(run).facts for run in own))
        total.include(of_file.to_list())
        is_zoned = times_are_zoned(of_file)
        if is_zoned is not None:
            kinds.setdefault(is_zoned, path)
    if len(kinds) > 1:
        raise DataError(
            f"The times in {kinds[True]} have a zone and those in {kinds[False]} are naive. "
            "Write all shards the same way."
        )
    return total


@dataclass(frozen=True)
class Merge:
    """The slices of runs that hold all the rows of some subjects. It names no subject."""

    slices: tuple[tuple[Path, slice], ...]

    def read(self) -> CodedRows:
        return CodedRows.merge([RowFile(run).read(subjects) for run, subjects in self.slices])


def plan_merges(runs: Sequence[Path], counts: pl.DataFrame) -> list[Merge]:
    """Parts of about equal size, by ascending subject. `counts` is from `count_rows`."""
    before = offsets(counts["n_rows"].to_numpy())
    part = before[:-1] * count_parts(int(before[-1])) // before[-1]
    first_ids = counts["subject_id"].to_numpy()[run_starts(part)]
    slices: list[list[tuple[Path, slice]]] = [[] for _ in first_ids]
    for run in runs:
        ids = RowFile(run).array(SUBJECT_ID)
        cuts = np.append(np.searchsorted(ids, first_ids), len(ids))
        for number in np.flatnonzero(np.diff(cuts)):
            slices[number].append((run, slice(*cuts[number : number + 2].tolist())))
    return [Merge(tuple(own)) for own in slices]
