"""Loading and preparation in the working tree and at an earlier commit, which take turns.

Each side runs in processes of its own, with a cache of its own. Both use this environment.
"""

import compileall
import hashlib
import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

from benchmarks.harness import Cohort, Usage, bytes_in, run
from benchmarks.preparation import PRETRAINING, typical

SECTIONS = ("preparation", "loading")
PREPARATION_ROUNDS, LOADING_ROUNDS, LOADING_SECONDS = 3, 7, 0.5
COMPARED_BATCHES = 100
WARMING_ROUNDS = 8
"""They do not count: a loader speeds up until it has touched most of the cache's pages."""
REPOSITORY = Path(__file__).parent.parent

Row = tuple[str, str]


@dataclass(frozen=True)
class Side:
    name: str
    tree: Path
    """Holds `meds_lightning/` and `pyproject.toml`."""
    cache: Path

    def prepare(self, cohort: Cohort, *words: str) -> Usage:
        """On an empty cache."""
        shutil.rmtree(self.cache, ignore_errors=True)
        project = tomllib.loads((self.tree / "pyproject.toml").read_text())["project"]
        module, function = project["scripts"]["meds-lightning"].split(":")
        program = (
            f"import sys; sys.path.insert(0, {str(self.tree)!r}); "
            f"from {module} import {function}; sys.exit({function}())"
        )
        folders = "--data.data_dir", cohort / "meds", "--data.cache_dir", self.cache
        return run(sys.executable, "-c", program, "prepare", *folders, *words)


def check_out(commit: str, tree: Path) -> None:
    command = ["git", "archive", "--end-of-options", commit, "meds_lightning", "pyproject.toml"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True, check=False)
    if archive.returncode:
        raise SystemExit(
            f"--against {commit}: {archive.stderr.decode().strip()}. Name a commit of this "
            "repository that has the package."
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            (tree / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tree / member.name).write_bytes(files.extractfile(member).read())
    compileall.compile_dir(tree, quiet=1)


def measure(commit: str, cohort: Cohort, sections: Sequence[str]) -> Iterator[Row]:
    with TemporaryDirectory(prefix="against-", dir=cohort.workdir) as folder:
        scratch = Path(folder)
        now = Side("now", REPOSITORY, scratch / "cache-now")
        then = Side(commit, scratch / "tree", scratch / "cache-then")
        check_out(commit, then.tree)
        if "preparation" in sections:
            with_tokens = f"--data.transforms={json.dumps(PRETRAINING)}"
            yield from _preparation("with tokens", now, then, cohort, with_tokens)
            yield from _preparation("plain", now, then, cohort)
        if "loading" in sections:
            yield from _loading(now, then, cohort)


def _preparation(recipe: str, now: Side, then: Side, cohort: Cohort, *words: str) -> Iterator[Row]:
    runs: dict[Side, list[Usage]] = {now: [], then: []}
    for _ in range(PREPARATION_ROUNDS):
        for side in runs:
            runs[side].append(side.prepare(cohort, *words))
    new, old = typical(runs[now]), typical(runs[then])
    yield (
        f"Cold `prepare`, {recipe}",
        f"{new}; {then.name} {old}: {old.seconds / new.seconds:.2f} times as fast, and "
        f"{old.cpu_seconds / new.cpu_seconds:.2f} times by CPU time",
    )
    source = bytes_in(cohort / "meds" / "data")
    yield (
        "Its cache, in the source's bytes",
        f"{bytes_in(now.cache) / source:.2f}; {then.name} {bytes_in(then.cache) / source:.2f}",
    )


def _loading(now: Side, then: Side, cohort: Cohort) -> Iterator[Row]:
    cases = {
        "`SM` 512, random": {"max_seq_len": 512},
        "`SM` 512, with labels": {"max_seq_len": 512, "task_labels_dir": cohort.labels},
        "`packed` 512": {"max_seq_len": 512, "batch_mode": "packed"},
        "`SEM` 128": {"max_seq_len": 128, "batch_mode": "SEM"},
    }
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {
            side: stack.enter_context(ProcessPoolExecutor(1, context, _import_from, (side.tree,)))
            for side in (now, then)
        }
        for name, settings in cases.items():
            opened = [pool.submit(_open, side, cohort, settings) for side, pool in pools.items()]
            new_digests, old_digests = (future.result() for future in opened)
            rates: dict[Side, list[float]] = {now: [], then: []}
            for _ in range(WARMING_ROUNDS + LOADING_ROUNDS):
                for side, pool in pools.items():
                    rates[side].append(pool.submit(_rate).result())
            new, old = (median(rates[side][WARMING_ROUNDS:]) for side in (now, then))
            yield (
                f"Samples a CPU second, {name}",
                f"{new:,.0f}; {then.name} {old:,.0f}: {new / old:.2f} times. "
                + _compare(new_digests, old_digests),
            )


def _compare(new: dict[str, str], old: dict[str, str]) -> str:
    changed = [name for name in old if new.get(name) != old[name]]
    return f"The batches DIFFER in {', '.join(changed)}" if changed else "The same batches"


# The rest runs in a side's own process, which keeps its loader between turns.
_batches: Iterator[Any] = iter(())


def _import_from(tree: Path) -> None:
    sys.path.insert(0, str(tree))
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


def _open(side: Side, cohort: Cohort, settings: dict[str, Any]) -> dict[str, str]:
    """Start a loader, and return a digest of each tensor over its first batches."""
    import torch

    import meds_lightning
    from benchmarks.loading import BATCH_SIZE, forever

    global _batches
    if not Path(meds_lightning.__file__).is_relative_to(side.tree):
        raise RuntimeError(f"{side.name} runs {meds_lightning.__file__}, not that in {side.tree}.")
    torch.set_num_threads(1)
    data = meds_lightning.MEDSDataModule(
        cohort / "meds", cache_dir=side.cache, batch_size=BATCH_SIZE, **settings
    )
    data.prepare_data()
    data.setup()
    _batches = forever(data.train_dataloader())
    digests: dict[str, Any] = {}
    for batch in islice(_batches, COMPARED_BATCHES):
        for name, value in batch.items():
            array = torch.as_tensor(value).contiguous().numpy()
            digest = digests.setdefault(name, hashlib.sha256())
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array)
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _rate() -> float:
    """By CPU time, so that other work on the machine counts for little."""
    start, n_samples = process_time(), 0
    while (elapsed := process_time() - start) < LOADING_SECONDS:
        n_samples += len(next(_batches).subject_id)
    return n_samples / elapsed
