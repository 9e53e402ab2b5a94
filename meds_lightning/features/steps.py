"""The times at which episodes are observed, and what falls between them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meds_lightning.arrays import Array, Ints, offsets, ranges
from meds_lightning.features.moments import Times
from meds_lightning.source import NO_TIME


class Overlaps(NamedTuple):
    """Which span shares the time from `low` to `high` with the step that ends at which point."""

    span: Ints
    point: Ints
    low: Ints
    high: Ints


@dataclass(frozen=True)
class StepGrid:
    """An episode of T steps has T + 1 points: t_0 to t_T-1, and then its stop.

    Point k owns the time (t_k-1, t_k]. What happens there is part of state k and of action k - 1,
    and this is the only place that says so. Points are numbered through all the episodes.
    """

    subject: Ints
    start: Ints
    stop: Ints
    is_open: Array
    """Whether the record ends before the episode does."""
    step: int

    @cached_property
    def n_steps(self) -> Ints:
        return -((self.start - self.stop) // self.step)

    @cached_property
    def first(self) -> Ints:
        """Each episode's first point."""
        return offsets(self.n_steps + 1)[:-1]

    @cached_property
    def episode(self) -> Ints:
        """Each point's episode."""
        return np.repeat(np.arange(len(self.start)), self.n_steps + 1)

    @cached_property
    def time(self) -> Ints:
        """Each point's time."""
        regular = self.start[self.episode] + ranges(0, self.n_steps + 1) * self.step
        return np.minimum(regular, self.stop[self.episode])

    def __len__(self) -> int:
        return len(self.episode)

    def seen(self, rows: Times, lookback: int = 0) -> tuple[Ints, Ints]:
        """The rows that states see, in order, and the first point to see each.

        Point 0 sees the static rows, and those from `lookback` before the start up to the start.
        """
        subject = self.subject
        lows = rows.begin(subject), rows.after(subject, self.start - lookback - 1)
        highs = rows.after(subject, NO_TIME), rows.after(subject, self.stop)
        low = np.column_stack(lows).ravel()
        high = np.column_stack(highs).ravel()
        row = ranges(low, high - low)
        episode = np.repeat(np.arange(len(low)) // 2, high - low)
        return row, self._point(episode, rows.time[row])

    def given(self, rows: Times) -> tuple[Ints, Ints]:
        """The rows that fall in a step, and the point at which that step ends."""
        low = rows.after(self.subject, self.start)
        high = rows.after(self.subject, self.stop)
        row = ranges(low, high - low)
        episode = np.repeat(np.arange(len(low)), high - low)
        return row, self._point(episode, rows.time[row])

    def overlaps(self, subject: Ints, begin: Ints, end: Ints) -> Overlaps:
        """Cut spans of positive length, given by subject and `begin`, at the steps' bounds."""
        span, episode = self._meetings(subject, begin, end)
        first = self._point(episode, np.maximum(begin[span], self.start[episode]) + 1)
        n_points = self._point(episode, np.minimum(end[span], self.stop[episode])) - first + 1
        span = np.repeat(span, n_points)
        point = ranges(first, n_points)
        low = self.time[point - 1]
        high = self.time[point]
        return Overlaps(span, point, np.maximum(begin[span], low), np.minimum(end[span], high))

    def running(self, subject: Ints, begin: Ints, end: Ints) -> tuple[Ints, Ints]:
        """Which of such spans holds which point. A span includes its `begin`, and not its `end`."""
        span, episode = self._meetings(subject, begin - 1, end)
        first = self._point(episode, begin[span])
        stop = self.stop[episode]
        n_points = self._point(episode, np.minimum(end[span], stop)) + (end[span] > stop) - first
        return np.repeat(span, n_points), ranges(first, n_points)

    def _meetings(self, subject: Ints, begin: Ints, end: Ints) -> tuple[Ints, Ints]:
        """Each pair of a span and an episode that share some time, by span.

        Episodes may lie within each other. But of two that meet, one starts within the other.
        """
        spans = Times(subject, begin)
        starts = Times(self.subject, self.start)
        low = spans.after(self.subject, self.start - 1)
        n_spans = spans.after(self.subject, self.stop - 1) - low
        first = starts.after(subject, begin)
        n_episodes = starts.after(subject, end - 1) - first
        span = np.append(ranges(low, n_spans), np.repeat(np.arange(len(spans)), n_episodes))
        episode = np.append(np.repeat(np.arange(len(starts)), n_spans), ranges(first, n_episodes))
        order = np.argsort(span, kind="stable")
        return span[order], episode[order]

    def _point(self, episode: Ints, time: Ints) -> Ints:
        start = self.start[episode]
        return self.first[episode] - (start - np.maximum(time, start)) // self.step
