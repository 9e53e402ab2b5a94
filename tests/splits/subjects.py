"""What a split is given, and what it answers."""

import polars as pl

from meds_lightning.splits import assign_checked
from tests.cohorts import day


def subjects(ids, given=None, first_days=None):
    ids = list(ids)
    times = [None if number is None else day(number) for number in first_days or [None] * len(ids)]
    return pl.DataFrame(
        {"subject_id": ids, "first_time": times, "given_split": list(given or [None] * len(ids))},
        schema_overrides={"first_time": pl.Datetime("us"), "given_split": pl.String},
    )


def parts(split, frame):
    return dict(assign_checked(split, frame).select("subject_id", "split").rows())
