"""The order of the rows within events, which a sequence model learns like any other habit."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from meds_lightning.arrays import noise, ranges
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
    chosen = pl.Series(ids[np.argsort(noise(ids, "order"))[:_N_SUBJECTS]]).implode()
    found = []
    for part in parts:
        members = part.members().filter(pl.col("subject_id").is_in(chosen))
        if len(members):
            found.append(_close_pairs(part.read(members)[0]))
    return pl.concat(found).group_by(_PAIR).agg(pl.sum("n_subjects")).sort(_PAIR)


def habits_of(order: pl.DataFrame) -> pl.DataFrame:
    """The pairs that many subjects have, nearly always with `first` before `second`."""
    both = order.join(_turned(order), on=_PAIR, how="left", maintain_order="left").fill_null(0)
    share = pl.col("n_subjects") / (pl.col("n_subjects") + pl.col("n_reversed"))
    return both.filter(pl.col("n_subjects") >= 2 * MIN_COUNT, share >= _HABIT).select(_PAIR)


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


def _close_pairs(rows: CodedRows) -> pl.DataFrame:
    timeline = rows.timeline
    sizes = np.minimum(np.diff(timeline.subject_rows), _N_ROWS)
    at = ranges(timeline.subject_rows[1:] - sizes, sizes)
    subject = np.repeat(np.arange(len(sizes)), sizes)
    event = timeline.event_of(at)
    code = rows.code[at].astype(np.int64)
    pairs = []
    for lag in range(1, _REACH + 1):
        is_pair = (event[:-lag] == event[lag:]) & (code[:-lag] != code[lag:])
        columns = {"subject": subject[lag:], "first": code[:-lag], "second": code[lag:]}
        pairs.append(pl.DataFrame(columns).filter(is_pair))
    counts = pl.concat(pairs).group_by(_PAIR).agg(n_subjects=pl.n_unique("subject"))
    return counts.with_columns(rows.codes.gather(counts[name]).alias(name) for name in _PAIR)
