"""Where a DataModule reads, where it caches, and who does the work."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from meds_lightning.cache.access import Access
from meds_lightning.cache.building import Cache
from meds_lightning.cache.executors import check_executor
from meds_lightning.settings.arguments import optional_path, path


def default_cache_dir(data_dir: Path) -> Path:
    """Beside the source, so that whatever protects the patients' records covers the cache too."""
    return (data_dir.parent if data_dir.is_file() else data_dir) / ".meds_lightning"


@dataclass(frozen=True)
class Storage:
    data_dir: Path
    cache_dir: Path | None
    executor: Executor | str | None

    @classmethod
    def checked(cls, data_dir: object, cache_dir: object, executor: Executor | str | None) -> Self:
        folders = path("data_dir", data_dir), optional_path("cache_dir", cache_dir)
        return cls(*folders, check_executor(executor))

    def open_cache(self, sources: Iterable[Path]) -> Cache:
        """The cache, for entries that are no more readable than these files of the source."""
        root = self.cache_dir or default_cache_dir(self.data_dir)
        cache = Cache(root, Access.of(sources, root))
        cache.restrict_entries_of(self.data_dir)
        return cache

    def portable(self) -> Self:
        """For another process, to which an executor's address can travel but no executor can."""
        return self if isinstance(self.executor, str) else replace(self, executor=None)
