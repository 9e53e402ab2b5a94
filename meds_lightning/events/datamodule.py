"""MEDSDataModule: the event front end under a Lightning Trainer."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.errors import SettingError
from meds_lightning.events.dataset import MEDSDataset
from meds_lightning.events.fields.base import FieldInfo, fillers_of
from meds_lightning.events.front_end import EventFrontEnd
from meds_lightning.events.tabulation import Tabulation
from meds_lightning.findings import MIN_COUNT
from meds_lightning.fit.vocabulary import Vocabulary
from meds_lightning.labels.kinds import TaskInfo, count_lone_classes, lone_classes
from meds_lightning.settings.split_names import ALL, TRAIN, resolve_split
from meds_lightning.trainer.datamodule import DataModule
from meds_lightning.trainer.hyperparameters import arguments_of


class MEDSDataModule(DataModule[MEDSDataset]):
    """Serves a MEDS dataset to any Lightning model."""

    front_end: EventFrontEnd

    @arguments_of(EventFrontEnd)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(EventFrontEnd, *args, **kwargs)

    @property
    def vocabulary(self) -> Vocabulary:
        """The code behind each id, and how its values were normalised."""
        return self.front_end.prepared.events.vocabulary

    @property
    def vocab_size(self) -> int:
        """The number of ids, with padding and the unknown code."""
        return len(self.vocabulary)

    @property
    def classes(self) -> list[str] | None:
        """For categorical labels, the name of each class index."""
        return lone_classes(self.front_end.info)

    @property
    def num_classes(self) -> int | None:
        """2 for boolean labels, the number of classes for categorical ones, and otherwise None."""
        return count_lone_classes(self.front_end.info)

    @property
    def task_info(self) -> dict[str, TaskInfo]:
        """For each name in `tasks`, a dict of its `kind` and its `classes`."""
        return deepcopy(self.front_end.info) if self.front_end.labels.tasks else {}

    @property
    def field_info(self) -> dict[str, FieldInfo]:
        """For each name in `fields`, a dict of its `size` and its `columns`."""
        fillers = fillers_of(self.front_end.serving.fields, self.front_end.field_context)
        return {name: filler.info for name, filler in fillers.items()}

    @property
    def class_counts(self) -> list[int] | None:
        """How many of the training samples that are served have each class."""
        if self.num_classes is None or TRAIN not in self.front_end.prepared.splits:
            return None
        [label] = self.train_dataset.reader.targets.values()
        return np.bincount(label.values[label.mask], minlength=self.num_classes).tolist()

    @property
    def fit_split(self) -> dict[str, Any]:
        """The split that the fit used: its class, its arguments, and the size of each part."""
        return deepcopy(self.front_end.prepared.events.fit.origin["split"])

    def summary(self, min_count: int = MIN_COUNT) -> dict[str, pl.DataFrame]:
        """The figures of `meds-lightning inspect`, as a frame for each of its tables.

        A figure that rests on fewer than `min_count` subjects is null.
        """
        from meds_lightning.inspection.summary.tables import summarize  # It builds on this folder.

        return summarize(self.front_end, min_count)

    def shift(self, split: str = ALL) -> pl.DataFrame:
        """Compare a split with the fit: a row for each code of either, the flagged ones first.

        `fit_share` and `share` are the shares of subjects that have the code, in the fit and in
        the split. `median` is that of the split's values, before clipping and bins. `distance` is
        (`median` - the fit's mean) / the fit's deviation. Unlike in `summary`, figures that rest
        on few subjects are shown.
        """
        events = self.front_end.prepared.events
        own = events.shift.filter(split=resolve_split(split, events.splits))
        return own.drop("split", "n_trainers", "n_subjects", "n_valued")

    def tabulate(
        self,
        split: str,
        lookbacks: Sequence[str | None] = ("1d", "30d", None),
        aggregates: Sequence[str] = ("count", "last", "mean", "min", "max"),
        max_codes: int = 500,
    ) -> pl.DataFrame:
        """A row for each label of a split: `labels_df`, `age_years`, and then the features.

        A feature is named `{code}/{lookback}/{aggregate}`, and is in the source's units. A count
        is 0, and anything else null, where there is nothing. Every split has the same columns.
        A label has one row, whatever `draws` makes of it.

        Args:
            split: A split's name, or "all".
            lookbacks: Each covers (t - lookback, t] for a prediction time t. None is named `all`,
                and it alone holds statics.
            aggregates: Any of count, last, mean, min and max.
            max_codes: How many codes get columns. Those that most training subjects have are kept.
        """
        front_end = self.front_end
        if not front_end.labels:
            raise SettingError(
                "tabulate looks back from prediction times, so it needs task_labels_dir or tasks."
            )
        tabulation = Tabulation.checked(front_end.field_context, lookbacks, aggregates, max_codes)
        training = None
        if TRAIN in front_end.prepared.splits and front_end.prepared.events.is_fitted_here:
            training = self.train_dataset.by_label().reader
        store = front_end.prepared.events.store_in_source_units
        return tabulation.table(
            replace(self.dataset(split).by_label().reader, store=store), training
        )

    def save_fit(self, path: str | Path) -> None:
        """Write the fit to exactly this path, for `fitted_from`. A fit holds patients' data."""
        self._save_fit(path)
