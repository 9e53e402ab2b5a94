"""The same record under two ids in different splits, which no check of ids can find."""

from itertools import combinations

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, noise, offsets, run_starts
from meds_lightning.events.reader import SampleReader
from meds_lightning.inspection.summary.inputs import SummaryInputs, table
from meds_lightning.store import Spans
from meds_lightning.store.columns import CODE, VALUE

_MIN_ROWS = 5
"""Shorter records, such as a birth and one visit, are the same by chance."""
_MIN_EVENTS_UNDATED = 20
"""Records this long are the same even if their dates were shifted, as de-identification does."""
_BLOCK_ROWS = 1 << 19


def find_duplicates(inputs: SummaryInputs) -> pl.DataFrame:
    """For each pair of splits, how many subjects of the later one have a record of the other."""
    readers = {split: dataset.reader for split, dataset in inputs.datasets.items()}
    hashes = {split: _hashes(reader) for split, reader in readers.items() if len(readers) > 1}
    rows = []
    for first, second in combinations(hashes, 2):
        n = int(np.isin(hashes[second], hashes[first]).sum())
        if n:
            rows.append(
                (second, first, inputs.disclosure.part(n, len(readers[second].records.subject_id)))
            )
    return table(rows, split=str, also_in=str, subjects=int)


def _hashes(reader: SampleReader) -> Array:
    """One for each record that is long enough to tell."""
    records = reader.records
    chosen = np.flatnonzero(records.n_measurements >= _MIN_ROWS)
    block = offsets(records.n_measurements[chosen])[:-1] // _BLOCK_ROWS
    blocks = np.split(chosen, np.flatnonzero(run_starts(block)))[1:]
    return np.concatenate([np.zeros(0, np.uint64), *(_hash(reader, each) for each in blocks)])


def _hash(reader: SampleReader, record: Array) -> Array:
    """A sum over the stored rows, so that their order within an event does not matter."""
    records, store = reader.records, reader.store
    n_static = records.n_static[record]
    sizes = n_static + records.n_measurements[record]
    pieces = Spans(records.shard[record], records.static_start[record], sizes).pieces()
    starts = offsets(sizes)[:-1]
    time = store.times_of(pieces)
    is_timed = np.arange(len(time)) >= np.repeat(starts + n_static, sizes)
    origin = time[starts + n_static] * (records.n_events[record] >= _MIN_EVENTS_UNDATED)
    bits = noise(np.where(is_timed, time - np.repeat(origin, sizes), -1), "time")
    for column in (store.read(CODE, pieces), store.read(VALUE, pieces).view(np.uint32)):
        bits = noise(bits + column.astype(np.uint64), "row")
    return np.add.reduceat(bits, starts)
