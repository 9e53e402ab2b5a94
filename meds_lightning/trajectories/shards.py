"""One part of the source as one file of episodes.

The file is safetensors. `states` [points, D] and `doses` [points, A] are stored flat, unscaled and
unbinned, so the source is read once, before anything is fitted. The small frames that go with them
are stored as the bytes of Arrow files.
"""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.cache import ArrayFile, Content, array_content, frame_bytes, read_frame
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.errors import SettingError
from meds_lightning.features.steps import StepGrid
from meds_lightning.findings import Tally
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.trajectories.derived import Derived, derive
from meds_lightning.trajectories.design import Design
from meds_lightning.trajectories.features import Measured
from meds_lightning.trajectories.record import Record
from meds_lightning.trajectories.summaries import Steps

UNKNOWN = "unknown"
"""The tally's key for the number of steps at which a feature has no value."""
_MOST_VALUES = 2**30  # In one shard: 4 GiB.


def build_shard(part: CohortPart, design: Design, listed: Path | None) -> Content:
    """`listed` is this part's share of the cohort table, if there is one."""
    members = part.members()
    tally = Tally()
    rows, cuts = part.read(members)
    tally.note(len(cuts.owners), "row(s) cut at the end of their split's period")
    record = Record(rows)
    stays = read_frame(listed) if listed else None
    episodes, grid = design.boundaries.find(record, members, stays, tally)
    _check_size(episodes, design)

    states = _states(design, record, grid, tally)
    doses = np.empty((len(grid), len(design.actions)), np.float32)
    for number, (name, action) in enumerate(design.actions.items()):
        doses[:, number] = action.doses_at(name, record, grid, tally)
    if np.isinf(states).any() or np.isinf(doses).any():
        raise SettingError(
            "A feature or an action adds up to more than a 32-bit float holds. Check the factors, "
            "and look for placeholder values in the source."
        )

    summaries = Steps.of(design, episodes.filter(split=TRAIN), states, doses).summarize()
    frames = {name: frame_bytes(f) for name, f in {"episodes": episodes, **summaries}.items()}
    arrays: dict[str, Array] = {
        name: np.frombuffer(data, np.uint8) for name, data in frames.items()
    }
    arrays |= {"states": states.ravel(), "doses": doses.ravel()}
    return array_content(arrays, tally.to_list())


def _states(design: Design, record: Record, grid: StepGrid, tally: Tally) -> Array:
    """[points, D]. What is measured comes first, and what is derived from that after it."""
    states = np.empty((len(design.columns), len(grid)), np.float32)
    columns = dict(zip(design.columns, states, strict=True))
    known = dict[str, Array]()
    for name, feature in design.features.items():
        if isinstance(feature, Measured):
            found = feature.states_at(name, record, grid, tally)
            for column, values in zip(feature.column_names(name), found, strict=True):
                known[column] = columns[column]
                known[column][:] = values
    for name, feature in design.features.items():
        if isinstance(feature, Derived):
            values = derive(feature, known, len(grid), tally.about(f"features[{name!r}]"))
            known[name] = columns[name]
            known[name][:] = values
    finals = grid.first + grid.n_steps
    for name in design.features:
        is_unknown = np.isnan(columns[name])
        tally.about(name).count(is_unknown.sum() - is_unknown[finals].sum(), UNKNOWN)
    return states.T


def read_steps(path: Path, design: Design, split: str | None) -> Steps:
    """A shard's steps of one split, or of the subjects in none."""
    episodes = read_stored_frame(path, "episodes").filter(pl.col("split").eq_missing(split))
    arrays = ArrayFile.map(path).arrays
    states = arrays["states"].reshape(-1, len(design.columns))
    doses = arrays["doses"].reshape(-1, len(design.actions))
    return Steps.of(design, episodes, states, doses)


def read_stored_frame(path: Path, name: str) -> pl.DataFrame:
    """`episodes`, or one of the fit's summaries."""
    return pl.read_ipc(ArrayFile.map(path).arrays[name].tobytes())


def read_tally(path: Path) -> list[list[Any]]:
    return ArrayFile.map(path).facts


def _check_size(episodes: pl.DataFrame, design: Design) -> None:
    n_steps = int(episodes["n_steps"].sum())
    if n_steps * (len(design.columns) + len(design.actions)) > _MOST_VALUES:
        longest = episodes.sort("n_steps").row(-1, named=True)
        raise SettingError(
            f"One shard would have {n_steps:,} steps, {longest['n_steps']:,} of them in an episode "
            f"of subject {longest['subject_id']}. Pass a longer step, or max_steps."
        )
