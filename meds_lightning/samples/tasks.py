"""Labels, matched to the subjects of a cohort."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints
from meds_lightning.errors import DataError
from meds_lightning.source import Labels, index_in, times_of
from meds_lightning.split_names import TRAIN

IGNORE_INDEX = -100
"""For a class that training never had. Torch's losses skip it by default."""


@dataclass(frozen=True)
class Task:
    """The label rows that are kept, in the order of their files."""

    frame: pl.DataFrame
    kind: str | None
    subject: Ints
    """Each label's row among the subjects."""
    training_classes: list[str]
    """Sorted. Empty unless the labels are categorical."""
    n_without_data: int
    cut_subject: Ints
    """The subject's row for each label that lies past its split's period, or within its gap."""

    @property
    def n_cut(self) -> int:
        return len(self.cut_subject)

    @classmethod
    def match(
        cls, labels: Labels, subjects: pl.DataFrame, zoned: bool | None, path: Path
    ) -> "Task":
        if zoned is not None and labels.zoned != zoned:
            sides = "have a zone, and the data's are naive", "are naive, and the data's have a zone"
            raise DataError(
                f"The times in {path} {sides[zoned]}, so they cannot be compared. "
                "Write both with a zone, or both without."
            )
        ids, known = labels.frame["subject_id"].to_numpy(), subjects["subject_id"].to_numpy()
        subject = np.minimum(np.searchsorted(known, ids), len(known) - 1)
        has_data = known[subject] == ids
        if not has_data.any():
            raise DataError(
                f"No label in {path} matches any subject. The labels have ids such as {ids[0]}, "
                f"and the data such as {known[0]}. Use the labels that were made for this dataset."
            )
        until = subjects["labels_until"].to_physical().fill_null(np.iinfo(np.int64).max).to_numpy()
        kept = has_data & (times_of(labels.frame["prediction_time"]) < until[subject])
        frame, subject, cut = labels.frame.filter(kept), subject[kept], subject[has_data & ~kept]
        classes = []
        if labels.kind == "categorical_value":
            trains = subjects["split"].eq_missing(TRAIN).to_numpy()[subject]
            classes = frame[labels.kind].filter(trains).unique().sort().to_list()
        return cls(frame, labels.kind, subject, classes, int((~has_data).sum()), cut)

    def values(self, rows: Array, classes: list[str]) -> Array | None:
        """These rows' labels as a batch holds them."""
        if self.kind is None:
            return None
        values = self.frame[self.kind][rows]
        if self.kind != "categorical_value":
            return values.to_numpy()
        index = index_in(values, pl.Series(classes, dtype=pl.String))
        return np.where(index < 0, IGNORE_INDEX, index).astype(np.int64)

    def categories(self, rows: Array | None) -> pl.Series | None:
        """These rows' classes by name, if the labels are categorical."""
        if rows is None or self.kind != "categorical_value":
            return None
        return self.frame[self.kind][rows]
