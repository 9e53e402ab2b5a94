"""Inputs on which preparation could grow faster than its job, each at one and ten times a size."""

import json
import resource
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import BIN, Cohort, in_new_process, run, verdict

Rows = Iterator[tuple[str, str]]


def _write_orders(cohort: Cohort, n_shards: int) -> int:
    shards = sorted((cohort / "meds" / "data").rglob("*.parquet"))[:n_shards]
    rows = pl.read_parquet(shards).sort("subject_id", maintain_order=True)
    rows.write_parquet(cohort / "scale" / "sorted" / "train.parquet", mkdir=True)
    rows = rows.sort("time", maintain_order=True)
    rows.write_parquet(cohort / "scale" / "by-time" / "train.parquet", mkdir=True)
    for number, period in enumerate(rows.iter_slices(len(rows) // 8 + 1)):
        period.write_parquet(cohort / "scale" / "periods" / f"{number}.parquet", mkdir=True)
    return len(rows)


def orders(cohort: Cohort) -> Rows:
    for n_shards in (1, 10):
        n_rows = in_new_process(_write_orders, cohort, n_shards)
        tidy, by_time = (
            cohort.prepare_ours(f"scale/{n}", "scale/cache") for n in ("sorted", "by-time")
        )
        ratio = by_time.seconds / tidy.seconds
        yield (
            f"One file of {n_rows / 1e6:.0f} million rows, sorted by time",
            f"{by_time}; by subject {tidy}: {ratio:.1f} times, {verdict(ratio <= 3, '3')}",
        )
        folders = cohort / "scale" / "periods", cohort / "scale" / "resharded"
        yield (
            "`reshard` of the same in 8 files",
            str(run(BIN / "meds-lightning", "reshard", *folders)),
        )
        shutil.rmtree(cohort / "scale")


def _write_rows(path: Path, subject: np.ndarray, code: np.ndarray, valued: bool = True) -> None:
    value = np.random.default_rng(int(subject[0])).random(len(code), np.float32)
    rows = pl.DataFrame({"subject_id": subject, "code": code, "numeric_value": value})
    rows = rows.with_columns(
        pl.format("LAB//{}", "code").alias("code"), time=pl.datetime(2020, 1, 1)
    )
    rows.drop([] if valued else "numeric_value").write_parquet(path, mkdir=True)


def _write_many_shards(folder: Path, n_small: int) -> None:
    """79,500 codes of ten bins each, and then shards of 100 rows."""
    at = np.arange(79_500 * 20)
    _write_rows(folder / "train" / "large.parquet", at // 500, at % 79_500)
    for number in range(n_small):
        path = folder / "train" / f"{number}.parquet"
        _write_rows(path, np.full(100, 10**6 + number), np.arange(100) * 700 + number)


def many_shards(cohort: Cohort) -> Rows:
    seconds, bins = [], f"--data.transforms={json.dumps([{'class_path': 'QuantileBins'}])}"
    for n_small in (20, 200):
        in_new_process(_write_many_shards, cohort / "scale" / "many", n_small)
        seconds.append(cohort.prepare_ours("scale/many", "scale/cache", bins).seconds)
    shutil.rmtree(cohort / "scale")
    yield (
        "795,000 ids, with 20 and 200 more shards of 100 rows",
        f"{seconds[0]:.1f} and {seconds[1]:.1f} s: {(seconds[1] - seconds[0]) / 180:.3f} s a shard",
    )


def _write_samples(folder: Path, n_values: int) -> None:
    from meds_lightning import QuantileBins
    from meds_lightning.cache import frame_bytes
    from meds_lightning.source import CodedRows

    folder.mkdir(parents=True)
    for start in range(0, n_values, 1_000_000):
        at = start + np.arange(1_000_000)
        values = {"subject_id": at // 1_000, "code": at % 4_000, "numeric_value": np.sin(at)}
        sample = QuantileBins().summarize_coded(CodedRows.from_frame(pl.DataFrame(values)))
        (folder / f"{start}.arrow").write_bytes(frame_bytes(sample, compressed=False))


def _merge_samples(folder: Path) -> str:
    from meds_lightning import QuantileBins
    from meds_lightning.cache import map_frame
    from meds_lightning.fit.fitting import Summaries

    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    QuantileBins().merge(Summaries(sorted(folder.iterdir()), map_frame))
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return f"{time.perf_counter() - start:.1f} s, {growth:.0f} MiB"


def quantiles(cohort: Cohort) -> Rows:
    figures = []
    for n_values in (2_000_000, 20_000_000):
        in_new_process(_write_samples, cohort / "scale", n_values)
        figures.append(in_new_process(_merge_samples, cohort / "scale"))
        shutil.rmtree(cohort / "scale")
    yield "Merging quantiles over 2 and 20 million kept values", " and ".join(figures)


def _refuse_long_code(folder: Path, length: int) -> str:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from meds_lightning.errors import DataError
    from meds_lightning.events.front_end import EventFrontEnd

    ids = np.zeros(500_000, np.int32)
    code = pa.DictionaryArray.from_arrays(ids, pa.array(["x" * length]))
    (folder / "train").mkdir(parents=True)
    table = pa.table({"subject_id": ids, "time": pa.nulls(len(ids)), "code": code})
    pq.write_table(table, folder / "train" / "0.parquet", write_statistics=False)
    start = time.perf_counter()
    try:
        EventFrontEnd(folder).prepare()
    except DataError:
        return f"refused in {time.perf_counter() - start:.2f} s"
    return "NOT REFUSED"


def long_text(cohort: Cohort) -> Rows:
    figures = []
    for length in (50_000, 500_000):
        figures.append(in_new_process(_refuse_long_code, cohort / "scale", length))
        shutil.rmtree(cohort / "scale")
    yield "500,000 rows of a code of 50 and 500 kB", " and ".join(figures)


def measure(workdir: Path) -> list[tuple[str, str]]:
    cohort = Cohort(workdir)
    shutil.rmtree(cohort / "scale", ignore_errors=True)
    return [row for part in (orders, many_shards, quantiles, long_text) for row in part(cohort)]
