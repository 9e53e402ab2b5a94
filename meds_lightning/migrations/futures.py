"""Folders of futures of release 0.2.0."""

from collections.abc import Mapping
from typing import Any

from meds_lightning.cache.entries import hash_of


def upgrade_manifest(
    manifest: dict[str, Any], data: str, settings: Mapping[str, Any], sources: Mapping[str, str]
) -> dict[str, Any]:
    """That release named its data by a cache entry's key. Name it as today, if it is this data.

    Args:
        manifest: As it was read.
        data: Today's name for the data and its labels.
        settings: What went into the data's cache entry, as did the hashes in `sources`.
    """
    _, plus, labels = data.partition("+")
    known_then = {name: value for name, value in settings.items() if name != "code"}
    for version in (1, 2):  # It still served the entries of the one before.
        key = hash_of([1, known_then | {"version": version}, sorted(sources.items())])
        if manifest["settings"]["data"] == f"events-{key[:24]}{plus}{labels}":
            return manifest | {"settings": manifest["settings"] | {"data": data}}
    return manifest
