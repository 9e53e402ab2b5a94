"""A folder of patients' rows that appears whole or not at all."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import Timeout

from meds_lightning.cache import OWNER, Access, Workspace
from meds_lightning.cache.locks import locked
from meds_lightning.errors import CacheError, Refusal, SettingError

_WORK = "_meds_lightning_work"  # No search for shards enters a folder of such a name.


@contextmanager
def staged_folder(out: Path, sources: Iterable[Path]) -> Iterator[tuple[Workspace, Path]]:
    """A workspace, and the path of the folder that becomes `out` if the block ends well.

    Both lie in `<out>.unfinished`, which only its owner can read. If the process is killed, that
    stays in plain sight, and the next run removes it.
    """
    target = out.resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise SettingError(f"{out} exists and is not an empty folder. Remove it, or name another.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _claimed(target.with_name(f"{target.name}.unfinished")) as work:
            yield Workspace(work), work / "out"
            Access.of(sources, target.parent).restrict_all(work / "out")
            if target.exists():
                target.rmdir()
            (work / "out").rename(target)
    except Refusal:
        raise
    except OSError as error:
        raise CacheError(
            f"{out} cannot be written ({error}). Name a folder that you may write to, on a disk "
            "with room for the rows uncompressed."
        ) from error


@contextmanager
def _claimed(folder: Path) -> Iterator[Path]:
    """An empty folder within this one, which is removed afterwards."""
    work = folder / _WORK
    if folder.exists() and not all(path.stem == _WORK for path in folder.iterdir()):
        raise SettingError(f"{folder} is needed for the unfinished output. Move it away.")
    OWNER.make_folder(folder)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(work, wait=False))
        except Timeout:
            raise SettingError(f"Another run is writing {folder}. Wait for it to end.") from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        yield work
