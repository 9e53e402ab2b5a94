"""What a cache folder holds, and removing it. Only what says that it is ours is touched."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from filelock import Timeout

from meds_lightning.cache import locks
from meds_lightning.cache.entries import (
    ENTRY_NAME,
    INTENT,
    MANIFEST,
    Json,
    read_json,
    read_manifest,
)
from meds_lightning.cache.fingerprints import Memo
from meds_lightning.cache.workspace import Workspace
from meds_lightning.errors import CacheError

State = Literal["complete", "unfinished", "damaged"]


@dataclass(frozen=True)
class StoredEntry:
    """An entry on disk, of any kind and version. Its state is told without hashing a file."""

    path: Path
    state: State
    origin: str
    settings: Json

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """None unless the folder has both an entry's name and a manifest or an intent of ours."""
        if not ENTRY_NAME.fullmatch(path.name) or path.is_symlink():
            return None
        state: State
        head = read_json(path / MANIFEST)
        if head:
            state = "complete" if read_manifest(path) else "damaged"
        elif head := read_json(Workspace(path).scratch / INTENT):
            state = "unfinished"
        else:
            return None
        return cls(path, state, head.get("origin", ""), head.get("settings", {}))

    @property
    def kind(self) -> str:
        return self.path.name.partition("-")[0]

    def measure(self) -> tuple[int, datetime]:
        """Its size in bytes, and when it was last written to."""
        stats = [self.path.stat()]
        for path in self.path.rglob("*"):
            with suppress(FileNotFoundError):  # A build may be running.
                stats += [path.lstat()] if path.is_file() else []
        newest = max(stat.st_mtime for stat in stats[1:] or stats)
        return sum(stat.st_size for stat in stats[1:]), datetime.fromtimestamp(newest)

    def remove(self) -> None:
        try:
            with locks.locked(self.path, wait=False):
                erase(self.path)
        except Timeout:
            raise CacheError(f"{self.path} is being built. Stop that run first.") from None
        except OSError as error:
            raise CacheError(f"{self.path} cannot be removed ({error.strerror}).") from error


def stored_entries(root: Path) -> list[StoredEntry]:
    return [entry for path in sorted(root.glob("*")) if (entry := StoredEntry.at(path))]


def erase(entry: Path) -> None:
    """Delete an entry's files before its manifest, so that half of it is still known as ours."""
    for path in entry.iterdir():
        if path.is_file() and path.name != MANIFEST:
            path.unlink()
    shutil.rmtree(entry)
    locks.discard_lock(entry)


def sweep(root: Path) -> None:
    """Remove the locks of entries that are gone and, if all are, the remembered fingerprints."""
    for entry in locks.entries_with_locks(root):
        if ENTRY_NAME.fullmatch(entry.name) and not entry.exists():
            with suppress(Timeout), locks.locked(entry, wait=False):
                locks.discard_lock(entry)
    if not stored_entries(root):
        Memo(root).forget()
