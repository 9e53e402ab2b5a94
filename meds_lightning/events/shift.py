"""The two sides of comparing events with a fit: the data's profile, and the fit's reference.

Values are taken before clipping and bins, which would hide another unit. The profile is a cache
entry of its own, so that only a comparison with a fit pays for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.cache import (
    Entry,
    Workspace,
    frame_bytes,
    read_frame,
)
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.cohort.source import Source
from meds_lightning.fit import comparison
from meds_lightning.fit.learnt import Fit, forget_loaded, load_fit
from meds_lightning.fit.order import describe_other_order, sample_order
from meds_lightning.fit.pipeline import FittedTransform
from meds_lightning.source import CodedRows, factorize
from meds_lightning.source.cuts import Cuts
from meds_lightning.transforms import Transform
from meds_lightning.transforms.coded import pattern_of, runs_coded
from meds_lightning.transforms.quantiles import sample_values
from meds_lightning.transforms.statistics import count_codes

VERSION = 2
_FILE = "profile.arrow"


@dataclass(frozen=True)
class Profiler:
    """Makes the profile that belongs to an entry of events."""

    events: Entry
    fit_name: str
    source: Source
    transforms: Sequence[Transform]
    columns: Sequence[str]
    """What the entry of events read of the source, beside the usual columns."""

    def entry(self) -> Entry:
        """It is built if need be."""
        return self.source.cache.entry(
            "profile",
            settings={"version": VERSION, "events": self.events.key},
            sources={},
            origin=self.source.root,
            build=self._build,
        )

    def read(self) -> pl.DataFrame:
        """`split`, `code`, `n_subjects`, the `n_valued` of those with a value, `median` and `p90`.

        The split "all" has every subject.
        """
        return read_frame(self.entry().file(_FILE))

    def other_order(self) -> str | None:
        """The finding that the rows of an event come in another order than in training."""
        return self.entry().result["other_order"]

    def _build(self, workspace: Workspace) -> dict[str, Any]:
        fit_path = self.events.file(self.fit_name)
        with self.source.open_cohort(self.columns, workspace) as (cohort, pool):
            pieces = []
            for part in cohort.parts:
                for split in part.members()["split"].unique().sort():
                    pieces.append(
                        (split, partial(_summarize, part, split, fit_path, self.transforms))
                    )
            profile = comparison.profile_splits(pieces, workspace, pool)
            habits = load_fit(fit_path).habits
            other_order = None
            if habits is not None:
                order = sample_order(cohort.parts, cohort.subjects["subject_id"])
                other_order = describe_other_order(habits, order)
        forget_loaded()
        workspace.make(workspace.root / _FILE, partial(frame_bytes, profile))
        return {"other_order": other_order}


def _summarize(
    part: CohortPart, split: str | None, fit_path: Path, transforms: Sequence[Transform]
) -> bytes:
    rows, cuts = part.read(part.members().filter(pl.col("split").eq_missing(split)))
    fit = load_fit(fit_path)
    unbinned = list(takewhile(lambda each: not each.pipeline_traits.bins_values, transforms))
    return summarize_rows(
        _in_terms_of(fit, transforms, rows, cuts), _in_terms_of(fit, unbinned, rows, cuts)
    )


def summarize_rows(rows: CodedRows, values: CodedRows) -> bytes:
    """A piece of a profile: the codes of `rows`, and their `values` before any bins."""
    valued = count_codes(values.filter(~np.isnan(values.value)))
    summary = count_codes(rows).drop("count")
    for more in (valued.select("code", n_valued="n_subjects"), sample_values(values)):
        summary = summary.join(more, on="code", how="left")
    return frame_bytes(summary.sort("code"), compressed=False)


def _in_terms_of(
    fit: Fit, transforms: Sequence[Transform], rows: CodedRows, cuts: Cuts
) -> CodedRows:
    """The rows with the codes that the fit knows, since a transform may merge or rename them."""
    pipeline = fit.pipeline(transforms)
    steps = _steps_that_rewrite(pipeline.steps)
    if not steps:
        return rows
    rows = replace(pipeline, steps=steps).apply(rows, cuts, None)
    at = pl.Series(fit.rows_of(rows.codes)).replace(-1, None)
    source_codes = fit.table["source_code"].gather(at).zip_with(at.is_not_null(), rows.codes)
    codes, number = factorize(source_codes)
    return replace(rows, codes=codes, code=number.take(rows.code))


def _steps_that_rewrite(steps: Sequence[FittedTransform]) -> tuple[FittedTransform, ...]:
    """All up to the last of a user's own, but for clipping. Then those that merge codes."""
    n_needed = 0
    for number, step in enumerate(steps, 1):
        if not step.traits.is_coded:
            n_needed = number
    chosen = [step for step in steps[:n_needed] if not step.traits.clips_values]
    for step in steps[n_needed:]:
        if step.traits.bins_values:
            break
        if step.traits.selects_by_pattern and not step.traits.drops_rows:
            chosen.append(step)
    return tuple(chosen)


