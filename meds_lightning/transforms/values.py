"""Transforms of numeric values, by their quantiles in training."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, bisect_right, blocks, ranges, renumber, run_starts
from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import one_of, share, whole
from meds_lightning.settings.recipes import stored_as
from meds_lightning.source import CodedRows, index_in_sorted
from meds_lightning.transforms.base import Traits
from meds_lightning.transforms.coded import CodedTransform
from meds_lightning.transforms.quantiles import ValueSample, merge_samples, sample_values


class _ByQuantiles(CodedTransform):
    """Learns from a sample of each code's training values."""

    def summarize_coded(self, rows: CodedRows) -> pl.DataFrame:
        return sample_values(rows)

    def merge(self, summaries: Sequence[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(map(self._learn, merge_samples(summaries)), rechunk=True)

    @abstractmethod
    def _learn(self, sample: ValueSample) -> pl.DataFrame:
        """The summary's rows for the codes of this sample."""


@stored_as("meds_lightning.ClipOutliers", "lower upper")
@dataclass(frozen=True)
class ClipOutliers(_ByQuantiles):
    """Clips each value to its code's training quantiles.

    Args:
        lower: A quantile, from 0 to 1. Values below it are raised to it.
        upper: A higher quantile. Values above it are lowered to it.
    """

    pipeline_traits = Traits(
        is_coded=True, keeps_events=True, learns_by_code=True, clips_values=True
    )

    lower: float = 0.001
    upper: float = 0.999

    def __post_init__(self) -> None:
        for name in ("lower", "upper"):
            object.__setattr__(self, name, share(name, getattr(self, name)))
        if self.lower >= self.upper:
            raise SettingError(f"lower={self.lower} must be below upper={self.upper}.")

    def _learn(self, sample: ValueSample) -> pl.DataFrame:
        lower, upper = sample.quantiles([self.lower, self.upper]).astype(np.float32).T
        return pl.DataFrame({"code": sample.codes, "lower": lower, "upper": upper})

    def apply_coded(self, rows: CodedRows, summary: pl.DataFrame) -> CodedRows:
        at = pl.Series(index_in_sorted(rows.codes, summary["code"])).replace(-1, None)
        lower = summary["lower"].gather(at).fill_null(-np.inf).to_numpy().astype(np.float32)
        upper = summary["upper"].gather(at).fill_null(np.inf).to_numpy().astype(np.float32)
        return replace(
            rows, value=np.clip(rows.value, lower.take(rows.code), upper.take(rows.code))
        )

    def count_coded(self, before: CodedRows, after: CodedRows) -> dict[str, int]:
        is_clipped = (before.value < after.value) | (before.value > after.value)
        return {"values clipped": int(np.count_nonzero(is_clipped))}


@stored_as("meds_lightning.QuantileBins", "n_bins style")
@dataclass(frozen=True)
class QuantileBins(_ByQuantiles):
    """Replaces each value with a token for its bin among its code's training values.

    A bin includes its lower edge. Tied quantiles make fewer bins, so none is empty in training.

    Args:
        n_bins: The most bins that a code gets.
        style: "fused" makes one token of the code and the bin, such as `HR//BIN_3`. "shared" keeps
            the code and puts `BIN_3` after it.
    """

    pipeline_traits = Traits(
        is_coded=True, keeps_events=True, learns_by_code=True, bins_values=True
    )

    n_bins: int = 10
    style: Literal["fused", "shared"] = "fused"

    def __post_init__(self) -> None:
        whole("n_bins", self.n_bins, 2)
        one_of("style", self.style, ("fused", "shared"))

    def _learn(self, sample: ValueSample) -> pl.DataFrame:
        """A row for each bin: `code`, `bin`, `lower`, `upper` and the median as `typical_value`."""
        edges = sample.quantiles(np.arange(self.n_bins) / self.n_bins).astype(np.float32)
        edges[:, 0] = -np.inf
        code = np.repeat(np.arange(len(sample.codes)), self.n_bins)
        low = sample.bounds[code]
        high = sample.bounds[code + 1]
        just_below = np.nextafter(edges.ravel().astype(np.float64), -np.inf)
        start = bisect_right(sample.values, low, high, just_below)
        stop = np.append(start[1:], len(sample.values))[: len(start)]
        # Where an edge has no value between itself and the last one, the last one serves for both.
        filled = start < stop
        first_edge = np.searchsorted(start, start[filled])
        start, stop = start[filled], stop[filled]
        middle = (sample.values[(start + stop - 1) // 2] + sample.values[(start + stop) // 2]) / 2
        code = code[filled]
        lower = edges.ravel()[first_edge]
        is_last = np.roll(run_starts(code), -1)
        bins = {
            "code": sample.codes[code],
            "bin": ranges(0, np.bincount(code)),
            "lower": lower,
            "upper": np.where(is_last, np.float32("inf"), np.roll(lower, -1)),
            "typical_value": middle.astype(np.float32),
        }
        return pl.DataFrame(bins)

    def tokens(self, summary: pl.DataFrame) -> pl.DataFrame:
        if self.style == "fused":
            meaning = summary.select("bin", "lower", "upper", "typical_value", source_code="code")
            return meaning.with_columns(code=self._names(summary))
        by_code = summary.group_by("code", maintain_order=True).agg(
            bin_edges=pl.col("lower").slice(1), bin_values="typical_value"
        )
        return pl.concat([self._shared(), by_code.with_columns(source_code="code")], how="diagonal")

    def apply_coded(self, rows: CodedRows, summary: pl.DataFrame) -> CodedRows:
        if self.style == "shared":
            self.refuse_clash(rows, self._shared()["code"])
        elif rows.codes.str.contains("//BIN_", literal=True).any():
            self.refuse_clash(rows, self._names(summary))
        at, found = self._find_bins(rows, summary)
        value = rows.value.copy()
        value[at] = np.nan
        if self.style == "shared":
            number = summary["bin"].to_numpy().take(found)
            event = rows.timeline.event_of(at)
            return replace(rows, value=value).insert(self._shared()["code"], number, event, at + 1)
        used, token = renumber(found, len(summary))  # Only the bins that occur need a name.
        code = rows.code.copy()
        code[at] = token + len(rows.codes)
        names = self._names(summary.select("code", "bin")[used])
        return replace(
            rows, codes=pl.concat([rows.codes, names], rechunk=True), code=code, value=value
        )

    def _find_bins(self, rows: CodedRows, summary: pl.DataFrame) -> tuple[Array, Array]:
        """The rows that get a bin, and that bin's row in the summary."""
        bounds = np.append(np.flatnonzero(summary["bin"].to_numpy() == 0), len(summary))
        number = index_in_sorted(rows.codes, summary["code"].gather(bounds[:-1]))
        first = np.where(number < 0, -1, bounds[number])
        stop = np.where(number < 0, 0, bounds[number + 1])
        lower = summary["lower"].to_numpy()
        at = np.flatnonzero(~np.isnan(rows.value))
        found = np.empty_like(at)
        for block in blocks(len(at)):
            code = rows.code.take(at[block])
            value = rows.value.take(at[block])
            # Every value is above its code's first edge. Without bins, this gives -1.
            found[block] = bisect_right(lower, first.take(code) + 1, stop.take(code), value) - 1
        return (at, found) if found.min(initial=0) >= 0 else (at[found >= 0], found[found >= 0])

    def _shared(self) -> pl.DataFrame:
        bins = pl.DataFrame({"bin": np.arange(self.n_bins)})
        description = pl.format("Bin {} of the code before it", "bin")
        return bins.with_columns(code=self._names(bins), description=description)

    def _names(self, bins: pl.DataFrame) -> pl.Series:
        """Numbers are padded with zeros, so that the vocabulary lists the bins in order."""
        name = "BIN_" + pl.col("bin").cast(pl.String).str.zfill(len(str(self.n_bins - 1)))
        name = pl.col("code") + "//" + name if self.style == "fused" else name
        return bins.select(code=name).to_series()
