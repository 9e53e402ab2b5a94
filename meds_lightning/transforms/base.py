"""What a transform is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import polars as pl

from meds_lightning.settings.recipes import Recipe


@dataclass(frozen=True)
class Traits:
    """What the pipeline may rely on in a transform. Nothing is assumed of a user's own."""

    is_coded: bool = False
    """It is a `CodedTransform` that can run on integer codes."""
    keeps_events: bool = False
    """It adds and removes no event, and makes no code unknown."""
    learns_from_events: bool = False
    """Its summary needs just the events' times, so a step that keeps those can be skipped."""
    learns_by_code: bool = False
    """Its summary has rows for each `code`, so `extend_fit` can add those of new codes."""
    sorts_events: bool = False
    """It puts the rows of each event in an order of its own."""
    selects_by_pattern: bool = False
    """It acts on the rows that match its `codes`, so matching none is likely a mistake."""
    drops_rows: bool = False
    """It removes those rows."""
    filters_codes: bool = False
    """It makes codes unknown, the tokens of earlier transforms among them."""
    clips_values: bool = False
    bins_values: bool = False
    """It replaces each value with a token."""
    makes_time_tokens: bool = False
    """Its tokens tell of time, and stand for no code of the source."""
    marks_gaps: bool = False
    """Its tokens give the time between events, and its `lengths` say how long each is."""
    marks_ends: bool = False
    """It marks the end of a record, and so runs after all others."""


class Transform(Recipe, ABC):
    """A step between the source and the vocabulary. Subclass it as a frozen dataclass.

    Rows have `subject_id`, `time`, `code`, `numeric_value` and any `columns`. They come by subject,
    statics first, then by time, and hold whole subjects of one split. A null code marks a row as
    unknown: leave such a row alone. No method is ever given an empty frame of rows.
    """

    columns: ClassVar[Sequence[str]] = ()
    """Extra columns of the source that this transform needs, such as "text_value"."""
    pipeline_traits: ClassVar[Traits] = Traits()

    def summarize(self, rows: pl.DataFrame) -> pl.DataFrame | None:
        """What there is to learn from one shard's training rows. It never sees any others."""
        return None

    def merge(self, summaries: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """The summary that `apply` gets and the fit keeps, from those of all the shards.

        It is called once. Each summary is read from disk when it is looked at, so a loop over them
        holds one at a time.
        """
        return pl.concat(list(summaries), how="vertical_relaxed")

    @abstractmethod
    def apply(self, rows: pl.DataFrame, summary: Any) -> pl.DataFrame:
        """The transformed rows. `summary` is the merged frame, or None without `summarize`.

        A row may depend on the summary and on its subject's rows up to its own time. Anything else
        would leak the future, or another subject, into a sample.
        """

    def tokens(self, summary: Any) -> Sequence[str] | pl.DataFrame:
        """The codes that this transform makes. They get ids even if training never has them.

        A frame has `code`, and its other columns appear in `Vocabulary.to_frame()`.
        """
        return ()

    def count_changes(self, before: pl.DataFrame, after: pl.DataFrame) -> dict[str, int]:
        """What the report should say, beyond the rows that were added, removed or made unknown."""
        return {}
