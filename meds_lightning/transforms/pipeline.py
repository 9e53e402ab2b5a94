"""Running fitted transforms over rows, with the checks that make a user's own safe to run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from meds_lightning.errors import SettingError
from meds_lightning.source import ROW_SCHEMA, in_order
from meds_lightning.source.rows import finite_values
from meds_lightning.transforms.base import Transform
from meds_lightning.transforms.time_tokens import END, TimelineTokens

Tally = Counter[str]
"""Counts for the report, each under the words that follow the number there."""


def extra_columns(transforms: Sequence[Transform]) -> list[str]:
    named = ([t.columns] if isinstance(t.columns, str) else t.columns for t in transforms)
    return sorted({column for columns in named for column in columns} - set(ROW_SCHEMA))


@dataclass(frozen=True)
class Fitted:
    """A transform with its merged summary."""

    transform: Transform
    summary: pl.DataFrame | None

    def tokens(self) -> pl.DataFrame:
        tokens = self.transform.tokens(self.summary)
        if isinstance(tokens, pl.DataFrame):
            return tokens
        return pl.DataFrame({"code": list(tokens)}, schema={"code": pl.String})

    def apply(self, rows: pl.DataFrame, tally: Tally) -> pl.DataFrame:
        if rows.is_empty():
            return rows
        result = self._checked(self.transform.apply(rows, self.summary), rows)
        counts = {
            "rows added": len(result) - len(rows),
            "rows removed": len(rows) - len(result),
            "rows made unknown": result["code"].null_count() - rows["code"].null_count(),
            **self.transform._count(rows, result),
        }
        tally.update({f"{what} ({self._name})": n for what, n in counts.items() if n > 0})
        return result

    @property
    def _name(self) -> str:
        return type(self.transform).__name__

    def _checked(self, result: object, rows: pl.DataFrame) -> pl.DataFrame:
        if not isinstance(result, pl.DataFrame) or not set(ROW_SCHEMA) <= set(result.columns):
            raise SettingError(
                f"{self._name}.apply must return a polars DataFrame with {', '.join(ROW_SCHEMA)}."
            )
        result = result.with_columns(pl.col(name).cast(kind) for name, kind in ROW_SCHEMA.items())
        if not set(result["subject_id"].unique()) <= set(rows["subject_id"].unique()):
            raise SettingError(
                f"{self._name}.apply returned rows of a subject that it was not given. "
                "Keep subject_id as it is: the split was made on it."
            )
        return finite_values(in_order(result))


@dataclass(frozen=True)
class Pipeline:
    steps: tuple[Fitted, ...]
    drops_unknown: bool

    @property
    def marks_ends(self) -> bool:
        return any(isinstance(step.transform, TimelineTokens) for step in self.steps)

    def apply(self, rows: pl.DataFrame, tally: Tally) -> pl.DataFrame:
        """All the steps but the timeline's. `rows` must be of one split, so no step can mix two."""
        for step in self.steps:
            if not isinstance(step.transform, TimelineTokens):
                rows = self.keep(step.apply(rows, tally), pl.col("code").is_not_null(), tally)
        return rows

    def keep(self, rows: pl.DataFrame, known: pl.Expr, tally: Tally) -> pl.DataFrame:
        """The rows that go on: all of them, or only the known if unknown ones are dropped."""
        if not self.drops_unknown:
            return rows
        kept = rows.filter(known)
        tally["rows dropped as unknown"] += len(rows) - len(kept)
        return kept

    def finish(self, rows: pl.DataFrame, cut: pl.Series, tally: Tally) -> pl.DataFrame:
        """The timeline's tokens, if asked for. The subjects in `cut` get no end."""
        for step in self.steps:
            if isinstance(step.transform, TimelineTokens):
                before = len(rows)
                rows = step.apply(rows, Tally())
                is_end = pl.col("code").eq_missing(END)
                rows = rows.filter(~(is_end & pl.col("subject_id").is_in(cut.implode())))
                tally[f"rows added ({step._name})"] += len(rows) - before
        return rows
