"""The cache entry of a MEDS dataset: what goes into it, and how it is built."""

import hashlib
import json
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from meds_lightning.cache import Workspace, frame_bytes
from meds_lightning.cohort.cohort import Cohort
from meds_lightning.cohort.identities import roster_of
from meds_lightning.cohort.oddities import find_oddities
from meds_lightning.cohort.source import MAX_SHARDS, Source
from meds_lightning.errors import CacheError, DataError
from meds_lightning.events.entry import FIT, SUBJECTS, CachedEvents
from meds_lightning.events.original_ids import at_their_sites, find_original_ids
from meds_lightning.findings import (
    to_json,
)
from meds_lightning.fit.columns import SourceColumn
from meds_lightning.fit.encoding import encode_part
from meds_lightning.fit.extension import extend, new_columns
from meds_lightning.fit.fitting import Fitter
from meds_lightning.fit.learnt import Fit, Trainers, forget_loaded, identify_all
from meds_lightning.fit.order import habits_of, order_matters, sample_order
from meds_lightning.fit.pipeline import TRACES, extra_columns
from meds_lightning.fit.recipe import FitRecipe
from meds_lightning.fit.saved import SavedFit
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.settings.user_code import identify_code
from meds_lightning.store import EncodedShard, shard_name
from meds_lightning.transforms import Transform
from meds_lightning.transforms.coded import unmatched_patterns

VERSION = 4


def prepare_events(source: Source, recipe: FitRecipe, saved: SavedFit | None) -> CachedEvents:
    """The source's entry of events, built if need be."""
    if saved:
        fit_settings = saved.of_events.settings
        source = source.following(fit_settings)
    else:
        fit_settings = recipe.settings() | source.modifier_settings
    settings = {"version": VERSION, "split": source.split_identity, **fit_settings}
    if saved:
        recipe = recipe.following(saved.of_events)
        settings["fitted_from"] = hashlib.sha256(saved.content).hexdigest()
        if recipe.extends:
            settings["extended_with"] = [list(column) for column in recipe.columns]
        elif recipe.columns:
            settings["served_columns"] = [saved.of_events.column(c).number for c in recipe.columns]
    original_ids = find_original_ids(source)
    if original_ids:
        settings["original_ids"] = source.cache.fingerprint([original_ids])[0].digest
    settings |= source.map_identity | identify_code(source.split, recipe.transforms)
    columns = extra_columns(recipe.transforms, recipe.columns)

    def build(workspace: Workspace) -> dict[str, Any]:
        _check_columns(source, recipe)
        try:
            with source.open_cohort(columns, workspace) as (cohort, executor):
                steps = _EventBuild(source, recipe.transforms, recipe.columns, workspace, executor)
                return steps.run(cohort, fit_settings, saved, recipe.extends)
        finally:
            forget_loaded()

    entry = source.entry("events", settings, build, also_from=[saved.holder] if saved else [])
    rows = source.ingest(columns).entry if entry.result["shared_times"] else None
    events = CachedEvents(entry, rows, source, settings, saved, recipe.transforms, columns)
    if saved:
        with suppress(CacheError):  # `setup` warns of that.
            events.profiler.entry()  # Now, so that `setup` finds it on every rank.
    return events


