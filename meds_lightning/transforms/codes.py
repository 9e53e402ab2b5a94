"""Transforms of the codes themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from meds_lightning.settings.arguments import pattern, whole
from meds_lightning.settings.recipes import stored_as
from meds_lightning.source import CodedRows, fold, index_in_sorted
from meds_lightning.transforms.base import Traits
from meds_lightning.transforms.coded import CodedTransform, MatchingTransform
from meds_lightning.transforms.statistics import count_codes


@stored_as("meds_lightning.FilterRareCodes", "min_subjects min_count max_codes keep")
@dataclass(frozen=True)
class FilterRareCodes(CodedTransform):
    """Makes the codes that are rare in training unknown.

    Their rows then get the unknown id or are dropped, as `unknown_codes` says.

    Args:
        min_subjects: A code stays only if at least this many training subjects have it.
        min_count: A code stays only if it has at least this many training rows.
        max_codes: Of the codes that pass both tests, only this many stay: those with the most
            rows. Ties go by the code. None sets no limit.
        keep: A regular expression. The codes that it matches stay, on top of `max_codes`.
    """

    pipeline_traits = Traits(is_coded=True, learns_by_code=True, filters_codes=True)

    min_subjects: int = 1
    min_count: int = 1
    max_codes: int | None = None
    keep: str | None = None

    def __post_init__(self) -> None:
        whole("min_subjects", self.min_subjects)
        whole("min_count", self.min_count)
        if self.max_codes is not None:
            whole("max_codes", self.max_codes, 1)
        if self.keep is not None:
            pattern("keep", self.keep)

    def summarize_coded(self, rows: CodedRows) -> pl.DataFrame:
        return count_codes(rows)

    def merge(self, summaries: Sequence[pl.DataFrame]) -> pl.DataFrame:
        counts = fold(summaries, lambda batch: pl.concat(batch).group_by("code").sum())
        exempt = self._exempt()
        common = counts.filter(
            ~exempt, pl.col("n_subjects") >= self.min_subjects, pl.col("count") >= self.min_count
        )
        common = common.sort("count", "code", descending=[True, False])[: self.max_codes]
        return pl.concat([common, counts.filter(exempt)]).select("code").sort("code")

    def apply_coded(self, rows: CodedRows, summary: pl.DataFrame) -> CodedRows:
        stays = pl.Series(index_in_sorted(rows.codes, summary["code"]) >= 0)
        codes = rows.codes.to_frame("code").select(pl.when(self._exempt() | stays).then("code"))
        return replace(rows, codes=codes.to_series())

    def most_subjects_lost(self, summary: pl.DataFrame, counts: pl.Series) -> int:
        most = max(self.min_subjects, self.min_count, 1) - 1
        if self.max_codes is not None and len(summary) >= self.max_codes:
            return max([most, *counts.top_k(self.max_codes).bottom_k(1)])
        return most

    def _exempt(self) -> pl.Expr:
        return pl.lit(False) if self.keep is None else pl.col("code").str.contains(self.keep)


@stored_as("meds_lightning.DropCodes", "codes")
@dataclass(frozen=True)
class DropCodes(MatchingTransform):
    """Removes the rows whose code matches, as when `inspect` has found a leak.

    Put it first. It is refused where an earlier transform leaves a trace of the rows, such as a
    token for their gap.

    Args:
        codes: A regular expression, such as "^DISCHARGE//". It may match anywhere in a code.
    """

    pipeline_traits = Traits(is_coded=True, selects_by_pattern=True, drops_rows=True)

    codes: str

    def __post_init__(self) -> None:
        pattern("codes", self.codes)

    def apply_coded(self, rows: CodedRows, summary: Any) -> CodedRows:
        return rows.filter(~rows.have(rows.codes.str.contains(self.codes)))
