"""Running fitted transforms over rows, with the checks that make a user's own safe to run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from meds_lightning.errors import SettingError
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.fit.columns import SourceColumn
from meds_lightning.source import ROW_SCHEMA, CodedRows, life
from meds_lightning.source.cuts import Cuts
from meds_lightning.source.rows import finite_values
from meds_lightning.transforms.base import Traits, Transform
from meds_lightning.transforms.coded import pattern_of, runs_coded
from meds_lightning.transforms.time_tokens import END

TRACES = "rows left as traces of what a later DropCodes removes"
DROPPED = "rows dropped as unknown"
_PLACE = ["subject_id", "time"]
_TEXT = pl.String, pl.Categorical, pl.Enum, pl.Null
_CASTABLE: dict[str, Callable[[pl.DataType], bool]] = {
    "subject_id": lambda dtype: dtype.is_integer(),
    "time": lambda dtype: dtype in (pl.Datetime, pl.Date),
    "code": lambda dtype: dtype in _TEXT,
    "numeric_value": lambda dtype: dtype.is_numeric() or dtype == pl.Boolean,
}
"""The types that can be cast to each column's own without a change of meaning."""


def extra_columns(
    transforms: Sequence[Transform], others: Iterable[SourceColumn] = ()
) -> list[str]:
    """What must be read of the source, beside the usual columns."""
    named = ([t.columns] if isinstance(t.columns, str) else t.columns for t in transforms)
    wanted = {column for columns in named for column in columns} | {each.name for each in others}
    return sorted(wanted - set(ROW_SCHEMA))


def check_columns(transform: Transform, rows: pl.DataFrame) -> None:
    lost = [name for name in extra_columns([transform]) if name not in rows.columns]
    if lost:
        raise SettingError(
            f"{type(transform).__name__} needs the column {lost[0]!r}, which a transform before it "
            "dropped. Keep all columns in apply, or change the order of the transforms."
        )


@dataclass(frozen=True)
class FittedTransform:
    """A transform with its merged summary."""

    transform: Transform
    summary: pl.DataFrame | None

    @property
    def traits(self) -> Traits:
        return self.transform.pipeline_traits

    def tokens(self) -> pl.DataFrame:
        tokens: object = self.transform.tokens(self.summary)
        if isinstance(tokens, Iterable) and not isinstance(tokens, str | pl.DataFrame):
            tokens = pl.DataFrame({"code": list(tokens)}, strict=False)
        if not isinstance(tokens, pl.DataFrame) or tokens.schema.get("code") not in _TEXT:
            raise SettingError(
                f"{self.name}.tokens must return a list of codes, or a polars DataFrame with them "
                "in a `code` column."
            )
        return tokens.cast({"code": pl.String}).drop_nulls("code")

    def apply(self, rows: CodedRows, tally: Tally | None) -> CodedRows:
        """Nothing is counted without a tally, which saves time in the passes of a fit."""
        if not len(rows):
            return rows
        if runs_coded(self.transform):
            result = self.transform.apply_coded(rows, self.summary)
            own = self.transform.count_coded(rows, result) if tally else {}
        else:
            result, own = self._apply_to_frame(rows)
        if tally:
            more_unknown = _count_unknown(result) - _count_unknown(rows)
            counts = {
                "rows added": len(result) - len(rows),
                "rows removed": len(rows) - len(result),
                "rows made unknown": more_unknown,
                "unknown rows removed or given a code": -more_unknown,
                **own,
            }
            tally.note_all({f"{what} ({self.name})": n for what, n in counts.items() if n > 0})
        return result

    def _apply_to_frame(self, rows: CodedRows) -> tuple[CodedRows, dict[str, int]]:
        """A user's own gets text, and what it returns is checked and put in order."""
        before = rows.to_frame()
        check_columns(self.transform, before)
        raw = self._checked(self.transform.apply(before, self.summary), before)
        result = CodedRows.from_frame(finite_values(raw)).in_order(rows.timeline.subject_id)
        after = result.to_frame().select(raw.columns)
        fewer_unknown = after["code"].null_count() < before["code"].null_count()
        if fewer_unknown and after[_PLACE].equals(before[_PLACE]):
            raise SettingError(
                f"{self.name}.apply gave a code to rows that were unknown. Leave a null code "
                "null, or put this transform before the one that makes codes unknown."
            )
        n_masked = after["numeric_value"].null_count() - raw["numeric_value"].null_count()
        counts = {"values masked, as they are not finite": n_masked}
        return result, counts | self.transform.count_changes(before, after)

    @property
    def name(self) -> str:
        return type(self.transform).__name__

    def _checked(self, result: object, rows: pl.DataFrame) -> pl.DataFrame:
        if not isinstance(result, pl.DataFrame) or not set(ROW_SCHEMA) <= set(result.columns):
            raise SettingError(
                f"{self.name}.apply must return a polars DataFrame with {', '.join(ROW_SCHEMA)}."
            )
        for name, is_castable in _CASTABLE.items():
            dtype = result.schema[name]
            if not (is_castable(dtype) or dtype == pl.Null):
                raise SettingError(
                    f"{self.name}.apply returned {name} as {dtype}. Keep it {ROW_SCHEMA[name]}."
                )
        result = result.with_columns(pl.col(name).cast(kind) for name, kind in ROW_SCHEMA.items())
        if not set(result["subject_id"].unique()) <= set(rows["subject_id"].unique()):
            raise SettingError(
                f"{self.name}.apply returned rows of a subject that it was not given. "
                "Keep subject_id as it is: the split was made on it."
            )
        return result