@dataclass(frozen=True)
class _EventBuild:
    source: Source
    transforms: tuple[Transform, ...]
    columns: tuple[SourceColumn, ...]
    workspace: Workspace
    executor: Executor

    def run(
        self, cohort: Cohort, fit_settings: dict[str, Any], saved: SavedFit | None, extends: bool
    ) -> dict[str, Any]:
        root = self.workspace.root
        if saved is None:
            self.workspace.make(root / FIT, lambda: self._fit(cohort, fit_settings).to_bytes())
        elif extends:
            self.workspace.make(root / FIT, partial(self._extend, cohort, saved))
        else:
            self.workspace.make(root / FIT, lambda: saved.content)
        may_share = 2 * len(cohort.parts) <= MAX_SHARDS  # Sharing takes a second map for each.
        encode = partial(
            encode_part,
            fit_path=root / FIT,
            transforms=self.transforms,
            columns=self.columns,
            may_share=may_share,
        )
        tasks = {root / shard_name(part.number): partial(encode, part) for part in cohort.parts}
        self.workspace.make_all(tasks, self.executor, "Encoding shards")

        indexes, tally, shared = [], cohort.ingested.tally, {}
        for part, path in zip(cohort.parts, tasks, strict=True):
            shard = EncodedShard.map(path)
            indexes.append(shard.subjects().with_columns(shard=part.number))
            tally.include(shard.tally.to_list())
            if not shard.has_times:
                shared[path.name] = (
                    part.path.name,
                    cohort.ingested.entry.files[part.path.name].digest,
                )
        subjects = cohort.subjects.join(pl.concat(indexes), on="subject_id", maintain_order="left")
        # A transform may have moved dated rows to the end of their day.
        subjects = subjects.with_columns(pl.col("is_dated") & pl.col("at_midnight"))
        subjects = subjects.drop("digest_time", "at_midnight")
        self.workspace.make(root / SUBJECTS, partial(frame_bytes, subjects, compressed=False))
        tally.note_all(cohort.count_mapped(self.executor))
        n_absent = self.source.count_absent(subjects["subject_id"])
        tally.note(n_absent, "subjects of the split file have no rows")
        findings = sorted(tally.findings(), key=lambda finding: finding.text) + cohort.check_map()
        fitted = None if saved else Fit.from_bytes((root / FIT).read_bytes(), root / FIT).table
        findings += find_oddities(cohort.parts, self.executor, fitted)
        if saved is None:  # Otherwise a pattern may be meant for codes of the fit's own site.
            findings += unmatched_patterns(self.transforms, tally)
        self._check_transforms(fit_settings)
        return {
            "n_shards": len(tasks),
            "n_subjects": len(subjects),
            "n_rows": subjects["n_rows"].sum(),
            "n_stored": (subjects["n_static"] + subjects["n_measurements"]).sum(),
            "splits": cohort.split_sizes(),
            "findings": to_json(findings),
            "has_traces": tally.total(TRACES) > 0,
            "zoned": cohort.ingested.zoned,
            "has_suffixed_life_codes": cohort.ingested.has_suffixed_life_codes,
            "shared_times": shared,
            "digests": cohort.digests(),
        }

    def _fit(self, cohort: Cohort, settings: dict[str, Any]) -> Fit:
        fit = self._learn(cohort, settings, None)
        if not order_matters(self.transforms):
            return fit
        trainers = cohort.subjects.filter(split=TRAIN)["subject_id"]
        return replace(fit, habits=habits_of(sample_order(cohort.parts, trainers)))

    def _extend(self, cohort: Cohort, saved: SavedFit) -> bytes:
        earlier = saved.of_events
        columns = [list(column) for column in new_columns(earlier, self.columns)]
        extended = extend(
            earlier, self._learn(cohort, earlier.settings | {"columns": columns}, earlier)
        )
        return extended.to_bytes() if extended else saved.content

    def _learn(self, cohort: Cohort, settings: dict[str, Any], earlier: Fit | None) -> Fit:
        self.source.require_training(cohort)
        fitter = Fitter(cohort.parts, self.workspace, self.executor)
        drops_unknown = settings["unknown_codes"] == "drop"
        columns = [SourceColumn(*column) for column in settings.get("columns", ())]
        summaries, table, known = fitter.fit(
            self.transforms, settings["normalization"], drops_unknown, columns, earlier
        )
        origin = self.source.describe_origin(cohort)
        trainers = roster_of(cohort.subjects)
        sites = at_their_sites(self.source, cohort.subjects)
        others = tuple(Trainers(origin, roster_of(site)) for site in sites)
        return Fit(settings, origin, summaries, table, trainers, known, other_trainers=others)

    def _check_transforms(self, settings: dict[str, Any]) -> None:
        then = settings["transforms"]
        now = identify_all(self.transforms)
        if json.dumps(then, sort_keys=True) != json.dumps(now, sort_keys=True):
            raise DataError(
                f"A field of {list(self.transforms)}, or a file that one names, changed during "
                "the preparation. Run again, and keep no state in a transform."
            )


def _check_columns(source: Source, recipe: FitRecipe) -> None:
    for name, _ in recipe.columns:
        if not source.has_column(name):
            raise DataError(
                f"A field needs the column {name!r}, and no shard in {source.root} has it. "
                "Correct the name in Column(...), or leave the field out."
            )
    for name in extra_columns(recipe.transforms):
        if not source.has_column(name):
            raise DataError(
                f"A transform needs the column {name!r}, and no shard in {source.root} has it. "
                "Correct the transform's `columns`, or leave the transform out."
            )
