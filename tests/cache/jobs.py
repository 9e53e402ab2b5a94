"""Preparations to run in other processes. Nothing here imports torch, so they start quickly."""

import codecs
import multiprocessing
import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from meds_lightning import Transform
from meds_lightning.cache import EVERYONE, Cache, locks
from meds_lightning.cache.inventory import stored_entries
from meds_lightning.errors import Refusal
from meds_lightning.events.front_end import EventFrontEnd
from meds_lightning.source import shards

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["meds_lightning.events.front_end", "pytest"])
OTHER_USER = 54321


def prepare(root, cache_dir, *transforms, executor=None, split=None, **settings):
    front_end = EventFrontEnd(
        root, cache_dir=cache_dir, transforms=transforms, executor=executor, split=split, **settings
    )
    return front_end._prepare().events


def content(entry):
    return {name: entry.file(name).read_bytes() for name in entry.files}


def leftovers(cache_dir):
    """All that a cache folder holds besides complete entries and remembered fingerprints."""
    found = (path.relative_to(cache_dir) for path in cache_dir.rglob("*"))
    return [p for p in found if "scratch" in p.parts or p.suffix in (".tmp", ".lock")]


def toy(cache_dir, value="a", kind="toy", origin="/data", **settings):
    """An entry of two files, which costs nothing to build."""

    def build(workspace):
        for name in ("first", "second"):
            workspace.make(workspace.root / name, f"{name} {value}".encode)
        return {"value": value}

    sources = {"source": value}
    return Cache(cache_dir, EVERYONE).entry(
        kind, settings=settings, sources=sources, origin=Path(origin), build=build
    )


def remove_all(cache_dir):
    for holding in stored_entries(cache_dir):
        holding.remove()


@dataclass(frozen=True)
class Logged(Transform):
    """Changes nothing. Logs each call, and first waits for as long as `log.hold` exists."""

    log: str

    def apply(self, rows, summary):
        with Path(self.log).open("a") as file:
            file.write(f"{os.getpid()}\n")
        wait_for(lambda: not Path(f"{self.log}.hold").exists())
        return rows

    def calls(self):
        return Path(self.log).read_text().split() if Path(self.log).exists() else []


@dataclass(frozen=True)
class KillsOnce(Transform):
    """Changes nothing, but kills the first process that applies it."""

    marker: str

    def apply(self, rows, summary):
        try:
            with Path(self.marker).open("x") as file:
                file.write(str(os.getpid()))
        except FileExistsError:
            return rows
        return os.kill(os.getpid(), signal.SIGKILL)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start(job, *args):
    process = CONTEXT.Process(target=job, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(300)
    return process.exitcode


def killed_at(moment, events, job, *args):
    """Run `job`, and die by SIGKILL just before that many of these calls to the system."""

    def count(event, _):
        nonlocal moment
        if event in events and (moment := moment - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    job(*args)


def prepare_in_turn(*args):
    with ThreadPoolExecutor(1) as executor:
        prepare(*args, executor=executor)


def prepare_in_runs(*args):
    shards.PART_ROWS = 60
    prepare_in_turn(*args)


def race(barrier, has_locks, *args):
    if not has_locks:
        locks.FileLock._acquire = _no_locks
    barrier.wait()
    prepare(*args)


def _no_locks(_):
    raise OSError(37, "No locks available")


def limited(limit, value, job, *args):
    resource.setrlimit(limit, (value, value))
    _exit_with_outcome(job, *args)


def unprivileged(job, *args):
    """Run `job` as someone to whom permissions apply, which they do not to root."""
    for codec in ("ascii", "cp437"):  # The interpreter's own files may be closed to that user.
        codecs.lookup(codec)
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(OTHER_USER)
        os.setuid(OTHER_USER)
    _exit_with_outcome(job, *args)


REFUSED = 3


def _exit_with_outcome(job, *args):
    try:
        job(*args)
    except Refusal as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED if "cache_dir" in str(error) else 1)
