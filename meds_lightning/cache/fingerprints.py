"""The SHA-256 of files, computed again only when the file system says that they changed."""

import hashlib
import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from meds_lightning.cache.files import write_atomically
from meds_lightning.errors import DataError, MissingPathError

MEMO = "meds_lightning.digests.json"
_CLOCK_TICK = 0.02  # Seconds. File times advance in steps, so two writes in one step look alike.


class Stamp(NamedTuple):
    """What changes when a file does. An edit can restore size and mtime, but not ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        try:
            stat = path.stat()
        except FileNotFoundError as error:
            raise MissingPathError(f"{path} does not exist. Restore it or fix the path.") from error
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


@dataclass(frozen=True)
class Fingerprint:
    path: Path
    stamp: Stamp
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Fingerprint":
        stamp = Stamp.of(path)
        if abs(time.time() - stamp.ctime_ns / 1e9) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK)
        try:
            with path.open("rb") as file:
                fingerprint = cls(path, stamp, hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise DataError(f"{path} cannot be read ({error.strerror}). Check it.") from error
        fingerprint.check()
        return fingerprint

    def check(self) -> None:
        """Call this after reading the file, before keeping anything that was made from it."""
        if Stamp.of(self.path) != self.stamp:
            raise DataError(
                f"{self.path} changed while it was being read. "
                "Wait until whatever writes it has finished, then run again."
            )


class Memo:
    """The fingerprints that a cache folder remembers. Losing them costs time and nothing else."""

    def __init__(self, root: Path) -> None:
        self._path = root / MEMO
        self._known: dict[str, list[Any]] = {}

    def fingerprint(self, paths: Iterable[Path]) -> list[Fingerprint]:
        stamps = {path: Stamp.of(path) for path in paths}
        if self._outdated(stamps):
            self._load()
        if outdated := self._outdated(stamps):
            with ThreadPoolExecutor(4) as pool:
                for new in pool.map(Fingerprint.of, outdated):
                    stamps[new.path] = new.stamp
                    self._known[str(new.path)] = [*new.stamp, new.sha256]
            self._save()
        return [Fingerprint(p, stamp, self._known[str(p)][-1]) for p, stamp in stamps.items()]

    def _outdated(self, stamps: dict[Path, Stamp]) -> list[Path]:
        return [p for p, stamp in stamps.items() if self._known.get(str(p), [])[:-1] != [*stamp]]

    def _load(self) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._known |= json.loads(self._path.read_bytes())["files_v1"]

    def _save(self) -> None:
        with suppress(OSError):  # A complete cache may be read-only.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps({"files_v1": self._known}).encode())
