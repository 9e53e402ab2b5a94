"""A split's subjects, samples and labels, through the cache of tables."""

from dataclasses import dataclass

import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.events.prepared import PreparedEvents
from meds_lightning.events.samples import Records, Samples
from meds_lightning.events.selection import Selection
from meds_lightning.events.tables import Tables
from meds_lightning.events.windows import EventWindows
from meds_lightning.findings import (
    Finding,
    from_json,
    to_json,
)


@dataclass(frozen=True)
class SplitSamples:
    records: Records
    samples: Samples
    labels: pl.DataFrame
    """A row for each sample, and a column for each target."""
    findings: list[Finding]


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
        return Tables(frames, to_json(found))

    settings = {
        "table": "samples",
        "split": split,
        "training": training,
        "selection": vars(selection) | {"mode": selection.mode.name},
        "windows": vars(windows),
        "labels": prepared.labels.identity,
    }
    size = len(task.frame if task else events.subjects)
    frames, findings = prepared.tables.tables(settings, size, select)
    records = Records(**_arrays(frames["records"]))
    samples = Samples(**_arrays(frames["samples"]))
    labels = frames.get("labels", pl.DataFrame())
    return SplitSamples(records, samples, labels, from_json(findings))


def _frame(columns: object) -> pl.DataFrame:
    return pl.DataFrame({name: it for name, it in vars(columns).items() if it is not None})


def _arrays(frame: pl.DataFrame) -> dict[str, Array]:
    return {column.name: column.to_numpy() for column in frame.iter_columns()}
