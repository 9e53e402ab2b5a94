"""A complete cache entry of trajectories, and the episodes read from it."""

import hashlib
import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, offsets
from meds_lightning.cache import Entry, Fingerprint, read_frame
from meds_lightning.cache.entries import hash_of
from meds_lightning.cohort.identities import identities_of
from meds_lightning.cohort.source import Source
from meds_lightning.errors import ShiftWarning
from meds_lightning.findings import (
    DOUBT,
    Finding,
    from_json,
    report_lines,
)
from meds_lightning.loading.guard import Objection
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.stamp import FitFile, Stamp
from meds_lightning.loading.subjects import Subjects, Training, as_records
from meds_lightning.settings.arguments import SECOND
from meds_lightning.settings.split_names import ALL
from meds_lightning.store import Spans, Store
from meds_lightning.trajectories.design import Design
from meds_lightning.trajectories.episodes import OUTCOMES
from meds_lightning.trajectories.fit import TrajectoryFit
from meds_lightning.trajectories.rl.rewards import (
    Reward,
    checked_rewards,
    describe_reward,
    readmitted_within,
)
from meds_lightning.trajectories.saved_fit import StoredFit
from meds_lightning.trajectories.trajectory import PatientTrajectory

EPISODES, FIT, SUBJECTS = "episodes.arrow", "fit.json", "subjects.arrow"
_SOFA = "sofa"
_EPISODES_PER_READ = 256


def shard_name(number: int) -> str:
    return f"{number:05}.safetensors"


@dataclass(frozen=True)
class Points:
    """The mapped shards, and the fit that turns their values into states and actions."""

    store: Store
    fit: TrajectoryFit

    def read(self, points: Spans) -> tuple[Array, Array]:
        """For runs of points, end to end: the raw states, and the action that led to each."""

        def rows(name: str, width: int) -> Array:
            flat = Spans(points.shard, points.start * width, points.length * width)
            return self.store.read(name, flat.pieces()).reshape(-1, width)

        design = self.fit.design
        doses = rows("doses", len(design.actions))
        return rows("states", len(design.columns)), self.fit.actions(doses)


