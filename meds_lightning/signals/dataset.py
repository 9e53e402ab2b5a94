"""Windows over prepared runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, digest, ranges
from meds_lightning.errors import SettingError
from meds_lightning.labels.targets import Targets
from meds_lightning.loading.dataset import BatchDataset
from meds_lightning.loading.plan import Step
from meds_lightning.settings import arguments
from meds_lightning.signals.batch import SignalBatch
from meds_lightning.signals.tokens import map_file


@dataclass(frozen=True)
class RunDetails:
    """What a study knows of a dataset's runs, and their cache files do not."""

    identifiers: pl.DataFrame
    """A row for each file."""
    n_flattened: int = 0
    """The channels that are constant but for rounding, and so are served as 0."""
    targets: Targets = field(default_factory=lambda: Targets(pl.DataFrame(), {}))
    """With an entry for each file. A window has the labels of its run."""


class SignalDataset(BatchDataset[SignalBatch]):
    """The windows of some prepared runs. The usual way to one is `SignalDataModule.dataset`.

    Samples are numbered by file, and then by start. `subject_index`, `run_index` and `window_start`
    are arrays that list them all.

    Args:
        files: A cache file for each run. One that is shorter than the window has no samples.
        subject_index: For each file, the number that batches give its subject.
        run_index: For each file, the number that batches give its run.
        window: The time points in a sample.
        stride: How far apart windows start. By default `window`.
        details: The runs' names and labels. Only the DataModule passes this.
    """

    def __init__(
        self,
        files: Sequence[str | os.PathLike[str]],
        subject_index: Sequence[int],
        run_index: Sequence[int],
        window: int,
        stride: int | None = None,
        details: RunDetails | None = None,
    ) -> None:
        super().__init__()
        self.files: list[Path] = [arguments.path("files", file) for file in files]
        self.window = arguments.whole("window", window, 1)
        self.stride = self.window if stride is None else arguments.whole("stride", stride, 1)
        if not len(files) == len(subject_index) == len(run_index):
            raise SettingError(
                f"There are {len(files)} files, {len(subject_index)} in subject_index and "
                f"{len(run_index)} in run_index. Give one number of each for every file."
            )
        if len({metadata["assignment_sha256"] for _, metadata in self._runs}) > 1:
            raise SettingError("These files have different patches. Use files of one preparation.")
        self._details = details or RunDetails(self._stored_identifiers())
        lengths = np.array([len(tokens) for tokens, _ in self._runs], np.int64)
        counts = np.maximum((lengths - self.window) // self.stride + 1, 0)
        self._file = np.repeat(np.arange(len(files)), counts)
        self.subject_index: Ints = np.array(subject_index, np.int64)[self._file]
        self.run_index: Ints = np.array(run_index, np.int64)[self._file]
        self.window_start: Ints = ranges(0, counts) * self.stride

    def __len__(self) -> int:
        return len(self._file)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds paths, and the next process maps them for itself."""
        return {name: value for name, value in vars(self).items() if name != "_runs"}

    @property
    def schema_df(self) -> pl.DataFrame:
        """`subject_id`, `run`, the pattern's other names and `window_start` of each sample."""
        return self._identifiers(np.arange(len(self)))

    @property
    def labels_df(self) -> pl.DataFrame:
        """`schema_df`, and a nullable column for each task."""
        return self.identify(np.arange(len(self)))

    @cached_property
    def _runs(self) -> list[tuple[Array, dict[str, str]]]:
        return [map_file(file) for file in self.files]

    def gather(self, step: Step) -> SignalBatch:
        samples, runs, window = step.samples, self._runs, self.window
        files, starts = self._file[samples], self.window_start[samples]
        places = zip(files.tolist(), starts.tolist(), strict=True)
        rows = np.concatenate([runs[file][0][start : start + window] for file, start in places])
        fields = {
            "tokens": rows.reshape(len(samples), window, -1),
            "subject_index": self.subject_index[samples],
            "run_index": self.run_index[samples],
            "window_start": starts,
            "sample_index": samples.astype(np.int64),
            "is_filler": np.full(len(samples), step.is_filler),
        }
        return SignalBatch.of(fields | self._details.targets.arrays(files))

    def identity(self) -> dict[str, Any]:
        sources = b"".join(bytes.fromhex(metadata["source_sha256"]) for _, metadata in self._runs)
        facts = self.subject_index, self.run_index, *self._details.targets.contents()
        found = digest(np.frombuffer(sources, np.uint8), *facts)
        samples = f"{len(self)} ({found})"
        n = self._details.n_flattened
        if n:
            samples += f", with {n:,} nearly constant channel(s) set to 0"
        return {"samples": samples, "window": self.window, "stride": self.stride}

    def subject_ids(self, samples: Ints | slice = slice(None)) -> Ints:
        return np.unique(self.subject_index[samples])

    def identify(self, samples: Ints) -> pl.DataFrame:
        labels = self._details.targets.columns(self._file[samples])
        return self._identifiers(samples).with_columns(labels)

    def _identifiers(self, samples: Ints) -> pl.DataFrame:
        runs = self._details.identifiers[self._file[samples]]
        return runs.with_columns(window_start=self.window_start[samples])

    def _stored_identifiers(self) -> pl.DataFrame:
        named = [(metadata["subject"], metadata["run"]) for _, metadata in self._runs]
        return pl.DataFrame(named, {"subject_id": pl.String, "run": pl.String}, orient="row")
