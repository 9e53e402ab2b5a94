"""The order of the rows within events, which a sequence model learns like any other habit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from meds_lightning.arrays import noise, renumber, run_starts
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.findings import MIN_COUNT
from meds_lightning.source import CodedRows
from meds_lightning.transforms.base import Transform

_N_SUBJECTS, _N_ROWS = 300, 2_000
"""The order is read from the last rows of a sample of subjects, so its cost is bounded."""
_REACH = 3
_HABIT = 0.95
"""Two codes have an order if this share of the subjects' pairs of them follow it."""
_MAX_REVERSED = 0.2
_PAIR = ["first", "second"]


def order_matters(transforms: Sequence[Transform]) -> bool:
    """Whether the source's order is known to reach the model. A user's transform may sort."""
    traits = [transform.pipeline_traits for transform in transforms]
    return all(each.is_coded and not each.sorts_events for each in traits)


def sample_order(parts: Sequence[CohortPart], subject_ids: pl.Series) -> pl.DataFrame:
    """For codes that lie close in an event: the `n_subjects` with `first` before `second`."""
    ids = subject_ids.to_numpy()
    chosen = ids[np.argsort(noise(ids, "order"))[:_N_SUBJECTS]]
    found = []
    for part in parts:
        members = part.members()
        members = members.filter(np.isin(members["subject_id"].to_numpy(), chosen))
        if len(members):
            found.append(_last_rows(part.read(members)[0]))
    return _close_pairs(CodedRows.merge(found))


def habits_of(order: pl.DataFrame) -> pl.DataFrame:
    """The pairs that many subjects have, nearly always with `first` before `second`."""
    common = order.filter(pl.col("n_subjects") >= 2 * MIN_COUNT)
    both = common.join(_turned(order), on=_PAIR, how="left").fill_null(0)
    share = pl.col("n_subjects") / (pl.col("n_subjects") + pl.col("n_reversed"))
    return both.filter(share >= _HABIT).select(_PAIR).sort(_PAIR)


def describe_other_order(habits: pl.DataFrame, order: pl.DataFrame) -> str | None:
    """A line for the comparison with a fit, if this data often breaks the fit's habits."""
    here = habits.join(order, on=_PAIR, how="left").join(_turned(order), on=_PAIR, how="left")
    here = here.fill_null(0).sort("n_reversed", *_PAIR, descending=True)
    if here.is_empty() or here["n_reversed"][0] < MIN_COUNT:
        return None
    n_kept, n_reversed = here.select("n_subjects", "n_reversed").sum().row(0)
    if n_reversed <= _MAX_REVERSED * (n_kept + n_reversed):
        return None
    first, second = here.select(_PAIR).row(0)
    return f"The rows of one time come in another order: {second} before {first}, for example."


def _turned(order: pl.DataFrame) -> pl.DataFrame:
    return order.select(first="second", second="first", n_reversed="n_subjects")


def _last_rows(rows: CodedRows) -> CodedRows:
    """Up to `_N_ROWS` of each subject, with no other column and no unused code."""
    timeline = rows.timeline
    n_later = timeline.for_rows(timeline.subject_rows[1:]) - np.arange(len(rows))
    rows = replace(rows, extra=None).filter(n_later <= _N_ROWS)
    used, code = renumber(rows.code, len(rows.codes))
    return replace(rows, codes=rows.codes.gather(used), code=code)


def _close_pairs(rows: CodedRows) -> pl.DataFrame:
    timeline, code, n_codes = rows.timeline, rows.code, len(rows.codes)
    subject = timeline.for_rows(np.arange(len(timeline.subject_id)))
    event = np.arange(len(timeline.time)).repeat(np.diff(timeline.rows))
    keys = []
    for lag in range(1, _REACH + 1):
        at = np.flatnonzero((event[:-lag] == event[lag:]) & (code[:-lag] != code[lag:]))
        keys.append((code[at] * n_codes + code[at + lag]) * _N_SUBJECTS + subject[at])
    by_subject = np.sort(np.concatenate(keys))
    pairs = by_subject[run_starts(by_subject)] // _N_SUBJECTS
    starts = np.flatnonzero(run_starts(pairs))
    first, second = np.divmod(pairs[starts], max(n_codes, 1))
    return pl.DataFrame(
        {
            "first": rows.codes.gather(first),
            "second": rows.codes.gather(second),
            "n_subjects": np.diff(starts, append=len(pairs)),
        }
    )
