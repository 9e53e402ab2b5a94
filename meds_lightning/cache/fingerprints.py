"""The digests of files, computed again only when the file system says that they changed."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from meds_lightning.cache.access import OWNER, Access
from meds_lightning.cache.files import write_atomically
from meds_lightning.errors import DataError, MissingPathError

_FORMAT, _VERSION = "meds_lightning.digests", 1
MEMO = f"{_FORMAT}.json"
_END_BYTES = 1 << 16
_CLOCK_TICK = 0.02  # Seconds. File times advance in steps, so two writes in one step look alike.
_COARSE_TICK = 2  # Where they are whole seconds, as on Lustre. That is too long to wait out.


Algorithm = Callable[[], Any]
SIGNATURE: Algorithm = hashlib.sha256
"""For a user's files. Fits, checkpoints and exports hold these digests."""
CHECKSUM: Algorithm = xxhash.xxh3_128
"""For our own files, which need only be told from damaged ones. It is many times faster."""


def digest_of(path: Path, algorithm: Algorithm) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _hash_ends(path: Path) -> str:
    """A parquet file ends with the size and the range of each column of each row group."""
    with path.open("rb") as file:
        first = file.read(_END_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _END_BYTES, 0))
        return hashlib.sha256(first + file.read()).hexdigest()[:32]


class FileStat(NamedTuple):
    """What changes when a file does. An edit can restore size and mtime, but not ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> "FileStat":
        try:
            stat = path.stat()
        except FileNotFoundError as error:
            raise MissingPathError(f"{path} does not exist. Restore it or fix the path.") from error
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)

    def is_like(self, other: "FileStat") -> bool:
        """But for the inode, which a mounted bucket makes up anew on each machine and mount."""
        return self[:3] == other[:3]

    def is_within(self, seconds: float) -> bool:
        return abs(time.time() - self.ctime_ns / 1e9) < seconds

    def could_hide_an_edit(self) -> bool:
        return self.ctime_ns % 10**9 == 0 and self.is_within(_COARSE_TICK)


@dataclass(frozen=True)
class Fingerprint:
    path: Path
    stamp: FileStat
    digest: str

    @classmethod
    def of(cls, path: Path, algorithm: Algorithm = SIGNATURE) -> "Fingerprint":
        """Stamped before it is read, so that a change in mid-read fails `check`."""
        stamp = FileStat.of(path)
        if stamp.is_within(_CLOCK_TICK):
            time.sleep(_CLOCK_TICK)
        try:
            return cls(path, stamp, digest_of(path, algorithm))
        except OSError as error:
            raise DataError(f"{path} cannot be read ({error.strerror}). Check it.") from error

    def check(self) -> None:
        """Call this after reading the file, before keeping anything that was made from it."""
        if not FileStat.of(self.path).is_like(self.stamp):
            raise DataError(
                f"{self.path} changed while it was being read. "
                "Wait until whatever writes it has finished, then run again."
            )


class Memo:
    """The fingerprints that a folder remembers. Losing them costs time and nothing else.

    Files go by their path from that folder, so that moving both together changes nothing.
    """

    def __init__(
        self, root: Path, access: Access = OWNER, algorithm: Algorithm = SIGNATURE
    ) -> None:
        self._root, self._access = root, access
        self._read = partial(Fingerprint.of, algorithm=algorithm)
        self._known: dict[str, tuple[FileStat, str]] = {}
        self._ends: dict[str, str] = {}
        """By a file's digest, that of its first and last bytes."""

    def fingerprint(self, paths: Iterable[Path]) -> list[Fingerprint]:
        names = {path: os.path.relpath(path, self._root) for path in paths}
        stamps = {path: FileStat.of(path) for path in names}
        found = self._recall(names, stamps)
        if len(found) < len(names):
            self._load()
            found |= self._recall(names, stamps)
        outdated = [path for path in names if path not in found]
        if outdated:
            settled = [path for path in outdated if not stamps[path].could_hide_an_edit()]
            with ThreadPoolExecutor(4) as pool:
                found |= {new.path: new for new in pool.map(self._read, outdated)}
            self.remember(replace(found[path], stamp=stamps[path]) for path in settled)
        return [found[path] for path in names]

    def remember(self, files: Iterable[Fingerprint]) -> None:
        for file in files:
            if not file.stamp.could_hide_an_edit():
                self._known[os.path.relpath(file.path, self._root)] = file.stamp, file.digest
                with suppress(OSError):
                    self._ends[file.digest] = _hash_ends(file.path)
        self._save()

    def forget(self) -> None:
        self._remove_temporaries()
        (self._root / MEMO).unlink(missing_ok=True)

    def _recall(
        self, names: dict[Path, str], stamps: dict[Path, FileStat]
    ) -> dict[Path, Fingerprint]:
        known = {path: self._known[name] for path, name in names.items() if name in self._known}
        return {
            path: Fingerprint(path, stamps[path], digest)
            for path, (stamp, digest) in known.items()
            if stamp == stamps[path]
            or (stamp.is_like(stamps[path]) and self._has_ends(path, digest))
        }

    def _has_ends(self, path: Path, digest: str) -> bool:
        """Tells a file whose inode was made up anew from another with the same size and times."""
        with suppress(OSError):
            return self._ends.get(digest) == _hash_ends(path)
        return False

    def _load(self) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = json.loads((self._root / MEMO).read_bytes())
            if (content["format"], content["version"]) == (_FORMAT, _VERSION):
                files = content["files"]
                self._known |= {name: (FileStat(*stamp), digest) for name, stamp, digest in files}
                self._ends |= content.get("ends", {})

    def _save(self) -> None:
        files = [(name, *entry) for name, entry in self._known.items()]
        ends = {digest: self._ends[digest] for _, _, digest in files if digest in self._ends}
        content = {"format": _FORMAT, "version": _VERSION, "files": files, "ends": ends}
        with suppress(OSError):  # A complete cache may be read-only.
            self._access.make_folder(self._root)
            write_atomically(self._root / MEMO, json.dumps(content).encode(), self._access)
            self._remove_temporaries()

    def _remove_temporaries(self) -> None:
        """Those of processes that died while saving. One that lives only loses its save."""
        for path in self._root.glob(f".{MEMO}.*.tmp"):
            path.unlink(missing_ok=True)
