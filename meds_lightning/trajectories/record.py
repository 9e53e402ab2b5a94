"""One part of the source as flat arrays, searched by code and by time."""

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.features.moments import Measurements, Times
from meds_lightning.findings import Tally
from meds_lightning.source import CodedRows
from meds_lightning.trajectories.requirements import require_match


class Record:
    """The rows of some subjects, in canonical order."""

    def __init__(self, rows: CodedRows) -> None:
        timeline, self._rows = rows.timeline, rows
        self.times = Times(timeline.for_rows(timeline.subject_id), timeline.row_times())

    def matches(self, pattern: str) -> Array:
        """For each row, whether the regular expression finds anything in its code."""
        return self._rows.have(self._rows.codes.str.contains(pattern))

    def rows(self, chosen: Array) -> Measurements:
        at = np.flatnonzero(chosen)
        values = self._rows.value[at].astype(np.float64)
        return Measurements(self.times.subject[at], self.times.time[at], values, at)

    def find(self, pattern: str, tally: Tally) -> Measurements:
        """The rows that match a pattern which must match somewhere in the source."""
        rows = self.rows(self.matches(pattern))
        require_match(tally, len(rows), pattern)
        return rows

    def frame(self, rows: Measurements) -> pl.DataFrame:
        """These rows' `subject_id`, `time` in microseconds, `code` and `numeric_value`."""
        code = self._rows.codes.gather(self._rows.code[rows.number])
        value = pl.Series(rows.value, nan_to_null=True)
        return pl.DataFrame(
            {"subject_id": rows.subject, "time": rows.time, "code": code, "numeric_value": value}
        )

    def column(self, name: str, rows: Measurements) -> pl.Series:
        """These rows' ids in one of the source's other columns, or nulls."""
        extra = self._rows.extra
        if extra is None or name not in extra.columns:
            return pl.Series(name, [None] * len(rows), pl.Int64)
        return as_ids(extra[name].gather(rows.number))

    def count_codes(self, rows: Measurements) -> dict[str, int]:
        """How many of these rows have each code."""
        counts = np.bincount(self._rows.code[rows.number])
        found = np.flatnonzero(counts)
        return dict(zip(self._rows.codes.gather(found), counts[found].tolist(), strict=True))


def as_ids(ids: pl.Series) -> pl.Series:
    """As text or as integers, also where pandas has made floats of them."""
    if ids.dtype.is_float():
        ids = ids.fill_nan(None)
        return ids.cast(pl.Int64 if (ids % 1 == 0).all() else pl.String)
    return ids.cast(pl.Int64 if ids.dtype.is_integer() or ids.dtype == pl.Null else pl.String)
