"""Costs that must be linear: each is timed at one size, and at ten times that."""

import time
from collections.abc import Callable
from pathlib import Path

import polars as pl

from meds_lightning import Labels, MEDSDataModule, PatientSplit
from meds_lightning.labels.joining import read_tasks

_NUMBER = pl.col("number")


def _keys(n: int, n_subjects: int, time_name: str) -> pl.DataFrame:
    return pl.select(number=pl.int_range(n)).with_columns(
        (_NUMBER * 60_000_000).cast(pl.Datetime("us")).alias(time_name),
        subject_id=_NUMBER % n_subjects,
    )


def _tasks(folder: Path, n_tasks: int) -> Callable[[], object]:
    path, names = folder / "tasks.csv", [f"task_{n}" for n in range(n_tasks)]
    keys = _keys(10_000, 1_000, "prediction_time")
    keys.with_columns(**dict.fromkeys(names, _NUMBER % 7)).write_csv(path)
    tasks = {name: Labels(path, name) for name in names}
    return lambda: read_tasks(tasks, dict.fromkeys(names, (path,)))


def _tabulate(folder: Path, n_rows: int) -> Callable[[], object]:
    rows, labels = folder / "rows.parquet", folder / "labels.parquet"
    code = (_NUMBER % 19).cast(pl.String)
    _keys(n_rows, 10, "time").with_columns(code=code, numeric_value=_NUMBER).write_parquet(rows)
    _keys(n_rows, 10, "prediction_time").write_parquet(labels)
    data = MEDSDataModule(
        rows, task_labels_dir=labels, split=PatientSplit(), cache_dir=folder / "c"
    )
    data.setup()
    return lambda: data.tabulate("all", lookbacks=[None])


def measure(workdir: Path) -> list[tuple[str, str]]:
    cases = [
        ("20 and 200 tasks in one CSV file of 10,000 rows", _tasks, 20),
        ("`tabulate` of whole histories: 10,000 and 100,000 rows and labels", _tabulate, 10_000),
    ]
    rows = []
    for name, prepare, size in cases:
        seconds = []
        for n in (size, 10 * size):
            (folder := workdir / f"growth{prepare.__name__}{n}").mkdir(exist_ok=True)
            run = prepare(folder, n)
            run()
            start = time.process_time()
            run()
            seconds.append(time.process_time() - start)
        rows.append((name, f"{seconds[0]:.2f} and {seconds[1]:.2f} s of CPU"))
    return rows
