"""Which stretch of its visible history a sample shows."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from meds_lightning.arrays import Array, noise, ranges
from meds_lightning.errors import SettingError
from meds_lightning.events.samples import Samples
from meds_lightning.events.sharing import shared_start
from meds_lightning.settings.arguments import one_of, optional, whole

Strategy = Literal["random", "balanced_random", "to_end", "from_start", "step_through", "shared"]


@dataclass(frozen=True)
class EventWindows:
    """How one dataset cuts its windows."""

    max_seq_len: int
    strategy: Strategy
    stride: int | None = None
    overlap: int | None = None
    frozen: bool = False
    """Every epoch gets the same random draws."""

    def __post_init__(self) -> None:
        self._strides(np.array([self.max_seq_len]))

    @classmethod
    def pair(
        cls,
        max_seq_len: int,
        strategy: Strategy | None,
        eval_strategy: Strategy | None,
        stride: int | None,
        overlap: int | None,
        labelled: bool,
    ) -> tuple["EventWindows", "EventWindows"]:
        """The windows of training and of evaluation, from the user's arguments."""
        # Positions in a shard are int32. No record is this long, so the limit cuts nothing.
        width = min(whole("max_seq_len", max_seq_len, 1), 2**30)
        default: Strategy = "to_end" if labelled else "random"
        train = default if strategy is None else strategy
        train = _strategy("seq_sampling_strategy", train, labelled)
        evaluate = train if eval_strategy is None else eval_strategy
        evaluate = _strategy("eval_seq_sampling_strategy", evaluate, labelled)
        given = f"step_through_stride={stride!r} and step_through_overlap={overlap!r}"
        n_given = (stride is not None) + (overlap is not None)
        n_needed = 1 if "step_through" in (train, evaluate) else 0
        if n_given != n_needed:
            raise SettingError(
                f"{given} do not go with seq_sampling_strategy={train!r}: give exactly one of "
                "them with 'step_through', and neither otherwise."
            )
        stride = optional(whole, "step_through_stride", stride, 1)
        overlap = optional(whole, "step_through_overlap", overlap)
        training = cls(width, train, stride, overlap)
        return training, replace(training, strategy=evaluate, frozen=True)

    @property
    def is_fixed(self) -> bool:
        return self.strategy not in ("random", "balanced_random")

    def expand(self, samples: Samples) -> Samples:
        """Under `step_through`, one sample for each window. The last ends with the history."""
        if self.strategy != "step_through":
            return samples
        stride = self._strides(samples.room)
        excess = np.maximum(samples.length - samples.room, 0)
        counts = -(-excess // stride) + 1
        parent = np.repeat(np.arange(len(samples)), counts)
        number = ranges(0, counts)
        starts = np.minimum(number * stride[parent], excess[parent])
        previous_end = (number - 1) * stride[parent] + samples.room[parent]
        return replace(
            samples.take(parent),
            step_start=starts,
            n_subject_windows=counts[parent].astype(np.int64),
            sibling=number,
            n_repeated=np.where(number > 0, previous_end - starts, 0),
        )

    def cut(self, samples: Samples, index: Array, seed: int, epoch: int) -> tuple[Array, Array]:
        """The offset in the visible history, and the length, of these samples' windows."""
        length, room = samples.length[index], samples.room[index]

        def draw(limit: Array) -> Array:
            """For each sample, a number from 0 up to, and not including, its limit."""
            bits = noise(index, "window", seed, "frozen" if self.frozen else epoch)
            return (bits % limit.astype(np.uint64)).astype(np.int64)

        excess = np.maximum(length - room, 0)
        if samples.step_start is not None:
            start = samples.step_start[index]
        elif self.strategy == "shared":
            start = shared_start(length, room)
        elif self.strategy == "random":
            start = draw(excess + 1)
        elif self.strategy == "balanced_random":
            # Windows may hang over either end, so every position is equally likely to be in one.
            start = np.where(excess > 0, draw(np.maximum(length + room - 1, 1)) - room + 1, 0)
        else:
            start = excess if self.strategy == "to_end" else np.zeros_like(length)
        first = np.maximum(start, 0)
        return first, np.minimum(start + room, length) - first

    def _strides(self, room: Array) -> Array:
        """How far apart windows with this much room start."""
        if self.stride:
            given = f"step_through_stride={self.stride}"
            strides = np.full_like(room, self.stride)
        else:
            given = f"step_through_overlap={self.overlap}"
            strides = room - (self.overlap or 0)
        if ((strides < 1) | (strides > room)).any():
            raise SettingError(
                f"{given} does not suit a window of {room.min()} (max_seq_len, less any prepended "
                "statics). Use a stride of at most that, or a smaller overlap."
            )
        return strides


def _strategy(name: str, value: Strategy, labelled: bool) -> Strategy:
    strategy = one_of(name, value, get_args(Strategy))
    if strategy == "shared" and not labelled:
        raise SettingError(
            f"{name}='shared' puts several labels in one window, so it needs task_labels_dir or "
            "tasks. To go through whole records without labels, use 'step_through'."
        )
    if labelled and strategy not in ("to_end", "shared"):
        raise SettingError(
            f"{name}={value!r} does not go with task_labels_dir or tasks: a prediction is made "
            "from the history that leads up to it. Use 'to_end' or 'shared', or leave it out."
        )
    return strategy
