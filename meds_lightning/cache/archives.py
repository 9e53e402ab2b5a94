"""Zip archives that are the same to the byte whenever their files are."""

import io
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def write_archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # Such an entry carries no date.
    return buffer.getvalue()


def read_archive(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def is_archive_with(name: str, path: Path) -> bool:
    """Whether `path` is an archive that has a file of this name."""
    if path.is_file():
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return name in archive.namelist()
    return False
