"""What tasks, fields, draws and tables cost, on one core."""

import os
import time
from pathlib import Path
from statistics import median

import polars as pl
import torch

from benchmarks import growth
from benchmarks.harness import Cohort, in_new_process, private_mib
from benchmarks.loading import BATCH_SIZE, rates
from meds_lightning import ByLength, Grid, Labels, MEDSDataModule, Survival, TokenAge, VisitIndex

PHYSIONET = Path(os.environ.get("MEDS_LIGHTNING_DATA", "data")) / "physionet2012"


def peak_gib() -> float:
    return private_mib(field="VmHWM") / 1024


def _four_tasks(cohort: Cohort) -> dict:
    path, number = cohort / "outcomes.parquet", pl.int_range(pl.len())
    labels = pl.read_parquet(cohort.labels).unique(["subject_id", "prediction_time"])
    labels.with_columns(
        stay=number / 7,
        ward=(number % 5).cast(pl.String),
        seen=pl.col("prediction_time") + pl.duration(days=number % 90 + 1),
    ).write_parquet(path)
    columns = {name: Labels(path, name) for name in ("stay", "ward")}
    return columns | {"died": path, "life": Survival(path, "seen", "boolean_value")}


def _against(plain: MEDSDataModule, other: MEDSDataModule) -> str:
    before, after = rates(plain.train_dataloader(), other.train_dataloader())
    return f"{after:,.0f}, against {before:,.0f} without: {after / before:.2f} times"


def _tabulate(workdir: Path, labels: Path) -> str:
    data = MEDSDataModule(PHYSIONET, task_labels_dir=labels, cache_dir=workdir / "physionet")
    data.setup()
    seconds, before = [], peak_gib()
    for _ in range(3):
        start = time.perf_counter()
        shape = data.tabulate("all").shape
        seconds.append(time.perf_counter() - start)
    memory = f"{peak_gib() - before:.2f} GiB more memory"
    return f"{median(seconds):.2f} s for {shape[0]:,} by {shape[1]}, and {memory}"


def _physionet(workdir: Path) -> list[tuple[str, str]]:
    labels, more = PHYSIONET / "labels" / "mortality", workdir / "physionet_labels.parquet"
    one = pl.read_parquet(labels)
    earlier = (pl.col("prediction_time").dt.offset_by(f"-{n}m") for n in range(10))
    pl.concat(one.with_columns(each) for each in earlier).write_parquet(more)
    settings = {"task_labels_dir": labels, "cache_dir": workdir / "physionet"}
    data = MEDSDataModule(
        PHYSIONET, fields={"g": Grid("1h", 48)}, batch_size=BATCH_SIZE, **settings
    )
    [rate] = rates(data.train_dataloader())
    return [
        ("Samples a second, PhysioNet 2012 with a `Grid` of 48 steps", f"{rate:,.0f}"),
        ("`tabulate`, PhysioNet 2012", in_new_process(_tabulate, workdir, labels)),
        ("The same with ten times the labels", in_new_process(_tabulate, workdir, more)),
    ]


def measure(workdir: Path) -> list[tuple[str, str]]:
    torch.set_num_threads(1)
    cohort, size = Cohort(workdir), {"batch_size": BATCH_SIZE}
    labelled, plain = cohort.ours(task_labels_dir=cohort.labels, **size), cohort.ours(**size)
    fields = {"age": TokenAge(), "visit": VisitIndex("^DIAGNOSIS")}
    study = cohort.ours(tasks=_four_tasks(cohort), fields=fields, **size)
    rows = [
        ("Samples a second, with four tasks and two per-token fields", _against(labelled, study)),
        (
            "Samples a second, with `ByLength`",
            _against(plain, cohort.ours(draws=ByLength(), **size)),
        ),
    ]
    rows += growth.measure(workdir)
    if not PHYSIONET.is_dir():
        return [*rows, ("`Grid` and `tabulate`", f"Not measured: there is no {PHYSIONET}")]
    return rows + _physionet(workdir)
