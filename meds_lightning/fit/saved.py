"""Reading `fitted_from`: a saved fit or a checkpoint, of events or of trajectories."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from meds_lightning.cache.files import is_archive_with
from meds_lightning.errors import DataError, MissingPathError
from meds_lightning.fit.learnt import Fit
from meds_lightning.loading.stamp import FIT_FILE_HEADER, FitFile, Stamp, is_saved_fit


@dataclass(frozen=True)
class SavedFit:
    """What `fitted_from` gives."""

    path: Path
    content: bytes
    """As `save_fit` writes it."""
    holder: Path
    """The file that had those bytes, which a cache of them must be as private as."""
    stamp: Stamp | None = None
    """That of a checkpoint's model."""

    @classmethod
    def read(cls, path: Path) -> "SavedFit":
        if not path.exists():
            raise MissingPathError(
                f"fitted_from is {path}, which does not exist. Pass a checkpoint or a saved fit."
            )
        if is_saved_fit(path):
            return cls(path, path.read_bytes(), path)
        if is_archive_with(FIT_FILE_HEADER, path):
            return cls(path, FitFile.from_bytes(path.read_bytes()).fit, path)

        # Only here, since it imports torch, which the workers of a preparation do without.
        from meds_lightning.trainer.checkpoints import read_stamp

        stamp = read_stamp(path)
        if stamp is None:
            raise DataError(
                f"fitted_from is {path}, which holds no fit: it was trained without a DataModule "
                "of meds_lightning. Pass what save_fit wrote."
            )
        content = stamp.require_fit(path)
        beside = path.resolve().with_name(stamp.private.name)
        return cls(path, content, beside if beside.exists() else path, stamp)

    @cached_property
    def of_events(self) -> Fit:
        self.require_kind(of_events=True)
        return Fit.from_bytes(self.content, self.path)

    @property
    def is_of_events(self) -> bool:
        """Such a fit is a zip archive, and that of trajectories is JSON."""
        return self.content.startswith(b"PK")

    def require_kind(self, of_events: bool) -> None:
        if self.is_of_events != of_events:
            wanted = "MEDSDataModule" if of_events else "TrajectoryDataModule"
            raise DataError(
                f"fitted_from is {self.path}, which holds no fit of "
                f"{'events' if of_events else 'trajectories'}: it is of another DataModule. Pass a "
                f"checkpoint or a saved fit of a {wanted}."
            )
