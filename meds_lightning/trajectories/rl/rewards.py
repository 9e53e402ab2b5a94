"""Rewards. Reward k is what follows action k, and an unknown outcome earns 0."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import DAY, duration, flag, is_list, optional
from meds_lightning.settings.recipes import Recipe, class_path, plain, revive, stored_as
from meds_lightning.trajectories.rl.collection import EHRDataset
from meds_lightning.trajectories.trajectory import PatientTrajectory, rewarded


class Reward(Recipe, ABC):
    """Subclass it and write `compute`. Rewards are never cached, so no edit goes unnoticed."""

    @abstractmethod
    def compute(self, trajectory: PatientTrajectory) -> Array:
        """A finite reward for each step: shape (T,)."""

    def shape(self, dataset: EHRDataset) -> EHRDataset:
        """A copy of `dataset` with these rewards."""
        origin = describe_reward(self)
        return dataset.copy_with(rewarded(t, checked_rewards(self, t), origin) for t in dataset)


def checked_rewards(reward: Reward, trajectory: PatientTrajectory) -> Array:
    rewards = np.asarray(reward.compute(trajectory), np.float64)
    if rewards.shape != (trajectory.n_steps,):
        raise SettingError(
            f"{type(reward).__name__}.compute returned the shape {rewards.shape} for "
            f"{trajectory}. Return one reward for each step."
        )
    if not np.isfinite(rewards).all():
        raise SettingError(
            f"{type(reward).__name__}.compute returned NaN or an infinite reward for "
            f"{trajectory}. Return 0 where the outcome is unknown."
        )
    return rewards


def describe_reward(reward: Reward) -> dict[str, Any]:
    try:
        return plain(reward)
    except SettingError:  # It holds a function or a model, say.
        return {"class_path": class_path(type(reward))}


@stored_as("meds_lightning.trajectories.MortalityReward")
@dataclass(frozen=True)
class MortalityReward(Reward):
    """On the last step of a finished episode, +1 for survival and -1 for death.

    It is 0 if the outcome is unknown. A truncated episode earns nothing.

    Args:
        within: Counts a death up to this long after the episode's start, such as "90d", in the
            episode or after it. A later one is survival, and a record that ends sooner is unknown.
            By default a death counts if it ends the episode, as `metadata["died"]` says.
        assume_follow_up: Takes a record that falls silent as survival. A span that crosses the
            end of its split's period stays unknown.
    """

    within: str | None = None
    assume_follow_up: bool = False

    def __post_init__(self) -> None:
        optional(duration, "within", self.within)
        if flag("assume_follow_up", self.assume_follow_up) and self.within is None:
            raise SettingError(
                "assume_follow_up=True is about the time after an episode, so it needs within, "
                "such as within='90d'. Give that, or leave it out."
            )

    def compute(self, trajectory: PatientTrajectory) -> Array:
        died = _truth(self, trajectory, "died")
        if self.within is not None and died is not None:
            died = self._dies_in_time(trajectory, died)
        return _at_the_end(trajectory, 0 if died is None else -1 if died else 1)

    def _dies_in_time(self, trajectory: PatientTrajectory, died_in_episode: bool) -> bool | None:
        def time_to(days: float | None) -> float:
            """From the start, in whole microseconds, so that the span's last instant counts."""
            return math.inf if days is None or math.isnan(days) else round((stay + days) * DAY)

        facts = trajectory.metadata
        span = duration("within", self.within)
        stay = _fact(self, trajectory, "days_of_stay")
        death = _fact(self, trajectory, "days_to_death")
        if stay is None or math.isnan(stay):
            return None
        if died_in_episode and time_to(death) == math.inf:  # A user's own metadata may omit it.
            death = 0
        if time_to(death) < math.inf:
            return time_to(death) <= span
        if span <= time_to(facts.get("days_of_follow_up") or 0) < math.inf:
            return False
        is_cut = time_to(facts.get("days_to_split_end")) <= span
        return False if self.assume_follow_up and not is_cut else None


@stored_as("meds_lightning.trajectories.ReadmissionReward", "window assume_follow_up")
@dataclass(frozen=True)
class ReadmissionReward(Reward):
    """On the last step of a finished episode, -1 if another starts within the window, else +1.

    It is 0 after a death in the episode, or within the window and before any readmission. It is 0
    too if the record ends inside the window, since the outcome is then unknown.

    Args:
        window: How long after the episode's end a new start counts, such as "30d". Both ends of
            that span are included.
        assume_follow_up: Takes a record that falls silent as no readmission. A window that crosses
            the end of its split's period stays unknown.
    """

    window: str = "30d"
    assume_follow_up: bool = False

    def __post_init__(self) -> None:
        duration("window", self.window)
        flag("assume_follow_up", self.assume_follow_up)

    def compute(self, trajectory: PatientTrajectory) -> Array:
        facts = trajectory.metadata
        days = duration("window", self.window) / DAY
        if "died" in facts and _truth(self, trajectory, "died") is not False:
            return _at_the_end(trajectory, 0)
        if days == 30 and not self.assume_follow_up:
            readmitted = _truth(self, trajectory, "readmitted_within_30_days")
        else:
            _fact(self, trajectory, "days_to_readmission")
            readmitted = readmitted_within(days, facts, self.assume_follow_up)
        if readmitted is None or (not readmitted and _within(days, facts.get("days_to_death"))):
            return _at_the_end(trajectory, 0)
        return _at_the_end(trajectory, -1 if readmitted else 1)