def _count_unknown(rows: CodedRows) -> int:
    return int(np.count_nonzero(rows.have(rows.codes.is_null())))


@dataclass(frozen=True)
class Pipeline:
    steps: tuple[FittedTransform, ...]
    drops_unknown: bool

    @property
    def marks_ends(self) -> bool:
        return any(step.traits.marks_ends for step in self.steps)

    @property
    def gets_frames(self) -> bool:
        """Whether a step is a user's own, which might carry something between subjects."""
        return not all(runs_coded(step.transform) for step in self.steps)

    def tokens(self) -> list[pl.DataFrame]:
        """Each step's declared tokens, less those that a later filter always makes unknown."""
        declared: list[pl.DataFrame] = []
        for step in sorted(self.steps, key=lambda step: step.traits.marks_ends):
            if step.traits.filters_codes and step.summary is not None:
                filtered = (step.transform.apply(tokens, step.summary) for tokens in declared)
                declared = [tokens.drop_nulls("code") for tokens in filtered]
            declared.append(step.tokens())
        return declared

    def apply(self, rows: CodedRows, cuts: Cuts, tally: Tally | None) -> CodedRows:
        """All the steps but the timeline's. If any `gets_frames`, `rows` must be of one split."""
        steps = [step for step in self.steps if not step.traits.marks_ends]
        for number, step in enumerate(steps):
            follows_coded = number > 0 and steps[number - 1].traits.is_coded
            starts_coded_run = step.traits.is_coded and not follows_coded
            if tally and starts_coded_run:
                tally.count(self._count_traces(steps[number:], rows), TRACES)
            rows = self._apply_step(step, rows, tally)
            if not step.traits.is_coded:  # It may have put rows past the end of the period.
                rows = cuts.apply(rows)
        return rows

    def _apply_step(self, step: FittedTransform, rows: CodedRows, tally: Tally | None) -> CodedRows:
        rows = step.apply(rows, tally)
        return self.drop_unknown(rows, rows.codes.is_null(), tally)

    def _count_traces(self, steps: Sequence[FittedTransform], rows: CodedRows) -> int:
        """How many more rows our own steps leave than if each `DropCodes` among them came first."""
        ours = [step for step in steps if runs_coded(step.transform)]
        is_drop = [step.traits.drops_rows for step in ours]
        if is_drop == sorted(is_drop, reverse=True):
            return 0

        # A birth may well go once it has given the ages.
        is_kept = rows.have(rows.codes.str.contains(life.BIRTH))
        is_dropped = np.zeros(len(rows), bool)
        for step in ours:
            if step.traits.drops_rows:
                is_dropped |= rows.have(rows.codes.str.contains(pattern_of(step.transform)))
        as_listed = rows
        dropped_first = rows.filter(is_kept | ~is_dropped)
        for step in ours:
            as_listed = self._apply_step(step, as_listed, None)
            dropped_first = self._apply_step(step, dropped_first, None)
        return max(len(as_listed) - len(dropped_first), 0)

    def drop_unknown(
        self, rows: CodedRows, is_unknown: pl.Series, tally: Tally | None
    ) -> CodedRows:
        """The rows that go on. `is_unknown` has an element for each of their `codes`."""
        if not self.drops_unknown:
            return rows
        dropped = rows.have(is_unknown)
        if tally:
            tally.subjects[DROPPED].append(
                rows.timeline.for_rows(rows.timeline.subject_id)[dropped]
            )
        return rows.filter(~dropped)

    def finish(self, rows: CodedRows, cuts: Cuts, tally: Tally | None) -> CodedRows:
        """The timeline's tokens, if asked for. A record that was cut gets no end."""
        cut = cuts.owners
        for step in self.steps:
            if step.traits.marks_ends:
                before = len(rows)
                rows = step.apply(rows, None)
                if len(cut):
                    is_cut = rows.timeline.for_rows(np.isin(rows.timeline.subject_id, cut))
                    rows = rows.filter(~(rows.have(rows.codes == END) & is_cut))
                if tally:
                    tally.note(len(rows) - before, f"rows added ({step.name})")
        return rows
