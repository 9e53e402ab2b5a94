"""`evaluate` on hourly predictions, and `pool` at two sizes."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import BIN, run, verdict

N_PREDICTIONS, TARGET_SECONDS, TARGET_GIB = 300_000, 30, 1
SHARD_ROWS, SUBJECT_ROWS = 2_000_000, 200


def _write_predictions(path: Path) -> None:
    rng = np.random.default_rng(0)
    subject = np.arange(N_PREDICTIONS) // 40
    logit = rng.normal(size=N_PREDICTIONS)[subject] + rng.normal(size=N_PREDICTIONS) / 2 - 4.5
    risk = 1 / (1 + np.exp(-logit))
    pl.select(
        subject_id=pl.Series(subject),
        boolean_value=pl.Series(rng.random(N_PREDICTIONS) < risk),
        predicted_boolean_probability=pl.Series(risk),
    ).write_parquet(path)


def _write_site(root: Path, n_shards: int, seed: int) -> None:
    """All sites number their subjects alike, so the pool renumbers them."""
    rng = np.random.default_rng(seed)
    (root / "data" / "train").mkdir(parents=True, exist_ok=True)
    for number in range(n_shards):
        row = number * SHARD_ROWS + np.arange(SHARD_ROWS)
        pl.select(
            subject_id=pl.Series(row // SUBJECT_ROWS),
            time=pl.Series(row % SUBJECT_ROWS // 5 * 10**9).cast(pl.Datetime("us")),
            code=pl.Series(rng.integers(1_000, size=SHARD_ROWS)).cast(pl.String),
            numeric_value=pl.Series(rng.normal(size=SHARD_ROWS), dtype=pl.Float32),
        ).write_parquet(root / "data" / "train" / f"{number}.parquet")


def measure(workdir: Path) -> list[tuple[str, str]]:
    root = workdir / "hospitals"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    _write_predictions(root / "predictions.parquet")
    usage = run(BIN / "meds-lightning", "evaluate", root / "predictions.parquet")
    is_met = usage.seconds < TARGET_SECONDS and usage.peak_gib < TARGET_GIB
    target = verdict(is_met, f"{TARGET_SECONDS} s and {TARGET_GIB} GiB")
    rows = [(f"`evaluate`, {N_PREDICTIONS:,} predictions, 1,000 resamples", f"{usage}; {target}")]
    for n_shards in (3, 12):
        for seed, name in enumerate("ab"):
            _write_site(root / name, n_shards, seed)
        out = root / f"pool-{n_shards}"
        usage = run(BIN / "meds-lightning", "pool", out, f"a={root / 'a'}", f"b={root / 'b'}")
        rows.append((f"`pool`, {2 * n_shards * SHARD_ROWS:,} rows", str(usage)))
    return rows
