"""Who may read what we write: nobody who could not read the files that it was made from."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_ACL, _ACL_HEADER_BYTES, _ACL_OWNING_GROUP = "system.posix_acl_access", 4, 0x04


@dataclass(frozen=True)
class Access:
    """An upper limit on permissions. The umask may take more away."""

    mode: int = 0o777
    group: int | None = None
    """The only group that the mode's group bits may apply to."""

    @classmethod
    def of(cls, sources: Iterable[Path], destination: Path) -> "Access":
        """For something in the folder `destination` that is made from these files."""
        destination = destination.resolve()
        protecting_both = {destination, *destination.parents}
        access = EVERYONE
        for path in _with_folders(sources):
            if path not in protecting_both:
                with suppress(OSError):  # Whoever reads the file reports that.
                    access &= _readers_of(path)
        return access

    def __and__(self, other: "Access") -> "Access":
        if other in (EVERYONE, self):
            return self
        return other if self == EVERYONE else OWNER

    def create(self, path: Path) -> BinaryIO:
        """A new file, open for writing."""
        path.touch(self.mode & 0o666, exist_ok=False)
        self.restrict(path)
        return path.open("wb")

    def make_folder(self, path: Path) -> None:
        """Make the folder and its parents. One that exists stays as it is."""
        if not path.is_dir():
            path.mkdir(self.mode, parents=True, exist_ok=True)
            self.restrict(path)

    def is_exceeded_by(self, path: Path) -> bool:
        if self == EVERYONE:
            return False
        status = path.stat()
        has_other_group = status.st_gid != self.group and status.st_mode & stat.S_IRWXG
        return bool(has_other_group or status.st_mode & 0o777 & ~self.mode)

    def restrict(self, path: Path) -> None:
        """Take away the permissions that go beyond this limit, if the file is ours to change."""
        with suppress(OSError):
            if not self.is_exceeded_by(path):
                return
            mode = stat.S_IMODE(path.stat().st_mode) & (self.mode | stat.S_ISGID)
            if self.group is not None and not _give_to_group(path, self.group):
                mode &= OWNER.mode
            path.chmod(mode)

    def restrict_all(self, folder: Path) -> None:
        """As `restrict`, for a folder and all that is in it."""
        for path in (*folder.rglob("*"), folder):
            self.restrict(path)


EVERYONE, OWNER = Access(), Access(0o700)


def _with_folders(files: Iterable[Path]) -> Iterator[Path]:
    """The files, and each folder that one must pass through to reach them."""
    parents = set()
    for file in files:
        real = file.resolve() if file.is_symlink() else file
        parents.add(real.parent)
        yield real
    real_parents = {parent.resolve() for parent in parents}
    yield from real_parents.union(*(parent.parents for parent in real_parents))


def _readers_of(path: Path) -> Access:
    status = path.stat()
    needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    group_may = status.st_mode >> 3 & needed
    if group_may and status.st_mode & needed:
        return EVERYONE
    if group_may and not _acl_bars_group(path, needed):
        return Access(0o770, status.st_gid)
    return OWNER


def _acl_bars_group(path: Path, needed: int) -> bool:
    """Under an access control list, the mode's group bits are only a mask for the whole list."""
    with suppress(OSError, AttributeError):  # There is no list, or this is not Linux.
        entries = struct.iter_unpack("<HHI", os.getxattr(path, _ACL)[_ACL_HEADER_BYTES:])
        return any(tag == _ACL_OWNING_GROUP and not rights & needed for tag, rights, _ in entries)
    return False


def _give_to_group(path: Path, group: int) -> bool:
    try:
        os.chown(path, -1, group)
    except PermissionError:  # We are no member of it.
        return False
    return True
