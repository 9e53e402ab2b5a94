"""The base of our own transforms, which work on integer codes.

To add one, write `apply_coded` and, if it learns, `summarize_coded` and `merge`. Decide whatever
depends on text once for each of `rows.codes`, and spread that over the rows by `rows.code`.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import polars as pl

from meds_lightning.errors import DataError, SettingWarning
from meds_lightning.findings import (
    ALL,
    Finding,
    Tally,
)
from meds_lightning.source import CodedRows
from meds_lightning.transforms.base import Traits, Transform

_ON_FRAMES = ("summarize", "merge", "apply", "count_changes")


class CodedTransform(Transform):
    """Its methods on frames follow from those on coded rows, for callers and for subclasses."""

    pipeline_traits = Traits(is_coded=True)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A subclass that replaces a method on frames, and declares no traits, runs on frames."""
        super().__init_subclass__(**kwargs)
        declarer = next(base for base in cls.__mro__ if "pipeline_traits" in vars(base))
        if any(getattr(cls, name) is not getattr(declarer, name) for name in _ON_FRAMES):
            cls.pipeline_traits = replace(cls.pipeline_traits, is_coded=False)

    def summarize_coded(self, rows: CodedRows) -> pl.DataFrame | None:
        return None

    @abstractmethod
    def apply_coded(self, rows: CodedRows, summary: Any) -> CodedRows:
        """A summary that has a `code` column is sorted by it."""

    def count_coded(self, before: CodedRows, after: CodedRows) -> dict[str, int]:
        return {}

    def most_subjects_lost(self, summary: Any, counts: pl.Series) -> int:
        """How many training subjects may have a code that it made unknown.

        `counts` has the training rows of each code that stayed.
        """
        return 0

    def summarize(self, rows: pl.DataFrame) -> pl.DataFrame | None:
        return self.summarize_coded(CodedRows.from_frame(rows))

    def apply(self, rows: pl.DataFrame, summary: Any) -> pl.DataFrame:
        if summary is not None and "code" in summary.columns:
            summary = summary.cast({"code": pl.String}).sort("code", maintain_order=True)
        return self.apply_coded(CodedRows.from_frame(rows), summary).to_frame().select(rows.columns)

    def count_changes(self, before: pl.DataFrame, after: pl.DataFrame) -> dict[str, int]:
        return self.count_coded(CodedRows.from_frame(before), CodedRows.from_frame(after))

    def refuse_clash(self, rows: CodedRows, tokens: pl.Series) -> None:
        """Any string can be a real code, and one must not be read as a token of ours."""
        is_token = rows.codes.is_in(tokens.implode())
        if is_token.any() and len(clashes := rows.code[rows.have(is_token)]):
            raise DataError(
                f"{type(self).__name__} makes the token {rows.codes[int(clashes[0])]!r}, which is "
                "a code in the data already. Leave that transform out, or rename the code in a "
                "transform before it."
            )


class MatchingTransform(CodedTransform):
    """It acts on the rows whose code matches a pattern, so matching none is likely a mistake."""

    codes: str

    def count_coded(self, before: CodedRows, after: CodedRows) -> dict[str, int]:
        return {_matches_of(self): int(before.have(before.codes.str.contains(self.codes)).sum())}


def pattern_of(transform: Transform) -> str:
    """The regular expression of a transform that `selects_by_pattern`."""
    return str(vars(transform)["codes"])


def unmatched_patterns(transforms: Sequence[Transform], tally: Tally) -> Iterator[Finding]:
    """A finding for each transform whose pattern matched no row of a whole preparation."""
    for transform in transforms:
        if not transform.pipeline_traits.selects_by_pattern:
            continue
        if not tally.total(f"{_matches_of(transform)} ({type(transform).__name__})"):
            text = (
                f"{transform} matches no row. It takes a regular expression, in which "
                "brackets and the like need a backslash, and must come before any transform "
                "that renames the code or makes it unknown."
            )
            yield Finding("no_match", ALL, None, text, SettingWarning)


def _matches_of(transform: Transform) -> str:
    return f"matches of {pattern_of(transform)!r}"


def runs_coded(transform: Transform) -> TypeGuard[CodedTransform]:
    """Whether the pipeline calls its methods on coded rows, and not those on frames."""
    return transform.pipeline_traits.is_coded


def learns(transform: Transform) -> bool:
    """Whether it needs a pass over the training rows."""
    kind = type(transform)
    if issubclass(kind, CodedTransform) and kind.summarize is CodedTransform.summarize:
        return kind.summarize_coded is not CodedTransform.summarize_coded
    return kind.summarize is not Transform.summarize
