"""Labels that the shape of a history gives away, whatever its codes.

That happens when the outcome chose the prediction time, or decided how much of a record was kept.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.events.reader import SampleReader
from meds_lightning.inspection.summary.inputs import SummaryInputs
from meds_lightning.inspection.summary.outcomes import Outcomes, figures, giveaway, outcomes_to_scan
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
    known = ~np.isnan(values)
    if not known.any():
        return
    limits = np.unique(np.quantile(values[known], _LEVELS, method="inverted_cdf"))
    everyone = outcomes.among(known)
    found = []
    for limit in limits:
        low, high = outcomes.among(values <= limit), outcomes.among(values > limit)
        for is_high, sides in enumerate([(low, high), (high, low)]):
            strength = giveaway(*sides, everyone.hits / everyone.subjects)
            strength *= sides[0].hits >= _MIN_COVERAGE * everyone.hits
            found.append((strength.max(), limit, is_high, int(strength.argmax()), sides))
    # Both sides of a threshold have the same evidence. The smaller one says more.
    strength, limit, is_high, outcome, sides = max(
        found, key=lambda each: (round(each[0], 6), -each[4][0].subjects[0])
    )
    if outcomes.are_real(strength, len(found)):
        subjects, share = figures(inputs.disclosure, *(side.at(outcome) for side in sides))
        when = f"{('at most', 'over')[is_high]} {limit:,.6g} {unit}"
        # With few subjects on one side, the threshold is close to someone's own value.
        when = ("short", "long")[is_high] if subjects is None else when
        yield when, outcomes.names[outcome], subjects, share
