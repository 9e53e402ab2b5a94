"""Cohorts large enough for statistics, in which a test plants what `inspect` should find."""

import numpy as np

from meds_lightning import MEDSDataModule
from tests.cohorts import Cohort, labels, rows

FIRST_ID = 7_700_000
"""Ids from here on look like no count."""


def ward(outcomes, plant=lambda number, outcome: (), kind="boolean_value", splits=None):
    """A subject for each outcome, with noise on days 0 to 4 and a label on day 5.

    `plant` gives a subject more rows, as (day, code[, value]). By default everyone trains.
    """
    rng = np.random.default_rng(0)
    entries = []
    for number, outcome in enumerate(outcomes):
        noise = [(day, f"NOISE//{rng.integers(12)}", rng.normal(50, 9)) for day in range(5)]
        entries += [(FIRST_ID + number, *row) for row in [*noise, *plant(number, outcome)]]
    marks = [(FIRST_ID + number, 5, outcome) for number, outcome in enumerate(outcomes)]
    return Cohort(
        rows(*entries), splits and dict(enumerate(splits, FIRST_ID)), labels(*marks, kind=kind)
    )


def data_of(cohort, **settings):
    """As `Cohort.data`, but with the labels if there are any, and without importing Lightning."""
    task = None if cohort.labels is None else cohort.root / "labels"
    return MEDSDataModule(cohort.root, **{"task_labels_dir": task} | settings)


def summary_of(cohort, root, min_count=10, **settings):
    return summarize(data_of(cohort.write(root), **settings), min_count)


def messages(summary, kind):
    return dict(summary["warnings"].filter(kind=kind).select("split", "message").rows())


summarize = MEDSDataModule.summary
