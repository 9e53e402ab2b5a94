"""The clinicians' policy as probabilities, for off-policy evaluation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from meds_lightning.arrays import Array, Ints, digest, noise, offsets
from meds_lightning.errors import SettingError
from meds_lightning.loading.identity import differences
from meds_lightning.settings.arguments import whole
from meds_lightning.trajectories.rl.columns import (
    action_sizes,
    check_alike,
    columns_of,
    joint_index,
)
from meds_lightning.trajectories.rl.fold_networks import FoldNetworks
from meds_lightning.trajectories.trajectory import PatientTrajectory

_N_FOLDS, _MIN_SUBJECTS = 10, 3
_MOST_ACTIONS = 1_000
_MOST_DEVIATIONS = 8


class BehaviorPolicy:
    """The probability of each joint binned action in a state, learned from logged episodes.

    Actions are numbered as by `to_d3rlpy`. The subjects are dealt into ten folds, and each fold
    has a small network that never saw its subjects' actions.

    Args:
        seed: Decides each subject's fold, and the networks' first weights and batches.
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed = whole("seed", seed)
        self._model: _FittedPolicy | None = None

    def fit(self, episodes: Sequence[PatientTrajectory]) -> Self:
        """Learn from these episodes alone. An unknown value in a state may be NaN."""
        check_alike(episodes)
        sizes = _checked_sizes(episodes)
        subjects = list(map(_subject_of, episodes))
        distinct = sorted(set(subjects))
        if len(distinct) < _MIN_SUBJECTS:
            raise SettingError(
                f"The episodes are of {len(distinct)} subject(s), and cross-fitting needs "
                f"{_MIN_SUBJECTS} or more. Fit on more subjects."
            )
        dealt = np.argsort(noise(np.arange(len(distinct)), "folds", self.seed)) % _N_FOLDS
        folds = dict(zip(distinct, dealt.tolist(), strict=True))
        states = _checked_states(np.concatenate([t.states for t in episodes]))
        actions = joint_index(np.concatenate([t.actions for t in episodes]), sizes)
        fold = np.repeat([folds[subject] for subject in subjects], list(map(len, episodes)))
        scaling = _Scaling.of(states)
        networks = FoldNetworks.fit(scaling(states), actions, fold, math.prod(sizes), self.seed)
        self._model = _FittedPolicy(columns_of(episodes[0]), sizes, folds, scaling, networks)
        return self

    def predict_proba(self, states: ArrayLike) -> Array:
        """[N, actions] for [N, D] states: the mean of the folds' networks.

        For the states of subjects that it was fitted on, use `propensities`.
        """
        model = self._fitted
        states = _checked_states(states)
        if states.shape[1] != model.columns["D"]:
            raise SettingError(
                f"states has {states.shape[1]} columns, and the policy was fitted on "
                f"{model.columns['D']}. Use states with the same features."
            )
        return np.concatenate([p.mean(0) for _, p in model.networks.predict(model.scaling(states))])

    def propensities(self, episodes: Sequence[PatientTrajectory]) -> list[Array]:
        """For each episode, the (T,) probabilities of its logged actions.

        A subject that the policy was fitted on gets those of the network that never saw it.
        """
        model = self._fitted
        if not len(episodes):
            return []
        check_alike(episodes)
        found = differences(model.columns, columns_of(episodes[0]), "in the fit", "here")
        if found:
            raise SettingError(
                f"These episodes are unlike those of the policy:\n{found}\n"
                "Use episodes with the same features and actions."
            )
        lengths = list(map(len, episodes))
        states = model.scaling(_checked_states(np.concatenate([t.states for t in episodes])))
        actions = joint_index(np.concatenate([t.actions for t in episodes]), model.sizes)
        fold = np.repeat([model.folds.get(_subject_of(t), -1) for t in episodes], lengths)
        logged = np.empty(len(actions))
        for block, probabilities in model.networks.predict(states):
            own = fold[block]
            steps = np.arange(probabilities.shape[1])
            by_fold = probabilities[:, steps, actions[block]]
            logged[block] = np.where(own < 0, by_fold.mean(0), by_fold[own, steps])
        return np.split(logged, offsets(lengths)[1:-1])

    @property
    def _fitted(self) -> "_FittedPolicy":
        if self._model is None:
            raise SettingError("This BehaviorPolicy is not fitted yet. Call fit(episodes) first.")
        return self._model


@dataclass(frozen=True)
class _Scaling:
    """States as a network's inputs. That a value is unknown is an input of its own."""

    mean: Array
    deviation: Array
    with_gaps: Ints
    """The columns that were ever unknown."""

    @classmethod
    def of(cls, states: Array) -> "_Scaling":
        known = np.ma.masked_invalid(states)
        mean = known.mean(0, np.float64)
        deviation = known.std(0, np.float64)
        # A column that never varied can have taught nothing, so no value of it may count.
        deviation = np.ma.masked_equal(deviation, 0).filled(np.inf)
        return cls(mean.filled(0), deviation, np.flatnonzero(np.isnan(states).any(0)))

    def __call__(self, states: Array) -> Array:
        scaled = np.nan_to_num((states - self.mean) / self.deviation)
        scaled = scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return np.hstack([scaled, np.isnan(states[:, self.with_gaps])], dtype=np.float32)


@dataclass(frozen=True)
class _FittedPolicy:
    columns: dict[str, Any]
    sizes: list[int]
    folds: dict[str, int]
    scaling: _Scaling
    networks: FoldNetworks


def _subject_of(trajectory: PatientTrajectory) -> str:
    """An episode with no subject is one of its own, and is recognised by its content."""
    t = trajectory
    return digest(t.timestamps, t.states, t.actions) if t.subject_id is None else str(t.subject_id)


def _checked_sizes(episodes: Sequence[PatientTrajectory]) -> list[int]:
    sizes = action_sizes(episodes)
    if sizes is None:
        raise SettingError(
            "BehaviorPolicy needs binned actions, and these are continuous. Give every action "
            "bins or, for your own arrays, set metadata['action_sizes']."
        )
    if math.prod(sizes) > _MOST_ACTIONS:
        raise SettingError(
            f"action_sizes={sizes} make {math.prod(sizes):,} joint actions, and the limit is "
            f"{_MOST_ACTIONS:,}. Use fewer actions, or fewer bins."
        )
    return sizes


def _checked_states(given: ArrayLike) -> Array:
    states = np.asarray(given)
    if states.ndim != 2 or states.dtype.kind not in "biuf" or np.isinf(states).any():
        raise SettingError(
            f"states of shape {states.shape} are not valid: use [N, D] finite numbers, with NaN "
            "where one is unknown."
        )
    return states
