"""A prepared dataset together with its task."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from meds_lightning.cache import Fingerprint
from meds_lightning.loading.identity import Signature
from meds_lightning.prepare import Events
from meds_lightning.samples import IGNORE_INDEX, Task
from meds_lightning.source import read_labels
from meds_lightning.split_names import ALL


@dataclass(frozen=True)
class Study:
    events: Events
    labels_dir: Path | None
    label_files: list[Fingerprint]

    @property
    def key(self) -> str:
        return "+".join([self.events.entry.key, *(file.sha256[:8] for file in self.label_files)])

    @property
    def signature(self) -> Signature:
        return self.events.fit.signature

    @property
    def splits(self) -> Collection[str]:
        return self.events.splits

    @cached_property
    def task(self) -> Task | None:
        if self.labels_dir is None:
            return None
        labels = read_labels([file.path for file in self.label_files])
        for file in self.label_files:
            file.check()
        pa.default_memory_pool().release_unused()  # Or every rank keeps the reader's buffers.
        return Task.match(labels, self.events.subjects, self.events.zoned, self.labels_dir)

    @property
    def classes(self) -> list[str]:
        """From the training labels or, without any, from a checkpoint in `fitted_from`."""
        if self.task is None or self.task.kind != "categorical_value":
            return []
        return self.task.training_classes or self._donated_classes

    def warnings(self) -> Iterator[str]:
        """What a user must know before trusting results from this data."""
        events, task = self.events, self.task
        left_out = {
            f"subject(s) in no split (only {ALL!r} has them)": events.n_unassigned
            * bool(self.splits),
            "label(s) for subjects without data": task.n_without_data if task else 0,
            "label(s) past their split's period": task.n_cut if task else 0,
        }
        if found := [f"{n:,} {what}" for what, n in left_out.items() if n]:
            yield f"Left out: {'; '.join(found)}."
        if events.reuses_fit_across_splits:
            yield (
                "fitted_from was fitted on these same subjects under another split, so the fit, "
                "and any model trained with it, may have seen today's evaluation subjects. To rule "
                f"that out, use its split: {events.fit.origin['split']}."
            )
        if (share := self._foreign_share()) > 0.5:
            yield (
                f"{share:.0%} of the rows have a code that fitted_from does not know, so a model "
                "will see little of these records. Map this data's codes onto the fit's, which "
                "vocabulary.to_frame() lists, or leave fitted_from out to fit on this data."
            )
        if task and task.kind == "categorical_value" and not self.classes:
            yield (
                "There are no training labels to take the classes from, so every label has index "
                f"{IGNORE_INDEX}, unless a checkpoint of this task is ckpt_path or fitted_from."
            )
        if self.classes != self._donated_classes and set(self.classes) & set(self._donated_classes):
            yield (
                f"The training labels have the classes {self.classes}, and the checkpoint in "
                f"fitted_from has {self._donated_classes}. To score its model with its own class "
                "indices, pass it as ckpt_path too."
            )

    def _foreign_share(self) -> float:
        """The share of unknown rows. In a fit's own data, they are what its filters asked for."""
        events = self.events
        if events.fit.origin["subjects"] == events.entry.result["digests"]["subjects"]:
            return 0
        n_unknown, n_rows = events.subjects.select("n_unknown", "n_rows").sum().row(0)
        return min(n_unknown / n_rows, 1)  # Transforms may have added rows.

    @property
    def _donated_classes(self) -> list[str]:
        return (self.events.donor and self.events.donor.classes) or []
