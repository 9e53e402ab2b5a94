"""Tables with a row for each subject, label or sample: mapped from the cache when they are large.

One rank then makes them, and all the ranks of a machine share one copy.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from meds_lightning.cache import Cache, Entry, Workspace, map_frame, mappable_bytes
from meds_lightning.errors import CacheError

VERSION = 2
MAPPED_FROM = 250_000
"""Smaller tables take a rank a few megabytes and milliseconds, which is not worth an entry."""


class Tables(NamedTuple):
    frames: dict[str, pl.DataFrame]
    facts: Any = None
    """In the types of JSON."""


@dataclass(frozen=True)
class TableCache:
    """The tables that follow from one entry of events."""

    cache: Cache
    events: Entry
    origin: Path

    def entry(
        self, kind: str, settings: Mapping[str, Any], build: Callable[[Workspace], dict[str, Any]]
    ) -> Entry:
        """An entry that rests on that of the events, and on these settings."""
        return self.cache.entry(
            kind,
            settings={"events": self.events.key, **settings},
            sources={name: file.digest for name, file in self.events.files.items()},
            origin=self.origin,
            build=build,
        )

    def also_from(self, files: Iterable[Path]) -> "TableCache":
        """For tables that are no more readable than these files either."""
        return replace(self, cache=self.cache.also_from(files))

    def tables(self, settings: Mapping[str, Any], size: int, make: Callable[[], Tables]) -> Tables:
        """What `make` returns, from about `size` rows. `settings` is all else that it rests on."""

        def build(workspace: Workspace) -> dict[str, Any]:
            frames, facts = make()
            for name, frame in frames.items():
                workspace.make(workspace.root / f"{name}.arrow", partial(mappable_bytes, frame))
            return {"frames": list(frames), "facts": facts}

        if size >= MAPPED_FROM:
            with suppress(CacheError):  # A complete cache may be read-only.
                entry = self.entry("index", {"version": VERSION, **settings}, build)
                files = {name: entry.file(f"{name}.arrow") for name in entry.result["frames"]}
                frames = {name: map_frame(path) for name, path in files.items()}
                return Tables(frames, entry.result["facts"])
        return make()
