"""The one patch assignment that serves every run: given, read from a file, or built."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Ints
from meds_lightning.cache import Cache, Workspace, frame_bytes, read_frame
from meds_lightning.errors import DataError, Refusal, SettingError
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import identify, revive
from meds_lightning.signals.mesh import MeshPatches
from meds_lightning.signals.patterns import Run
from meds_lightning.signals.recordings import NPY, TEXT, Recording, check_suffix, open_recording
from meds_lightning.signals.tables import TableReader
from meds_lightning.source.files import PARQUET

_FILE = "patches.arrow"


@dataclass(frozen=True, eq=False)
class Assignment:
    patches: Ints
    """Each channel's patch, from 0, or -1 if it is left out. Every patch has a channel."""
    origin: str
    """Where the assignment came from, for messages."""
    channel_key: str | None = None
    """A hash of the channels' names or vertices, if its source gives them."""

    @classmethod
    def checked(cls, values: object, origin: str, error: type[Refusal]) -> "Assignment":
        try:
            array = np.asarray(values)
        except (TypeError, ValueError):
            array = np.zeros(0)
        is_list = array.ndim == 1 and len(array) and array.dtype.kind in "iuf"
        if not is_list or (array != array.round()).any():
            raise error(
                f"{origin} is not valid: give one whole number for each channel, its patch."
            )
        used = np.unique(array[array != -1])
        if not len(used):
            raise error(f"{origin} is -1 throughout, which leaves out every channel.")
        gaps = np.flatnonzero(used != np.arange(len(used)))
        if len(gaps):
            problem = (
                f"has the patch {used[0]:g}" if used[0] < 0 else f"leaves patch {gaps[0]} empty"
            )
            raise error(
                f"{origin} {problem}. Number the patches from 0 without gaps, as "
                "np.unique(patches, return_inverse=True)[1] does. -1 leaves a channel out."
            )
        return cls(array.astype(np.int64), origin)

    @classmethod
    def identity(cls, n_channels: int) -> "Assignment":
        return cls(np.arange(n_channels), "patches=None")

    @classmethod
    def read(cls, path: Path, cache: Cache) -> "Assignment":
        """One row or column of numbers, in any format that a run may have but CIFTI."""
        [file] = cache.fingerprint([path])
        recording = open_recording(path, TableReader(time_axis=1, header=None, index_column=None))
        values = np.array(recording.values)
        file.check()
        found = cls.checked(values.ravel() if 1 in values.shape else values, str(path), DataError)
        return cls(found.patches, found.origin, recording.channel_key)

    @classmethod
    def build(cls, mesh: MeshPatches, root: Path, run: Run, cache: Cache) -> "Assignment":
        """On the surfaces of this run's subject. The run says where the medial wall is."""
        surfaces = mesh.find_surfaces(root, run.subject)
        named = {"run": run.path} | {side: p for side, p in surfaces.items() if p.is_file()}
        files = {name: cache.fingerprint([path])[0] for name, path in named.items()}

        def build(workspace: Workspace) -> dict[str, Any]:
            recording = open_recording(run.path, TableReader(0, None, None))
            patches = mesh.cut_patches(recording.cortices, surfaces, run.path)
            for file in files.values():
                file.check()
            workspace.make(workspace.root / _FILE, lambda: frame_bytes(pl.DataFrame(patches)))
            return {"channel_key": recording.channel_key}

        entry = cache.entry(
            "patches",
            settings=identify(mesh, str),
            sources={name: file.digest for name, file in files.items()},
            origin=root,
            build=build,
        )
        patches = read_frame(entry.file(_FILE)).to_series().to_numpy()
        return cls(patches, f"MeshPatches on {run.path}", entry.result["channel_key"])

    @property
    def n_patches(self) -> int:
        return int(self.patches.max()) + 1

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.patches.astype("<i8").tobytes()).hexdigest()

    def check_length(self, recording: Recording, path: Path) -> None:
        if recording.n_channels != len(self.patches):
            raise DataError(
                f"{path} has {recording.n_channels:,} channels (and {recording.n_times:,} time "
                f"points), but {self.origin} gives a patch to {len(self.patches):,}. Check "
                "time_axis, and that every run and the patches have the same channels."
            )


Patches = Assignment | Path | MeshPatches | None


def check_patches(value: object) -> Patches:
    """The `patches` argument in the form that the code uses. No file is looked at yet."""
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        check_suffix("patches", value, (*NPY, *TEXT, *PARQUET))
        return arguments.path("patches", value)
    if isinstance(value, MeshPatches | dict):
        return revive(MeshPatches, "patches", value)
    return Assignment.checked(value, "patches", SettingError)
