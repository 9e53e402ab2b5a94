"""An entry under construction: the files it still lacks, and the tasks that make them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, as_completed, wait
from dataclasses import dataclass
from pathlib import Path

from tqdm.auto import tqdm

from meds_lightning.cache.files import write_atomically

Task = Callable[[], bytes]
"""Returns the content of one file. It must be deterministic and, to leave the process, pickle."""


@dataclass(frozen=True)
class Workspace:
    """Files in `root` become the entry. Those in `scratch` last until it is published.

    A file that exists is whole, so an interrupted build continues with the files that do not.
    """

    root: Path

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    def make(self, path: Path, task: Task) -> None:
        """Write `path` here and now, unless an earlier attempt did."""
        if not path.exists():
            write_atomically(path, task(), self.scratch)

    def make_all(self, tasks: Mapping[Path, Task], executor: Executor, description: str) -> None:
        """Make each file on the executor. Workers write their own, so no content travels back."""
        futures = [
            executor.submit(self.make, *item) for item in tasks.items() if not item[0].exists()
        ]
        done = len(tasks) - len(futures)
        try:
            with tqdm(desc=description, total=len(tasks), initial=done, leave=False) as progress:
                for future in as_completed(futures):
                    future.result()
                    progress.update()
        finally:
            # No task may still be writing when the caller cleans up after a failure.
            wait([future for future in futures if not future.cancel()])
