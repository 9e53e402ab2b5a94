"""A split that is made on the bare source. Checkpoints that were trained on one load with it."""

from dataclasses import dataclass

import polars as pl

from meds_lightning.settings.recipes import revive, stored_as
from meds_lightning.splits.base import Split
from meds_lightning.splits.predefined import PredefinedSplit
from meds_lightning.splits.seeded import PatientSplit


@stored_as("meds_lightning.RawSplit", "split")
@dataclass(frozen=True)
class RawSplit(Split):
    """Another split, made before any `code_map`, and with no given split but a split file's.

    Without a `split`, it follows that file, or else is random.
    """

    split: Split | None = None

    def __post_init__(self) -> None:
        if self.split is not None:
            object.__setattr__(self, "split", revive(Split, "split", self.split))

    def assign(self, subjects: pl.DataFrame) -> pl.DataFrame:
        return (self.split or default_split(subjects)).assign(subjects)

    def _inputs(self, subjects: pl.DataFrame) -> pl.DataFrame:
        first_time = subjects.get_column("raw_first_time", default=subjects["first_time"])
        given_split = subjects.get_column("raw_given_split", default=subjects["given_split"])
        return subjects.select("subject_id", first_time=first_time, given_split=given_split)


def default_split(subjects: pl.DataFrame) -> Split:
    """The split that subjects came with, or a random one if they came with none."""
    return PredefinedSplit() if subjects["given_split"].count() else PatientSplit()
