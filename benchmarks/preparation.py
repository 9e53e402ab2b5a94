"""Preparation of the default cohort, as whole processes."""

import json
import shutil
from pathlib import Path
from statistics import median

from benchmarks.harness import Cohort, Usage, bytes_in, in_new_process, run, verdict

PRETRAINING = [
    {"class_path": "FilterRareCodes", "init_args": {"min_subjects": 10}},
    *({"class_path": name} for name in ("QuantileBins", "TimeGapTokens", "TimelineTokens")),
]


def typical(runs: list[Usage]) -> Usage:
    return Usage(
        median(run.seconds for run in runs),
        median(run.peak_gib for run in runs),
        median(run.cpu_seconds for run in runs),
    )


def _join_shards(cohort: Cohort) -> None:
    import pyarrow.parquet as pq

    shutil.copytree(
        cohort / "meds" / "metadata", cohort / "single" / "metadata", dirs_exist_ok=True
    )
    shards = sorted((cohort / "meds" / "data").rglob("*.parquet"))
    with pq.ParquetWriter(cohort / "single" / "all.parquet", pq.read_schema(shards[0])) as writer:
        for shard in shards:
            writer.write_table(pq.read_table(shard))


def compare(cohort: Cohort, factor: int) -> tuple[Usage, Usage, list[tuple[str, str]]]:
    """Ours, theirs, and the rows. Ours runs before and after, since a machine's speed drifts."""
    first, theirs = cohort.prepare_ours(), cohort.prepare_theirs()
    usage = typical([first, cohort.prepare_ours(), cohort.prepare_ours()])
    ratio = theirs.seconds / usage.seconds
    in_new_process(_join_shards, cohort)
    single = cohort.prepare_ours("single", "single-cache")
    for scratch in ("single", "single-cache"):
        shutil.rmtree(cohort / scratch)
    rows = [
        (
            f"Cold `prepare`, {cohort.n_subjects:,} subjects",
            f"{usage}; `MTD_preprocess` {theirs}: {ratio:.1f} times, "
            + verdict(ratio >= factor, str(factor)),
        ),
        ("The same in one file", f"{single}, {verdict(single.peak_gib < 2, '2 GiB')}"),
    ]
    return usage, theirs, rows


def folds(cohort: Cohort) -> list[tuple[str, str]]:
    def prepare(fold: int, cold: bool) -> Usage:
        split = {"class_path": "KFoldSplit", "init_args": {"n_folds": 5, "fold": fold}}
        return cohort.prepare_ours("meds", "folds", f"--data.split={json.dumps(split)}", cold=cold)

    source = bytes_in(cohort / "meds" / "data")
    first, before = typical([prepare(0, cold=True) for _ in range(3)]), bytes_in(cohort / "folds")
    further = typical([prepare(fold, cold=False) for fold in (1, 2, 3)])
    share, added = further.seconds / first.seconds, (bytes_in(cohort / "folds") - before) / 3
    warm = typical([prepare(0, cold=False) for _ in range(5)])
    shutil.rmtree(cohort / "folds")
    return [
        (
            "A further fold",
            f"{further.seconds:.1f} s, {share:.0%} of the first, {verdict(share <= 0.5, '50%')}"
            f". It adds {added / source:.2f} times the source's bytes, "
            f"{verdict(added <= 1.2 * source, '1.2')}. The first takes {before / source:.1f} times",
        ),
        ("`prepare` on a warm cache", f"{warm.seconds:.2f} s, {verdict(warm.seconds <= 1, '1 s')}"),
    ]


def pretraining(cohort: Cohort) -> Usage:
    words = "meds", "pretraining", f"--data.transforms={json.dumps(PRETRAINING)}"
    usage = typical([cohort.prepare_ours(*words) for _ in range(3)])
    shutil.rmtree(cohort / "pretraining")
    return usage


def _collate_for_cocoa(cohort: Cohort) -> None:
    """What its own first stage would write, which is left out of its time."""
    import polars as pl

    (cohort / "cocoa").mkdir(exist_ok=True)
    rows = pl.scan_parquet(sorted((cohort / "meds" / "data").rglob("*.parquet")))
    time = pl.col("time").fill_null(pl.col("time").min().over("subject_id"))  # It has no statics.
    rows = rows.with_columns(time.dt.replace_time_zone("UTC"), text_value=pl.lit(None, pl.String))
    rows.sink_parquet(cohort / "cocoa" / "meds.parquet")
    shutil.copy(cohort / "meds" / "metadata" / "subject_splits.parquet", cohort / "cocoa")


def against_cocoa(cohort: Cohort, ours: Usage) -> tuple[str, str]:
    what = "`cocoa tokenize`, with rare codes, bins and gaps"
    if not (cocoa := shutil.which("cocoa")):
        return what, "not run: it is not on the PATH"
    in_new_process(_collate_for_cocoa, cohort)
    theirs = run(
        cocoa, "tokenize", "-p", cohort / "cocoa", "min_training_ct=10", "insert_spacers=true"
    )
    shutil.rmtree(cohort / "cocoa")
    return what, f"{theirs}: {theirs.seconds / ours.seconds:.1f} times our pretraining recipe"


def measure(workdir: Path) -> list[tuple[str, str]]:
    cohort = Cohort(workdir)
    _, theirs, rows = compare(cohort, factor=15)
    usage = pretraining(cohort)
    ratio = theirs.seconds / usage.seconds
    recipe = (
        "Cold `prepare` with the pretraining recipe",
        f"{usage}: {ratio:.1f} times the plain `MTD_preprocess`, "
        + verdict(ratio >= 10 and usage.peak_gib < 1.2, "10, under 1.2 GiB"),
    )
    return [*rows, recipe, against_cocoa(cohort, usage), *folds(cohort)]
