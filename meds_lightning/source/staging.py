"""A folder of patients' rows that appears whole or not at all."""

import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import Timeout

from meds_lightning.cache import OWNER, Access, Workspace, open_executor
from meds_lightning.cache.locks import locked
from meds_lightning.errors import CacheError, Refusal, SettingError

_WORK = "_meds_lightning_work"  # No search for shards enters a folder of such a name.


@contextmanager
def staged(
    out: Path, sources: Iterable[Path], files: Iterable[Path]
) -> Iterator[tuple[Path, Workspace, Executor]]:
    """A folder to make, which becomes `out` once it is whole, and is as private as those `files`.

    It and the workspace lie in `<out>.unfinished`, which only its owner can read. If the process
    is killed, that stays in plain sight, and the next run removes it.
    """
    target = out.resolve()
    for source in sources:
        if target.is_relative_to(source.resolve()):
            raise SettingError(
                f"{out} is within {source}, and would be read as data. Name another."
            )
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise SettingError(f"{out} exists and is not an empty folder. Remove it, or name another.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _claimed(target.with_name(f"{target.name}.unfinished")) as work:
            with open_executor(None) as executor:
                yield work / "out", Workspace(work), executor
            Access.of(files, target.parent).restrict_all(work / "out")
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
