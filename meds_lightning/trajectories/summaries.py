"""What one shard's steps add to a fit, or to the comparison with one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, ranges, run_starts
from meds_lightning.source import NO_TIME, CodedRows, Timeline
from meds_lightning.trajectories.design import Design
from meds_lightning.transforms.quantiles import sample_values

_MOMENTS = pl.Schema(
    {"code": pl.String}
    | dict.fromkeys(("count", "n_subjects", "n_values"), pl.Int64)
    | dict.fromkeys(("mean", "squares"), pl.Float64)
)


@dataclass(frozen=True)
class Steps:
    """Some steps of one shard, by subject, unscaled and unbinned."""

    design: Design
    subject: Ints
    states: Array
    """[D, n]"""
    doses: Array
    """[A, n]"""

    @classmethod
    def of(cls, design: Design, episodes: pl.DataFrame, states: Array, doses: Array) -> "Steps":
        """The steps of these episodes, from their shard's [points, D] and [points, A] arrays."""
        subject = episodes["subject_id"].to_numpy()
        first = episodes["first"].to_numpy()
        n_steps = episodes["n_steps"].to_numpy()
        points = ranges(first, n_steps)
        columns = states.T.take(points, axis=1), doses.T.take(points + 1, axis=1)
        return cls(design, np.repeat(subject, n_steps), *columns)

    def recorded(self) -> dict[str, Array]:
        """Each feature and action, under the name that a message gives it. Masks are left out.

        A zero is NaN here. It is what a sum, a dose or an indicator has where nothing was recorded,
        and so it says nothing of a unit.
        """
        states = dict(zip(self.design.columns, self.states, strict=True))
        doses = zip(self.design.actions, self.doses, strict=True)
        named = {f"features[{name!r}]": states[name] for name in self.design.features}
        named |= {f"actions[{name!r}]": values for name, values in doses}
        return {name: np.where(values == 0, np.nan, values) for name, values in named.items()}

    def summarize(self) -> dict[str, pl.DataFrame]:
        """All that a fit learns from these steps."""
        design = self.design
        columns = zip(design.columns.items(), self.states, strict=True)
        doses = zip(design.actions, self.doses, strict=True)
        found = {
            "moments": self.moments({name: values for (name, scaled), values in columns if scaled}),
            "usual": self.moments(self.recorded()),
        }
        binned = {n: np.where(d > 0, d, np.nan) for n, d in doses if n in design.quantile_bins}
        if binned:
            found["samples"] = self.samples(binned)
        return found

    def moments(self, columns: Mapping[str, Array]) -> pl.DataFrame:
        """Each column's known values, summarised as `summarize_codes` does a code's."""
        rows = []
        for name, column in sorted(columns.items()):
            known = np.flatnonzero(~np.isnan(column))
            n = len(known)
            if n:
                values = column.take(known).astype(np.float64)
                mean = values.cumsum()[-1] / n  # In row order, for the same bits on any machine.
                squares = np.square(values - mean).cumsum()[-1]
                rows.append((name, n, run_starts(self.subject.take(known)).sum(), n, mean, squares))
        return pl.DataFrame(rows, _MOMENTS, orient="row").with_columns(
            n_static=0, n_static_values=0
        )

    def samples(self, columns: Mapping[str, Array]) -> pl.DataFrame:
        """Each column's known values, sampled as `sample_values` does a code's."""

        def as_rows(name: str, column: Array) -> CodedRows:
            known = np.flatnonzero(~np.isnan(column))
            timeline = replace(self._timeline, rows=np.searchsorted(known, self._timeline.rows))
            return CodedRows(timeline, pl.Series([name]), np.zeros_like(known), column.take(known))

        return pl.concat(sample_values(as_rows(*each)) for each in sorted(columns.items()))

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline.of(self.subject, np.full(len(self.subject), NO_TIME))
