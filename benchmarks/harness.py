"""Cohorts, fresh processes and verdicts."""

import io
import math
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
BIN = Path(sys.executable).parent


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_gib: float
    cpu_seconds: float = math.nan
    """Known for a whole process."""

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gib:.2f} GiB"


def run(*command: object) -> Usage:
    """A whole process: its wall time, and the peak resident memory of it or of any descendant."""
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    os.sync()  # Or it would wait for what an earlier one left to be written.
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output, _ = process.stdout.read(), process.stdout.close()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed:\n{output.decode()[-3000:]}")
    seconds = time.perf_counter() - start
    return Usage(seconds, usage.ru_maxrss / 2**20, usage.ru_utime + usage.ru_stime)


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """So that no measurement inherits another's imports, memory or allocator state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, function, *args).result()


def _quietly(function: Callable[..., T], *args: Any) -> T:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return function(*args)


def measure(section: str, workdir: Path) -> list[tuple[str, str]]:
    return import_module(f"benchmarks.{section}").measure(workdir)


def private_mib(pid: int | str = "self", field: str = "RssAnon", file: str = "status") -> float:
    """Memory that is not the page cache's. Mapped shards are, so every rank shares them."""
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cpu_name() -> str:
    """With whether it has SHA instructions, on which the time of preparation depends."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {name.strip(): value.strip() for name, _, value in lines}
    has_sha = {"sha_ni", "sha2"} & set(facts.get("flags", facts.get("Features", "")).split())
    name = facts.get("model name", platform.machine())
    return f"{name}, {'with' if has_sha else 'without'} SHA instructions"


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def verdict(met: bool, target: str) -> str:
    return f"target {target}: {'met' if met else 'MISSED'}"


@dataclass(frozen=True)
class Cohort:
    """The folders of one benchmark cohort."""

    workdir: Path
    n_subjects: int = 20_000

    def __truediv__(self, name: str) -> Path:
        return self.workdir / str(self.n_subjects) / name

    @property
    def labels(self) -> Path:
        return self / "meds" / "labels" / "task"

    def prepare_ours(
        self, source: str = "meds", cache: str = "cache", *words: str, cold: bool = True
    ) -> Usage:
        if cold:
            shutil.rmtree(self / cache, ignore_errors=True)
        folders = "--data.data_dir", self / source, "--data.cache_dir", self / cache
        return run(BIN / "meds-lightning", "prepare", *folders, *words)

    def prepare_theirs(self) -> Usage:
        shutil.rmtree(self / "theirs", ignore_errors=True)
        folders = f"MEDS_dataset_dir={self / 'meds'}", f"output_dir={self / 'theirs'}"
        return run(BIN / "MTD_preprocess", *folders)

    def ours(self, **settings: Any) -> Any:
        from meds_lightning import MEDSDataModule

        return MEDSDataModule(self / "meds", cache_dir=self / "cache", **settings)

    def theirs(self, split: str = "train", **settings: Any) -> Any:
        from meds_torchdata import MEDSPytorchDataset, MEDSTorchDataConfig

        if not (self / "theirs").exists():
            self.prepare_theirs()
        return MEDSPytorchDataset(MEDSTorchDataConfig(self / "theirs", **settings), split)


def ensure_cohort(workdir: Path, n_subjects: int) -> None:
    root = Cohort(workdir, n_subjects) / "meds"
    if not (root / "metadata" / "dataset.json").exists():  # The generator writes this last.
        run(sys.executable, Path(__file__).with_name("cohort.py"), root, "--subjects", n_subjects)
