"""SignalDataModule: the front end for dense recordings."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints
from meds_lightning.labels.kinds import TaskInfo, count_lone_classes, lone_classes
from meds_lightning.signals.dataset import SignalDataset
from meds_lightning.signals.front_end import SignalFrontEnd
from meds_lightning.signals.patches import Assignment
from meds_lightning.trainer.datamodule import DataModule
from meds_lightning.trainer.hyperparameters import arguments_of


class SignalDataModule(DataModule[SignalDataset]):
    """Serves windows of dense recordings to any Lightning model."""

    front_end: SignalFrontEnd
    window: int
    stride: int

    @arguments_of(SignalFrontEnd)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(SignalFrontEnd, *args, **kwargs)
        given = self.front_end.preparation.patches
        if isinstance(given, Assignment):
            self.hparams["patches"] = given.patches.tolist()  # Whatever kind of array it was.
        vars(self).update(window=self.front_end.window, stride=self.front_end.stride)

    @property
    def n_patches(self) -> int:
        """The last axis of `tokens`."""
        return self.front_end.prepared.assignment.n_patches

    @property
    def patches(self) -> Ints:
        """Each channel's patch, or -1. Pass it as `patches` to use a model on other data."""
        return np.array(self.front_end.prepared.assignment.patches)

    @property
    def subjects(self) -> pl.DataFrame:
        """`subject_index`, `subject_id` and `split`, by index. Training subjects come first."""
        return self.front_end.prepared.subjects.clone()

    @property
    def run_names(self) -> list[str]:
        """What each `run_index` stands for: the sorted names of the whole study's runs."""
        return list(self.front_end.prepared.run_names)

    @property
    def runs(self) -> pl.DataFrame:
        """A row for each file: whose it is, its split, its path, and what the warnings count."""
        return self.front_end.prepared.table()

    @property
    def task_info(self) -> dict[str, TaskInfo]:
        """For each name in `tasks`, a dict of its `kind` and its `classes`."""
        return deepcopy(self.front_end.info)

    @property
    def classes(self) -> list[str] | None:
        """For a lone categorical task, the name of each class index."""
        return lone_classes(self.front_end.info)

    @property
    def num_classes(self) -> int | None:
        """For a lone task: 2 if it is boolean, or the number of its classes. Otherwise None."""
        return count_lone_classes(self.front_end.info)

    def __dir__(self) -> Iterable[str]:
        """The command line passes on what is listed. Without tasks, a model keeps its own."""
        return set(super().__dir__()) - (set() if self.front_end.tasks else {"num_classes"})
