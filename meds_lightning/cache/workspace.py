"""An entry under construction: the files it still lacks, and the tasks that make them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, as_completed, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tqdm.auto import tqdm

from meds_lightning.cache.access import OWNER, Access
from meds_lightning.cache.files import Content, pieces_of, write_atomically
from meds_lightning.cache.fingerprints import CHECKSUM, FileStat, Fingerprint, digest_of
from meds_lightning.errors import CacheError

T = TypeVar("T")
MakeContent = Callable[[], Content]
"""Returns the content of one file. It must be deterministic, and other processes unpickle it."""
MakeContents = Callable[[], Iterable[Content]]


@dataclass(frozen=True)
class Workspace:
    """Files in `root` become the entry. Those in `scratch` last until it is published.

    Each file has a receipt for its content. An interrupted build continues with the files that are
    missing or do not match theirs, as after a copy of the cache that was cut short.
    """

    root: Path
    access: Access = OWNER
    _asked_for: set[Path] = field(default_factory=set, init=False)

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    def make(self, path: Path, task: MakeContent) -> None:
        """Write `path` here and now, unless an earlier attempt did."""
        self._asked_for.add(path)
        self._make_group([path], partial(_only, task))

    def make_all(
        self, tasks: Mapping[Path, MakeContent], executor: Executor, description: str
    ) -> None:
        """Make each file on the executor. Workers write their own, so no content travels back."""
        groups = {(path,): partial(_only, task) for path, task in tasks.items()}
        self.make_groups(groups, executor, description)

    def make_groups(
        self, tasks: Mapping[Any, MakeContents], executor: Executor, description: str
    ) -> None:
        """As `make_all`, for tasks that each make a tuple of files, one after the other."""
        self._asked_for.update(*tasks)
        make = partial(Workspace._make_group, Workspace(self.root, self.access))  # Small to pickle.
        missing = [
            partial(make, paths, task)
            for paths, task in tasks.items()
            if not all(map(self._has, paths))
        ]
        run_all(missing, executor, description, done=len(tasks) - len(missing))

    def _make_group(self, paths: Sequence[Path], task: MakeContents) -> None:
        if not all(map(self._has, paths)):
            for path, content in zip(paths, task(), strict=True):
                self._write(path, content)

    def _write(self, path: Path, content: Content) -> None:
        checksum = CHECKSUM()
        for piece in pieces_of(content):
            checksum.update(piece)
        digest = checksum.hexdigest()
        receipt = self._receipt(path, digest)
        receipt.touch()
        # Scratch files need no fsync: a build that continues checks them by their receipts.
        is_kept = path.parent == self.root
        # A file that is right may be mapped: Windows cannot replace it, and NFS must not.
        is_right = path.exists() and digest_of(path, CHECKSUM) == digest
        if not is_right:
            write_atomically(path, content, self.access, self.scratch, durable=is_kept)
        if is_kept:
            receipt.write_text(json.dumps([path.name, FileStat.of(path), digest]))

    def made(self) -> list[Fingerprint]:
        """Each file as it was written. While its stamp is the same, it needs no hashing."""
        found = []
        for receipt in self.scratch.glob(".*.made"):
            with suppress(OSError, ValueError):
                name, stamp, digest = json.loads(receipt.read_bytes())
                found.append(Fingerprint(self.root / name, FileStat(*stamp), digest))
        return found

    def names(self) -> set[str]:
        """Of the files in `root` that this build made. Others are left from a damaged entry.

        The receipts cannot tell: a builder that finishes first removes them.
        """
        return {path.name for path in self._asked_for if path.parent == self.root and path.exists()}

    def _has(self, path: Path) -> bool:
        return path.exists() and self._receipt(path, digest_of(path, CHECKSUM)).exists()

    def _receipt(self, path: Path, digest: str) -> Path:
        return self.scratch / f".{path.name}.{digest}.made"


def _only(task: MakeContent) -> list[Content]:
    return [task()]


def run_all(
    tasks: Sequence[Callable[[], T]], executor: Executor, description: str, done: int = 0
) -> list[T]:
    """The tasks' results, in their order. The progress bar starts with `done` others finished."""
    futures: list[Future[T]] = []
    try:
        futures += map(executor.submit, tasks)
        total = done + len(tasks)
        with tqdm(desc=description, total=total, initial=done, leave=False, disable=None) as bar:
            for future in as_completed(futures):
                future.result()
                bar.update()
    except (BrokenExecutor, CancelledError) as error:
        raise workers_lost(error) from error
    finally:
        # No task may still be writing when the caller cleans up after a failure.
        wait([future for future in futures if not future.cancel()])
    return [future.result() for future in futures]


def workers_lost(error: BaseException) -> CacheError:
    return CacheError(
        f"The executor lost its workers ({type(error).__name__}: {error}). If they ran out of "
        "memory, use fewer or give them more. Then run again: finished shards are kept."
    )
