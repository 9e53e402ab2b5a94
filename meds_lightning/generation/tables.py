"""The tables that a finished job's parts become. They are the same however the work was cut."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from meds_lightning.arrays import ranges
from meds_lightning.generation.parts import Parts
from meds_lightning.generation.prompts import Prompts
from meds_lightning.generation.rules import Reason

_GROUP_ROWS = 2**18
_TIME = pa.timestamp("us")


class FutureTables:
    def __init__(self, parts: Parts, prompts: Prompts, n_futures: int, codes: pl.Series) -> None:
        self._parts, self._prompts, self._n_futures = parts, prompts, n_futures
        self._pieces = list(parts.once_each())
        self._codes = codes.to_arrow().cast(pa.string())

    def trajectories(self, number: int) -> Iterator[pa.Table]:
        """The rows of this future of every sample, a row group at a time."""
        return _regrouped(self._rows(number))

    def estimates(self) -> tuple[pl.DataFrame, pl.DataFrame, dict[str, Any]]:
        """The predictions, the table of what is unresolved, and the counts of the whole job."""
        risk, unknown, n_unresolved = sums = np.zeros((3, len(self._prompts)))
        reasons = np.zeros(len(Reason), np.int64)
        n_tokens = 0
        for stored, used in self._pieces:
            part = self._parts.read(stored)
            at = slice(-len(used), None)
            sample = np.arange(used.start, used.stop) // self._n_futures
            is_cut = part.reason[at] == Reason.budget
            reached = part.risk[at]
            for total, terms in zip(sums, (reached, is_cut * (1 - reached), is_cut), strict=True):
                np.add.at(total, sample, terms)
            reasons += np.bincount(part.reason[at], minlength=len(Reason))
            n_tokens += int(part.n_tokens[at].sum())
        lower, upper = (np.array([risk, risk + unknown]) / self._n_futures).astype(np.float32)
        labels = self._prompts.labels
        predictions = labels.with_columns(
            predicted_boolean_value=lower > 0.5, predicted_boolean_probability=lower
        )
        unresolved = labels.select("subject_id", "prediction_time").with_columns(
            n_unresolved=n_unresolved.astype(np.int64), upper_bound=upper
        )
        by_reason = {reason.name: int(reasons[reason]) for reason in Reason}
        return predictions, unresolved, {"reasons": by_reason, "n_tokens": n_tokens}

    def _rows(self, number: int) -> Iterator[pa.Table]:
        for stored, used in self._pieces:
            own = used[(number - used.start) % self._n_futures :: self._n_futures]
            if not own:
                continue
            part = self._parts.read(stored)
            futures = np.array(own)
            at = futures - stored.start
            sizes = part.bounds[at + 1] - part.bounds[at]
            rows = ranges(part.bounds[at], sizes)
            sample = np.repeat(futures // own.step, sizes)
            columns = {
                "subject_id": self._prompts.subject_id[sample],
                "time": pa.array(part.time[rows], _TIME),
                "code": self._codes.take(part.code[rows]),
                "numeric_value": pa.array(part.value[rows], mask=np.isnan(part.value[rows])),
                "prediction_time": pa.array(self._prompts.prediction_time[sample], _TIME),
            }
            yield pa.table(columns)


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, n_held = [], 0
    for table in tables:
        held.append(table)
        n_held += len(table)
        while n_held >= _GROUP_ROWS:
            joined = pa.concat_tables(held)
            yield joined.slice(0, _GROUP_ROWS).combine_chunks()
            held = [joined.slice(_GROUP_ROWS)]
            n_held = n_held - _GROUP_ROWS
    if n_held:
        yield pa.concat_tables(held).combine_chunks()
