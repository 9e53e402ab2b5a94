"""Rows whose codes are integers, so that text is touched once for each distinct code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, offsets, ranges
from meds_lightning.source.frames import stacked
from meds_lightning.source.rows import ROW_SCHEMA, factorize, time_series, times_of
from meds_lightning.source.timeline import Timeline


@dataclass(frozen=True, eq=False)
class CodedRows:
    """The rows of whole subjects. Its arrays may be mapped or shared, so none is ever changed."""

    timeline: Timeline
    codes: pl.Series
    """Text, or null for unknown. No two rows name one text by two numbers. Some may be unused."""
    code: Ints
    """Each row's position in `codes`."""
    value: Array
    """Each row's value as float32, or NaN."""
    extra: pl.DataFrame | None = None
    """Any other columns."""

    def __len__(self) -> int:
        return len(self.code)

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> Self:
        """In the frame's order. A column of `ROW_SCHEMA` that it lacks is null."""
        rows = frame.with_columns(
            (pl.col(name) if name in frame.columns else pl.lit(None)).cast(kind).alias(name)
            for name, kind in ROW_SCHEMA.items()
        )
        timeline = Timeline.of(rows["subject_id"].fill_null(0).to_numpy(), times_of(rows["time"]))
        extra = rows.drop(*ROW_SCHEMA) if rows.width > len(ROW_SCHEMA) else None
        return cls(timeline, *factorize(rows["code"]), rows["numeric_value"].to_numpy(), extra)

    @classmethod
    def empty(cls, subject_id: Ints) -> Self:
        """Subjects that have no rows."""
        n = len(subject_id)
        timeline = Timeline(subject_id, np.arange(n + 1), np.zeros(n, int), np.zeros(n + 1, int))
        return cls(timeline, pl.Series(dtype=pl.String), np.zeros(0, int), np.zeros(0, np.float32))

    @classmethod
    def merge(cls, pieces: Sequence["CodedRows"]) -> Self:
        """In canonical order, with ties in the order given. A subject may be in several pieces."""
        codes, numbers = factorize(pl.concat([piece.codes for piece in pieces]))
        code = np.empty(sum(map(len, pieces)), np.int64)
        at = first = 0
        for piece in pieces:
            numbers[first:].take(piece.code, out=code[at : at + len(piece)], mode="clip")
            at = at + len(piece)
            first = first + len(piece.codes)
        value = np.concatenate([piece.value for piece in pieces])
        extras = [piece.extra for piece in pieces if piece.extra is not None]
        extra = stacked(extras) if extras else None

        events = (_events(piece.timeline) for piece in pieces)
        subject, time, size = map(np.concatenate, zip(*events, strict=True))
        is_later = (subject[1:] == subject[:-1]) & (time[1:] >= time[:-1])
        if not (is_later | (subject[1:] > subject[:-1])).all():
            order = np.lexsort((time, subject))
            rows = ranges(offsets(size)[order], size[order])
            subject, time, size = subject[order], time[order], size[order]
            code = code[rows]
            value = value[rows]
            extra = None if extra is None else extra[rows]
        return cls(Timeline.of(subject, time, offsets(size)), codes, code, value, extra)

    def to_frame(self) -> pl.DataFrame:
        """With the columns of `ROW_SCHEMA`, and then the others."""
        timeline = self.timeline
        columns = {
            "subject_id": pl.Series(timeline.for_rows(timeline.subject_id)),
            "time": time_series(timeline.row_times()),
            "code": self.codes.gather(self.code),
            "numeric_value": pl.Series(self.value, nan_to_null=True),
        }
        return pl.DataFrame(columns | ({} if self.extra is None else self.extra.to_dict()))

    def have(self, chosen: pl.Series) -> Array:
        """For each row, whether its code is chosen. `chosen` has an element for each of `codes`."""
        flags = chosen.fill_null(False).to_numpy()
        numbers = np.flatnonzero(flags)
        if len(numbers) > 1:
            return flags.take(self.code)
        return self.code == numbers[0] if len(numbers) else np.zeros(len(self), bool)

    def filter(self, keep: Array) -> Self:
        """The rows to keep. Every subject stays, with or without rows."""
        if keep.all():
            return self
        timeline = self.timeline.with_rows(offsets(keep)[self.timeline.rows])
        extra = None if self.extra is None else self.extra.filter(keep)
        return type(self)(timeline, self.codes, self.code[keep], self.value[keep], extra)

    def of_subjects(self, chosen: Array) -> Self:
        """`chosen` has an element for each subject."""
        if chosen.all():
            return self
        bounds = self.timeline.subject_rows
        at = ranges(bounds[:-1][chosen], np.diff(bounds)[chosen])
        extra = None if self.extra is None else self.extra[at]
        timeline = self.timeline.of_subjects(chosen)
        return type(self)(timeline, self.codes, self.code.take(at), self.value.take(at), extra)

    def in_order(self, subject_id: Ints) -> Self:
        """In canonical order, and also with those of these subjects that have no rows."""
        return self.merge([self, self.empty(np.setdiff1d(subject_id, self.timeline.subject_id))])

    def insert(self, tokens: pl.Series, token: Ints, event: Ints, at: Ints | None = None) -> Self:
        """With new rows, which have no value.

        Args:
            tokens: Codes that no row has yet.
            token: Each new row's position in `tokens`.
            event: Each new row's event, in ascending order.
            at: The row that each goes before. By default the first of its event.
        """
        timeline = self.timeline
        if not len(token):
            return self
        new = (timeline.rows[event] if at is None else at) + np.arange(len(token))
        is_old = np.ones(len(self) + len(token), bool)
        is_old[new] = False
        code = np.empty(len(is_old), np.int64)
        value = np.full(len(is_old), np.nan, np.float32)
        code[is_old], code[new] = self.code, token + len(self.codes)
        if not np.isnan(self.value).all():  # After bins, none is left.
            value[is_old] = self.value
        extra = self.extra
        if extra is not None:
            extra = extra.select(pl.all().gather(pl.Series(is_old.cumsum() - 1).scatter(new, None)))
        rows = timeline.rows + offsets(np.bincount(event, minlength=len(timeline.time)))
        codes = pl.concat([self.codes, tokens], rechunk=True)
        return type(self)(replace(timeline, rows=rows), codes, code, value, extra)


def _events(timeline: Timeline) -> tuple[Ints, Ints, Ints]:
    """Each event's subject, time and size. Empty statics only stand in for a whole subject."""
    size = np.diff(timeline.rows)
    is_needed = size > 0
    is_needed[timeline.events[:-1][np.diff(timeline.events) == 1]] = True
    events = timeline.for_events(timeline.subject_id), timeline.times(), size
    return (
        events if is_needed.all() else (events[0][is_needed], events[1][is_needed], size[is_needed])
    )