@dataclass(frozen=True)
class PreparedTrajectories:
    entry: Entry
    design: Design
    source: Source
    tables: list[Fingerprint]
    """The files of `cohort`."""
    files: dict[str, Any]
    """The hashes of `cohort`, `code_map` and `fitted_from`, where they are given."""

    @property
    def key(self) -> str:
        return self.entry.key

    @property
    def signature(self) -> Signature:
        return self.fit.signature

    @property
    def splits(self) -> dict[str, int]:
        """The number of subjects in each split."""
        return self.entry.result["splits"]

    @property
    def entries(self) -> list[Entry]:
        return [self.entry]

    @property
    def source_digest(self) -> str:
        read = [file.digest[:16] for file in (*self.tables, self.source.map_file) if file]
        return f"{self.source.digest}, with {hash_of(read)[:16]}" if read else self.source.digest

    @property
    def source_paths(self) -> list[Path]:
        return [*self.source.paths.shards.values(), *(table.path for table in self.tables)]

    @property
    def fit_path(self) -> Path:
        return self.entry.path / FIT

    @cached_property
    def identities(self) -> Subjects:
        table = self.entry.file(SUBJECTS)
        digests = self.entry.result["digests"]
        return identities_of(
            read_frame(table), table, digests, self.source_digest, self.source.split
        )

    @cached_property
    def stamp(self) -> Stamp:
        content, saved = self._saved_fit
        is_borrowed = "fitted_from" in self.files
        if not (is_borrowed or self.design.normalize or self.design.quantile_bins):
            # Nothing was learnt from anyone.
            return Stamp(self.signature, private=FitFile(content))
        training = Training() if is_borrowed else self.identities.training
        roster = as_records(saved.unpack_trainers().to_dict())
        return Stamp.of_fit(self.signature, content, training, roster)

    @property
    def flaws(self) -> list[Objection]:
        if not self.entry.result["has_other_units"]:
            return []
        return [Objection(self.entry.result["shift"], ShiftWarning, waiver="shift")]

    @cached_property
    def fit(self) -> TrajectoryFit:
        _, saved = self._saved_fit
        return TrajectoryFit(self.design, saved.meaning, saved.scaling, saved.edges)

    @cached_property
    def _saved_fit(self) -> tuple[bytes, StoredFit]:
        path = self.entry.file(FIT)
        content = path.read_bytes()
        return content, StoredFit.from_json(content, path)

    @cached_property
    def points(self) -> Points:
        paths = [[self.entry.file(shard_name(n))] for n in range(self.entry.result["n_shards"])]
        return Points(Store(paths), self.fit)

    def episodes(self, split: str) -> pl.DataFrame:
        """A row for each episode, by subject and start."""
        episodes = read_frame(self.entry.file(EPISODES))
        return episodes if split == ALL else episodes.filter(pl.col("split") == split)

    def trajectories(self, split: str, reward: Reward) -> Iterator[PatientTrajectory]:
        """Each episode in memory of its own, in the order of `episodes`."""
        provenance = self._provenance(split) | {"reward": describe_reward(reward)}
        for chunk in self.episodes(split).iter_slices(_EPISODES_PER_READ):
            shard = chunk["shard"].to_numpy()
            first = chunk["first"].to_numpy()
            n_steps = chunk["n_steps"].to_numpy()
            raw, actions = self.points.read(Spans(shard, first, n_steps + 1))
            states = self.fit.states(raw)
            if self.design.normalize:
                states[np.isnan(states)] = 0  # The training mean.
            bounds = offsets(n_steps + 1)
            for row, low, high in zip(chunk.to_dicts(), bounds[:-1], bounds[1:], strict=True):
                steps = np.arange(row["n_steps"])
                trajectory = PatientTrajectory(
                    timestamps=(row["start"] + steps * self.design.boundaries.step) / SECOND,
                    states=states[low : high - 1],
                    actions=actions[low + 1 : high],
                    rewards=np.zeros(len(steps)),
                    terminals=(steps == steps[-1]) & row["terminal"],
                    final_state=states[high - 1],
                    subject_id=row["subject_id"],
                    admission_id=row["admission_id"],
                    metadata=self._metadata(row, raw[low:high].copy()) | {"provenance": provenance},
                )
                trajectory.rewards = checked_rewards(reward, trajectory).copy()
                yield trajectory

    def findings(self) -> Iterator[Finding]:
        """The build's doubts are one finding, since there may be some for every column."""
        result = self.entry.result
        found = from_json(result["findings"])
        doubts = report_lines(finding for finding in found if finding.kind == DOUBT)
        if doubts:
            yield Finding(DOUBT, ALL, None, "\n".join(["Check these trajectories:", *doubts]))
        yield from (finding for finding in found if finding.kind != DOUBT)
        if result["shift"]:
            yield Finding("fit_shift", ALL, None, result["shift"], ShiftWarning)

    def report(self) -> str:
        """A few lines that account for every episode, and for what was left out."""
        result = self.entry.result
        episodes = self.episodes(ALL).with_columns(pl.col("split").fill_null("in no split"))
        splits = sorted(episodes.partition_by("split", as_dict=True).items())
        n_steps = int(episodes["n_steps"].sum())
        return "\n".join(
            [
                f"Read {result['n_rows']:,} rows of {result['n_subjects']:,} subjects.",
                *report_lines(from_json(result["findings"])),
                f"Kept {_sizes(episodes)}, in {self.entry.path}",
                *(f"  {split}: {_sizes(own)}" for (split,), own in splits),
                "Share of the steps at which a feature is unknown, and so imputed:",
                *(f"  {name}: {n / n_steps:.0%}" for name, n in result["n_unknown"].items()),
            ]
        )

    def _metadata(self, row: dict[str, Any], raw: Array) -> dict[str, Any]:
        names = list(self.design.columns)
        sofa = raw[:, names.index(_SOFA)] if _SOFA in names else None
        return {
            **{name: row[name] for name in OUTCOMES},
            "readmitted_within_30_days": readmitted_within(30, row),
            "feature_names": names,
            "action_names": list(self.design.actions),
            "action_sizes": list(self.design.action_sizes),
            "sofa_scores": None if sofa is None else sofa[:-1],
            "final_sofa_score": None if sofa is None else float(sofa[-1]),
            "raw_states": raw,
        }

    def _provenance(self, split: str) -> dict[str, Any]:
        hashes = json.dumps(self.source.hashes, sort_keys=True).encode()
        return {
            "source_fingerprint": f"sha256:{hashlib.sha256(hashes).hexdigest()}",
            "split": split,
            "split_method": deepcopy(self.source.split_identity),
            "settings": self.design.describe(),
            **deepcopy(self.files),
            "bins": deepcopy(self.fit.edges),
            "scaling": deepcopy(self.fit.scaling),
        }


def _sizes(episodes: pl.DataFrame) -> str:
    return (
        f"{len(episodes):,} episodes ({episodes['died'].sum():,} deaths, "
        f"{(~episodes['terminal']).sum():,} truncated) with {episodes['n_steps'].sum():,} steps"
    )
