"""The clocks of `fields` as further columns of a store, so that a batch only copies them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.cache import Workspace, array_content
from meds_lightning.cohort.source import MAX_SHARDS
from meds_lightning.errors import CacheError, SettingWarning
from meds_lightning.events.fields.base import EventClock, ReadSource
from meds_lightning.events.tables import TableCache
from meds_lightning.features.moments import Times
from meds_lightning.findings import (
    ALL,
    Finding,
    from_json,
    to_json,
)
from meds_lightning.source import NO_TIME
from meds_lightning.store import Store, shard_name
from meds_lightning.store.columns import EVENT_SIZE, EVENT_TIME

VERSION = 2
MAPPED_FROM = 2_000_000
"""Rows. With fewer, a clock takes a rank a few megabytes, which is not worth an entry."""


@dataclass(frozen=True)
class ClockColumns:
    clocks: Sequence[EventClock]
    by_event: bool
    """Whether a batch has a position for each event, and not for each measurement."""
    store: Store
    subjects: pl.DataFrame
    source: ReadSource

    def in_memory(self) -> Store:
        return self.store.extended(list(self._shards()))

    def through(self, tables: TableCache) -> tuple[Store, list[Finding]]:
        """The store with the clocks, mapped from the cache if large, and their findings."""
        n_rows = self.subjects["n_measurements"].sum()
        n_shards = self.subjects["shard"].n_unique()
        if n_rows >= MAPPED_FROM and 3 * n_shards <= MAX_SHARDS:  # It is a shard's third map.
            names = sorted(clock.stored for clock in self.clocks)
            settings = {"version": VERSION, "clocks": names, "by_event": self.by_event}
            with suppress(CacheError):  # A complete cache may be read-only.
                entry = tables.entry("clocks", settings, self._build)
                files = [entry.file(shard_name(number)) for number in range(n_shards)]
                return self.store.extended(files), from_json(entry.result["findings"])
        return self.in_memory(), self._findings()

    @cached_property
    def _moments(self) -> dict[EventClock, Times]:
        return {clock: clock.moments(self.subjects, self.source) for clock in self.clocks}

    def _findings(self) -> list[Finding]:
        constant = [clock for clock, moments in self._moments.items() if not len(moments)]
        return [Finding("idle_field", ALL, None, clock.idle, SettingWarning) for clock in constant]

    def _build(self, workspace: Workspace) -> dict[str, Any]:
        for number, columns in enumerate(self._shards()):
            workspace.make(workspace.root / shard_name(number), partial(array_content, columns, {}))
        return {"findings": to_json(self._findings())}

    def _shards(self) -> Iterator[dict[str, Array]]:
        places = self.subjects.select("shard", "static_event", "subject_id", "n_events")
        places = places.sort("shard", "static_event")
        for (shard,), own in places.group_by("shard", maintain_order=True):
            subject = own["subject_id"].to_numpy().repeat(own["n_events"].to_numpy() + 1)
            time = self.store.scan(EVENT_TIME, shard, slice(None))
            time[own["static_event"].to_numpy()] = NO_TIME
            repeats = 1 if self.by_event else self.store.scan(EVENT_SIZE, shard, slice(None))
            yield {
                clock.stored: np.repeat(clock.at(moments, subject, time), repeats)
                for clock, moments in self._moments.items()
            }
