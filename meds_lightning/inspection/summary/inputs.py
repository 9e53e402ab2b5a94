"""What every table is made from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.events.dataset import MEDSDataset
from meds_lightning.events.front_end import EventFrontEnd
from meds_lightning.events.prepared import PreparedEvents
from meds_lightning.fit.vocabulary import Vocabulary
from meds_lightning.inspection.summary.disclosure import Disclosure
from meds_lightning.labels.targets import TaskTarget
from meds_lightning.settings.split_names import ALL, HELD_OUT, TRAIN, TUNING


@dataclass(frozen=True)
class SummaryInputs:
    front_end: EventFrontEnd
    disclosure: Disclosure

    @property
    def prepared(self) -> PreparedEvents:
        return self.front_end.prepared

    @property
    def vocabulary(self) -> Vocabulary:
        return self.prepared.events.vocabulary

    @cached_property
    def datasets(self) -> dict[str, MEDSDataset]:
        """By split, the usual ones first. Each label is one sample, however it is served."""
        names = sorted(self.prepared.splits) or [ALL]
        usual = [name for name in (TRAIN, TUNING, HELD_OUT) if name in names]
        return {n: self.front_end.dataset(n).by_label() for n in dict.fromkeys([*usual, *names])}

    @cached_property
    def served(self) -> dict[str, MEDSDataset]:
        """Those that have samples."""
        return {name: dataset for name, dataset in self.datasets.items() if len(dataset)}

    @property
    def main(self) -> str | None:
        """The split that stands for the data: training, unless that has no samples."""
        return next(iter(self.served), None)

    @cached_property
    def codes(self) -> pl.DataFrame:
        """`code` and `description` by id, both null if few training subjects have the code."""
        table = self.vocabulary.to_frame()
        is_common = pl.col("n_subjects") >= self.disclosure.min_count
        is_common |= pl.col("index") == (self.vocabulary.unknown_index or 0)
        return table.select(pl.when(is_common).then(name).name.keep() for name in _NAMES)

    def targets(self, *splits: str | None) -> Iterator[tuple[str, TaskTarget, Array]]:
        """Each target in these splits, or in all: the split, the target, and each label's owner."""
        for name in self.prepared.info:
            for split, dataset in self.served.items():
                if split in splits or not splits:
                    yield split, dataset.reader.targets[name], dataset.reader.samples.record

    def by_task(self, rows: Iterable[tuple[Any, ...]], /, **schema: Any) -> pl.DataFrame:
        """A table of rows that start with a target's name, which only `tasks` has use for."""
        frame = table(rows, task=str, **schema)
        return frame if self.front_end.labels.tasks else frame.drop("task")

    def subjects_of(self, dataset: MEDSDataset) -> pl.DataFrame:
        """The cache's row for each of the dataset's records."""
        subjects = self.prepared.events.subjects
        ids = dataset.reader.records.subject_id
        return subjects[np.searchsorted(subjects["subject_id"].to_numpy(), ids)]


_NAMES = ("code", "description")


def table(rows: Iterable[tuple[Any, ...]], /, **schema: Any) -> pl.DataFrame:
    """A frame of these rows, which has its columns even if there are none."""
    return pl.DataFrame(list(rows), schema, orient="row")


def as_typed(values: Array) -> Array:
    """Float32s as the float64s of their shortest decimals, so that 0.1 is shown as 0.1."""
    return pl.Series(values, dtype=pl.Float32).cast(pl.String).cast(pl.Float64).to_numpy()
