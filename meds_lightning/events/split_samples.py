"""A split's subjects, samples and labels, through the index."""

from dataclasses import dataclass

import polars as pl

from meds_lightning.errors import DataWarning
from meds_lightning.events.index import Tables
from meds_lightning.events.prepared import PreparedEvents
from meds_lightning.events.samples import Records, Samples
from meds_lightning.events.selection import Selection
from meds_lightning.events.windows import EventWindows
from meds_lightning.loading.arrays import Array


@dataclass(frozen=True)
class SplitSamples:
    records: Records
    samples: Samples
    labels: pl.DataFrame
    """A row for each sample, and a column for each target."""
    warnings: list[DataWarning]


def load_samples(
    prepared: PreparedEvents,
    selection: Selection,
    windows: EventWindows,
    split: str,
    training: bool,
) -> SplitSamples:
    events, task = prepared.events, prepared.task

    def select() -> Tables:
        records, samples, found = selection.select(
            events.subjects, events.store, task, split, training
        )
        samples = windows.expand(samples)
        frames = {"records": _frame(records), "samples": _frame(samples)}
        if task and task.info and samples.label_row is not None:
            frames["labels"] = task.frame[:, 2:][samples.label_row]
        return Tables(frames, list(map(str, found)))

    settings = {
        "table": "samples",
        "split": split,
        "training": training,
        "selection": vars(selection) | {"mode": selection.mode.name},
        "windows": vars(windows),
        "labels": prepared.labels.identity,
    }
    size = len(task.frame if task else events.subjects)
    frames, doubts = prepared.index.tables(settings, size, select)
    records, samples = Records(**_arrays(frames["records"])), Samples(**_arrays(frames["samples"]))
    labels = frames.get("labels", pl.DataFrame())
    return SplitSamples(records, samples, labels, list(map(DataWarning, doubts)))


def _frame(columns: object) -> pl.DataFrame:
    return pl.DataFrame({name: it for name, it in vars(columns).items() if it is not None})


def _arrays(frame: pl.DataFrame) -> dict[str, Array]:
    return {column.name: column.to_numpy() for column in frame.iter_columns()}
