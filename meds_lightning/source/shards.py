"""Reading a parquet file of any size and order, once and in bounded memory, into sorted runs."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from meds_lightning.cache import Fingerprint
from meds_lightning.errors import DataError
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.source.coded import CodedRows
from meds_lightning.source.columns import Columns, id_column, require
from meds_lightning.source.files import open_parquet, parquet_columns
from meds_lightning.source.modifiers import modified_codes
from meds_lightning.source.rows import times_of
from meds_lightning.source.text_limit import TextLimit
from meds_lightning.source.timeline import Timeline

PART_ROWS = 3_000_000
NOT_FINITE = "values masked, as they are not finite"
_ZONED, _NAIVE = "chunks with zoned times", "chunks with naive times"
_CHUNK_ROWS = 500_000
_MISNAMED_VALUES = ("value", "numerical_value", "numeric_value", "numeric_values", "valuenum")


def count_parts(n_rows: int) -> int:
    """Into how many pieces this many rows are cut, so that a task can hold one."""
    return -(-n_rows // PART_ROWS)


def times_are_zoned(tally: Tally) -> bool | None:
    """Whether the rows that this tally has seen have times with a zone. None without any time."""
    if tally.total(_ZONED):
        return True
    return False if tally.total(_NAIVE) else None


@dataclass(frozen=True)
class Shard:
    """One parquet file of MEDS rows. Whatever is read from it is from the fingerprinted bytes."""

    file: Fingerprint
    modifiers: tuple[str, ...] = ()
    """The columns that are folded into the code."""

    def column_names(self) -> list[str]:
        return parquet_columns(self.file.path)

    def has_dates(self) -> bool:
        """Whether the type of its `time` column is that of dates."""
        with open_parquet(self.file.path) as file:
            return pa.types.is_date(file.schema_arrow.field("time").type)

    def segments(self, extra: Sequence[str] = ()) -> list["Segment"]:
        """The row groups, in stretches that a task can hold. `extra` names more columns to read."""
        with open_parquet(self.file.path) as file:
            sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        segments: list[Segment] = []
        for group, size in enumerate(sizes):
            first = group
            if size and segments and segments[-1].n_rows + size <= PART_ROWS:
                last = segments.pop()
                first = last.groups.start
                size = last.n_rows + size
            if size:
                groups = range(first, group + 1)
                segments.append(Segment(self, groups, size, count_parts(size), tuple(extra)))
        return segments


@dataclass(frozen=True)
class Segment:
    """Row groups that one task reads. Only a single, large group makes several runs."""

    shard: Shard
    groups: range
    n_rows: int
    n_runs: int
    extra: tuple[str, ...]

    def runs(self) -> Iterator[tuple[CodedRows, Tally]]:
        """Checked rows, each run in canonical order. An extra column that is absent is null."""
        n_read = 0
        with closing(self.chunks()) as chunks:
            for run in range(1, self.n_runs + 1):
                pieces = [CodedRows.empty(np.zeros(0, np.int64))]
                tally = Tally()
                while n_read < self.n_rows * run // self.n_runs:
                    pieces.append(
                        checked_rows(next(chunks), self.extra, tally, self.shard.modifiers)
                    )
                    n_read += len(pieces[-1])
                self.shard.file.check()
                rows = CodedRows.merge(pieces)
                del pieces
                yield rows, tally

    def chunks(self, only: list[str] | None = None) -> Generator[Columns, None, None]:
        path = self.shard.file.path
        try:
            with open_parquet(path) as file:
                others = (*self.extra, *self.shard.modifiers)
                names = only or columns_to_read(path, file.schema_arrow.names, others)
                text = TextLimit.of(path, file, names, self.groups, self.n_runs)
            with open_parquet(path, dictionaries=text.columns) as file:
                for group in self.groups:
                    for batch in file.iter_batches(_CHUNK_ROWS, [group], names, use_threads=False):
                        text.check(batch)
                        yield Columns(path, pa.Table.from_batches([batch]))
        finally:  # Also on an error, for which a change in mid-read is the better explanation.
            self.shard.file.check()


def checked_rows(
    columns: Columns, extra: Sequence[str], tally: Tally, modifiers: Sequence[str] = ()
) -> CodedRows:
    names = columns.table.column_names
    n_rows = len(columns.table)
    timeline = Timeline.of(columns.subject_ids().to_numpy(), times_of(columns.times("time")))
    value = np.full(n_rows, np.nan, np.float32)
    n_missing = n_rows
    if "numeric_value" in names:
        floats = columns.floats("numeric_value")
        value = floats.to_numpy()
        n_missing = floats.null_count()
    n_non_finite = n_rows - n_missing - int(np.count_nonzero(np.isfinite(value)))
    if n_non_finite:
        value = np.where(np.isfinite(value), value, np.float32("nan"))
    tally.note(n_non_finite, NOT_FINITE)
    tally.note(columns.count_rounded("time"), "times rounded down to the microsecond")
    is_zoned = columns.is_zoned("time")
    if is_zoned is not None:
        tally.count(1, _ZONED if is_zoned else _NAIVE)
    # Not from a list: the first time that polars is given one, it is not safe among threads.
    others = pl.DataFrame({name: _extra(columns, name) for name in extra})
    return CodedRows(
        timeline, *modified_codes(columns, modifiers), value, others if extra else None
    )


def columns_to_read(path: Path, names: list[str], extra: Sequence[str]) -> list[str]:
    if "code" not in names and {"events", "measurements", "static_measurements"} & set(names):
        raise DataError(
            f"{path} has the nested layout of MEDS 0.2. Convert it to the flat one of MEDS "
            "0.3 and later: a row for each measurement, with subject_id, time and code."
        )
    optional = [name for name in ("numeric_value", *extra) if name in names]
    wanted = list(dict.fromkeys([id_column(names), "time", "code", *optional]))
    if "code" not in names:
        raise DataError(
            f"{path} has no 'code' column. It has {names}. If one of those is the code, rename it. "
            "If there is a column for each variable, unpivot them into 'code' and "
            "'numeric_value', as docs/inputs.md shows."
        )
    require(path, names, *wanted)
    misnamed = [name for name in names if name.strip().lower() in _MISNAMED_VALUES]
    if misnamed and "numeric_value" not in names:
        raise DataError(
            f"{path} has a column {misnamed[0]!r} but no 'numeric_value', so every number "
            "would be lost. Rename it, or remove it if it holds no measurements."
        )
    return wanted


def _extra(columns: Columns, name: str) -> pl.Series:
    if name in columns.table.column_names and (found := columns.anything(name)).dtype != pl.Null:
        return found
    dtype = pl.String if name == "text_value" else pl.Null
    return pl.Series(name, dtype=dtype).extend_constant(None, len(columns.table))
