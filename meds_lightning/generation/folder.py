"""`output_dir`: whose job it holds, how far that has come, and the files that it ends with."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from meds_lightning.cache import Access, write_atomically
from meds_lightning.errors import MismatchError, SettingError
from meds_lightning.generation.parts import Parts
from meds_lightning.loading.identity import differences
from meds_lightning.settings.versions import check_format
from meds_lightning.trainer.predictions.output import write_tables

FORMAT, VERSION = "meds_lightning.futures", 1
PREDICTIONS, UNRESOLVED, TRAJECTORIES = "predictions.parquet", "unresolved.parquet", "trajectories"
_MANIFEST, _UNFINISHED = "futures.json", "unfinished"


class Folder:
    def __init__(
        self,
        path: Path,
        settings: dict[str, Any],
        n_futures: int,
        access: Access,
        upgrade: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> None:
        """`upgrade` gives a manifest of any release as today's."""
        self.path, self.settings = path, settings
        self._access, self._upgrade = access, upgrade
        self.parts = Parts(path / _UNFINISHED, n_futures, access)

    def claim(self) -> None:
        """Make it this job's, unless it holds the work of another. One rank does this."""
        try:
            is_continued = self._holds_own_work()
            self._access.make_folder(self.path)
            if not is_continued:
                self._write_manifest(None)
            self._access.make_folder(self.parts.folder)
        except OSError as error:
            raise SettingError(
                f"output_dir={str(self.path)!r} cannot be written ({error.strerror}). Choose a "
                "folder that all ranks can write to."
            ) from error
        self.parts.discard_damaged()

    def counts(self) -> dict[str, Any] | None:
        """The counts of tokens and of futures by reason, or None until the job has finished."""
        saved = self._manifest()
        if saved is None or saved["settings"] != self.settings:
            raise SettingError(
                f"This rank does not find its job in output_dir={str(self.path)!r}. Choose a "
                "folder that all ranks share, and that no other job writes to."
            )
        return saved["counts"]

    def write(self, name: str, tables: Iterator[pa.Table]) -> None:
        self._access.make_folder((self.path / name).parent)
        versioned = FORMAT.encode(), str(VERSION).encode()
        write_tables(self.path / name, tables, self._access, versioned, self.parts.folder)

    def finish(self, counts: dict[str, Any]) -> None:
        """Mark the job as finished, then delete the parts and any half-written table."""
        self._write_manifest(counts)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.parts.folder)

    def _holds_own_work(self) -> bool:
        saved = self._manifest()
        found = [
            name for name in (PREDICTIONS, UNRESOLVED, TRAJECTORIES) if (self.path / name).exists()
        ]
        if saved is None:
            taken = found + [n for n in (_MANIFEST, _UNFINISHED) if (self.path / n).exists()]
            if taken:
                raise SettingError(
                    f"output_dir={str(self.path)!r} has a {taken[0]} of which there is no record "
                    "that Futures wrote it. Choose another folder, or move what is there."
                )
        elif found or self.parts.done():  # A job that did nothing leaves nothing to protect.
            other = differences(saved["settings"], self.settings, "there", "now")
            if other:
                raise MismatchError(
                    f"output_dir={str(self.path)!r} holds the futures of another job:\n{other}\n"
                    "Restore those values to continue it, or choose another folder."
                )
            return True
        return False

    def _write_manifest(self, counts: dict[str, Any] | None) -> None:
        content = {"format": FORMAT, "version": VERSION, "settings": self.settings}
        text = json.dumps(content | {"counts": counts}, indent=1)
        write_atomically(self.path / _MANIFEST, text.encode(), self._access)

    def _manifest(self) -> dict[str, Any] | None:
        try:
            saved = json.loads((self.path / _MANIFEST).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            return None
        check_format(saved, FORMAT, VERSION)
        return self._upgrade(saved)
