"""Histories against `max_seq_len`: what is cut, and what is padding."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.events.dataset import MEDSDataset
from meds_lightning.events.reader import SampleReader
from meds_lightning.inspection.summary.disclosure import Disclosure
from meds_lightning.inspection.summary.inputs import SummaryInputs, table
from meds_lightning.loading.orders import Grouped, Order, Packed, Shuffled
from meds_lightning.loading.plan import Plan, Ranks
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.store import Spans


class Lengths:
    """How many positions each sample's whole history would take, and 0 if it has none."""

    def __init__(self, reader: SampleReader, disclosure: Disclosure) -> None:
        samples = reader.samples.distinct()
        self._disclosure = disclosure
        self._limit, self._owner = reader.windows.max_seq_len, samples.record
        prepended = self._limit - samples.room.astype(np.int64)
        self._needed = np.where(samples.length > 0, samples.length + prepended, 0)
        # The count of empty histories, that of cut ones and the bins must not betray each other.
        self._main_edges = self._edges([0, 1, self._limit + 1, np.inf])

    @property
    def n_empty(self) -> int | None:
        count = int((self._needed == 0).sum())
        return count if 1 in self._main_edges or not count else None

    def figures(self) -> tuple[Any, ...]:
        quantiles = self._disclosure.quantiles(self._needed, self._owner, [0.5, 0.9, 0.99])
        excess = np.maximum(self._needed - self._limit, 0)
        if self._limit + 1 not in self._main_edges and excess.any():
            return *quantiles, None, None
        return *quantiles, (excess > 0).mean(), excess.sum() / max(self._needed.sum(), 1)

    def bins(self) -> Iterator[tuple[Any, ...]]:
        """The edges lie a factor of √2 apart, or more where a bin would be small."""
        grid = np.unique(np.floor(self._limit * 2 ** (np.arange(-60, 60) / 2))) + 1
        grid = grid[(grid > self._needed.min()) & (grid <= self._needed.max())]
        for low, high in pairwise(self._main_edges):
            inner = grid[(grid > low) & (grid < high)]
            for start, stop in pairwise(self._edges([low, *inner, high])):
                inside = (self._needed >= start) & (self._needed < stop)
                end = None if stop == np.inf else int(stop) - 1
                yield int(start), end, self._disclosure.size(self._owner[inside])

    def _edges(self, wanted: list[float]) -> list[float]:
        return self._disclosure.edges(self._needed, self._owner, wanted)


def history_lengths(lengths: dict[str, Lengths]) -> pl.DataFrame:
    rows = ((split, *each.figures()) for split, each in lengths.items())
    shares = dict.fromkeys(["samples_cut_share", "history_cut_share"], float)
    return table(rows, split=str, median=int, p90=int, p99=int, **shares)


def epoch_share(inputs: SummaryInputs) -> pl.DataFrame:
    """Without labels: the measurements in the first epoch's windows, against all in training."""
    rows = []
    dataset = inputs.served.get(TRAIN)
    if dataset and not dataset.has_task_index:
        reader = dataset.reader
        offset, length = reader.windows.cut(reader.samples, np.arange(len(dataset)), reader.seed, 0)
        shard = reader.records.shard[reader.samples.record]
        start = reader.samples.start + offset
        shown, _ = reader.layout.mode.measure(reader.store, Spans(shard, start, length))
        total = int(reader.records.n_measurements.sum(dtype=np.int64))
        if total and not inputs.disclosure.are_few(reader.samples.record):
            n_shown = int(shown.sum(dtype=np.int64))
            rows.append((len(dataset), n_shown, total, n_shown / total))
    return table(rows, windows=int, tokens_shown=int, tokens=int, shown_share=float)


def length_bins(lengths: dict[str, Lengths]) -> pl.DataFrame:
    rows = ((split, *row) for split, each in lengths.items() for row in each.bins())
    return table(rows, split=str, shortest=int, longest=int, samples=int)


def padding(inputs: SummaryInputs) -> pl.DataFrame:
    """The first epoch of the main split on one rank, batched in each of the ways there are."""
    rows, options = [], inputs.front_end.options
    dataset = inputs.front_end.dataset(inputs.main) if inputs.main else None
    if dataset and not inputs.disclosure.are_few(dataset.reader.samples.record):
        reader, lengths = dataset.reader, dataset.reader.planned_lengths
        orders: dict[str, Order] = {"plain": Shuffled(len(dataset)), "grouped": Grouped(lengths)}
        if not reader.layout.mode.is_nested:
            orders["packed"] = Packed(lengths, reader.windows.max_seq_len)
        seed, drop_last = (
            (reader.seed, options.drop_last) if inputs.main == TRAIN else (None, False)
        )
        sizes = _sizes(dataset)
        current = type(dataset.order())
        for name, order in orders.items():
            plan = Plan(order, options.batch_size, seed, drop_last)
            if len(plan):
                rows.append((name, type(order) is current, len(plan), *_fill(reader, plan, *sizes)))
    found = table(rows, batching=str, current=bool, steps=int, real=int, positions=int)
    positions = pl.col("positions")
    today = positions.filter("current").first()
    return found.select(
        "batching",
        "current",
        "steps",
        padding_share=(positions - pl.col("real")) / positions,
        saved_share=(today - positions) / today,
    )


def _sizes(dataset: MEDSDataset) -> tuple[Array, Array, Array | None]:
    """Each sample's positions, its measurements and, in `SEM`, those of its largest event."""
    reader = dataset.reader
    n = len(dataset)
    _, spans = reader.spans(np.arange(n), 0)  # With statics prepended, two for each sample.
    length = spans.length.reshape(n, -1).sum(1)
    total, largest = reader.layout.mode.measure(reader.store, spans)
    largest = None if largest is None else largest.reshape(n, -1).max(1)
    return length, total.reshape(n, -1).sum(1), largest


def _fill(
    reader: SampleReader, plan: Plan, length: Array, total: Array, largest: Array | None
) -> tuple[int, int]:
    """The real positions of an epoch's `code` tensors, and all their positions."""
    real = positions = 0
    for step in plan.steps(Ranks()):
        rows = length[step.samples]
        if step.row_bounds is not None:
            rows = np.add.reduceat(rows, step.row_bounds[:-1])
        depth = 1 if largest is None else reader.layout.padding.width(largest[step.samples])
        positions += len(rows) * reader.layout.padding.width(rows) * depth
        real += int(total[step.samples].sum())
    return real, positions
