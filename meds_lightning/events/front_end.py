"""What `MEDSDataModule` serves, without Lightning or torch, so that `prepare` starts fast."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meds_lightning.cohort.source import Source
from meds_lightning.errors import SettingError
from meds_lightning.events.draws import Draws, check_windows
from meds_lightning.events.fields.base import (
    Field,
    FieldContext,
    checked_fields,
    clocks_of,
    fillers_of,
    source_columns_of,
    without_targets,
)
from meds_lightning.events.fields.window import Chance
from meds_lightning.events.labelling import LabelFiles, LabelSource
from meds_lightning.events.layout import RESERVED, PaddingSide, StaticMode
from meds_lightning.events.limits import check_batch_size
from meds_lightning.events.modes import BatchMode
from meds_lightning.events.preparation import prepare_events
from meds_lightning.events.prepared import PreparedEvents
from meds_lightning.events.reach import check_reach
from meds_lightning.events.reader import SampleReader
from meds_lightning.events.serving import Serving, applicable_inputs, comparable_inputs
from meds_lightning.events.split_samples import load_samples
from meds_lightning.events.windows import Strategy
from meds_lightning.fit.learnt import Normalization, UnknownCodes
from meds_lightning.fit.recipe import FitRecipe
from meds_lightning.fit.saved import SavedFit
from meds_lightning.labels.front_end import TaskFrontEnd
from meds_lightning.labels.kinds import lone_classes
from meds_lightning.labels.specs import TaskSpec, checked_tasks
from meds_lightning.labels.targets import Targets
from meds_lightning.loading.inputs import settle_inputs
from meds_lightning.loading.names import tensor_names
from meds_lightning.loading.stamp import Stamp
from meds_lightning.migrations.checkpoints import explain_other_fit
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import revive
from meds_lightning.settings.split_names import ALL, TRAIN
from meds_lightning.splits import Split
from meds_lightning.transforms import Transform

if TYPE_CHECKING:
    from meds_lightning.events.batch import MEDSBatch
    from meds_lightning.events.dataset import MEDSDataset


_SERVING = (
    *("max_seq_len", "max_history", "min_seq_len", "train_fraction", "subset_seed", "fields"),
    "shots",
    *("seq_sampling_strategy", "eval_seq_sampling_strategy"),
    *("step_through_stride", "step_through_overlap"),
    *("batch_mode", "static_inclusion_mode", "padding_side", "pad_to_multiple_of"),
    *("include_numeric_value", "include_time_delta", "include_time", "group_by_length"),
)
"""The arguments that `Serving` reads."""


class EventFrontEnd(TaskFrontEnd[PreparedEvents, "MEDSDataset"]):
    def __init__(
        self,
        data_dir: str | Path,
        *,
        task_labels_dir: str | Path | None = None,
        split: Split | None = None,
        transforms: list[Transform] | None = None,
        normalization: Normalization | None = None,
        unknown_codes: UnknownCodes | None = None,
        fitted_from: str | Path | None = None,
        code_map: str | Path | None = None,
        train_fraction: float = 1.0,
        subset_seed: int = 0,
        max_history: str | None = None,
        max_seq_len: int | None = None,
        min_seq_len: int = 0,
        batch_mode: BatchMode = "SM",
        seq_sampling_strategy: Strategy | None = None,
        eval_seq_sampling_strategy: Strategy | None = None,
        step_through_stride: int | None = None,
        step_through_overlap: int | None = None,
        static_inclusion_mode: StaticMode | None = None,
        padding_side: PaddingSide = "right",
        pad_to_multiple_of: int = 1,
        include_numeric_value: bool | None = None,
        include_time_delta: bool | None = None,
        include_time: bool = False,
        group_by_length: bool = False,
        tasks: dict[str, TaskSpec | str | Path] | None = None,
        fields: dict[str, Field] | None = None,
        draws: Draws | None = None,
        extend_fit: bool = False,
        shots: int | None = None,
        **shared: Any,
    ) -> None:
        """Serves a MEDS dataset, preprocessed with a fit on its training subjects alone.

        Args:
            data_dir: The root of a MEDS dataset, a folder of shards, or one parquet file.
            task_labels_dir: A folder or file of MEDS labels. Each row makes one sample.
            split: Who trains and who is held out. By default the dataset's own split.
            transforms: Steps such as FilterRareCodes, applied in order before codes get their ids.
            normalization: How each code's values are scaled: by their mean and deviation (zscore),
                by their median and interquartile range (robust), or not at all (none). By default
                zscore, or that of fitted_from.
            unknown_codes: Whether codes that training lacks share the last id (unk) or lose their
                rows (drop). By default unk, or that of fitted_from.
            fitted_from: A saved fit or a checkpoint, to use in place of fitting. A checkpoint also
                brings the input settings that are not given: max_seq_len, max_history,
                static_inclusion_mode, include_numeric_value, include_time_delta and fields.
            code_map: A table that renames this site's codes and converts its units.
            train_fraction: The share of the training subjects to serve. The fit sees them all.
            subset_seed: Chooses which training subjects train_fraction keeps, and which shots.
            max_history: With labels, how far back a sample sees, such as 365d. By default all.
            max_seq_len: The most measurements in a row or, in SEM, the most events. By default 512.
            min_seq_len: Training samples with a shorter visible history are left out.
            batch_mode: A row of measurements for each sample (SM), a row of events that each hold
                measurements (SEM), or several samples in a row of measurements (packed).
            seq_sampling_strategy: Which window of a long history a sample shows. By default to_end
                with labels, and random without. With labels, the only other choice is shared.
            eval_seq_sampling_strategy: The same for evaluation, where random windows are the same
                every time. By default as in training.
            step_through_stride: How far apart the windows of step_through start.
            step_through_overlap: In place of the stride, how many positions those windows share.
            static_inclusion_mode: Whether rows without a time go in tensors of their own (include),
                before the window (prepend), or nowhere (omit). By default include.
            padding_side: Where the padding of a row goes.
            pad_to_multiple_of: Rounds padded axes up, for fewer distinct shapes.
            include_numeric_value: Whether batches hold measurements' values. By default they do.
            include_time_delta: Whether batches hold the days between events. By default they do.
            include_time: Whether batches hold absolute times.
            group_by_length: Batches samples of similar length together.
            tasks: In place of task_labels_dir, named targets: each a path, Labels or Survival.
            fields: Further tensors by name: each a TokenAge, VisitIndex, Column, Grid,
                NextOccurrence, or a Field or Target of your own.
            draws: Serves some training samples more than once: ByLength, ByClass or ByGroup.
            extend_fit: With fitted_from, learns the codes and Columns that the fit lacks from this
                data's training subjects. Every old id, bin and statistic stays.
            shots: Serves at most this many training samples of each class. The fit sees them all.
        """
        self.given = {name: value for name, value in locals().items() if name in _SERVING}
        labels_dir = arguments.optional_path("task_labels_dir", task_labels_dir)
        self.labels = LabelSource(labels_dir, checked_tasks(tasks))
        self.named_tensors = tensor_names(RESERVED, self.labels.tasks, checked_fields(fields))
        if fields is None and fitted_from is not None:
            self.named_tensors = None
        super().__init__(data_dir, **shared)
        self._fit_path = arguments.optional_path("fitted_from", fitted_from)
        self._split = None if split is None else revive(Split, "split", split)
        self._code_map = arguments.optional_path("code_map", code_map)
        self._recipe = FitRecipe.checked(transforms, normalization, unknown_codes, extend_fit)
        if extend_fit and fitted_from is None:
            raise SettingError(
                "extend_fit has no fit to extend. Pass fitted_from, or leave it out."
            )
        self.draws = None if draws is None else revive(Draws, "draws", draws)
        self._checked: set[tuple[int, int]] = set()
        """The datasets, by lineage, that are ready to serve each batch size."""
        if self._fit_path is None:  # Otherwise they wait for that file, which may be on its way.
            _ = self.serving

    @cached_property
    def fitted_from(self) -> SavedFit | None:
        """Read once, since training may overwrite the checkpoint that it started from."""
        return None if self._fit_path is None else SavedFit.read(self._fit_path)

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return without_targets(self._settled)

    @cached_property
    def _settled(self) -> dict[str, Any]:
        saved = self.stand_in.inputs if self.stand_in else {}
        return settle_inputs(self.given, applicable_inputs(bool(self.labels), saved))

    @cached_property
    def serving(self) -> Serving:
        serving = Serving.checked(self._settled, bool(self.labels))
        tensor_names(RESERVED, self.labels.tasks, serving.fields)
        check_windows(self.draws, serving.train_windows)
        return serving

    @property
    def batch_type(self) -> "type[MEDSBatch]":
        from meds_lightning.events.batch import MEDSBatch

        return MEDSBatch

    @property
    def field_context(self) -> FieldContext:
        events = self.prepared.events
        max_history = self.serving.selection.max_history
        return FieldContext(events.fit, events.transforms, max_history, events.subjects)

    def dataset(self, split: str, training: bool | None = None) -> "MEDSDataset":
        dataset = super().dataset(split, training)
        use = dataset.lineage, self.options.batch_size
        if use not in self._checked:
            check_batch_size(dataset.reader, self.options.batch_size)  # It may have been set anew.
            dataset.reader.store.expect_batches()  # This opens every shard, unlike `report`.
            self._checked.add(use)
        return dataset

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"classes": lone_classes(self.info)}
        if self.labels.tasks:
            facts["task_info"] = self.info
        return facts

    def __getstate__(self) -> dict[str, Any]:
        """The datasets stay behind, and so does what is known of them."""
        return super().__getstate__() | {"_checked": set()}

    def _comparable(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        return partial(comparable_inputs, bool(self.labels))

    def _explain_other_fit(self) -> Callable[[Stamp], str]:
        events = self.prepared.events
        remedy = "Pass fitted_from=<its checkpoint, or the fit saved with it> to use its own fit."
        return partial(
            explain_other_fit, remedy, events.entry.result, events.source.paths.split_file
        )

    def _prepare(self) -> PreparedEvents:
        fields = self.serving.fields
        label_paths = self.labels.find()
        recipe = self._recipe.with_columns(source_columns_of(fields))
        source = Source.find(self.storage, self._split, self._code_map, self.fitted_from is None)
        events = prepare_events(source, recipe, self.fitted_from)
        if events.traces and not self.fitted_from and "leakage" not in self.accept:
            raise SettingError(f"{events.traces} To go on regardless, pass accept=['leakage'].")
        labels = LabelFiles.of(self.labels, label_paths, source.cache)
        return PreparedEvents(events, labels, clocks_of(fields), self.serving.layout.mode.is_nested)

    def _make_dataset(self, split: str, training: bool) -> "MEDSDataset":
        from meds_lightning.events.dataset import MEDSDataset

        splits = self.prepared.events.subjects["split"] if split == ALL else None
        return MEDSDataset(self._make_reader(split, training), self.serving.group_by_length, splits)

    def _count_samples(self, split: str) -> int:
        return len(self._make_reader(split, split == TRAIN).samples)

    def _make_reader(self, split: str, training: bool) -> SampleReader:
        serving, prepared = self.serving, self.prepared
        windows = serving.train_windows if training else serving.eval_windows
        chosen = load_samples(prepared, serving.selection, windows, split, training)
        targets = Targets(chosen.labels, self.info)
        context = self.field_context._replace(chance=Chance(self.seed, training))
        reader = SampleReader(
            prepared.store,
            chosen.records,
            chosen.samples,
            targets,
            windows,
            serving.layout,
            self.seed,
            fillers_of(serving.fields, context),
        )
        if training and self.draws:
            reader = reader.drawing(self.draws)
        reader = reader.sharing()
        check_batch_size(reader, self.options.batch_size)

        findings = [*chosen.findings, *targets.findings(split)]
        if serving.selection.max_history:
            findings += check_reach(reader, split)
        self._found_in(split, findings)
        return reader
