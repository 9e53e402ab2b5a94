"""Labels that the shape of a history gives away, whatever its codes.

That happens when the outcome chose the prediction time, or decided how much of a record was kept.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.events.reader import SampleReader
from meds_lightning.inspection.summary.inputs import SummaryInputs
from meds_lightning.inspection.summary.outcomes import (
    Outcomes,
    Side,
    figures,
    giveaway,
    outcomes_to_scan,
)
from meds_lightning.settings.arguments import DAY
from meds_lightning.store.columns import EVENT_TIME

_TAILS = np.array([0.002, 0.005, 0.01, 0.02, 0.035])
_LEVELS = np.concatenate([_TAILS, np.arange(1, 20) / 20, 1 - _TAILS])
_MIN_COVERAGE = 0.05
"""Of an outcome's subjects. The few emptiest records are alike in honest data too."""


def find_history_leaks(inputs: SummaryInputs) -> pl.DataFrame:
    """A row for each measure of a history that gives the label away in the main split."""
    rows = []
    for task, reader, outcomes in outcomes_to_scan(inputs):
        measures = {
            "the length of the history": (reader.samples.length, reader.layout.mode.unit),
            "the time since the last event": (_idle_days(reader), "days"),
        }
        for measure, (values, unit) in measures.items():
            rows += [(task, measure, *row) for row in _clearest(inputs, outcomes, values, unit)]
    return inputs.by_task(rows, measure=str, when=str, label=str, subjects=int, label_share=float)


def _idle_days(reader: SampleReader) -> Array:
    """NaN for a sample that shows no event."""
    samples = reader.samples
    events = reader.records.events(samples.record)
    last = reader.store.take(EVENT_TIME, events.shard, events.start + samples.end_event_index - 1)
    return np.where(samples.length > 0, (samples.prediction_time - last) / DAY, np.nan)


def _clearest(
    inputs: SummaryInputs, outcomes: Outcomes, values: Array, unit: str
) -> Iterator[tuple[Any, ...]]:
    """The threshold with the most evidence, if any gives an outcome away."""
    if np.isnan(values).all():
        return
    found = list(_thresholds(outcomes, values))
    # Both sides of a threshold have the same evidence. The smaller one says more.
    best = max(found, key=lambda each: (round(each.strength, 6), -each.inside.subjects))
    if not outcomes.are_real(np.array(best.strength), len(found)):
        return
    subjects, share = figures(inputs.disclosure, best.inside, best.outside)
    if subjects is None:  # With few on one side, the threshold is close to someone's own value.
        when = "long" if best.is_over else "short"
    else:
        when = f"{'over' if best.is_over else 'at most'} {best.limit:,.6g} {unit}"
    yield when, outcomes.names[best.outcome], subjects, share


class _Threshold(NamedTuple):
    """The samples on one side of a limit, and the outcome that they say most about."""

    limit: float
    is_over: bool
    outcome: int
    strength: float
    inside: Side
    outside: Side


def _thresholds(outcomes: Outcomes, values: Array) -> Iterator[_Threshold]:
    known = ~np.isnan(values)
    everyone = outcomes.among(known)
    for limit in np.unique(np.quantile(values[known], _LEVELS, method="inverted_cdf")):
        low = outcomes.among(values <= limit)
        high = outcomes.among(values > limit)
        for is_over, inside, outside in ((False, low, high), (True, high, low)):
            strength = giveaway(inside, outside, everyone.hits / everyone.subjects)
            strength *= inside.hits >= _MIN_COVERAGE * everyone.hits
            outcome = int(strength.argmax())
            sides = inside.at(outcome), outside.at(outcome)
            yield _Threshold(limit, is_over, outcome, strength[outcome], *sides)
