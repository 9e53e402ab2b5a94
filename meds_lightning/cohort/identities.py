"""A table of subjects as the guard knows it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from meds_lightning.arrays import Array, Ints, digest
from meds_lightning.cache import read_frame
from meds_lightning.errors import Refusal
from meds_lightning.loading.subjects import MARKS, Subjects, in_order, records_of
from meds_lightning.settings.recipes import plain, revive
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.source import times_of
from meds_lightning.splits import Split, assign_checked, default_split


def identities_of(
    subjects: pl.DataFrame, table: Path, digests: dict[str, str], files: str, split: Split
) -> Subjects:
    """For the subjects of a cohort, which a cache entry keeps in `table`."""
    return Subjects(
        ids=subjects["subject_id"].to_numpy(),
        records=_records(subjects),
        trains=is_training(subjects),
        sources=(digests["subjects"], files),
        split=plain(split),
        assignment=digests["assignment"],
        split_anew=SplitAnew(table),
    )


def roster_of(subjects: pl.DataFrame) -> pl.DataFrame:
    """The roster of the training subjects, as a fit keeps it."""
    return pl.DataFrame(in_order(_records(subjects)[is_training(subjects)]))


def is_training(subjects: pl.DataFrame) -> Array:
    return subjects["split"].eq_missing(TRAIN).to_numpy()


def assignment_digest(subjects: pl.DataFrame) -> str:
    """Of who is in which split, and until when, for subjects by ascending id."""
    split = subjects["split"].rank("dense").fill_null(0).cast(pl.Int64).to_numpy()
    return digest(is_training(subjects), split, times_of(subjects["until"]))


@dataclass(frozen=True)
class SplitAnew:
    """Makes another split of the same subjects, from its recipe."""

    subjects: Path | pl.DataFrame
    """With all that `assign_checked` takes."""
    number: str = "subject_id"
    """The column by which the guard knows them."""

    def __call__(self, recipe: dict[str, Any]) -> tuple[Ints, str] | None:
        """An empty recipe stands for the default. None is for a split that cannot be made."""
        try:
            given = read_frame(self.subjects) if isinstance(self.subjects, Path) else self.subjects
            split = revive(Split, "split", recipe) if recipe else default_split(given)
            subjects = assign_checked(split, given.drop("split", "until", "labels_until"))
        except (Refusal, OSError):  # It is a user's class, or a table of it is gone.
            return None
        return subjects[self.number].to_numpy()[is_training(subjects)], assignment_digest(subjects)


def _records(subjects: pl.DataFrame) -> Array:
    marks = {name: times_of(subjects[name].cast(pl.Int64)) for name in MARKS}
    return records_of(subjects["subject_id"].to_numpy(), marks)
