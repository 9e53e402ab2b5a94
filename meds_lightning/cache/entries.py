"""Entries: folders named after what went into them, complete once they hold a manifest."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from meds_lightning.cache.access import Access
from meds_lightning.cache.files import write_atomically
from meds_lightning.cache.fingerprints import CHECKSUM, FileStat, Fingerprint, Memo
from meds_lightning.cache.workspace import Workspace
from meds_lightning.errors import CacheError, Refusal

FORMAT, VERSION = "meds_lightning.cache", 2
MANIFEST = "manifest.json"
INTENT = "intent.json"  # In the scratch folder: the manifest's head, written before all else.
ENTRY_NAME = re.compile(r"[a-z_]+-[0-9a-f]{24}")

Json = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """A complete entry. `result` is what its build returned.

    An entry that was rebuilt does not equal its former self, whose files may still be mapped.
    """

    path: Path
    result: Json
    is_new: bool = field(default=False, compare=False)
    """Whether the call that returned it also built it."""
    files: dict[str, Fingerprint] = field(default_factory=dict, repr=False)

    @property
    def key(self) -> str:
        return self.path.name

    def file(self, name: str) -> Path:
        """The path of one of its files, which is still what it was when the entry was opened."""
        known = self.files[name]
        with suppress(Refusal):
            untouched = FileStat.of(known.path).is_like(known.stamp)
            if untouched or Fingerprint.of(known.path, CHECKSUM).digest == known.digest:
                return known.path
        raise CacheError(
            f"The cache file {known.path} was removed or changed while it was in use. "
            "Run again, or call setup(), to rebuild it."
        )


def hash_of(content: object) -> str:
    """The order of a mapping counts: it may be that of columns, or of rules to try."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def read_json(path: Path) -> Json | None:
    """A manifest or an intent of ours, or None for anything else."""
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.get("format") == FORMAT:
            return content
    return None


def read_manifest(path: Path) -> Json | None:
    """An entry's manifest, if that is intact and its own, and all its files are there."""
    manifest = read_json(path / MANIFEST)
    if not manifest or manifest.pop("checksum", None) != hash_of(manifest):
        return None
    is_whole = all((path / name).is_file() for name in manifest["files"])
    return manifest if manifest["key"] == path.name and is_whole else None


def open_entry(path: Path, access: Access) -> Entry | None:
    """The entry, if every file is as its manifest says."""
    manifest = read_manifest(path)
    if not manifest:
        return None
    try:
        files = _fingerprint(path, list(manifest["files"]), access)
    except Refusal:  # Another process found it damaged first, and is replacing it.
        return None
    if {name: file.digest for name, file in files.items()} != manifest["files"]:
        return None
    return Entry(path, manifest["result"], files=files)


def publish(workspace: Workspace, head: Json, result: Json) -> Entry:
    """Make the workspace a complete entry, in one rename."""
    path, access = workspace.root, workspace.access
    names = workspace.names()
    Memo(path, access, CHECKSUM).remember(
        file for file in workspace.made() if file.path.name in names
    )
    files = _fingerprint(path, sorted(names), access)
    manifest = head | {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "files": {name: file.digest for name, file in files.items()},
        "result": result,
    }
    manifest = json.loads(json.dumps(manifest))  # As every later reader will see it.
    manifest["checksum"] = hash_of(manifest)
    text = json.dumps(manifest, indent=1)
    write_atomically(path / MANIFEST, text.encode(), access, workspace.scratch)
    return Entry(path, manifest["result"], is_new=True, files=files)


def _fingerprint(path: Path, names: list[str], access: Access) -> dict[str, Fingerprint]:
    files = Memo(path, access, CHECKSUM).fingerprint(path / name for name in names)
    return {file.path.name: file for file in files}
