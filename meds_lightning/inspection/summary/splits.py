"""Who is served in each split, and what is left out.

The counts of these two tables never overlap and no total is given, so none follows from the rest.
"""

import numpy as np
import polars as pl

from meds_lightning.findings import (
    COUNT,
    DOUBT,
    NOTE,
)
from meds_lightning.inspection.summary import flow
from meds_lightning.inspection.summary.inputs import SummaryInputs, table
from meds_lightning.inspection.summary.labels import label_repairs
from meds_lightning.settings.split_names import ALL, TRAIN

_UNASSIGNED_LABELS = "labels of subjects in no split"
_LOSSES: dict[str, tuple[str | None, str | None]] = {
    flow.NO_SPLIT: (flow.NO_SPLIT, _UNASSIGNED_LABELS),
    **{step: (step, None) for step in (flow.NOT_IN_FRACTION, flow.NO_LABEL)},
    **{step: (None, step) for step in (flow.NO_DATA, flow.PAST_PERIOD, flow.TOO_SHORT)},
}
"""What `left_out` calls the subjects and the samples that a step of the flow loses."""


def split_sizes(inputs: SummaryInputs) -> pl.DataFrame:
    rows = []
    for split, dataset in inputs.datasets.items():
        owner = dataset.reader.samples.record
        served = inputs.subjects_of(dataset)[np.unique(owner)]
        unknown = _unknown_share(inputs, served)
        rows.append(
            (split, inputs.disclosure.count(len(served)), inputs.disclosure.size(owner), unknown)
        )
    return table(rows, split=str, subjects=int, samples=int, unknown_share=float)


def _unknown_share(inputs: SummaryInputs, subjects: pl.DataFrame) -> float | None:
    """Of all the rows of these subjects, with those that were dropped as unknown."""
    unknown = subjects["n_unknown"].to_numpy()
    if inputs.disclosure.is_few(np.count_nonzero(unknown)):
        return None
    n_rows = (subjects["n_static"] + subjects["n_measurements"]).to_numpy().sum()
    return unknown.sum() / max(n_rows + unknown.sum() * inputs.prepared.events.fit.drops_unknown, 1)


def left_out(inputs: SummaryInputs, steps: pl.DataFrame) -> pl.DataFrame:
    """What was dropped or repaired. The split is "all" for counts over the whole source."""
    rows: list[tuple[str, int | None, str]] = []
    for split, step, *counts in steps.rows():
        for count, what in zip(counts, _LOSSES.get(step, (None, None)), strict=True):
            needs_labels = what == _UNASSIGNED_LABELS
            if what and (inputs.prepared.task or not needs_labels):
                rows.append((split, None if count is None else -count, what))
    rows += label_repairs(inputs)
    options, disclosure = inputs.front_end.options, inputs.disclosure
    if options.drop_last and TRAIN in inputs.datasets:
        rest = disclosure.count(inputs.datasets[TRAIN].order().n_rows % options.batch_size)
        rows.append((TRAIN, rest, "batch rows that drop_last skips in each epoch, on one rank"))
    for finding in inputs.prepared.events.findings:
        if finding.kind in (NOTE, DOUBT) and finding.count:
            what = finding.text.replace(f"{COUNT} ", "", 1)
            rows.append((ALL, disclosure.count(finding.count), what))
    return table((row for row in rows if row[1] != 0), split=str, count=int, what=str)
