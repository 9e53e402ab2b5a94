"""The clocks of `fields` as further columns of a store, so that a batch only copies them."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.cache import Workspace, array_content
from meds_lightning.cohort.source import MAX_SHARDS
from meds_lightning.errors import CacheError, SettingWarning
from meds_lightning.events.index import Index
from meds_lightning.events.user_fields.clocks import Clock, ReadSource
from meds_lightning.features.moments import Times
from meds_lightning.loading.arrays import Array
from meds_lightning.source import NO_TIME
from meds_lightning.store import Store, shard_name
from meds_lightning.store.columns import EVENT_SIZE, EVENT_TIME

VERSION = 1
MAPPED_FROM = 2_000_000
"""Rows. With fewer, a clock takes a rank a few megabytes, which is not worth an entry."""


@dataclass(frozen=True)
class ClockColumns:
    clocks: Sequence[Clock]
    by_event: bool
    """Whether a batch has a position for each event, and not for each measurement."""
    store: Store
    subjects: pl.DataFrame
    source: ReadSource

    def in_memory(self) -> Store:
        return self.store.extended(list(self._shards()))

    def through(self, index: Index) -> Store:
        """The store with the clocks, mapped from the cache if large. A constant clock warns."""
        n_rows, n_shards = self.subjects["n_measurements"].sum(), self.subjects["shard"].n_unique()
        found = None
        if n_rows >= MAPPED_FROM and 3 * n_shards <= MAX_SHARDS:  # It is a shard's third map.
            names = sorted(clock.stored for clock in self.clocks)
            settings = {"version": VERSION, "clocks": names, "by_event": self.by_event}
            with suppress(CacheError):  # A complete cache may be read-only.
                entry = index.entry("clocks", settings, self._build)
                files = [entry.file(shard_name(number)) for number in range(n_shards)]
                found = self.store.extended(files), entry.result["doubts"]
        store, doubts = found or (self.in_memory(), self._doubts())
        for doubt in doubts:
            warnings.warn(doubt, SettingWarning, stacklevel=2)
        return store

    @cached_property
    def _moments(self) -> dict[Clock, Times]:
        return {clock: clock.moments(self.subjects, self.source) for clock in self.clocks}

    def _doubts(self) -> list[str]:
        return [clock.idle for clock, moments in self._moments.items() if not len(moments)]

    def _build(self, workspace: Workspace) -> dict[str, Any]:
        for number, columns in enumerate(self._shards()):
            workspace.make(workspace.root / shard_name(number), partial(array_content, columns, {}))
        return {"doubts": self._doubts()}

    def _shards(self) -> Iterator[dict[str, Array]]:
        places = self.subjects.select("shard", "static_event", "subject_id", "n_events")
        for (shard,), own in places.sort("shard", "static_event").group_by(
            "shard", maintain_order=True
        ):
            subject = own["subject_id"].to_numpy().repeat(own["n_events"].to_numpy() + 1)
            time, sizes = (self.store.scan(n, shard, slice(None)) for n in (EVENT_TIME, EVENT_SIZE))
            time[own["static_event"].to_numpy()] = NO_TIME
            yield {
                clock.stored: np.repeat(
                    clock.at(moments, subject, time), 1 if self.by_event else sizes
                )
                for clock, moments in self._moments.items()
            }
