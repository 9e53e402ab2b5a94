"""The cache entries of runs. Each run has its own, so that a changed run is rebuilt alone."""

import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from meds_lightning.cache import (
    Access,
    Cache,
    Content,
    Entry,
    Fingerprint,
    Workspace,
    open_executor,
)
from meds_lightning.cache.entries import MANIFEST, Json, read_json
from meds_lightning.cache.workspace import run_all
from meds_lightning.signals.patches import Assignment
from meds_lightning.signals.patterns import Run
from meds_lightning.signals.recordings import open_recording
from meds_lightning.signals.tables import TableReader
from meds_lightning.signals.tokens import METHOD, file_content, tokenize

logger = logging.getLogger(__package__)

FILE, _KIND = "tokens.safetensors", "signal"
_VERSION = 2


@dataclass(frozen=True)
class RunCache:
    """Prepares runs, all in one way. It travels to the executor's workers."""

    root: Path
    access: Access
    reader: TableReader
    assignment: Assignment | None

    def entries(
        self, runs: Sequence[Run], cache: Cache, executor: Executor | str | None
    ) -> list[Entry]:
        """The entry of each run, built first if it has to be."""
        files = dict(zip(runs, cache.fingerprint(run.path for run in runs), strict=True))
        found = {run: cache.find(_KIND, **self._key(run, files[run])) for run in runs}
        missing = [run for run in runs if found[run] is None]
        if missing:
            known = self._known_origins()
            tasks = [partial(self._entry, run, files[run]) for run in missing]
            with open_executor(executor) as pool:
                made = dict(zip(missing, run_all(tasks, pool, "Preparing runs"), strict=True))
            _log_rebuilt([r.path for r, entry in made.items() if entry.is_new and r.path in known])
            found |= made
        return [entry for entry in found.values() if entry]

    @cached_property
    def _settings(self) -> Json:
        assignment = self.assignment.sha256 if self.assignment else None
        reading = {n: getattr(self.reader, n) for n in ("time_axis", "header", "index_column")}
        return {"assignment": assignment, **reading}

    def _key(self, run: Run, file: Fingerprint) -> dict[str, Any]:
        name = f"{run.subject}/{run.name}/{run.path.suffix}"
        return {"settings": {"version": _VERSION, **self._settings}, "sources": {name: file.digest}}

    def _entry(self, run: Run, file: Fingerprint) -> Entry:
        def build(workspace: Workspace) -> Json:
            content, result = self._tokenize(run, file)
            workspace.make(workspace.root / FILE, lambda: content)
            return result

        cache = Cache(self.root, self.access)
        return cache.entry(_KIND, **self._key(run, file), origin=run.path, build=build)

    def _tokenize(self, run: Run, file: Fingerprint) -> tuple[Content, Json]:
        """The content of the run's cache file, and its entry's result."""
        recording = open_recording(run.path, self.reader)
        assignment = self.assignment or Assignment.identity(recording.n_channels)
        assignment.check_length(recording, run.path)
        tokens = np.zeros((recording.n_times, assignment.n_patches), np.float32)
        metadata = {
            "subject": run.subject,
            "run": run.name,
            "source_sha256": file.digest,
            "assignment_sha256": assignment.sha256,
            "n_patches": str(assignment.n_patches),
            "method": METHOD,
        }
        patches = assignment.patches if self.assignment else None
        tally = tokenize(recording, patches, tokens, run.path)
        file.check()
        return file_content(tokens, metadata), {
            "source_sha256": file.digest,
            "n_times": recording.n_times,
            "n_channels": recording.n_channels,
            "channel_key": recording.channel_key,
            "left_out": list(recording.left_out),
            "repetition_time": recording.repetition_time,
            **{name: tally.total(name) for name in ("constant", "flattened", "faint")},
        }

    def _known_origins(self) -> set[Path]:
        manifests = filter(None, map(read_json, self.root.glob(f"{_KIND}-*/{MANIFEST}")))
        alike = (m for m in manifests if self._settings.items() <= m.get("settings", {}).items())
        return {Path(manifest.get("origin", "")) for manifest in alike}


def _log_rebuilt(paths: Sequence[Path]) -> None:
    """Paths name subjects, so they are logged only for whoever asks."""
    if paths:
        logger.warning("%d run(s) no longer matched their cache files: rebuilt them.", len(paths))
    for path in paths:
        logger.info("Rebuilt the cache file of %s.", path)