@stored_as("meds_lightning.trajectories.SofaReward", "feature clip")
@dataclass(frozen=True)
class SofaReward(Reward):
    """The fall in the SOFA score over each step, and 0 where the score at either end is unknown.

    Args:
        feature: The feature that holds the score. By default `metadata["sofa_scores"]` is read,
            which a TrajectoryDataModule fills from the feature named `sofa`.
        clip: Rewards are kept between -clip and clip.
    """

    feature: str | None = None
    clip: float = 5.0

    def __post_init__(self) -> None:
        if not isinstance(self.clip, Real) or not self.clip > 0:
            raise SettingError(f"clip={self.clip!r} is not valid: use a number above 0.")

    def compute(self, trajectory: PatientTrajectory) -> Array:
        scores = self._given(trajectory) if self.feature is None else self._measured(trajectory)
        fall = scores[:-1] - scores[1:]
        return np.where(np.isnan(fall), 0, fall).clip(-self.clip, self.clip)

    def _given(self, trajectory: PatientTrajectory) -> Array:
        facts, n = trajectory.metadata, trajectory.n_steps
        if facts.get("sofa_scores") is None:
            raise SettingError(
                f"SofaReward finds no score in {trajectory}. Name a feature 'sofa', pass "
                "SofaReward(feature=...), or set metadata['sofa_scores']."
            )
        scores = np.array(facts["sofa_scores"], np.float64)
        if scores.shape not in ((n,), (n + 1,)):
            raise SettingError(
                f"sofa_scores has the shape {scores.shape} in {trajectory}. Give a score for each "
                "step and, if it is known, one more for the final state."
            )
        return np.append(scores, np.array(facts.get("final_sofa_score"), np.float64))[: n + 1]

    def _measured(self, trajectory: PatientTrajectory) -> Array:
        names = list(_fact(self, trajectory, "feature_names"))
        if self.feature not in names:
            raise SettingError(f"feature={self.feature!r} is not valid: use one of {names}.")
        column = names.index(self.feature)
        final = trajectory.final_state
        if "raw_states" in trajectory.metadata:  # The states themselves may be scaled and imputed.
            raw = trajectory.metadata["raw_states"]
            if raw is None:
                raise SettingError(
                    f"The states of {trajectory} were replaced, so its unscaled score is unknown. "
                    "Shape the rewards first, or remove metadata['raw_states'] to use the states."
                )
            return raw[:, column].astype(np.float64)
        return np.append(trajectory.states[:, column], np.nan if final is None else final[column])


@stored_as("meds_lightning.trajectories.CompositeReward", "components")
@dataclass(frozen=True)
class CompositeReward(Reward):
    """A weighted sum of rewards.

    Args:
        components: Pairs of a reward and its weight.
    """

    components: list[tuple[Reward, float]]

    def __post_init__(self) -> None:
        def is_pair(item: object) -> bool:
            match item:
                case [_, Real() as weight]:
                    return math.isfinite(weight)
            return False

        given = self.components
        if not (is_list(given) and given and all(map(is_pair, given))):
            raise SettingError(
                f"components={given!r} is not valid: use pairs of a reward and its weight, such as "
                "[(MortalityReward(), 1.0), (SofaReward(), 0.1)]."
            )
        pairs = [(revive(Reward, "components", each), float(weight)) for each, weight in given]
        object.__setattr__(self, "components", pairs)

    def compute(self, trajectory: PatientTrajectory) -> Array:
        return np.sum([w * checked_rewards(each, trajectory) for each, w in self.components], 0)


def readmitted_within(
    days: float, facts: Mapping[str, Any], assume_follow_up: bool = False
) -> bool | None:
    """From an episode's metadata. None if the record does not tell."""
    if facts.get("died"):
        return False
    if _within(days, facts["days_to_readmission"]):
        return True
    if _within(days, facts.get("days_to_death")):
        return False
    if assume_follow_up:
        return None if _within(days, facts.get("days_to_split_end")) else False
    return False if (facts.get("days_of_follow_up") or 0) >= days else None


def _within(days: float, delay: float | None) -> bool:
    return delay is not None and delay <= days


def _at_the_end(trajectory: PatientTrajectory, outcome: float) -> Array:
    return np.where(trajectory.terminals, float(outcome), 0.0)


def _fact(reward: Reward, trajectory: PatientTrajectory, key: str) -> Any:
    if key not in trajectory.metadata:
        raise SettingError(
            f"{reward} needs metadata[{key!r}], which {trajectory} lacks. Set it, or take the "
            "episodes from a TrajectoryDataModule."
        )
    return trajectory.metadata[key]


def _truth(reward: Reward, trajectory: PatientTrajectory, key: str) -> bool | None:
    value = _fact(reward, trajectory, key)
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return None
    if value not in (True, False):
        raise SettingError(
            f"{key}={value!r} in {trajectory} is not valid: use True, False or None."
        )
    return bool(value)
