"""The cache entry of a dataset's trajectories: its key, and how it is built."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.cache import Fingerprint, Storage, Workspace, frame_bytes
from meds_lightning.cache.entries import hash_of
from meds_lightning.cohort.cohort import Cohort
from meds_lightning.cohort.identities import roster_of
from meds_lightning.cohort.oddities import find_oddities
from meds_lightning.cohort.source import Source
from meds_lightning.errors import DataError, SettingError
from meds_lightning.findings import (
    Tally,
    to_json,
)
from meds_lightning.fit.fitting import Summaries
from meds_lightning.fit.saved import SavedFit
from meds_lightning.labels.files import find_label_files
from meds_lightning.settings.split_names import ALL, TRAIN
from meds_lightning.settings.user_code import identify_code
from meds_lightning.source.dates import check_by_days
from meds_lightning.source.shards import NOT_FINITE
from meds_lightning.splits import Split
from meds_lightning.trajectories import cohort_table
from meds_lightning.trajectories.design import Design
from meds_lightning.trajectories.episodes import ADMISSION_COLUMN, OUTCOMES, SHORTENED
from meds_lightning.trajectories.fit import fit_edges, fit_scaling
from meds_lightning.trajectories.prepared import (
    EPISODES,
    FIT,
    SUBJECTS,
    PreparedTrajectories,
    shard_name,
)
from meds_lightning.trajectories.requirements import check_requirements
from meds_lightning.trajectories.review import review_features
from meds_lightning.trajectories.rl.rewards import readmitted_within
from meds_lightning.trajectories.saved_fit import USUAL, StoredFit
from meds_lightning.trajectories.shards import UNKNOWN, build_shard, read_stored_frame, read_tally
from meds_lightning.trajectories.shift import describe_shift
from meds_lightning.transforms.statistics import merge_codes

VERSION = 5


@dataclass(frozen=True)
class TrajectoryPreparation:
    """The settings that shape the cache. No file is looked at before `run`."""

    design: Design
    split: Split | None
    cohort: Path | None
    code_map: Path | None

    def run(self, storage: Storage, fitted_from: SavedFit | None) -> PreparedTrajectories:
        design, saved = self.design, None
        if fitted_from:
            fitted_from.require_kind(of_events=False)
            saved = StoredFit.from_json(fitted_from.content, fitted_from.path)
            saved.check(design)
        source = Source.find(storage, self.split, self.code_map, may_invent_split=saved is None)
        if saved:
            source = source.following(saved.meaning)
        table_paths = find_label_files(self.cohort, "cohort") if self.cohort else []
        tables = source.cache.fingerprint(table_paths)

        files = source.map_identity
        if tables:
            hashes = [table.digest for table in tables]
            files["cohort"] = {"version": cohort_table.VERSION, "sha256": hashes}
        if saved:
            files["fitted_from"] = {"sha256": hash_of(vars(saved))}
        settings = {"version": VERSION, "split": source.split_identity, **design.cache_settings()}
        settings |= files | identify_code(source.split, design.features, design.actions)

        def build(workspace: Workspace) -> dict[str, Any]:
            with source.open_cohort(_extra_columns(source, design), workspace) as (cohort, pool):
                return _EpisodeBuild(source, cohort, design, tables, saved, workspace, pool).run()

        borrowed = [fitted_from.holder] if fitted_from else []
        entry = source.entry("trajectories", settings, build, [*table_paths, *borrowed])
        return PreparedTrajectories(entry, design, source, tables, files)


@dataclass(frozen=True)
class _EpisodeBuild:
    source: Source
    cohort: Cohort
    design: Design
    tables: Sequence[Fingerprint]
    saved: StoredFit | None
    workspace: Workspace
    pool: Executor
    tally: Tally = field(default_factory=Tally)

    def run(self) -> dict[str, Any]:
        cohort, tally, workspace = self.cohort, self.tally, self.workspace
        shards = self._build_shards()
        # Another hospital need not record all that the fit's did. That is shift, and no mistake.
        lacking = check_requirements(
            tally, partial(_all_codes, cohort), spares_columns=self.saved is not None
        )
        tables = (
            read_stored_frame(p, "episodes").with_columns(shard=n) for n, p in enumerate(shards)
        )
        episodes = pl.concat(tables, how="vertical_relaxed").sort("subject_id", "start")
        self._check_episodes(episodes)
        self._check_dates(episodes)
        review_features(self.design, cohort.parts, tally, workspace, self.pool)
        self._account(episodes)
        oddities = find_oddities(cohort.parts, self.pool)

        served = cohort.subjects.join(episodes, on="subject_id", how="semi", maintain_order="left")
        fit = self.saved or self._fit(shards, served)
        workspace.make(workspace.root / EPISODES, partial(frame_bytes, episodes))
        workspace.make(workspace.root / FIT, fit.to_json().encode)
        workspace.make(workspace.root / SUBJECTS, partial(frame_bytes, cohort.subjects))
        shift = None
        in_other_units = set[str]()
        if self.saved:
            shift, in_other_units = describe_shift(
                fit, self.design, shards, episodes, lacking, workspace, self.pool
            )
        return {
            "n_shards": len(shards),
            "n_subjects": len(cohort.subjects),
            "n_rows": cohort.subjects["n_rows"].sum(),
            "splits": cohort.split_sizes(),
            "has_suffixed_life_codes": cohort.ingested.has_suffixed_life_codes,
            "n_shortened": tally.total(SHORTENED),
            "n_unknown": {name: tally.about(name).total(UNKNOWN) for name in self.design.features},
            "findings": to_json([*tally.findings(), *cohort.check_map(), *oddities]),
            "digests": cohort.digests(),
            "shift": shift,
            "has_other_units": ALL in in_other_units
            and not _is_own_source(fit, served, in_other_units),
        }

    def _build_shards(self) -> list[Path]:
        design, parts, workspace = self.design, self.cohort.parts, self.workspace
        lists: dict[int, Path] = {}
        if self.tables:
            files = [table.path for table in self.tables]
            listed = cohort_table.read_listed(files, self.cohort, self.tally.about("cohort"))
            for table in self.tables:
                table.check()
            if not listed["end"].has_nulls():  # Then the data need have no end code.
                design = replace(design, boundaries=replace(design.boundaries, episode_end=None))
            by_part = listed.partition_by("part", as_dict=True)
            for part in parts:
                lists[part.number] = workspace.scratch / f"listed-{part.number}.arrow"
                own = by_part.get((part.number,), listed.clear())
                workspace.make(lists[part.number], partial(frame_bytes, own))
        tasks = {
            workspace.root / shard_name(n): partial(build_shard, part, design, lists.get(n))
            for n, part in enumerate(parts)
        }
        workspace.make_all(tasks, self.pool, "Building episodes")
        for path in tasks:
            self.tally.include(read_tally(path))
        return list(tasks)

    def _fit(self, shards: list[Path], served: pl.DataFrame) -> StoredFit:
        def summaries(name: str) -> Summaries:
            return Summaries(shards, partial(read_stored_frame, name=name))

        trainers = roster_of(served)
        return StoredFit(
            self.design.meaning | self.source.modifier_settings,
            fit_scaling(self.design, summaries("moments"), self.tally),
            fit_edges(self.design, summaries("samples"), self.tally),
            merge_codes(summaries("usual")).select(*USUAL).to_dicts(),
            len(trainers),
            StoredFit.pack(trainers),
        )

    def _account(self, episodes: pl.DataFrame) -> None:
        """What can be counted only over the whole cohort."""
        tally = self.tally
        if self.cohort.split_sizes() or not self.saved:
            unassigned = episodes["split"].null_count()
            tally.doubt(unassigned, "episode(s) in no split (only 'all' has them)")
        if episodes["days_to_death"].null_count() == len(episodes):
            tally.doubt(
                int(episodes["died"].eq(False).sum()),
                "episode(s) counted as survived, in data where death_codes finds no death at all",
            )
        finished = episodes.filter("terminal").select(OUTCOMES).iter_rows(named=True)
        tally.note(
            Counter(readmitted_within(30, facts) for facts in finished)[None],
            "episode(s) of unknown readmission, as their record ends within 30 days of them",
        )
        tally.note(
            self.cohort.ingested.tally.total(NOT_FINITE), "value(s) that are not finite, ignored"
        )
        tally.note_all(dict(sorted(self.cohort.count_mapped(self.pool).items())))

    def _check_dates(self, episodes: pl.DataFrame) -> None:
        dated = episodes.join(self.cohort.subjects.filter("is_dated"), on="subject_id", how="semi")
        starts = dated["start"].to_numpy()
        check_by_days(
            np.append(starts, starts + self.design.boundaries.step),
            "the times of the states",
            "Use a step of whole days, such as '1d', and start a cohort's episodes at such times.",
        )

    def _check_episodes(self, episodes: pl.DataFrame) -> None:
        design, source = self.design, self.source
        if episodes.is_empty() and self.tables:
            raise DataError(
                f"{source.root} has no episodes: every row of the cohort starts at or after the "
                "end of its subject's record, or of its split's period. Check its times."
            )
        if episodes.is_empty():
            raise DataError(
                f"{source.root} has no episodes: no row follows any that episode_start="
                f"{design.boundaries.episode_start!r} matches. Choose the code that begins a stay."
            )
        fits = not self.saved and (design.normalize or design.quantile_bins)
        if fits and TRAIN not in episodes["split"]:
            raise DataError(
                f"{source.split} finds no training episodes in {source.root}, and normalize and a "
                "number of bins are fitted on them. Pass another split or fitted_from, or do "
                "without both."
            )


def _is_own_source(fit: StoredFit, served: pl.DataFrame, in_other_units: set[str]) -> bool:
    """Whether the fit's training subjects train here too, and their values are as it knows them."""
    return TRAIN not in in_other_units and roster_of(served).equals(fit.unpack_trainers())


def _all_codes(cohort: Cohort) -> set[str]:
    parts = (part.read(part.members())[0] for part in cohort.parts)
    return {code for rows in parts for code in rows.codes[np.unique(rows.code)]}


def _extra_columns(source: Source, design: Design) -> list[str]:
    for column in design.extra_columns:
        if not source.has_column(column):
            raise SettingError(
                f"An Infusion has link={column!r}, and no shard in {source.root} has that column. "
                "Name the column of order ids, or pass link=None to pair rows by time alone."
            )
    if source.has_column(ADMISSION_COLUMN):
        return [ADMISSION_COLUMN, *design.extra_columns]
    return list(design.extra_columns)
