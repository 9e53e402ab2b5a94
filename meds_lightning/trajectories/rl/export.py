"""Trajectories as a d3rlpy dataset, with a record of where they came from."""

import json
import math
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.cache import OWNER, check_replaceable, opens_with, write_atomically
from meds_lightning.errors import DataWarning, SettingError, warn_user
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import plain
from meds_lightning.trajectories.rl.columns import COLUMNS, action_sizes, check_alike, joint_index
from meds_lightning.trajectories.trajectory import PatientTrajectory

FORMAT, VERSION = "meds_lightning.provenance", 1
_PACKAGES = ("meds-lightning", "d3rlpy", "numpy", "polars")


def to_d3rlpy(
    dataset: Sequence[PatientTrajectory], provenance_path: str | Path | None = None
) -> Any:
    """A `d3rlpy.dataset.MDPDataset` with a transition for each step. It needs the `rl` extra.

    Discrete columns become one index: `np.unravel_index(index, action_sizes)` undoes that.

    Args:
        dataset: Trajectories with the same features and actions.
        provenance_path: Where to write, as JSON, what the export was made from.
    """
    path = arguments.optional_path("provenance_path", provenance_path)
    if path is not None:
        check_replaceable("provenance_path", path, "an earlier one", partial(opens_with, FORMAT))
    check_alike(dataset)
    _warn_of_lost_steps(dataset)
    sizes = action_sizes(dataset)
    parts = zip(*map(_rows, dataset), strict=True)
    observations, actions, rewards, terminals, timeouts = map(np.concatenate, parts)
    actions = joint_index(actions, sizes) if sizes else actions.astype(np.float32)
    action_space = "DISCRETE" if sizes else "CONTINUOUS"
    action_size = math.prod(sizes) if sizes else actions.shape[1]

    d3rlpy = arguments.import_extra("d3rlpy", "rl")  # Here alone: it changes torch's settings.
    exported = d3rlpy.dataset.MDPDataset(
        observations.astype(np.float32),
        actions,
        rewards.astype(np.float32),
        terminals.astype(np.float32),
        timeouts.astype(np.float32),
        action_space=d3rlpy.ActionSpace[action_space],
        action_size=action_size,
    )
    if path is not None:
        sidecar = {
            "format": FORMAT,
            "version": VERSION,
            **_provenance(dataset),
            **{name: dataset[0].metadata.get(name) for name in COLUMNS},
            "action_sizes": sizes,
            "action_space": action_space.lower(),
            "action_size": action_size,
            "n_episodes": len(dataset),
            "n_transitions": exported.transition_count,
            "versions": {package: version(package) for package in _PACKAGES},
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(plain(sidecar), indent=2).encode()
        write_atomically(path, content, OWNER)  # It has the fit.
    return exported


def _rows(trajectory: PatientTrajectory) -> tuple[Array, ...]:
    """Observations, actions, rewards, terminals and timeouts."""
    t = trajectory
    states, actions, rewards = t.states, t.actions, t.rewards
    if t.truncated and t.final_state is not None:
        # d3rlpy takes a timed-out episode's last row as a next observation, and no more.
        states = np.vstack([states, t.final_state])
        actions = np.vstack([actions, np.zeros_like(actions[0])])
        rewards = np.append(rewards, 0)
    for name, values in {"states": states, "actions": actions, "rewards": rewards}.items():
        if not np.isfinite(values).all():
            remedy = "Pass normalize=True, or fill them in" if name == "states" else "Fill them in"
            raise SettingError(f"The {name} of {t} have NaN or infinite values. {remedy}.")
    is_last = np.arange(len(states)) == len(states) - 1
    return states, actions, rewards, is_last & (not t.truncated), is_last & t.truncated


def _warn_of_lost_steps(dataset: Sequence[PatientTrajectory]) -> None:
    n = sum(t.truncated and t.final_state is None for t in dataset)
    if n:
        warn_user(
            f"{n:,} truncated trajectories have no final_state, so d3rlpy will not learn from "
            "their last step.",
            DataWarning,
        )


def _provenance(dataset: Sequence[PatientTrajectory]) -> dict[str, Any]:
    """Where trajectories differ, as after joining two splits, each value is listed."""
    records = [t.metadata.get("provenance") or {} for t in dataset]
    merged = {}
    for key in dict.fromkeys(key for record in records for key in record):
        by_identity = {id(record.get(key)): record.get(key) for record in records}
        values = list({json.dumps(v): v for v in map(plain, by_identity.values())}.values())
        merged[key] = values[0] if len(values) == 1 else {"mixed": values}
    return merged
