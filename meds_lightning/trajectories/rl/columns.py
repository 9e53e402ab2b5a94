"""The columns that a list of trajectories share, and their binned actions as one number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError, SettingWarning, warn_user
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import plain
from meds_lightning.trajectories.trajectory import PatientTrajectory

COLUMNS = ("feature_names", "action_names", "action_sizes")


def check_alike(dataset: Sequence[PatientTrajectory]) -> None:
    if not len(dataset):
        raise SettingError("There are no trajectories. Choose a split that has episodes.")
    first = columns_of(dataset[0])
    for trajectory in dataset:
        for name, value in columns_of(trajectory).items():
            if value != first[name]:
                raise SettingError(
                    f"{name} is {first[name]} in {dataset[0]} and {value} in {trajectory}. "
                    "Use only trajectories with the same features and actions."
                )


def columns_of(t: PatientTrajectory) -> dict[str, Any]:
    widths = {"D": t.states.shape[1], "A": t.actions.shape[1]}
    return widths | {name: plain(t.metadata.get(name)) for name in COLUMNS}


def action_sizes(dataset: Sequence[PatientTrajectory]) -> list[int] | None:
    """The number of choices in each column, or None if the actions are continuous."""
    sizes = plain(dataset[0].metadata.get("action_sizes"))
    width = dataset[0].actions.shape[1]
    if sizes is None:
        if any(t.actions.dtype.kind == "f" for t in dataset):
            return None
        sizes = (np.max([t.actions.max(axis=0) for t in dataset], axis=0) + 1).tolist()
        warn_user(
            f"The actions are whole numbers, so they are taken as discrete, with {sizes} choices. "
            "Another split may differ: set metadata['action_sizes'], or give floats.",
            SettingWarning,
        )
    if not isinstance(sizes, list) or len(sizes) != width:
        raise SettingError(f"action_sizes={sizes!r} is not valid: use a list of {width}.")
    if all(size is None for size in sizes):
        return None
    if None in sizes:
        raise SettingError(
            f"One joint action cannot mix discrete and continuous ones (action_sizes={sizes}). "
            "Give bins to every action, or to none."
        )
    return [arguments.whole("action_sizes", size, 1) for size in sizes]


def joint_index(actions: Array, sizes: list[int]) -> Array:
    wrong = ((actions < 0) | (actions >= sizes) | (actions % 1 != 0)).any(axis=1)
    if wrong.any():
        raise SettingError(
            f"The action {actions[wrong.argmax()].tolist()} does not fit action_sizes={sizes}. "
            "A discrete action is a whole number from 0, below its size."
        )
    return np.asarray(np.ravel_multi_index(tuple(actions.astype(np.int64).T), sizes))
