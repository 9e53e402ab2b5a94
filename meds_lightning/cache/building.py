"""Finding an entry, or building it once.

Correctness rests on deterministic builds and atomic renames, the manifest's last of all. The lock
only saves work, since cluster file systems may not honour it.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from pathlib import Path

from meds_lightning.cache import entries, locks
from meds_lightning.cache.access import EVERYONE, OWNER, Access
from meds_lightning.cache.entries import INTENT, MANIFEST, Entry, Json, hash_of
from meds_lightning.cache.fingerprints import Fingerprint, Memo
from meds_lightning.cache.inventory import StoredEntry, erase
from meds_lightning.cache.workspace import Workspace
from meds_lightning.errors import CacheError, DataError, DataWarning, SettingError, warn_user


class Cache:
    """A folder of entries, which any number of processes may share."""

    def __init__(self, root: Path, access: Access = OWNER) -> None:
        self.root, self.access = root, access
        self._memo = Memo(root, access)

    def also_from(self, files: Iterable[Path]) -> "Cache":
        """The same cache, for entries that are no more readable than these files either."""
        files = list(files)
        if not files:
            return self
        narrower = copy(self)
        narrower.access = self.access & Access.of(files, self.root)
        return narrower

    def restrict_entries_of(self, origin: Path) -> None:
        """Close the entries that were made from `origin` while more people could read it."""
        if self.access == EVERYONE:
            return
        for path in self.root.glob("*-*"):
            with suppress(OSError):  # Another process may be removing it.
                stored = self.access.is_exceeded_by(path) and StoredEntry.at(path)
                if stored and Path(stored.origin).is_relative_to(origin):
                    self.access.restrict_all(path)

    def fingerprint(self, paths: Iterable[Path]) -> list[Fingerprint]:
        return self._memo.fingerprint(paths)

    def find(self, kind: str, *, settings: Json, sources: Mapping[str, str]) -> Entry | None:
        """The entry for these inputs, if it is complete and intact. This builds nothing."""
        return self._open(self._path(kind, settings, sources))

    def entry(
        self,
        kind: str,
        *,
        settings: Json,
        sources: Mapping[str, str],
        origin: Path,
        build: Callable[[Workspace], Json],
    ) -> Entry:
        """The entry for these inputs, built first if it is missing or damaged.

        Args:
            kind: Lower-case letters and underscores. It starts the entry's name.
            settings: All that shapes the content besides the sources, with the kind's version.
            sources: The SHA-256 of each source, under a name that survives moving the dataset.
            origin: Where the sources are. It is shown to users and is no part of the key.
            build: Fills the workspace, and returns what `Entry.result` will hold.
        """
        path = self._path(kind, settings, sources)
        entry = self._open(path)
        if entry:
            return entry
        head = {"format": entries.FORMAT, "version": entries.VERSION, "key": path.name}
        head |= {"origin": str(origin), "settings": settings}
        try:
            self.access.make_folder(self.root)
            with locks.locked(path, wait=True):
                return self._open(path) or self._build(path, head, build)
        except OSError as error:
            entry = self._open(path)
            if entry:  # Another builder finished first, despite the lock.
                return entry
            if not self._concerns(error):
                raise
            raise CacheError(
                f"The cache in {self.root} cannot be built: {error}. Pass a cache_dir that is "
                "writable and has room, or make room and run again: finished shards are kept."
            ) from error

    def discard(self, entry: Entry) -> None:
        """Remove an entry that was built in vain, unless another build may be about to read it."""
        if len(locks.entries_with_locks(self.root)) <= 1 and (stored := StoredEntry.at(entry.path)):
            with suppress(CacheError):
                stored.remove()

    def _open(self, path: Path) -> Entry | None:
        entry = entries.open_entry(path, self.access)
        if entry is None:
            return None
        _tidy(path)  # Its builder may have died between publishing and tidying.
        if self.access.is_exceeded_by(path):
            self.access.restrict_all(path)
        return entry

    def _path(self, kind: str, settings: Json, sources: Mapping[str, str]) -> Path:
        key = hash_of([entries.VERSION, settings, sorted(sources.items())])
        return self.root / f"{kind}-{key[:24]}"

    def _concerns(self, error: OSError) -> bool:
        """Whether the system refused a write to the cache, and not, say, a transform's own file."""
        path = Path(str(error.filename or self.root))
        is_related = path.is_relative_to(self.root) or self.root.is_relative_to(path)
        return error.errno is not None and is_related

    def _build(self, path: Path, head: Json, build: Callable[[Workspace], Json]) -> Entry:
        self._clear_superseded(head)
        workspace = _begin(path, head, self.access)
        entry = self._open(path)
        if entry:
            return entry
        try:
            result = build(workspace)
        except (DataError, SettingError):  # These inputs will never build: keep nothing of them.
            with suppress(OSError):
                erase(path)
            raise
        entry = entries.publish(workspace, head, result)
        _tidy(path)
        return entry

    def _clear_superseded(self, head: Json) -> None:
        """Remove interrupted builds of the same thing from bytes that have changed since."""
        for path in locks.entries_with_locks(self.root):  # A complete entry has no lock.
            other = StoredEntry.at(path)
            if other and other.state == "unfinished" and other.path.name != head["key"]:
                same_settings = hash_of(other.settings) == hash_of(head["settings"])
                if same_settings and other.origin == head["origin"]:
                    with suppress(CacheError):
                        other.remove()


def _tidy(path: Path) -> None:
    shutil.rmtree(Workspace(path).scratch, ignore_errors=True)
    locks.discard_lock(path)


def _begin(path: Path, head: Json, access: Access) -> Workspace:
    """Continue an interrupted build of this entry, or start one.

    Nothing is deleted. On NFS, an entry that another machine has just published can look damaged,
    and building over it leaves each file that is right as it is.
    """
    workspace = Workspace(path, access)
    found = set(path.glob("*"))
    is_damaged = found and (path / MANIFEST in found or workspace.scratch not in found)
    try:
        access.make_folder(path)
        access.restrict(path)
        access.make_folder(workspace.scratch)
    except OSError as error:
        if not is_damaged:
            raise
        raise CacheError(
            f"The cache entry {path} is damaged, and cannot be replaced ({error.strerror}). "
            "Pass a cache_dir that is writable, or have its owner prepare it again."
        ) from error
    # Writing to the folder has ended any stale view of it.
    if is_damaged and not entries.open_entry(path, access):
        warn_user(f"The cache entry {path} is damaged: rebuilding it.", DataWarning)
    workspace.make(workspace.scratch / INTENT, lambda: json.dumps(head).encode())
    return workspace
