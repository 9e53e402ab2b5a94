"""Cold preparation of the default cohort, as whole processes."""

import shutil
from pathlib import Path
from statistics import median

from benchmarks.harness import Cohort, Usage, in_new_process, verdict


def typical(runs: list[Usage]) -> Usage:
    return Usage(median(run.seconds for run in runs), median(run.peak_gib for run in runs))


def _join_shards(cohort: Cohort) -> None:
    import pyarrow.parquet as pq

    shutil.copytree(
        cohort / "meds" / "metadata", cohort / "single" / "metadata", dirs_exist_ok=True
    )
    shards = sorted((cohort / "meds" / "data").rglob("*.parquet"))
    with pq.ParquetWriter(cohort / "single" / "all.parquet", pq.read_schema(shards[0])) as writer:
        for shard in shards:
            writer.write_table(pq.read_table(shard))


def compare(cohort: Cohort, factor: int) -> tuple[Usage, list[tuple[str, str]]]:
    """Ours runs before and after theirs, since a shared machine's speed drifts."""
    first, theirs = cohort.prepare_ours(), cohort.prepare_theirs()
    usage = typical([first, cohort.prepare_ours(), cohort.prepare_ours()])
    ratio = theirs.seconds / usage.seconds
    in_new_process(_join_shards, cohort)
    single = cohort.prepare_ours("single", "single-cache")
    for scratch in ("single", "single-cache"):
        shutil.rmtree(cohort / scratch)
    return usage, [
        (
            f"Cold `prepare`, {cohort.n_subjects:,} subjects",
            f"{usage}; `MTD_preprocess` {theirs}: {ratio:.1f} times, "
            + verdict(ratio >= factor, str(factor)),
        ),
        ("The same in one file", f"{single}, {verdict(single.peak_gib < 2, '2 GiB')}"),
    ]


def measure(workdir: Path) -> list[tuple[str, str]]:
    return compare(Cohort(workdir), factor=6)[1]
