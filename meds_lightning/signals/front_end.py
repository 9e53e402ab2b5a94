"""What `SignalDataModule` serves."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from meds_lightning.arrays import Ints
from meds_lightning.errors import SettingError, ShiftWarning, warn_user
from meds_lightning.labels.front_end import TaskFrontEnd
from meds_lightning.labels.kinds import MEDS_COLUMNS
from meds_lightning.labels.specs import TaskSpec, checked_tasks
from meds_lightning.labels.targets import Targets
from meds_lightning.loading.inputs import settle_inputs
from meds_lightning.loading.names import tensor_names
from meds_lightning.loading.stamp import Stamp
from meds_lightning.migrations.checkpoints import explain_other_fit
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import revive
from meds_lightning.signals.batch import SignalBatch
from meds_lightning.signals.dataset import RunDetails, SignalDataset
from meds_lightning.signals.mesh import MeshPatches
from meds_lightning.signals.patches import check_patches
from meds_lightning.signals.patterns import RunPattern
from meds_lightning.signals.preparation import SignalPreparation
from meds_lightning.signals.prepared import PreparedSignals
from meds_lightning.signals.recordings import CIFTI, NPY, TEXT, check_suffix, has_suffix
from meds_lightning.signals.runs import FILE
from meds_lightning.signals.tables import TableReader
from meds_lightning.source.files import PARQUET
from meds_lightning.splits import Split

_RESERVED = (
    *("tokens", "subject_index", "run_index", "window_start", "sample_index", "is_filler"),
    *("label", "batch_size", "subject_id", "run", *MEDS_COLUMNS.values()),
)
"""The names that a task may not take, besides the pattern's. A later addition gives way."""


_FIT_REMEDY = (
    "Its patches or its number of channels differ. Save the `patches` attribute of the "
    "DataModule that it was trained with, and pass that as patches."
)


class SignalFrontEnd(TaskFrontEnd[PreparedSignals, SignalDataset]):
    batch_type = SignalBatch

    def __init__(
        self,
        data_dir: str | Path,
        *,
        pattern: str,
        time_axis: int = 0,
        header: bool | None = None,
        index_column: bool | None = None,
        window: int | None = None,
        stride: int | None = None,
        patches: MeshPatches | list[int] | str | Path | Ints | None = None,
        split: Split | None = None,
        tasks: dict[str, TaskSpec | str | Path] | None = None,
        **shared: Any,
    ) -> None:
        """Serves windows of multichannel recordings, with each channel standardised over its run.

        Args:
            data_dir: The folder that the runs are in.
            pattern: A run's path below it, with {subject} and any other names, such as {run}.
            time_axis: 0 if rows are time points, and 1 if columns are. CIFTI files ignore it.
            header: Whether the first row of a text file holds names rather than values. By default
                its content decides, and a file that leaves doubt is refused.
            index_column: The same for the first column of a text or parquet file.
            window: The time points in a sample. By default 64.
            stride: How far apart windows start. By default the window.
            patches: Each channel's patch, as numbers from 0, a file of them, or MeshPatches. -1
                leaves a channel out. By default every channel is its own.
            split: Who trains and who is held out. By default the study's own split: that of a
                split file, of the split column of participants.tsv, or of the runs' folders.
            tasks: Names, each for a path, Labels or Survival. A table has `subject_id`, any of the
                pattern's other names, and the labels. A window has the labels of its run.
        """
        runs = RunPattern.checked(pattern)
        self.tasks = checked_tasks(tasks)
        self.named_tensors = tensor_names((*_RESERVED, *runs.names), self.tasks)
        super().__init__(data_dir, **shared)
        checked = check_patches(patches)
        self.given = {"window": window}
        self.window = arguments.whole("window", self.inputs["window"], 1)
        self.stride = self.window if stride is None else arguments.whole("stride", stride, 1)
        self.preparation = SignalPreparation(
            self.storage.data_dir,
            runs,
            TableReader(
                arguments.one_of("time_axis", time_axis, (0, 1)),
                arguments.one_of("header", header, (True, False, None)),
                arguments.one_of("index_column", index_column, (True, False, None)),
            ),
            checked,
            None if split is None else revive(Split, "split", split),
            self.tasks,
        )
        check_suffix("pattern", pattern, (*NPY, *TEXT, *PARQUET, *CIFTI))
        if isinstance(checked, MeshPatches) and not has_suffix(pattern, CIFTI):
            raise SettingError(
                f"MeshPatches does not go with pattern={pattern!r}: only {CIFTI[0]} files say "
                "which vertex each channel is. Pass an array or a file as patches."
            )

    @property
    def inputs(self) -> dict[str, Any]:
        return settle_inputs(self.given, {}, window=64)

    def facts(self) -> dict[str, Any]:
        return {
            "channels": self.prepared.channel_key,
            "repetition_times": list(self.prepared.repetition_times),
            "task_info": self.info,
        }

    def compare(self, facts: Mapping[str, Any]) -> None:
        """Also warns of other channels and repetition times, which need not change the patches."""
        super().compare(facts)
        if len({facts.get("channels"), self.prepared.channel_key} - {None}) > 1:
            warn_user(
                "The checkpoint was trained on channels with other names or vertices, or in "
                "another order. Unless they were only renamed, the model will misread its input.",
                ShiftWarning,
            )
        then = facts.get("repetition_times")
        now = list(self.prepared.repetition_times)
        if then and not set(now) <= set(then):
            warn_user(
                f"The checkpoint was trained on repetition times of {then} s, and these runs have "
                f"{now} s, so a window spans another time. Resample the runs.",
                ShiftWarning,
            )

    def _explain_other_fit(self) -> Callable[[Stamp], str]:
        return partial(explain_other_fit, _FIT_REMEDY, {}, None)

    def _prepare(self) -> PreparedSignals:
        return self.preparation.run(self.storage, self.window)

    def _make_dataset(self, split: str, training: bool) -> SignalDataset:
        data = self.prepared
        entries = data.of(split)
        rows = data.rows_of(split)
        n_flattened = sum(entry.result["flattened"] for entry in entries.values())
        targets = Targets(data.labels.frame.select(pl.all().gather(rows)), self.info)
        self._found_in(split, targets.findings(f"the {split} runs"))
        subject_index = {subject: index for index, subject, _ in data.subjects.rows()}
        run_index = {name: index for index, name in enumerate(data.run_names)}
        return SignalDataset(
            [entry.file(FILE) for entry in entries.values()],
            [subject_index[run.subject] for run in entries],
            [run_index[run.name] for run in entries],
            self.window,
            self.stride,
            RunDetails(data.identifiers[rows], n_flattened, targets),
        )
