"""Fitting: a pass over the training rows for each transform that learns, then one for the codes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.cache import Workspace, frame_bytes, map_frame
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.errors import DataError, SettingError
from meds_lightning.fit.columns import (
    SourceColumn,
    merge_column,
    mixes_text_and_numbers,
    summarize_column,
)
from meds_lightning.fit.extension import extend_summary
from meds_lightning.fit.learnt import Fit, load_summary
from meds_lightning.fit.pipeline import FittedTransform, Pipeline, check_columns
from meds_lightning.fit.vocabulary import build_table
from meds_lightning.source import CodedRows
from meds_lightning.transforms.base import Transform
from meds_lightning.transforms.coded import learns, runs_coded
from meds_lightning.transforms.quantiles import ValueSample, merge_samples, sample_values
from meds_lightning.transforms.statistics import merge_codes, summarize_codes

_Summarize = Callable[[CodedRows], pl.DataFrame]
_NOTHING_KNOWN = "No training row has a known code. Loosen the transforms that drop codes."


class Summaries(Sequence[pl.DataFrame]):
    """Frames that are read when they are looked at, so a merge need not hold them all."""

    def __init__(self, paths: Sequence[Path], read: Callable[[Path], pl.DataFrame]) -> None:
        self._paths, self._read = paths, read

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        found = self._paths[index]
        return self._read(found) if isinstance(found, Path) else Summaries(found, self._read)


@dataclass(frozen=True)
class _SoFar:
    """The transforms fitted so far, with the paths of their summaries."""

    steps: tuple[tuple[Transform, Path | None], ...]
    drops_unknown: bool

    def needed_by(self, transform: Transform) -> "_SoFar":
        """Without the last steps, if they make no difference to what this transform learns."""
        steps = self.steps
        if runs_coded(transform) and transform.pipeline_traits.learns_from_events:
            while steps and _keeps_events(steps[-1][0]):
                steps = steps[:-1]
        return replace(self, steps=steps)

    def load(self) -> Pipeline:
        steps = (
            FittedTransform(each, load_summary(path) if path else None) for each, path in self.steps
        )
        return Pipeline(tuple(steps), self.drops_unknown)


def _keeps_events(transform: Transform) -> bool:
    return runs_coded(transform) and transform.pipeline_traits.keeps_events


def _summarize(part: CohortPart, so_far: _SoFar, summarize: _Summarize, finished: bool) -> bytes:
    """The only place where a fit reads rows, and it reads the training subjects' alone.

    The result is empty if no row is left to summarize.
    """
    rows, cuts = part.read(part.members(training_only=True))
    pipeline = so_far.load()
    rows = pipeline.apply(rows, cuts, None)
    if finished:
        rows = pipeline.finish(rows, cuts, None)
    return frame_bytes(summarize(rows), compressed=False) if len(rows) else b""


def _summarize_for(transform: Transform, rows: CodedRows) -> pl.DataFrame:
    if runs_coded(transform):
        return _storable(transform.summarize_coded(rows), transform.summarize_coded)
    frame = rows.to_frame()
    check_columns(transform, frame)
    return _storable(transform.summarize(frame), transform.summarize)


def _quartiles(sample: ValueSample) -> pl.DataFrame:
    low, median, high = np.ascontiguousarray(sample.quantiles([0.25, 0.5, 0.75]).T)
    return pl.DataFrame({"code": sample.codes, "center": median, "scale": high - low})


def _merge(transform: Transform, summaries: Summaries, earlier: Fit | None, number: int) -> bytes:
    merged = _storable(transform.merge(summaries), transform.merge)
    return frame_bytes(extend_summary(earlier, number, merged) if earlier else merged)


def _storable(summary: object, maker: Callable[..., Any]) -> pl.DataFrame:
    if not isinstance(summary, pl.DataFrame) or pl.Object in summary.dtypes:
        raise SettingError(
            f"{maker.__qualname__} must return a polars DataFrame with no Python objects in it, "
            "since a fit is saved without pickle."
        )
    return summary


@dataclass(frozen=True)
class Fitter:
    parts: Sequence[CohortPart]
    workspace: Workspace
    executor: Executor

    def fit(
        self,
        transforms: Sequence[Transform],
        normalization: str,
        drops_unknown: bool,
        columns: Sequence[SourceColumn],
        earlier: Fit | None = None,
    ) -> tuple[tuple[pl.DataFrame | None, ...], pl.DataFrame, tuple[pl.DataFrame, ...]]:
        """Each transform's summary, the vocabulary's table, and what is known of each column.

        The summaries of an `earlier` fit stay, and gain only the rows of new codes.
        """
        so_far = _SoFar((), drops_unknown)
        for number, transform in enumerate(transforms):
            path = None
            kept = earlier.summaries[number] if earlier else None
            if kept is not None and not transform.pipeline_traits.learns_by_code:
                path = self.workspace.scratch / f"summary-{number}-kept.arrow"
                self.workspace.make(path, partial(frame_bytes, kept))
            elif learns(transform):
                name = f"{number}-{type(transform).__name__}"
                summarize = partial(_summarize_for, transform)
                summaries = self._pass(name, so_far.needed_by(transform), summarize, finished=False)
                path = self.workspace.scratch / f"summary-{name}.arrow"
                self.workspace.make(path, partial(_merge, transform, summaries, earlier, number))
            so_far = replace(so_far, steps=(*so_far.steps, (transform, path)))

        codes = merge_codes(self._pass("codes", so_far, summarize_codes, finished=True))
        if codes.is_empty():
            raise DataError(_NOTHING_KNOWN)
        pipeline = so_far.load()
        table = build_table(self._scaled(codes, normalization, so_far), pipeline.tokens())
        known = (self._column(number, column, so_far) for number, column in enumerate(columns))
        return tuple(step.summary for step in pipeline.steps), table, tuple(known)

    def _column(self, number: int, column: SourceColumn, so_far: _SoFar) -> pl.DataFrame:
        summarize = partial(summarize_column, column.name)
        summaries = self._pass(f"c{number}-Column", so_far, summarize, finished=False)
        if mixes_text_and_numbers(summaries):
            summarize = partial(summarize, as_text=True)
            summaries = self._pass(f"t{number}-Column", so_far, summarize, finished=False)
        return merge_column(column, summaries)

    def _scaled(self, codes: pl.DataFrame, normalization: str, so_far: _SoFar) -> pl.DataFrame:
        """`codes` with the `center` and `scale` of their values, null for those that have none."""
        if normalization == "robust":
            samples = self._pass("quartiles", so_far, sample_values, finished=True)
            scaling = pl.concat(map(_quartiles, merge_samples(samples)))
        else:
            scaling = codes.drop_nulls("mean").select("code", center="mean", scale="std")
        if normalization == "none":
            scaling = scaling.with_columns(center=0.0, scale=1.0)
        scaling = scaling.with_columns(pl.col("scale").replace(0.0, 1.0))
        return codes.join(scaling, on="code", how="left")

    def _pass(self, name: str, so_far: _SoFar, summarize: _Summarize, finished: bool) -> Summaries:
        tasks = {
            self.workspace.scratch / f"summary-{name}-{part.number}.arrow": partial(
                _summarize, part, so_far, summarize, finished
            )
            for part in self.parts
            if part.trains
        }
        self.workspace.make_all(tasks, self.executor, f"Fitting {name.partition('-')[2] or name}")
        paths = [path for path in tasks if path.stat().st_size]
        if not paths:
            raise DataError(_NOTHING_KNOWN)
        return Summaries(paths, map_frame)