REMEDY = (
    "A model will misread these records. Pass a code_map that renames codes and converts units to "
    "the fit's, which vocabulary.to_frame() lists, or leave fitted_from out to fit on this data."
)


ORDER_REMEDY = (
    "A sequence model has learnt the order of the rows within an event. Write them in the order "
    "of training, or train with SortEvents() among the transforms."
)


def compare(
    fit: Fit, transforms: Sequence[Transform], profile: pl.DataFrame, sizes: Mapping[str, int]
) -> pl.DataFrame:
    reference = reference_of(fit)
    lacking = profile.select("code").unique().join(reference, on="code", how="anti")
    lacking = lacking.with_columns(at_most=_most_trainers(fit, transforms, reference))
    reference = pl.concat([reference, lacking], how="diagonal_relaxed")
    table = comparison.compare(reference, fit.n_trainers, profile, sizes)
    return table.filter((pl.col("n_trainers") > 0) | (pl.col("n_subjects") > 0))


def _most_trainers(fit: Fit, transforms: Sequence[Transform], reference: pl.DataFrame) -> pl.Expr:
    """How many training subjects may have had a `code` that a transform kept from the fit."""
    most = pl.zeros(pl.len(), pl.Int64)
    is_binned = False
    for transform, summary in zip(transforms, fit.summaries, strict=True):
        traits = transform.pipeline_traits
        is_binned |= traits.bins_values
        if traits.selects_by_pattern:
            matches = pl.col("code").str.contains(pattern_of(transform))
            most = pl.when(matches).then(fit.n_trainers).otherwise(most)
        elif traits.filters_codes and is_binned:  # It counted each bin's subjects, not the code's.
            most = pl.repeat(fit.n_trainers, pl.len(), dtype=pl.Int64)
        elif runs_coded(transform):
            lost = transform.most_subjects_lost(summary, reference["count"])
            most = pl.when(most > lost).then(most).otherwise(lost)
    return most.clip(upper_bound=fit.n_trainers)


def describe(table: pl.DataFrame, foreign_share: float, other_order: str | None) -> str | None:
    foreign = f"{foreign_share:.0%} of the rows have a code that fitted_from does not know."
    remedy = f"{REMEDY} data.shift(split) and inspect compare every code."
    order = (other_order, ORDER_REMEDY) if other_order else None
    return comparison.describe(table, [foreign] if foreign_share > 0.5 else [], remedy, order)


def reference_of(fit: Fit) -> pl.DataFrame:
    """What a fit says of each of the source's codes, whatever tokens were made of them.

    `code`, `count`, `at_least` and `at_most` so many subjects, `n_values`, `mean` and `std`.

    The two bounds differ only for a code with fused bins, whose subjects are counted in each bin.
    """
    tokens = fit.table.drop_nulls("source_code").filter(pl.col("count") > 0)
    tokens = tokens.with_columns(code="source_code")
    if "n_trainers" not in tokens.columns:
        tokens = tokens.with_columns(n_trainers=fit.n_trainers)
    subjects = pl.col("n_subjects")
    n_trainers = pl.col("n_trainers").first().fill_null(fit.n_trainers)
    at_most = pl.min_horizontal(subjects.sum(), n_trainers)
    # If no subject has a bin twice, each has a single value, as with height, or very nearly so.
    is_single = (pl.col("count") == subjects).all() & (subjects.sum() <= n_trainers)
    counts = tokens.group_by("code").agg(
        pl.col("count").sum(),
        at_least=pl.when(is_single).then(at_most).otherwise(subjects.max()),
        at_most=at_most,
        n_trainers=n_trainers,
    )
    moments = pl.concat(_moments(tokens), how="diagonal_relaxed").unique("code", keep="first")
    return counts.join(moments, on="code", how="left")


def _moments(tokens: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Bins leave no mean, but their medians are a rough sample of the values."""
    yield tokens.drop_nulls("mean").select("code", "n_values", "mean", "std")
    if "typical_value" in tokens.columns:
        value = pl.col("typical_value").cast(pl.Float64)
        count = pl.col("count")
        mean = (value * count).sum() / count.sum()
        std = (((value - mean) ** 2 * count).sum() / count.sum()).sqrt()
        fused = tokens.drop_nulls("typical_value")
        yield fused.group_by("code").agg(n_values=count.sum(), mean=mean, std=std)
    if "bin_values" in tokens.columns:  # How many rows had a value is not known then.
        values = pl.col("bin_values").cast(pl.List(pl.Float64)).list
        shared = tokens.drop_nulls("bin_values")
        yield shared.select("code", mean=values.mean(), std=values.std(ddof=0).fill_null(0))
