"""Who is in a MEDS source, in which split, and in which part of which file."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from meds_lightning.arrays import digest
from meds_lightning.cache import Workspace, frame_bytes
from meds_lightning.cache.workspace import run_all
from meds_lightning.cohort.identities import assignment_digest
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.findings import (
    Finding,
)
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.source import Shard, fold, life, times_of
from meds_lightning.source.code_map import CodeMap
from meds_lightning.source.dates import MIN_DATED_EVENTS
from meds_lightning.source.ingest import Ingested
from meds_lightning.source.row_files import RowFile
from meds_lightning.source.rows import time_series


@dataclass(frozen=True)
class Cohort:
    subjects: pl.DataFrame
    """By ascending id: the ingested columns, `is_dated`, and those of `assign_checked`."""
    parts: list[CohortPart]
    ingested: Ingested
    code_map: CodeMap | None

    @classmethod
    def of(
        cls,
        subjects: pl.DataFrame,
        ingested: Ingested,
        code_map: CodeMap | None,
        workspace: Workspace,
    ) -> "Cohort":
        """From subjects that have a split and a `part`. It lists the members of each part."""
        columns = subjects.select("subject_id", "split", "until", "n_rows", "part")
        by_part = columns.partition_by("part", include_key=False, as_dict=True)
        parts = []
        for number, name in enumerate(ingested.parts):
            members = by_part[number,]
            path = workspace.scratch / f"members-{number}.arrow"
            workspace.make(path, partial(frame_bytes, members.drop("n_rows")))
            n_rows = int(members["n_rows"].sum())
            trains = TRAIN in members["split"]
            parts.append(
                CohortPart(number, ingested.entry.file(name), path, n_rows, trains, code_map)
            )
        return cls(subjects.drop("part"), parts, ingested, code_map)

    def split_sizes(self) -> dict[str, int]:
        return dict(sorted(self.subjects["split"].drop_nulls().value_counts().rows()))

    def digests(self) -> dict[str, str]:
        """Of who is there, and of who is in which split. Neither depends on the sharding."""
        ids = self.subjects["subject_id"].to_numpy()
        n_rows = self.subjects["n_rows"].to_numpy()
        return {
            "subjects": digest(ids, n_rows, times_of(self.subjects["digest_time"])),
            "assignment": assignment_digest(self.subjects),
        }

    def count_mapped(self, executor: Executor) -> Counter[str]:
        """What the `code_map` does, as counts for the report."""
        if self.code_map is None:
            return Counter()
        tasks = [partial(_count_mapped, part, self.code_map) for part in self.parts]
        return sum(run_all(tasks, executor, "Counting mapped rows"), Counter())

    def check_map(self) -> list[Finding]:
        if self.code_map is None:
            return []
        codes = (RowFile(part.path).codes().to_frame() for part in self.parts)
        distinct = fold(codes, lambda batch: pl.concat(batch).unique())
        return list(self.code_map.findings(distinct.to_series()))


def survey(
    ingested: Ingested, shards: Mapping[str, Shard], code_map: CodeMap | None, executor: Executor
) -> pl.DataFrame:
    """The ingested subjects, with the times of their lives after `code_map`, and `is_dated`."""
    subjects = ingested.subjects()
    if code_map:  # A site may have a code of its own for birth or death.
        tasks = [
            partial(_milestones, ingested.entry.file(name), code_map) for name in ingested.parts
        ]
        milestones = pl.concat(run_all(tasks, executor, "Mapping codes"))
        subjects = subjects.with_columns(*milestones, raw_first_time="first_time")
    is_dated = _find_dated(subjects, [shards[name] for name in ingested.parts.values()])
    return subjects.drop("at_midnight", "n_timed_events").with_columns(is_dated=is_dated)


def _find_dated(subjects: pl.DataFrame, shard_of_part: list[Shard]) -> pl.Expr:
    """Whether a subject's times are dates: by their type, or since all the source's look so."""
    if subjects["at_midnight"].all() and subjects["n_timed_events"].sum() >= MIN_DATED_EVENTS:
        return pl.lit(True)
    parts = subjects.group_by("part").agg(pl.col("at_midnight").all()).filter("at_midnight")
    return pl.col("part").is_in([part for part in parts["part"] if shard_of_part[part].has_dates()])


def _milestones(path: Path, code_map: CodeMap) -> pl.DataFrame:
    rows = code_map.apply(RowFile(path).read())
    found = life.milestones(rows)
    del found["digest_time"]  # It is that of the bare source.
    return pl.DataFrame({name: time_series(times) for name, times in found.items()})


def _count_mapped(part: CohortPart, code_map: CodeMap) -> Counter[str]:
    rows, _ = part.read_unmapped(part.members())
    return Counter(code_map.count_changes(rows))
