"""A dataset's samples as one table of aggregates, for boosted trees and regressions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from typing import Any, Self

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, run_starts
from meds_lightning.errors import SettingError
from meds_lightning.events.fields.base import FieldContext
from meds_lightning.events.reader import SampleReader
from meds_lightning.features.aggregates import Aggregate, combine
from meds_lightning.features.history import LONGEST, History, columns_by_id, read_history
from meds_lightning.features.moments import NEVER
from meds_lightning.features.running import RunningAggregates
from meds_lightning.settings import arguments
from meds_lightning.store import Spans
from meds_lightning.store.columns import EVENT_TIME

MAX_TABLE_BYTES = 8 << 30
_AGGREGATES: tuple[Aggregate, ...] = ("count", "last", "mean", "min", "max")
_CHUNK = 1 << 18
"""About how many measurements and cells are worked on at a time."""
_Blocks = dict[tuple[str, Aggregate], Array]
"""By lookback and aggregate: the codes that are `kept`, or their [codes, samples] values."""


@dataclass(frozen=True)
class Tabulation:
    context: FieldContext
    lookbacks: dict[str, int]
    """By name: the greatest age that a measurement may have, in microseconds."""
    aggregates: Sequence[Aggregate]
    codes: pl.DataFrame
    """The chosen codes' rows in the fit, with their `id`."""

    @classmethod
    def checked(
        cls, context: FieldContext, lookbacks: object, aggregates: object, max_codes: int
    ) -> Self:
        context.require_values("tabulate")
        ages = dict(map(_lookback, _listed("lookbacks", lookbacks, "['1d', None]")))
        listed = _listed("aggregates", aggregates, "['count', 'last']")
        hows = [arguments.one_of("aggregates", each, _AGGREGATES) for each in listed]
        return cls(
            context, ages, hows, _commonest(context, arguments.whole("max_codes", max_codes, 1))
        )

    def table(self, reader: SampleReader, training: SampleReader | None) -> pl.DataFrame:
        """The columns are those that `training` fills or, if it has no samples, all it could."""
        n_samples = len(reader.samples)
        has_values = self.codes["n_values"].to_numpy() > 0
        self._check_size(n_samples, has_values)
        filled = dict.fromkeys(self.lookbacks, has_values)
        if training is not None and len(training.samples):
            filled = self._filled(training)

        kept, blocks = {}, {}
        for name, how in product(self.lookbacks, self.aggregates):
            kept[name, how] = np.flatnonzero(filled[name] | (how == "count"))
            blocks[name, how] = np.empty((len(kept[name, how]), n_samples), _dtype(how))
        self._fill_lookbacks(blocks, kept, reader)
        self._fill_whole_history(blocks, kept, reader)

        labels = reader.identify(np.arange(n_samples))
        ages = pl.Series("age_years", reader.samples.age_years)
        return pl.DataFrame([*labels, ages, *self._features(blocks, kept)])

    def _fill_lookbacks(self, blocks: _Blocks, kept: _Blocks, reader: SampleReader) -> None:
        for chunk, history in self._histories(reader):
            for name, oldest in self._windows.items():
                rows = history.where(history.age <= oldest)
                valued = rows.where(rows.has_value)
                for how in self.aggregates:
                    own = rows if how == "count" else valued
                    blocks[name, how][:, chunk] = self._cells(how, own, kept[name, how], chunk)

    def _fill_whole_history(self, blocks: _Blocks, kept: _Blocks, reader: SampleReader) -> None:
        running = RunningAggregates(len(self.codes))
        for chosen, follows, added in self._additions(reader):
            for how in self.aggregates:
                cells = running.advance(how, added, follows)
                blocks["all", how][:, chosen] = cells[:, kept["all", how]].T

    def _features(self, blocks: _Blocks, kept: _Blocks) -> list[pl.Series]:
        """A column for each row of the blocks, with those of one code together."""
        codes = self.codes["code"].to_list()
        by_code: list[list[pl.Series]] = [[] for _ in codes]
        for (name, how), block in blocks.items():
            for number, values in zip(kept[name, how].tolist(), block, strict=True):
                feature = pl.Series(f"{codes[number]}/{name}/{how}", values, nan_to_null=True)
                by_code[number].append(feature)
        return list(chain.from_iterable(by_code))

    def _check_size(self, n_rows: int, has_values: Array) -> None:
        each = (len(has_values) if how == "count" else has_values.sum() for how in self.aggregates)
        n_columns = len(self.lookbacks) * int(sum(each))
        n_bytes = 4 * n_rows * n_columns
        if n_bytes > MAX_TABLE_BYTES:
            raise SettingError(
                f"A table of {n_rows:,} rows and up to {n_columns:,} columns would take "
                f"{n_bytes / 2**30:,.1f} GiB, and the limit is {MAX_TABLE_BYTES >> 30} GiB. Lower "
                "max_codes, give fewer lookbacks or aggregates, or use fewer labels."
            )

    def _filled(self, reader: SampleReader) -> dict[str, Array]:
        """For each lookback and code, whether any sample has a value."""
        filled = {name: np.zeros(len(self.codes), bool) for name in self.lookbacks}
        for _, rows in self._histories(reader):
            for name, oldest in self._windows.items():
                filled[name][rows.column[rows.has_value & (rows.age <= oldest)]] = True
        for _, _, rows in self._additions(reader):
            filled["all"][rows.column[rows.has_value]] = True
        return filled

    @cached_property
    def _windows(self) -> dict[str, int]:
        """The lookbacks that have a start. The whole history is summed up as it grows instead."""
        if self.context.max_history:
            return self.lookbacks
        return {name: oldest for name, oldest in self.lookbacks.items() if name != "all"}

    def _histories(self, reader: SampleReader) -> Iterator[tuple[slice, History]]:
        """Chunks of samples, with all that any of `_windows` holds."""
        if not self._windows:
            return
        store, records, samples = reader.store, reader.records, reader.samples
        longest = min(max(self._windows.values()), LONGEST) + 1
        reach = min(longest, self.context.max_history or LONGEST)
        past, time = samples.past(records)
        n_older = store.count_up_to(EVENT_TIME, past, time - reach)
        events = Spans(past.shard, past.start + n_older, past.length - n_older)
        for chunk, own in self._chunks(reader, events):
            statics = records.statics_as_event(samples.record[chunk])
            yield chunk, read_history(store, own, time[chunk], self._column_of, statics)

    def _additions(self, reader: SampleReader) -> Iterator[tuple[Ints, Array, History]]:
        """Chunks of samples by subject and time, in the form that `RunningAggregates` takes."""
        if len(self._windows) == len(self.lookbacks):
            return
        order = np.lexsort((reader.samples.end_event_index, reader.samples.record))
        samples = reader.samples.take(order)
        past, time = samples.past(reader.records)
        follows = ~run_starts(samples.record)
        n_seen = np.roll(past.length, 1) * follows
        events = Spans(past.shard, past.start + n_seen, past.length - n_seen)
        for chunk, own in self._chunks(reader, events):
            statics = reader.records.statics_as_event(samples.record[chunk])
            statics = replace(statics, length=statics.length * ~follows[chunk])
            added = read_history(reader.store, own, time[chunk], self._column_of, statics)
            yield order[chunk], follows[chunk], added

    def _chunks(self, reader: SampleReader, events: Spans) -> Iterator[tuple[slice, Spans]]:
        """Stretches of samples that cost about the same, with their `events`."""
        cost = (reader.store.measurements_of(events).length + len(self.codes)).cumsum()
        starts = np.flatnonzero(run_starts(cost // _CHUNK)).tolist()
        for chunk in map(slice, starts, [*starts[1:], len(cost)]):
            yield chunk, Spans(events.shard[chunk], events.start[chunk], events.length[chunk])

    def _cells(self, how: Aggregate, rows: History, kept: Ints, chunk: slice) -> Array:
        """[kept codes, samples], in the source's units, and NaN where there is nothing."""
        n = chunk.stop - chunk.start
        cell = rows.column * n + rows.sample
        values, observed = combine(how, rows.value, cell, len(self.codes) * n)
        if how != "count":
            values = np.where(observed, values, np.nan)
        return values.reshape(-1, n)[kept]

    @cached_property
    def _column_of(self) -> Ints:
        return columns_by_id(self.codes["id"].to_numpy(), len(self.context.fit.table) + 2)


def _lookback(given: object) -> tuple[str, int]:
    if given in (None, "all"):
        return "all", NEVER
    return str(given), arguments.duration("lookbacks", given) - 1


def _dtype(how: Aggregate) -> type[np.generic]:
    return np.int32 if how == "count" else np.float32


def _listed(name: str, value: object, example: str) -> Sequence[Any]:
    if not arguments.is_list(value) or not value or len(set(map(repr, value))) < len(value):
        raise SettingError(
            f"{name}={value!r} is not valid: use a list such as {example}, with no repeat."
        )
    return value


def _commonest(context: FieldContext, n: int) -> pl.DataFrame:
    """The codes that most training subjects have, by id. The tokens for time are not codes."""
    table = context.fit.table.with_row_index("id", 1).filter(pl.col("n_subjects") > 0)
    for step in context.fit.pipeline(context.transforms).steps:
        if step.traits.makes_time_tokens:
            table = table.join(step.tokens(), on="code", how="anti")
    return table.sort("n_subjects", "id", descending=[True, False]).head(n).sort("id")
