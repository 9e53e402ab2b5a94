"""Coded rows in a file, of which any stretch of subjects is read at the cost of its own rows."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl
import pyarrow as pa

from meds_lightning.arrays import Array, Ints, renumber
from meds_lightning.cache import ArrayFile, Content, array_content
from meds_lightning.source.coded import CodedRows
from meds_lightning.source.timeline import EVENT_END, EVENT_TIME, SUBJECT_END, SUBJECT_ID, Timeline

_CODE, _VALUE, _CODES, _EXTRA = "source/code", "source/value", "source/codes", "source/extra"


def row_content(rows: CodedRows, more: Mapping[str, Array], facts: object) -> Content:
    """A file of these rows, with `more` arrays."""
    frames = {_CODES: rows.codes.to_frame("code"), _EXTRA: rows.extra}
    arrays = {
        **rows.timeline.structure(),
        EVENT_TIME: rows.timeline.time,
        _CODE: rows.code.astype(np.min_scalar_type(len(rows.codes))),
        _VALUE: rows.value,
    }
    for name, frame in frames.items():
        if frame is not None:
            arrays[name] = _stream(frame)
    return array_content({**arrays, **more}, facts)


@dataclass(frozen=True)
class RowFile:
    """The file stays mapped for as long as this, or anything read from it, is held."""

    path: Path

    @cached_property
    def _file(self) -> ArrayFile:
        return ArrayFile.map(self.path)

    @property
    def facts(self) -> Any:
        return self._file.facts

    def array(self, name: str) -> Array:
        return self._file.arrays[name]

    def count_rows(self) -> pl.DataFrame:
        """`subject_id` and `n_rows`, by ascending id."""
        ends = self.array(EVENT_END)[self.array(SUBJECT_END) - 1].astype(np.int64)
        ids = self.array(SUBJECT_ID).copy()
        return pl.DataFrame({"subject_id": ids, "n_rows": np.diff(ends, prepend=0)})

    def codes(self) -> pl.Series:
        """In order. A parquet file's dictionary may have listed some that no row has."""
        return _frame(self._table(_CODES)).to_series()

    def read(self, subjects: slice = slice(None)) -> CodedRows:
        """The rows of the subjects at these positions."""
        events, in_events = _bounds(self.array(SUBJECT_END), subjects)
        rows, in_rows = _bounds(self.array(EVENT_END), in_events)
        ids = self.array(SUBJECT_ID)[subjects]
        time = self.array(EVENT_TIME)[in_events]
        codes = self._table(_CODES)
        code = self.array(_CODE)[in_rows].astype(np.int64)
        value = self.array(_VALUE)[in_rows]
        if len(code) < len(self.array(_CODE)):
            used, code = renumber(code, len(codes))
            # Copies, so that a merge of many files' slices keeps none of them mapped.
            codes = codes.take(used)
            ids = ids.copy()
            time = time.copy()
            value = value.copy()
        extra = _frame(self._table(_EXTRA)[in_rows]) if _EXTRA in self._file.arrays else None
        timeline = Timeline(ids, events, time, rows)
        return CodedRows(timeline, _frame(codes).to_series(), code, value, extra)

    def _table(self, name: str) -> pa.Table:
        return pa.ipc.open_stream(pa.py_buffer(self.array(name).view(np.uint8))).read_all()


def _stream(frame: pl.DataFrame) -> Array:
    """As Arrow IPC, in 8-byte words, so that its buffers are aligned in the file."""
    buffer = io.BytesIO()
    frame.rechunk().write_ipc_stream(buffer, compat_level=pl.CompatLevel.oldest())
    return np.frombuffer(buffer.getvalue(), np.uint64)


def _bounds(ends: Array, chosen: slice) -> tuple[Ints, slice]:
    """The bounds, from 0, of some of the segments with these ends, and the slice that they span."""
    first, stop, _ = chosen.indices(len(ends))
    start = int(ends[first - 1]) if first else 0
    bounds = np.zeros(stop - first + 1, np.int64)
    np.subtract(ends[first:stop], start, out=bounds[1:])
    return bounds, slice(start, start + int(bounds[-1]))


def _frame(table: pa.Table) -> pl.DataFrame:
    return cast(pl.DataFrame, pl.from_arrow(table))
