"""`meds-lightning cache list` and `cache remove`."""

import json
import os
import sys
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from meds_lightning.cache.inventory import StoredEntry, stored_entries, sweep
from meds_lightning.cache.storage import default_cache_dir
from meds_lightning.errors import CacheError, MissingPathError, SettingError
from meds_lightning.settings import arguments

_LISTED_SINGLY = 8  # More entries with the same settings, such as one for each run, are summed up.
_FOLDER = "A cache_dir, or a dataset whose cache is in the default place."


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"meds-lightning {command}", description="Show or free a cache.")
    parser.add_argument("action", choices=("list", "remove"))
    parser.add_argument("folder", nargs="?", help=_FOLDER)
    parser.add_argument("names", nargs="*", help="Entries, or the starts of their names. Else all.")
    options = ("--cache_dir", "--data.cache_dir", "--data_dir", "--data.data_dir")
    parser.add_argument(*options[:2], metavar="FOLDER", help="The folder, as an option.")
    parser.add_argument(
        *options[2:], metavar="FOLDER", help="Likewise, unless there is a cache_dir."
    )
    given = parser.parse_intermixed_args(args)
    words = [given.cache_dir or given.data_dir, given.folder, *given.names]
    words = [word for word in words if word is not None]
    if not words:
        parser.error("name a folder")
    folder, *names = words
    root = _cache_of(arguments.path("folder", folder))
    chosen = _choose(root, names)
    if given.action == "list":
        _list(root, chosen)
    else:
        _remove(root, chosen)


def _cache_of(folder: Path) -> Path:
    if not folder.exists():
        raise MissingPathError(f"{folder} does not exist. Name a cache_dir, or a dataset's root.")
    default = default_cache_dir(folder)
    is_dataset = folder.is_file() or (default.is_dir() and not stored_entries(folder))
    return default if is_dataset else folder


def _choose(root: Path, names: list[str]) -> list[StoredEntry]:
    found = stored_entries(root)
    for name in names:
        if not (name and any(entry.path.name.startswith(name) for entry in found)):
            raise SettingError(
                f"No entry in {root} has a name that starts with {name!r}. "
                "`meds-lightning cache list` shows the names."
            )
    return [entry for entry in found if entry.path.name.startswith(tuple(names) or "")]


def _list(root: Path, chosen: list[StoredEntry]) -> None:
    alike = defaultdict(list)
    for entry in chosen:
        alike[entry.kind, entry.state, json.dumps(entry.settings)].append(entry)
    total = 0
    for group in alike.values():
        paragraphs = [group] if len(group) > _LISTED_SINGLY else [[each] for each in group]
        for shown in paragraphs:
            sizes, dates = zip(*(entry.measure() for entry in shown), strict=True)
            total += sum(sizes)
            first = shown[0]
            name = f"{first.kind}-* ({_count(shown)})" if shown[1:] else first.path.name
            print(f"{name}  {_size(sum(sizes))}  {max(dates):%Y-%m-%d %H:%M}  {first.state}")
            print(f"  source: {os.path.commonpath([entry.origin for entry in shown])}")
            print(*_settings(first.settings), sep="\n", end="\n\n")
    print(f"{_count(chosen)}, {_size(total)}, in {root}")


def _remove(root: Path, chosen: list[StoredEntry]) -> None:
    freed, failures = [], []
    for entry in chosen:
        size, _ = entry.measure()
        try:
            entry.remove()
            freed.append(size)
        except CacheError as error:
            failures.append(f"Error: {error}")
    sweep(root)
    print(f"Removed {_count(freed)}, {_size(sum(freed))}, from {root}")
    if failures:
        sys.exit("\n".join(failures))


def _settings(settings: dict[str, Any]) -> Iterator[str]:
    return (f"  {name}: {_readable(value)}" for name, value in settings.items())


def _readable(value: Any) -> str:
    """A setting as it would be typed in Python."""
    match value:
        case {"class_path": str(path), "init_args": dict(given)}:
            inside = ", ".join(f"{name}={_readable(each)}" for name, each in given.items())
            return f"{path.rpartition('.')[2]}({inside})"
        case dict():
            return f"{{{', '.join(f'{key!r}: {_readable(each)}' for key, each in value.items())}}}"
        case list():
            return f"[{', '.join(map(_readable, value))}]"
    return repr(value)


def _count(entries: list[Any]) -> str:
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}"


def _size(n_bytes: int) -> str:
    return tqdm.format_sizeof(n_bytes, "B")
