"""Episodes as padded windows of steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, digest, offsets, ranges
from meds_lightning.errors import SettingError
from meds_lightning.loading.dataset import BatchDataset
from meds_lightning.loading.plan import Step
from meds_lightning.settings.arguments import share, whole
from meds_lightning.source import TIME
from meds_lightning.store import Spans
from meds_lightning.trajectories.batch import TrajectoryBatch
from meds_lightning.trajectories.prepared import Points


@dataclass(frozen=True)
class StepWindows:
    window: int
    stride: int
    discount: float

    @classmethod
    def checked(cls, window: object, stride: object, discount: object) -> "StepWindows":
        width = whole("window", window, 1)
        gap = width if stride is None else whole("stride", stride, 1)
        if gap > width:
            raise SettingError(
                f"stride={gap} is above window={width}, so steps would be skipped. Lower it."
            )
        return cls(width, gap, share("discount", discount))


class TrajectoryDataset(BatchDataset[TrajectoryBatch]):
    """The windows of one split, numbered by subject, then episode, then start."""

    def __init__(
        self, points: Points, episodes: pl.DataFrame, rewards: Iterable[Array], windows: StepWindows
    ) -> None:
        super().__init__()
        self._points, self._windows = points, windows
        self._names = episodes.select("subject_id", "admission_id", "start")
        columns = ("subject_id", "start", "shard", "first", "n_steps", "terminal")
        self._episodes = {name: episodes[name].to_numpy() for name in columns}
        n_steps = self._episodes["n_steps"]
        counts = 1 - np.minimum(windows.window - n_steps, 0) // windows.stride
        self._episode = np.repeat(np.arange(len(episodes)), counts)
        self._start = ranges(0, counts) * windows.stride
        self._first_step = offsets(n_steps)
        self._rewards, self._returns = np.empty((2, self._first_step[-1]), np.float32)
        for first, own in zip(self._first_step[:-1], rewards, strict=True):
            self._rewards[first : first + len(own)] = own
            self._returns[first : first + len(own)] = _returns_to_go(own, windows.discount)

    def __len__(self) -> int:
        return len(self._start)

    def gather(self, step: Step) -> TrajectoryBatch:
        episode, start = self._episode[step.samples], self._start[step.samples]
        own = {name: values[episode] for name, values in self._episodes.items()}
        width = self._windows.window
        length = np.minimum(own["n_steps"] - start, width)
        # A window of n steps has n + 1 points: the last is only ever a next state.
        is_point = np.arange(width + 1) <= length[:, None]
        mask = is_point[:, 1:]
        raw, actions = self._points.read(Spans(own["shard"], own["first"] + start, length + 1))
        states = self._points.fit.states(raw)
        known = ~np.isnan(states)
        states = _padded(np.where(known, states, 0), is_point)
        known = _padded(known, is_point)
        timesteps = (start[:, None] + np.arange(width)) * mask
        is_last = mask & (timesteps == own["n_steps"][:, None] - 1)
        steps = ranges(self._first_step[episode] + start, length)
        fields = {
            "states": np.where(mask[..., None], states[:, :-1], 0),
            "actions": _padded(actions, is_point)[:, 1:],
            "rewards": _padded(self._rewards[steps], mask),
            "next_states": states[:, 1:],
            "terminals": is_last & own["terminal"][:, None],
            "truncations": is_last & ~own["terminal"][:, None],
            "returns_to_go": _padded(self._returns[steps], mask),
            "mask": mask,
            "state_known": known[:, :-1] & mask[..., None],
            "next_state_known": known[:, 1:],
            "timesteps": timesteps,
            "subject_id": own["subject_id"],
            "episode_index": episode,
            "window_start": start,
            "sample_index": step.samples.astype(np.int64),
            "is_filler": np.full(len(episode), step.is_filler),
        }
        return TrajectoryBatch.of({name: np.ascontiguousarray(a) for name, a in fields.items()})

    def identity(self) -> dict[str, Any]:
        return {**self._digests, **vars(self._windows)}

    def subject_ids(self, samples: Ints | slice = slice(None)) -> Ints:
        return np.unique(self._episodes["subject_id"][self._episode[samples]])

    def identify(self, samples: Ints) -> pl.DataFrame:
        return self._names[self._episode[samples]].select(
            "subject_id",
            "admission_id",
            episode_start=pl.col("start").cast(TIME),
            window_start=pl.Series(self._start[samples]),
        )

    @cached_property
    def _digests(self) -> dict[str, str]:
        facts = (self._episodes[name] for name in ("subject_id", "start", "n_steps", "terminal"))
        return {"samples": f"{len(self)} ({digest(*facts)})", "rewards": digest(self._rewards)}


def _returns_to_go(rewards: Array, discount: float) -> list[float]:
    return list(accumulate(rewards[::-1].tolist(), lambda later, now: now + discount * later))[::-1]


def _padded(values: Array, mask: Array) -> Array:
    padded = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    padded[mask] = values
    return padded
