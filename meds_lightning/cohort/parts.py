"""The parts of a cohort, over which every later stage runs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.cache import read_frame
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.source import CodedRows
from meds_lightning.source.code_map import CodeMap
from meds_lightning.source.cuts import Cuts
from meds_lightning.source.row_files import RowFile


@dataclass(frozen=True)
class CohortPart:
    """A file of rows, and one that lists its subjects: all that a task needs to read."""

    number: int
    path: Path
    members_path: Path
    n_rows: int
    """In the file, before any is cut."""
    trains: bool
    """Whether it has any training subject."""
    code_map: CodeMap | None

    def members(self, training_only: bool = False) -> pl.DataFrame:
        """`subject_id`, `split` and `until`, by ascending id."""
        members = read_frame(self.members_path)
        return members.filter(pl.col("split") == TRAIN) if training_only else members

    def read(self, members: pl.DataFrame) -> tuple[CodedRows, Cuts]:
        """These subjects' mapped rows before their `until`, and what was cut.

        Whatever fits, encodes or builds episodes gets its rows here.
        """
        rows, cuts = self.read_unmapped(members)
        return (self.code_map.apply(rows) if self.code_map else rows), cuts

    def read_unmapped(self, members: pl.DataFrame) -> tuple[CodedRows, Cuts]:
        rows = RowFile(self.path).read()
        cuts = Cuts.of(members)
        is_member = np.isin(rows.timeline.subject_id, cuts.subject_id, kind="sort")
        return cuts.apply(rows.of_subjects(is_member)), cuts
