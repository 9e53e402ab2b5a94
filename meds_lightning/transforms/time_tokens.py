"""Tokens for time: gaps between events, age, and the ends of a record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, offsets, run_starts
from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import DAY, SECOND, YEAR, duration, is_list, whole
from meds_lightning.settings.recipes import plain, stored_as
from meds_lightning.source import NO_TIME, CodedRows, life
from meds_lightning.transforms.base import Traits
from meds_lightning.transforms.coded import CodedTransform
from meds_lightning.transforms.quantiles import merge_samples, sample_values

START, END = "TIMELINE//START", "TIMELINE//END"
GAP_QUANTILES = "gap_quantiles_v1"
"""A column of a fit that only generation reads. No model's input depends on it."""
_N_QUANTILES = 256


def _spans(lower: Sequence[object], unit: str = "") -> list[str]:
    """In words, the bins that start at these edges."""
    closed = [f"{low} to under {high}{unit}" for low, high in pairwise(lower)]
    return [*closed, f"{lower[-1]}{unit} or more"]


@stored_as("meds_lightning.TimeGapTokens", "edges")
@dataclass(frozen=True)
class TimeGapTokens(CodedTransform):
    """Starts each event but a subject's first with a token for the time since the one before.

    Args:
        edges: Ascending durations. `("1h", "1d")` makes three tokens: for gaps of under an hour,
            of an hour to under a day, and of a day or more.
    """

    pipeline_traits = Traits(
        is_coded=True, learns_from_events=True, makes_time_tokens=True, marks_gaps=True
    )

    edges: tuple[str, ...] = (
        *("5m", "15m", "1h", "2h", "6h", "12h", "1d", "3d"),
        *("1w", "2w", "1mo", "3mo", "6mo", "1y", "3y", "10y"),
    )

    def __post_init__(self) -> None:
        if not is_list(self.edges) or not self.edges:
            raise SettingError(f"edges={self.edges!r} is not valid: use a list like ['1h', '1d'].")
        object.__setattr__(self, "edges", tuple(plain(self.edges)))  # As a saved fit has them.
        if (np.diff(self._lower_edges()) <= 0).any():
            raise SettingError(f"edges={self.edges!r} is not valid: put them in ascending order.")

    def summarize_coded(self, rows: CodedRows) -> pl.DataFrame:
        """For each bin that has gaps: their `count`, their sum in `days`, and a sample of them."""
        events, gaps, bins = self._gaps(rows)
        sizes = np.bincount(events, minlength=len(rows.timeline.time))
        numbers = pl.Series([f"{n:09}" for n in range(len(self.edges) + 1)])
        seconds = (gaps / SECOND).astype(np.float32)  # In which whole hours and days are exact.
        sample = sample_values(
            CodedRows(replace(rows.timeline, rows=offsets(sizes)), numbers, bins, seconds)
        )
        count = np.bincount(bins)
        days = np.bincount(bins, gaps / DAY).astype(np.float64)
        return sample.with_columns(count=count[count > 0], days=days[count > 0])

    def merge(self, summaries: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """Each bin's mean and quantiles in training. An empty bin has its middle, or its edge."""
        lower = self._lower_edges()
        count, days = np.zeros((2, len(lower)))
        for summary in summaries:
            bins = summary["code"].cast(pl.Int64).to_numpy()
            count[bins] += summary["count"].to_numpy()
            days[bins] += summary["days"].to_numpy()
        middle = (lower / DAY + np.append(lower[1:], lower[-1]) / DAY) / 2
        quantiles = np.repeat(middle[:, None] * DAY, _N_QUANTILES, axis=1)
        levels = (np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES
        for sample in merge_samples(summaries):
            at = sample.bounds[:-1, None] + np.diff(sample.bounds)[:, None] * levels
            bins = sample.codes.cast(pl.Int64).to_numpy()
            quantiles[bins] = sample.values[at.astype(np.int64)] * SECOND
        means = np.divide(days, count, middle, where=count > 0)
        return pl.DataFrame({"typical_gap_days": means, GAP_QUANTILES: self._in_bins(quantiles)})

    def tokens(self, summary: pl.DataFrame) -> pl.DataFrame:
        lower = self._lower_edges() / DAY
        upper = np.append(lower[1:], np.inf)
        texts = [f"{span} since the last event" for span in _spans(["0", *self.edges])]
        return summary.drop(GAP_QUANTILES, strict=False).with_columns(
            code=self._names(), lower=lower, upper=upper, description=pl.Series(texts)
        )

    def lengths(self, summary: pl.DataFrame) -> dict[str, Ints]:
        """For each token, equally likely lengths of its gap: ascending, in microseconds.

        A summary without quantiles gives each token just its mean.
        """
        if GAP_QUANTILES in summary.columns:
            lengths = summary[GAP_QUANTILES].to_numpy()
        else:
            lengths = self._in_bins(summary["typical_gap_days"].to_numpy()[:, None] * DAY)
        return dict(zip(self._names(), lengths, strict=True))

    def apply_coded(self, rows: CodedRows, summary: Any) -> CodedRows:
        self.refuse_clash(rows, self._names())
        events, _, bins = self._gaps(rows)
        return rows.insert(self._names(), bins, events)

    def _lower_edges(self) -> Ints:
        return np.array([0, *(duration("edges", edge) for edge in self.edges)])

    def _in_bins(self, lengths: Array) -> Ints:
        """Microseconds, with a row for each bin. Rounding must not carry one over an edge."""
        lower = self._lower_edges()[:, None]
        last = np.append(lower[1:] - 1, [[np.iinfo(np.int64).max]], axis=0)
        return np.rint(lengths).astype(np.int64).clip(np.maximum(lower, 1), np.maximum(last, 1))

    def _names(self) -> pl.Series:
        spans = zip(["0", *self.edges], [*self.edges, "inf"], strict=True)
        return pl.Series([f"TIME_GAP//{low}-{high}" for low, high in spans])

    def _gaps(self, rows: CodedRows) -> tuple[Ints, Ints, Ints]:
        """Each event that follows another, its gap, and the gap's bin."""
        events, gaps = rows.timeline.gaps()
        return events, gaps, np.searchsorted(self._lower_edges(), gaps, side="right") - 1


@stored_as("meds_lightning.AgeTokens", "years max_age")
@dataclass(frozen=True)
class AgeTokens(CodedTransform):
    """Starts the first event in each band of age with a token for it, from `MEDS_BIRTH` on.

    Args:
        years: The width of a band, in years of 365.25 days.
        max_age: Everyone of this age or older is in one last band.
    """

    pipeline_traits = Traits(is_coded=True, makes_time_tokens=True)

    years: int = 5
    max_age: int = 100

    def __post_init__(self) -> None:
        whole("years", self.years, 1)
        whole("max_age", self.max_age, 1)

    def tokens(self, summary: Any) -> pl.DataFrame:
        lower = [*range(0, self.max_age, self.years), self.max_age]
        upper = [*lower[1:], np.inf]
        names = [f"AGE//{low}-{high}" for low, high in zip(lower, upper, strict=True)]
        edges = {"lower": np.array(lower, float), "upper": np.array(upper, float)}
        texts = [f"Aged {span}" for span in _spans(lower, " years")]
        return pl.DataFrame({"code": names, **edges, "description": texts})

    def apply_coded(self, rows: CodedRows, summary: Any) -> CodedRows:
        bands = self.tokens(summary)
        timeline = rows.timeline
        self.refuse_clash(rows, bands["code"])
        birth = timeline.for_events(life.time_of_first(rows, life.BIRTH))
        age = np.where(timeline.is_timed & (birth != NO_TIME), (timeline.time - birth) // YEAR, -1)
        band = np.searchsorted(bands["lower"].to_numpy(), age, side="right") - 1
        events = np.flatnonzero(run_starts(band) & (band >= 0))  # Statics part the subjects.
        return rows.insert(bands["code"], band[events], events)

    def count_coded(self, before: CodedRows, after: CodedRows) -> dict[str, int]:
        has_rows = np.diff(before.timeline.subject_rows) > 0
        without = has_rows & (life.time_of_first(before, life.BIRTH) == NO_TIME)
        return {"subjects without MEDS_BIRTH": int(without.sum())}


@stored_as("meds_lightning.TimelineTokens")
@dataclass(frozen=True)
class TimelineTokens(CodedTransform):
    """Starts a record's first event with `TIMELINE//START`, and ends it with `TIMELINE//END`.

    The end is an event of its own, one microsecond later. It gives the future away, so labelled
    samples never see it, and a record that a split cut has none. To keep that certain, this runs
    after all other transforms, wherever it stands in the list.
    """

    pipeline_traits = Traits(is_coded=True, makes_time_tokens=True, marks_ends=True)

    def tokens(self, summary: Any) -> pl.DataFrame:
        texts = ["The start of the record", "The end of the record"]
        return pl.DataFrame({"code": [START, END], "description": texts})

    def apply_coded(self, rows: CodedRows, summary: Any) -> CodedRows:
        tokens = pl.Series([START, END])
        timeline = rows.timeline
        self.refuse_clash(rows, tokens)
        has_events = np.diff(timeline.events) > 1
        after = timeline.events[1:][has_events]
        longer = replace(
            timeline,
            events=timeline.events + offsets(has_events),
            time=np.insert(timeline.time, after, timeline.time[after - 1] + 1),
            rows=np.insert(timeline.rows, after, timeline.rows[after]),
        )
        first_and_last = np.column_stack((longer.events[:-1] + 1, longer.events[1:] - 1))
        events = first_and_last[has_events].ravel()
        return replace(rows, timeline=longer).insert(tokens, np.arange(len(events)) % 2, events)
