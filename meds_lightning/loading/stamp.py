"""A model's stamp: what it was trained on. It is stored in two parts.

A checkpoint holds the part that may be passed on: digests, settings and recipes. The fit and the
rosters of who trained hold patients' data, and by default lie in a file of their own beside it.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from meds_lightning.arrays import Array, digest
from meds_lightning.cache import OWNER, opens_with, write_atomically
from meds_lightning.cache.files import is_archive_with, read_archive, write_archive
from meds_lightning.errors import DataError, MissingPathError
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.subjects import ROSTER, Training
from meds_lightning.settings.versions import check_format

FORMAT, VERSION = "meds_lightning.datamodule", 2
FIT_FILE_FORMAT, FIT_FILE_VERSION = "meds_lightning.fit_file", 1
FIT_FILE_HEADER, _FIT = "fit_file.json", "fit"
FIT_HEADER, TRAJECTORY_FIT_FORMAT = "fit.json", "meds_lightning.trajectory_fit"
_FACTS = ("classes", "task_info", "channels", "repetition_times", "release")


@dataclass(frozen=True, eq=False)
class FitFile:
    """The part of a stamp that holds patients' data."""

    fit: bytes = b""
    """As `save_fit` writes it. It is empty if it was not kept, or if nothing is fitted."""
    rosters: Mapping[str, Array] = field(default_factory=dict)
    """By their digests."""

    def __bool__(self) -> bool:
        return bool(self.fit or self.rosters)

    @cached_property
    def content(self) -> bytes:
        header = {"format": FIT_FILE_FORMAT, "version": FIT_FILE_VERSION}
        rosters = {name: self.rosters[name].tobytes() for name in sorted(self.rosters)}
        return write_archive(
            {FIT_FILE_HEADER: json.dumps(header).encode(), _FIT: self.fit} | rosters
        )

    @cached_property
    def name(self) -> str:
        return _name_of(self.content)

    @classmethod
    def from_bytes(cls, content: bytes) -> "FitFile":
        files = read_archive(content)
        check_format(json.loads(files.pop(FIT_FILE_HEADER)), FIT_FILE_FORMAT, FIT_FILE_VERSION)
        fit = files.pop(_FIT)
        return cls(fit, {name: np.frombuffer(data, ROSTER) for name, data in files.items()})

    def write_beside(self, checkpoint: Path) -> None:
        """Write it for its owner alone, unless an earlier checkpoint has."""
        path = checkpoint.parent / self.name
        if not (path.is_file() and path.stat().st_size == len(self.content)):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, self.content, OWNER)


@dataclass(frozen=True, eq=False)
class Stamp:
    """The fit that a model knows, the settings that shaped its input, and who trained it."""

    fit: Signature
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """In built-in types. Beside the input settings it has the layout, for `MEDSEncoder`."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What only its front end reads, such as the classes of its tasks."""
    trainings: tuple[Training, ...] = ()
    other_fits: tuple[Signature, ...] = ()
    """Those of any other loaders that it was trained on at the same time."""
    private: FitFile = field(default_factory=FitFile)
    lost_file: Path | None = None
    """Where the private part should have been, if it was not found."""
    fit_in_checkpoint: bool | None = None
    """Where the private part goes, if no DataModule of ours is there to say."""
    extends: Mapping[Signature, int] = field(default_factory=dict)
    """For data: the fits that its own has grown from, and how many ids each had. Never stored."""

    @classmethod
    def of_fit(
        cls, fit: Signature, content: bytes, training: Training, roster: Array | None
    ) -> "Stamp":
        """A fit with those who trained it, before any model has."""
        if roster is None:
            return cls(fit, trainings=(training,), private=FitFile(content))
        training = training._replace(roster=digest(roster))
        return cls(fit, trainings=(training,), private=FitFile(content, {digest(roster): roster}))

    def knows(self, fit: Signature) -> bool:
        return any(fit.matches(known) for known in (self.fit, *self.other_fits))

    def ids_shared_with(self, model: "Stamp") -> int | None:
        """How many ids the model's fit had, if this one has grown from it."""
        return next((n_ids for fit, n_ids in self.extends.items() if model.knows(fit)), None)

    def also_trained_by(self, *others: "Stamp") -> "Stamp":
        """With the trainings of these stamps before its own."""
        trainings: list[Training] = []
        rosters: dict[str, Array] = {}
        for stamp in (*others, self):
            trainings += [each for each in stamp.trainings if each not in trainings]
            rosters |= stamp.private.rosters
        return replace(self, trainings=tuple(trainings), private=FitFile(self.private.fit, rosters))

    def to_state(self, fit_in_checkpoint: bool | None) -> dict[str, Any]:
        """As a checkpoint holds it, in built-in types."""
        state = {
            "format": FORMAT,
            "version": VERSION,
            "fit": list(self.fit),
            "other_fits": [list(fit) for fit in self.other_fits],
            "inputs": dict(self.inputs),
            "trainings": [training._asdict() for training in self.trainings],
            **self.facts,
        }
        if self.private and fit_in_checkpoint:
            state["saved_fit"] = base64.b64encode(self.private.content).decode()
        elif self.private and fit_in_checkpoint is None:
            state["fit_file"] = self.private.name
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, Any], checkpoint: Path | None = None) -> "Stamp":
        """The stamp in a state of today's version. Its fit file is sought beside `checkpoint`."""
        private = FitFile()
        lost_file = None
        if "saved_fit" in state:
            private = FitFile.from_bytes(base64.b64decode(state["saved_fit"]))
        elif "fit_file" in state:
            private, lost_file = _find_fit_file(Path(state["fit_file"]).name, checkpoint)
        return cls(
            fit=Signature(*state["fit"]),
            inputs=state["inputs"],
            facts={name: state[name] for name in _FACTS if name in state},
            trainings=tuple(Training(**each) for each in state["trainings"]),
            other_fits=tuple(Signature(*fit) for fit in state["other_fits"]),
            private=private,
            lost_file=lost_file,
        )

    def require_fit(self, checkpoint: Path) -> bytes:
        """The saved fit, or an error that says where it is to be had."""
        if self.private.fit:
            return self.private.fit
        if self.lost_file:
            raise MissingPathError(
                f"The fit of {checkpoint} lies beside it, in {self.lost_file}, and that file is "
                "missing, damaged or not readable. Copy it along with the checkpoint, or pass what "
                "save_fit wrote. Both hold patients' data."
            )
        raise DataError(
            f"fitted_from is {checkpoint}, which holds no fit: it was trained with "
            "fit_in_checkpoint=False, or on another kind of data. Call save_fit on the DataModule "
            "of that run, and pass what it writes."
        )


def is_saved_fit(path: Path) -> bool:
    """Whether `save_fit` wrote this file: an archive for events, or JSON for trajectories."""
    return is_archive_with(FIT_HEADER, path) or opens_with(TRAJECTORY_FIT_FORMAT, path)


def _name_of(content: bytes) -> str:
    return f"meds-fit-{hashlib.sha256(content).hexdigest()[:16]}.zip"


def _find_fit_file(name: str, checkpoint: Path | None) -> tuple[FitFile, Path | None]:
    """The file's content or, if it is not there, the place where it should be."""
    if checkpoint is None:
        return FitFile(), Path(name)
    for folder in (checkpoint.parent, checkpoint.resolve().parent):  # It may be a link.
        with suppress(OSError):
            content = (folder / name).read_bytes()
            if _name_of(content) == name:
                return FitFile.from_bytes(content), None
    return FitFile(), checkpoint.parent / name
