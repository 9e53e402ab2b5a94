"""MEDSDataModule's arguments and attributes, without Lightning, so that `prepare` starts fast."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning import arguments
from meds_lightning.batches import BatchMode, Gather, Layout, MEDSBatch, PaddingSide, StaticMode
from meds_lightning.batches.limits import check_batch_size
from meds_lightning.cache import Entry, write_atomically
from meds_lightning.dataset import MEDSDataset
from meds_lightning.errors import SettingError
from meds_lightning.loading.batch import BatchTransform
from meds_lightning.loading.provider import Provider
from meds_lightning.prepare import Events, Preparation
from meds_lightning.samples import IGNORE_INDEX, Selection, Strategy, Windows
from meds_lightning.source import find_label_files
from meds_lightning.split_names import TRAIN
from meds_lightning.splits import Split
from meds_lightning.study import Study
from meds_lightning.transforms import Transform, Vocabulary
from meds_lightning.transforms.fit import Normalization, UnknownCodes


class MEDSData(Provider[Study, MEDSDataset]):
    def __init__(
        self,
        data_dir: str | Path,
        *,
        cache_dir: str | Path | None = None,
        task_labels_dir: str | Path | None = None,
        split: Split | None = None,
        transforms: list[Transform] | None = None,
        normalization: Normalization | None = None,
        unknown_codes: UnknownCodes | None = None,
        fitted_from: str | Path | None = None,
        fit_in_checkpoint: bool = True,
        train_fraction: float = 1.0,
        subset_seed: int = 0,
        max_history: str | None = None,
        max_seq_len: int = 512,
        min_seq_len: int = 0,
        batch_mode: BatchMode = "SM",
        seq_sampling_strategy: Strategy | None = None,
        eval_seq_sampling_strategy: Strategy | None = None,
        step_through_stride: int | None = None,
        step_through_overlap: int | None = None,
        static_inclusion_mode: StaticMode = "include",
        padding_side: PaddingSide = "right",
        pad_to_multiple_of: int = 1,
        include_numeric_value: bool = True,
        include_time_delta: bool = True,
        include_time: bool = False,
        batch_size: int = 32,
        group_by_length: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        test_split: str = "held_out",
        predict_split: str = "held_out",
        batch_transform: BatchTransform | None = None,
        executor: str | Executor | None = None,
    ) -> None:
        """Serves a MEDS dataset, preprocessed with a fit on its training subjects alone.

        Args:
            data_dir: The root of a MEDS dataset, a folder of shards, or one parquet file.
            cache_dir: Where the prepared data goes. By default `.meds_lightning` with the data.
            task_labels_dir: A folder or file of MEDS labels. Each row makes one sample.
            split: Who trains and who is held out. By default the dataset's own split.
            transforms: Applied in order, before the vocabulary is built.
            normalization: Of each code's values. By default zscore, or that of fitted_from.
            unknown_codes: For codes that training lacks. By default unk, or that of fitted_from.
            fitted_from: A saved fit or a checkpoint, to use in place of fitting.
            fit_in_checkpoint: False keeps only a fingerprint of the fit in checkpoints.
            train_fraction: The share of the training subjects to serve. The fit sees them all.
            subset_seed: Chooses that share.
            max_history: With labels, how far back a sample sees, such as 365d.
            max_seq_len: The most measurements in a row or, in SEM, the most events.
            min_seq_len: Training samples with a shorter visible history are left out.
            batch_mode: Flat rows, events of measurements, or several windows to a row.
            seq_sampling_strategy: By default to_end with labels, and random without.
            eval_seq_sampling_strategy: By default as in training, with the draws frozen.
            step_through_stride: How far apart the windows of step_through start.
            step_through_overlap: Or how much they share.
            static_inclusion_mode: In fields of their own, before the window, or not at all.
            padding_side: Where the padding of a row goes.
            pad_to_multiple_of: Rounds padded axes up, for fewer distinct shapes.
            include_numeric_value: Whether batches hold the values of measurements.
            include_time_delta: Whether batches hold the days between events.
            include_time: Whether batches hold absolute times.
            batch_size: Rows for each rank.
            group_by_length: Batches samples of similar length together.
            drop_last: Leaves out the training samples that do not fill a global batch.
            seed: For order and windows. By default Lightning's global seed, or else 0.
            num_workers: As in DataLoader. Loading is quick enough without any.
            pin_memory: As in DataLoader. By default on when training on CUDA.
            persistent_workers: As in DataLoader.
            prefetch_factor: As in DataLoader.
            test_split: A split's name, or all.
            predict_split: A split's name, or all.
            batch_transform: A function of the batch, a mapping from keys to fields for a dict, or a
                list of fields for a tuple.
            executor: Runs the preparation. An Executor, or the address of a Dask scheduler.
        """
        super().__init__(dict(locals()), MEDSBatch)
        self._preparation = Preparation.checked(
            data_dir, split, transforms, normalization, unknown_codes, fitted_from
        )
        self._labels_dir = arguments.optional_path("task_labels_dir", task_labels_dir)
        self._fit_in_checkpoint = arguments.flag("fit_in_checkpoint", fit_in_checkpoint)
        self._group_by_length = arguments.flag("group_by_length", group_by_length)
        self._layout = Layout(
            batch_mode,
            static_inclusion_mode,
            padding_side,
            pad_to_multiple_of,
            include_numeric_value,
            include_time_delta,
            include_time,
        )
        self._train_windows, self._eval_windows = Windows.pair(
            max_seq_len,
            seq_sampling_strategy,
            eval_seq_sampling_strategy,
            step_through_stride,
            step_through_overlap,
            labelled=task_labels_dir is not None,
        )
        self._selection = Selection(
            self._train_windows.max_seq_len,
            counts_events=batch_mode == "SEM",
            prepends_statics=static_inclusion_mode == "prepend",
            max_history=None
            if max_history is None
            else arguments.duration("max_history", max_history),
            min_seq_len=arguments.whole("min_seq_len", min_seq_len),
            train_fraction=arguments.share("train_fraction", train_fraction, above_zero=True),
            subset_seed=arguments.whole("subset_seed", subset_seed),
        )
        self._checkpoint_classes: list[str] | None = None
        if max_history is not None and task_labels_dir is None:
            raise SettingError(
                f"max_history={max_history!r} counts back from a prediction time, so it needs "
                "task_labels_dir. Give labels, or leave it out."
            )
        if group_by_length and batch_mode == "packed":
            raise SettingError(
                "group_by_length=True does not go with batch_mode='packed', whose rows are full "
                "already. Choose one of them."
            )

    @property
    def vocabulary(self) -> Vocabulary:
        return self._data.events.vocabulary

    @property
    def vocab_size(self) -> int:
        """The number of ids, with padding and the unknown code."""
        return len(self.vocabulary)

    @property
    def classes(self) -> list[str] | None:
        """For categorical labels, the name of each class index."""
        return list(self._checkpoint_classes or self._data.classes) or None

    @property
    def num_classes(self) -> int | None:
        """2 for boolean labels, the number of classes for categorical ones, and otherwise None."""
        if self._data.task and self._data.task.kind == "boolean_value":
            return 2
        return len(self.classes or ()) or None

    @property
    def class_counts(self) -> list[int] | None:
        """How many of the training samples that are served have each class."""
        if self.num_classes is None or TRAIN not in self._data.splits:
            return None
        labels = np.asarray(self.train_dataset._source.samples.label, np.int64)
        return np.bincount(labels[labels != IGNORE_INDEX], minlength=self.num_classes).tolist()

    @property
    def fit_split(self) -> dict[str, Any]:
        """The split that the fit used: its class, its arguments, and the size of each part."""
        return deepcopy(self._data.events.fit.origin["split"])

    def summary(self, min_count: int = 10) -> dict[str, pl.DataFrame]:
        """The figures of `meds-lightning inspect`, as a frame for each of its tables.

        A figure that rests on fewer than `min_count` subjects is null.
        """
        from meds_lightning.inspection import summarize  # It reads this class, so it comes after.

        return summarize(self, min_count)

    def save_fit(self, path: str | Path) -> None:
        """Write the fit to exactly this path, for `fitted_from`. It holds patients' data."""
        target = arguments.path("path", path)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, self._data.events.saved_fit)

    def _prepare(self) -> Study:
        labels = None if self._labels_dir is None else find_label_files(self._labels_dir)
        return Study(self._events(), self._labels_dir, self._cache().fingerprint(labels or ()))

    def _events(self) -> Events:
        return self._preparation.run(self._cache(), self._executor)

    def _entries(self, data: Study) -> Sequence[Entry]:
        return [data.events.entry]

    def _adopt(self, data: Study) -> None:
        for message in data.warnings():
            warnings.warn(message, stacklevel=2)
        super()._adopt(data)

    def _dataset(self, split: str, training: bool) -> MEDSDataset:
        dataset = super()._dataset(split, training)
        self._data.events.store.map()  # Not sooner: it reads from every shard, unlike `_report`.
        return dataset

    def _make_dataset(self, split: str, training: bool) -> MEDSDataset:
        windows = self._train_windows if training else self._eval_windows
        events, task = self._data.events, self._data.task
        records, samples = self._selection.select(
            events.subjects, events.store, task, self.classes or [], split, training
        )
        samples = windows.expand(samples)
        kind = task.kind if task else None
        gather = Gather(events.store, records, samples, windows, self._layout, self._seed, kind)
        check_batch_size(gather, self.batch_size)
        categories = task.categories(samples.label_row) if task else None
        if categories is not None and self.classes:
            unseen = categories.filter(~categories.is_in(self.classes))
            if len(unseen):
                warnings.warn(
                    f"{len(unseen):,} {split} label(s) have a class that training lacks "
                    f"({unseen.unique().sort().head(5).to_list()}): their index is {IGNORE_INDEX}.",
                    stacklevel=2,
                )
        return MEDSDataset(gather, categories, self._group_by_length)

    def _account(self, data: Study) -> str:
        return data.events.report()
