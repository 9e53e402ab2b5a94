"""Entries: folders named after what went into them, complete once they hold a manifest.

Correctness rests on deterministic builds and atomic renames, the manifest's last of all. The lock
only saves work, since cluster file systems may not honour it.
"""

import hashlib
import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from meds_lightning.cache.files import write_atomically
from meds_lightning.cache.fingerprints import Fingerprint, Memo
from meds_lightning.cache.workspace import Workspace
from meds_lightning.errors import CacheError, DataError, SettingError

FORMAT, VERSION = "meds_lightning.cache", 1
MANIFEST = "manifest.json"
INTENT = "intent.json"  # In the scratch folder: the manifest's head, written before all else.
ENTRY_NAME = re.compile(r"[a-z_]+-[0-9a-f]{24}")

Json = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """A complete entry. `result` is what its build returned."""

    path: Path
    result: Json
    is_new: bool = False
    """Whether the call that returned it also built it."""

    @property
    def key(self) -> str:
        return self.path.name


def read_json(path: Path) -> Json | None:
    """A manifest or an intent of ours, or None for anything else."""
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.get("format") == FORMAT:
            return content
    return None


def lock_of(entry: Path) -> FileLock:
    """The operating system releases this lock when its holder dies."""
    return FileLock(entry.with_name(f"{entry.name}.lock"))


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Cache:
    """A folder of entries, which any number of processes may share."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._memo = Memo(root)

    def fingerprint(self, paths: Iterable[Path]) -> list[Fingerprint]:
        return self._memo.fingerprint(paths)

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
        path = self.root / f"{kind}-{_hash([VERSION, settings, sources])[:24]}"
        if entry := self._open(path):
            return entry
        head = {"format": FORMAT, "version": VERSION, "key": path.name, "origin": str(origin)}
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with lock_of(path):
                return self._open(path) or self._build(path, head | {"settings": settings}, build)
        except OSError as error:
            if entry := self._open(path):  # The lock failed us, and another builder finished first.
                return entry
            if error.errno is None:
                raise
            raise CacheError(
                f"The cache in {self.root} cannot be built: {error}. Pass a cache_dir that is "
                "writable and has room, or make room and run again: finished shards are kept."
            ) from error

    def _open(self, path: Path) -> Entry | None:
        """The entry, if its manifest is its own and every file is as the manifest says."""
        manifest = read_json(path / MANIFEST)
        if not manifest or manifest.pop("checksum", None) != _hash(manifest):
            return None
        files = {path / name: sha256 for name, sha256 in manifest["files"].items()}
        if manifest["key"] != path.name or not all(file.is_file() for file in files):
            return None
        if any(found.sha256 != files[found.path] for found in self.fingerprint(files)):
            return None
        shutil.rmtree(Workspace(path).scratch, ignore_errors=True)
        return Entry(path, manifest["result"])

    def _build(self, path: Path, head: Json, build: Callable[[Workspace], Json]) -> Entry:
        workspace = self._begin(path, head)
        try:
            result = build(workspace)
        except (DataError, SettingError):  # These inputs will never build: keep nothing of them.
            shutil.rmtree(path, ignore_errors=True)
            raise
        files = self.fingerprint(sorted(file for file in path.iterdir() if file.is_file()))
        manifest = head | {
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "files": {f.path.name: f.sha256 for f in files if f.path.name != MANIFEST},
            "result": result,
        }
        manifest = json.loads(json.dumps(manifest))  # As every later reader will see it.
        manifest["checksum"] = _hash(manifest)
        write_atomically(
            path / MANIFEST, json.dumps(manifest, indent=1).encode(), workspace.scratch
        )
        shutil.rmtree(workspace.scratch, ignore_errors=True)
        return Entry(path, manifest["result"], is_new=True)

    def _begin(self, path: Path, head: Json) -> Workspace:
        """Continue an interrupted build of this entry, or else start from an empty folder."""
        workspace = Workspace(path)
        interrupted = workspace.scratch.is_dir() and not (path / MANIFEST).exists()
        if path.exists() and not interrupted and any(path.iterdir()):
            warnings.warn(f"The cache entry {path} is damaged: rebuilding it.", stacklevel=2)
            shutil.rmtree(path)
        workspace.scratch.mkdir(parents=True, exist_ok=True)
        workspace.make(workspace.scratch / INTENT, lambda: json.dumps(head).encode())
        self._clear_superseded(head)
        return workspace

    def _clear_superseded(self, head: Json) -> None:
        """Remove interrupted builds of the same thing from bytes that have changed since."""
        for intent in self.root.glob(f"*/scratch/{INTENT}"):
            path, other = intent.parent.parent, read_json(intent) or {}
            same = all(
                _hash(other.get(name)) == _hash(head[name]) for name in ("origin", "settings")
            )
            if same and path.name != head["key"] and not (path / MANIFEST).exists():
                with suppress(Timeout), lock_of(path).acquire(blocking=False):
                    shutil.rmtree(path, ignore_errors=True)
