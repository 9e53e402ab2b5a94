"""The cache entry that holds a source's checked rows. Every split, fit and front end reads it.

It has a file for each part: whole subjects of one shard, in canonical order, with integer codes.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.cache import (
    Cache,
    Content,
    Entry,
    Workspace,
    frame_bytes,
    open_executor,
    read_frame,
)
from meds_lightning.errors import DataError
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.source import life, modifiers
from meds_lightning.source.coded import CodedRows
from meds_lightning.source.row_files import RowFile, row_content
from meds_lightning.source.rows import ROW_SCHEMA, time_series
from meds_lightning.source.shards import Segment, Shard, times_are_zoned
from meds_lightning.source.sorting import (
    Merge,
    count_rows,
    plan_merges,
    run_paths,
    sort_segment,
    tally_of,
)
from meds_lightning.source.timeline import SUBJECT_END

VERSION = 2
_SUBJECTS = "subjects.arrow"
_MILESTONES = ("first_time", "birth", "death", "digest_time")


@dataclass(frozen=True)
class Ingested:
    entry: Entry

    @property
    def parts(self) -> dict[str, str]:
        """The name of each part's file, with that of its shard."""
        return self.entry.result["parts"]

    @property
    def tally(self) -> Tally:
        """What reading repaired."""
        return Tally.of(self.entry.result["tally"])

    @property
    def zoned(self) -> bool | None:
        """Whether the times have a zone. None without any time."""
        return times_are_zoned(self.tally)

    @property
    def has_suffixed_life_codes(self) -> bool:
        return self.entry.result["has_suffixed_life_codes"]

    def subjects(self) -> pl.DataFrame:
        """Part by part: `subject_id`, `n_rows`, its `life.milestones`, and the `part`'s number.

        It also has `n_timed_events`, and whether those are all `at_midnight`.
        """
        return read_frame(self.entry.file(_SUBJECTS))


def ingest(
    cache: Cache,
    shards: Mapping[str, Shard],
    origin: Path,
    columns: Sequence[str],
    executor: Executor | str | None,
) -> Ingested:
    """The entry for these shards, which also keeps the named `columns`. It is built if need be."""
    extra = sorted(set(columns) - set(ROW_SCHEMA))

    def build(workspace: Workspace) -> dict[str, Any]:
        with open_executor(executor) as pool:
            return _build(shards, origin, extra, workspace, pool)

    hashes = {name: shard.file.digest for name, shard in shards.items()}
    settings: dict[str, Any] = {"version": VERSION, "columns": extra}
    names = next(iter(shards.values())).modifiers
    if names:
        settings[modifiers.SETTING] = list(names)
    return Ingested(
        cache.entry("rows", settings=settings, sources=hashes, origin=origin, build=build)
    )


def _build(
    shards: Mapping[str, Shard],
    origin: Path,
    extra: Sequence[str],
    workspace: Workspace,
    executor: Executor,
) -> dict[str, Any]:
    runs = _read_shards(shards, extra, workspace, executor)
    if not runs:
        raise DataError(f"The shards in {origin} have no rows. Check what wrote them.")
    paths = {name: shards[name].file.path for name in runs}
    counts = {name: count_rows(own, paths[name]) for name, own in runs.items()}
    _refuse_divided_subjects(counts, paths, origin)
    tally = tally_of({paths[name]: own for name, own in runs.items()})

    parts, tasks = {}, {}
    for number, (name, own) in enumerate(runs.items()):
        if len(own) == 1:
            parts[own[0]] = name
            continue
        for piece, merge in enumerate(plan_merges(own, counts[name])):
            path = workspace.root / f"{number:05}-{piece:05}.safetensors"
            parts[path], tasks[path] = name, partial(_merged_part, merge)
    workspace.make_all(tasks, executor, "Joining subjects")

    surveys = (_read_survey(path).with_columns(part=n) for n, path in enumerate(parts))
    workspace.make(workspace.root / _SUBJECTS, lambda: frame_bytes(pl.concat(list(surveys))))
    codes = (RowFile(path).codes() for path in parts)
    return {
        "parts": {path.name: name for path, name in parts.items()},
        "tally": tally.to_list(),
        "has_suffixed_life_codes": any(own.str.contains(life.SUFFIXED).any() for own in codes),
    }


def _read_shards(
    shards: Mapping[str, Shard], extra: Sequence[str], workspace: Workspace, executor: Executor
) -> dict[str, list[Path]]:
    """The runs of each shard that has rows. A shard's only run is a part already."""
    runs: dict[str, list[Path]] = {}
    tasks = {}
    for number, (name, shard) in enumerate(shards.items()):
        segments = shard.segments(extra)
        is_small = sum(segment.n_runs for segment in segments) == 1
        for segment in segments:
            paths = run_paths(workspace.scratch, number, segment)
            task = sort_segment
            if is_small:
                paths = (workspace.root / f"{number:05}.safetensors",)
                task = _only_part
            tasks[paths] = partial(task, segment)
            runs.setdefault(name, []).extend(paths)
    workspace.make_groups(tasks, executor, "Reading shards")
    return runs


def _only_part(segment: Segment) -> Iterator[Content]:
    return (_part_content(rows, tally.to_list()) for rows, tally in segment.runs())


def _merged_part(merge: Merge) -> Content:
    return _part_content(merge.read(), None)


def _part_content(rows: CodedRows, facts: object) -> Content:
    """With the columns of time, which shards of events share where they keep every row."""
    survey = {f"dim0/{name}": times for name, times in life.milestones(rows).items()}
    survey["dim0/at_midnight"] = rows.timeline.is_at_midnight()
    return row_content(rows, rows.timeline.time_columns() | survey, facts)


def _read_survey(path: Path) -> pl.DataFrame:
    file = RowFile(path)
    times = {name: time_series(file.array(f"dim0/{name}").copy()) for name in _MILESTONES}
    return file.count_rows().with_columns(
        **times,
        at_midnight=file.array("dim0/at_midnight").copy(),
        n_timed_events=np.diff(file.array(SUBJECT_END), prepend=0) - 1,
    )


def _refuse_divided_subjects(
    counts: Mapping[str, pl.DataFrame], paths: Mapping[str, Path], origin: Path
) -> None:
    found = pl.concat([own.with_columns(shard=pl.lit(name)) for name, own in counts.items()])
    twice = found.filter(pl.col("subject_id").is_duplicated()).sort("subject_id", "shard")
    if len(twice):
        raise DataError(
            f"Subject {twice['subject_id'][0]} is in two shards, {paths[twice['shard'][0]]} and "
            f"{paths[twice['shard'][1]]}. If one is a copy, move it away. If they are of "
            "two datasets that only share ids, give each dataset ids of its own first. If they "
            "spread one person's rows, as a file for each table or year does, run "
            f"`meds-lightning reshard {origin} OUT` and use OUT."
        )
