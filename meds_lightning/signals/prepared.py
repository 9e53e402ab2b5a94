"""The runs of a folder, prepared and split, and what a user must know of them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints
from meds_lightning.cache import Entry
from meds_lightning.cohort.identities import SplitAnew, assignment_digest, is_training
from meds_lightning.errors import LeakageWarning
from meds_lightning.findings import (
    COUNT,
    Finding,
    Tally,
    left_out,
    report_lines,
)
from meds_lightning.labels.kinds import TaskInfo, info_of, kind_of
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.stamp import Stamp
from meds_lightning.loading.subjects import Subjects, as_records
from meds_lightning.settings.recipes import storable
from meds_lightning.settings.split_names import ALL, TRAIN
from meds_lightning.signals.labelling import RunLabels
from meds_lightning.signals.patches import Assignment
from meds_lightning.signals.patterns import Run
from meds_lightning.signals.tokens import METHOD
from meds_lightning.splits import Split

_ENTITY = re.compile(r"[_ -](run|ses|session|task|visit|copy)(?![a-z])", re.IGNORECASE)
_FACTS = {
    "n_times": ("n_times", pl.Int64),
    "repetition_time": ("repetition_time", pl.Float64),
    "n_constant": ("constant", pl.Int64),
    "n_faint": ("faint", pl.Int64),
    "sha256": ("source_sha256", pl.String),
}
_SEE = "The DataModule's `runs` lists each run."


def _short_hash(*parts: object) -> str:
    return hashlib.sha256("/".join(map(str, parts)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PreparedSignals:
    assigned: pl.DataFrame
    """The subjects as `split_subjects` gives them."""
    split: Split
    runs: dict[Run, Entry]
    """By subject, and then by run."""
    identifiers: pl.DataFrame
    """For each run, `subject_id` and the pattern's other names."""
    labels: RunLabels
    assignment: Assignment
    window: int
    source_paths: list[Path]
    flaws, fit_path = (), None

    @cached_property
    def subjects(self) -> pl.DataFrame:
        """`subject_index`, `subject_id` and `split`, by index."""
        return self.assigned.select("subject_index", "subject_id", "split")

    @cached_property
    def identities(self) -> Subjects:
        """Studies number their subjects alike, so each is known by the content of their runs."""
        runs = self.facts.join(self.subjects.drop("split"), "subject_id", maintain_order="left")
        contents = np.array([int(sha256[:16], 16) for sha256 in runs["sha256"]], np.uint64)
        return Subjects(
            ids=runs["subject_index"].to_numpy(),
            records=as_records({"subject": contents}),
            trains=is_training(runs),
            sources=(self.source_digest, self.source_digest),
            split=storable(self.split),
            assignment=assignment_digest(self.assigned.sort("subject_id")),
            split_anew=SplitAnew(self.assigned, "subject_index"),
        )

    @property
    def stamp(self) -> Stamp:
        """Each run is standardised by itself, so nobody trains the fit."""
        return Stamp(self.signature)

    @cached_property
    def key(self) -> str:
        tables = self.subjects.rows(), self.labels.frame.rows()
        return _short_hash(*(entry.key for entry in self.entries), *tables)

    @property
    def source_digest(self) -> str:
        return _short_hash(*(entry.result["source_sha256"] for entry in self.entries))

    @property
    def signature(self) -> Signature:
        return Signature(_short_hash(METHOD, self.assignment.sha256))

    @property
    def entries(self) -> list[Entry]:
        return list(self.runs.values())

    @cached_property
    def splits(self) -> dict[str, int]:
        """The number of subjects in each split."""
        return dict(Counter(self.subjects["split"].drop_nulls()))

    @cached_property
    def run_names(self) -> list[str]:
        return sorted({run.name for run in self.runs})

    @property
    def channel_key(self) -> str | None:
        """A hash of the channels' names or vertices, if any run gives them."""
        return next(filter(None, (e.result["channel_key"] for e in self.entries)), None)

    @cached_property
    def info(self) -> dict[str, TaskInfo]:
        """For each task, with the classes that training has."""
        return {task.name: info_of(task[self.rows_of(TRAIN)]) for task in self.labels.frame}

    @cached_property
    def facts(self) -> pl.DataFrame:
        """What the warnings count, for each run."""
        results = [entry.result for entry in self.entries]
        facts = {
            name: pl.Series([result[key] for result in results], dtype=dtype)
            for name, (key, dtype) in _FACTS.items()
        }
        table = pl.DataFrame({"subject_id": self.identifiers["subject_id"], **facts})
        splits = self.subjects.select("subject_id", "split")
        return table.join(splits, "subject_id", "left", maintain_order="left")

    def table(self) -> pl.DataFrame:
        files = pl.Series("file", [str(run.path) for run in self.runs])
        return self.identifiers.with_columns(self.facts["split"], files, *self.facts[[*_FACTS]])

    @property
    def repetition_times(self) -> dict[float, int]:
        """The number of runs that have each repetition time."""
        return dict(sorted(Counter(self.facts["repetition_time"].drop_nulls()).items()))

    def rows_of(self, split: str) -> Ints:
        """The places of a split's runs among all."""
        return np.flatnonzero([split in (its, ALL) for its in self.facts["split"]])

    def of(self, split: str) -> dict[Run, Entry]:
        runs = list(self.runs.items())
        return dict(runs[row] for row in self.rows_of(split))

    @property
    def _n_short(self) -> int:
        return len(self.facts.filter(pl.col("n_times") < self.window))

    def findings(self) -> Iterator[Finding]:
        """No finding names a file, since a run's path names its subject."""
        counts = {
            f"run(s) shorter than the window of {self.window}": self._n_short,
            f"subject(s) in no split (only {ALL!r} has them)": self.subjects["split"].null_count(),
        }
        yield from left_out(counts, _SEE)
        yield from self.labels.findings()
        yield from self._check_recordings()
        yield from self._check_subjects()

    def _check_recordings(self) -> Iterator[Finding]:
        n_faint = int((self.facts["n_faint"] > 0).sum())
        if n_faint:
            text = (
                f"{COUNT} run(s) have channels whose deviation is below 1e-6. The 1e-8 that is "
                f"added to it shrinks them: use a smaller unit. {_SEE}"
            )
            yield Finding("faint_channels", ALL, n_faint, text)
        if len(self.repetition_times) > 1:
            times = ", ".join(f"{t:g} s in {n:,} run(s)" for t, n in self.repetition_times.items())
            text = (
                f"The runs have different repetition times ({times}), so their windows span "
                f"different times. Resample them to one, or leave some out. {_SEE}"
            )
            yield Finding("repetition_times", ALL, None, text)

    def _check_subjects(self) -> Iterator[Finding]:
        matches = [match for match in map(_ENTITY.search, self.subjects["subject_id"]) if match]
        if matches:
            text = (
                f"{COUNT} subject id(s) contain {matches[0][0]!r}, and look like a subject and a "
                "run. One person may then be in two splits. If so, put {run} in the pattern."
            )
            yield Finding("runs_as_subjects", ALL, len(matches), text, LeakageWarning)
        copies = self.facts.filter(pl.col("subject_id").n_unique().over("sha256") > 1)
        if len(copies):
            text = (
                f"{COUNT} recording(s) stand under more than one subject, and so may be in two "
                f"splits. Remove the copies, which have the same sha256. {_SEE}"
            )
            yield Finding("duplicates", ALL, copies["sha256"].n_unique(), text, LeakageWarning)

    def _count_changes(self) -> Tally:
        tally = Tally()
        results = [entry.result for entry in self.entries]
        for result in results:
            for what in result["left_out"]:
                tally.note(1, f"run(s) read without {what}")
        tally.note(sum(result["constant"] for result in results), "constant channel(s), set to 0")
        is_unused = self.assignment.patches < 0
        tally.note(is_unused, "channel(s) of each run left out, as their patch is -1")
        tally.note(self._n_short, "run(s) left out, as shorter than the window")
        return tally

    def report(self) -> str:
        results = [entry.result for entry in self.entries]
        lengths = sorted({result["n_times"] for result in results})
        splits = self.splits | {"in no split": self.subjects["split"].null_count()}
        span = " to ".join(f"{n:,}" for n in sorted({lengths[0], lengths[-1]}))
        return "\n".join(
            [
                f"Read {len(results):,} run(s) of {len(self.subjects):,} subject(s): "
                f"{len(self.assignment.patches):,} channels by {span} time points.",
                "  Subjects: " + ", ".join(f"{n:,} {name}" for name, n in splits.items() if n),
                *report_lines(self._count_changes().findings()),
                *(
                    f"  Task {task.name!r}, {kind_of(task)}: {task.count():,} labelled run(s)"
                    for task in self.labels.frame
                ),
                f"Kept them as {self.assignment.n_patches:,} patches, in "
                f"{self.entries[0].path.parent}",
            ]
        )
