"""Labels, matched to the subjects of a cohort."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints
from meds_lightning.errors import DataError
from meds_lightning.findings import (
    Finding,
)
from meds_lightning.labels.files import LabelRows
from meds_lightning.labels.kinds import TaskInfo, info_of, kind_of
from meds_lightning.settings.arguments import DAY
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.source import NO_TIME, times_of
from meds_lightning.source.dates import check_by_days


@dataclass(frozen=True)
class Task:
    """The label rows that are kept, in the order in which they were read."""

    frame: pl.DataFrame
    """`subject_id`, `prediction_time`, and then a column for each target."""
    subject: Ints
    """Each label's row among the subjects."""
    info: dict[str, TaskInfo]
    """For each target, with the classes that training has."""
    n_without_data: int
    cut_subject: Ints
    """The subject's row for each label that lies past its split's period, or within its gap."""
    findings: Sequence[Finding] = ()
    """What reading the files found."""

    @classmethod
    def match(
        cls, labels: LabelRows, subjects: pl.DataFrame, zoned: bool | None, path: object
    ) -> "Task":
        if zoned is not None and labels.zoned != zoned:
            sides = "have a zone, and the data's are naive", "are naive, and the data's have a zone"
            raise DataError(
                f"The times in {path} {sides[zoned]}, so they cannot be compared. "
                "Write both with a zone, or both without."
            )
        ids = labels.frame["subject_id"].to_numpy()
        known = subjects["subject_id"].to_numpy()
        subject = np.minimum(np.searchsorted(known, ids), len(known) - 1)
        has_data = known[subject] == ids
        if not has_data.any():
            raise DataError(
                f"No label in {path} matches any subject. The labels have ids such as {ids[0]}, "
                f"and the data such as {known[0]}. Use the labels that were made for this dataset."
            )
        for column in labels.frame[:, 2:]:
            if not (has_data & column.is_not_null().to_numpy()).any():
                raise DataError(
                    f"No label of the task {column.name!r} has a value and matches a subject. The "
                    f"data has ids such as {known[0]}. Use labels that were made for this dataset."
                )
        is_dated = has_data & subjects["is_dated"].to_numpy()[subject]
        times = times_of(labels.frame["prediction_time"])
        check_by_days(times[is_dated], f"the prediction times in {path}")
        until = times_of(subjects["labels_until"])[subject]
        kept = has_data & ((until == NO_TIME) | (times < until))
        frame, subject, cut = labels.frame.filter(kept), subject[kept], subject[has_data & ~kept]
        trains = subjects["split"].eq_missing(TRAIN).to_numpy()
        frame = frame.with_columns(
            follow_up(column, frame["prediction_time"], subjects["until"][subject])
            for column in frame[:, 2:]
            if kind_of(column) == "survival"
        )
        info = {column.name: info_of(column.filter(trains[subject])) for column in frame[:, 2:]}
        return cls(frame, subject, info, int((~has_data).sum()), cut, labels.findings)


def follow_up(labels: pl.Series, start: pl.Series, cut: pl.Series) -> pl.Expr:
    """Days from the prediction time. What happens from a split's cut on is not known in it."""
    time, observed = labels.struct.unnest()
    is_cut = (time >= cut).fill_null(False)
    span = cut.zip_with(is_cut, time).to_physical() - start.to_physical()
    known = pl.struct(days=(span / DAY).cast(pl.Float32), event=observed & ~is_cut, is_cut=is_cut)
    return pl.when(labels.is_not_null()).then(known).alias(labels.name)
