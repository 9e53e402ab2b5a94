"""Codes that have dates among timed data. A label sees such a row from the start of its day."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, offsets, run_starts
from meds_lightning.events.reader import SampleReader
from meds_lightning.features.history import History, read_history
from meds_lightning.inspection.summary.inputs import SummaryInputs
from meds_lightning.settings.arguments import DAY, SECOND
from meds_lightning.source.life import BIRTH
from meds_lightning.store import Spans
from meds_lightning.store.columns import EVENT_TIME

_MIN_ROWS, _NEARLY_ALL = 20, 0.95
_CHUNK_ROWS = 1 << 20
_MAX_NAMED = 5


def find_dated_codes(inputs: SummaryInputs) -> Iterator[str]:
    """The message, if any label lies within a day and sees a row that has only that date."""
    readers = [dataset.reader for dataset in inputs.served.values()]
    if not readers or readers[0].samples.prediction_time is None:
        return
    codes = _dated_codes(inputs, readers)
    if not codes["is_dated"].any():
        return
    column_of = np.where(codes["is_dated"].to_numpy(), np.arange(len(codes)), -1)
    unknown = inputs.vocabulary.unknown_index
    if unknown is not None and _unknown_has_dates(codes, unknown):
        column_of[unknown] = unknown
    seen = pl.concat(_seen_too_early(reader, column_of) for reader in readers)
    if seen.is_empty():
        return
    seen = seen.with_columns(family=codes["family"].gather(seen["code"]))
    by_family = seen.drop_nulls("family").group_by("family").agg(n=pl.col("subject_id").n_unique())
    common = by_family.filter(pl.col("n") >= inputs.disclosure.min_count)
    names = common.sort("n", "family", descending=[True, False])["family"].head(_MAX_NAMED)
    count = "Some labels"
    if seen["subject_id"].n_unique() >= inputs.disclosure.min_count:
        count = f"{seen.select('subject_id', 'sample').n_unique():,} labels"
    such_as = f", such as {', '.join(names)}" if len(names) else ""
    yield (
        f"{count} see a row of their own day whose code is nearly always stamped at midnight"
        f"{such_as}. If those are dates, it may have happened after the prediction time. Move "
        "such rows to the end of their day with a transform, as docs/inputs.md shows."
    )


def _dated_codes(inputs: SummaryInputs, readers: list[SampleReader]) -> pl.DataFrame:
    """By id: its rows that are `timed` and `at_midnight`, and whether it `is_dated`.

    Its `family` is the shortest start of the code that is.
    """
    codes = inputs.vocabulary.to_frame().select("code")
    timed, at_midnight = np.zeros((2, len(codes)), np.int64)
    for reader in readers:
        events = reader.records.events(np.unique(reader.samples.record))
        zeros = np.zeros(len(events.length), np.int64)
        for _, rows in _read(reader, events, zeros, np.arange(len(codes))):
            timed += np.bincount(rows.column, minlength=len(codes))
            at_midnight += np.bincount(rows.column[rows.age % DAY == 0], minlength=len(codes))
    codes = codes.with_columns(timed=timed, at_midnight=at_midnight)

    def if_dated(group: pl.Expr) -> pl.Expr:
        n = pl.col("timed").sum().over(group)
        is_dated = (n >= _MIN_ROWS) & (pl.col("at_midnight").sum().over(group) >= _NEARLY_ALL * n)
        return pl.when(is_dated).then(group)

    # Each code of a family, such as PROCEDURE//ICD, may be too rare to tell by.
    starts = [pl.col("code").str.split("//").list.head(n).list.join("//") for n in (1, 2)]
    family = pl.coalesce(if_dated(group) for group in (*starts, pl.col("code")))
    is_dated = family.is_not_null() & ~pl.col("code").str.contains(BIRTH)
    has_times = bool(at_midnight.sum() < timed.sum())
    return codes.with_columns(family=family, is_dated=is_dated.fill_null(False) & has_times)


def _unknown_has_dates(codes: pl.DataFrame, unknown: int) -> bool:
    """Whether most of the unknown id's rows at midnight are dates of codes that training lacks.

    They are, if it is at midnight over twice as often as the codes that have times.
    """
    own = codes.row(unknown, named=True)
    others = codes.filter(~pl.col("is_dated"), pl.int_range(pl.len()) != unknown)
    timed, at_midnight = others.select("timed", "at_midnight").sum().row(0)
    by_chance = own["timed"] * at_midnight / max(timed, 1)
    return bool(own["at_midnight"] > 2 * by_chance)


def _seen_too_early(reader: SampleReader, column_of: Ints) -> pl.DataFrame:
    """`subject_id`, `sample` and `code`, for each such row at a sample's last midnight."""
    past, time = reader.samples.past(reader.records)
    midnight = time - time % DAY
    n_before, n_until = (reader.store.count_up_to(EVENT_TIME, past, midnight - n) for n in (1, 0))
    is_within_day = (time > midnight) & (time < midnight + DAY - 60 * SECOND)
    events = Spans(past.shard, past.start + n_before, (n_until - n_before) * is_within_day)
    found = [
        pl.DataFrame({"sample": first + rows.sample, "code": rows.column})
        for first, rows in _read(reader, events, time, column_of)
    ]
    seen = pl.concat(found)
    record = reader.samples.record[seen["sample"].to_numpy()]
    return seen.with_columns(subject_id=reader.records.subject_id[record])


def _read(
    reader: SampleReader, events: Spans, time: Array, column_of: Ints
) -> Iterator[tuple[int, History]]:
    """The rows of these spans in chunks, each with the number of its first span."""
    before = offsets(reader.store.measurements_of(events).length + 1)[:-1]
    starts = np.flatnonzero(run_starts(before // _CHUNK_ROWS)).tolist()
    for chunk in map(slice, starts, [*starts[1:], len(before)]):
        own = Spans(events.shard[chunk], events.start[chunk], events.length[chunk])
        yield chunk.start, read_history(reader.store, own, time[chunk], column_of)
