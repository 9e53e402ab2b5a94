"""Settings objects, such as splits and transforms, as built-in types and back.

The built-in form is the one that YAML uses: `{"class_path": ..., "init_args": {...}}`. Cache keys,
fits and checkpoints hold it, so each class of ours declares its own with `stored_as`.
"""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import date, timedelta
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import is_list


class Recipe:
    """Base for frozen dataclasses whose class, fields and version go into a cache key."""

    version: ClassVar[int] = 1
    """Raise this when the same fields start to give another result."""

    def files_by_folder(self) -> dict[Path, list[Path]]:
        """For the fields that are folders, the files that count. Other folders count by path."""
        return {}


R = TypeVar("R", bound=Recipe)

DECLARED: dict[str, type[Any]] = {}
"""Our own recipes, by the name that stored files know them by."""
_NAMES: dict[type, str] = {}
_ADDED_LATER: dict[type, set[str]] = {}


def stored_as(name: str, fields: str = "") -> Callable[[type[R]], type[R]]:
    """Declare the name and the fields that a dataclass was first released with. Never edit them.

    A field that is added later is stored only when it differs from its default. So neither moving
    the class nor extending it changes a key that users already have.
    """

    def declare(cls: type[R]) -> type[R]:
        DECLARED[name], _NAMES[cls] = cls, name
        _ADDED_LATER[cls] = set(vars(cls)["__dataclass_fields__"]) - set(fields.split())
        return cls

    return declare


def class_path(cls: type) -> str:
    """The declared name of a class of ours. A user's class goes by its import path."""
    module = cls.__module__.replace("__mp_main__", "__main__")
    return _NAMES.get(cls, f"{module}.{cls.__qualname__}")


def revive(base: type[R], name: str, value: object) -> R:
    """The argument `name` as an instance of `base`, from one or from its built-in form."""
    if isinstance(value, base):
        return value
    if isinstance(value, Mapping) and "class_path" in value:
        found = DECLARED.get(value["class_path"], object)
        if issubclass(found, base):
            return found(**value.get("init_args", {}))
        raise SettingError(
            f"{name} needs {value['class_path']}, and a class that a file names is never "
            f"imported. Pass the object itself in {name}."
        )
    raise SettingError(f"{name}={value!r} is not valid: use a {base.__name__} object.")


def plain(value: Any, paths: Callable[[Path], str] = str) -> Any:
    """`value` in types that JSON and `torch.load(weights_only=True)` accept."""
    match value:
        case Enum():
            return plain(value.value, paths)
        case np.generic() | np.ndarray():
            return plain(value.tolist(), paths)
        case None | bool() | int() | float():
            return value
        case str():
            return str(value)
        case os.PathLike():
            return paths(Path(value).expanduser())
        case date():
            return value.isoformat()
        case timedelta():
            return f"{value.total_seconds():f}s"
        case re.Pattern():
            return [value.pattern, value.flags]
        case Mapping():
            return {str(key): plain(item, paths) for key, item in value.items()}
        case Set():
            return sorted((plain(item, paths) for item in value), key=repr)
        case _ if is_list(value):
            return [plain(item, paths) for item in value]
    if not isinstance(value, Recipe) and not _is_dataclass(value):
        raise SettingError(
            f"A setting of type {type(value).__name__} cannot go into a cache key, so a change to "
            "it would go unnoticed. Use numbers, text, dates, paths, or collections of them."
        )
    return {"class_path": class_path(type(value)), "init_args": plain(_arguments(value), paths)}


def storable(value: Any) -> Any:
    """As `plain`, but a function, say, becomes a text that no constructor accepts in its place."""
    try:
        return plain(value)
    except SettingError:
        return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def identify(recipe: Recipe, sha256: Callable[[Path], str]) -> dict[str, Any]:
    """A recipe as a cache key sees it. A field that is the `Path` of a file counts by content."""
    folders = {
        path: files for r in recipes_in(recipe) for path, files in r.files_by_folder().items()
    }

    def content(path: Path) -> str:
        if path in folders:
            hashes = "".join(sorted(map(sha256, folders[path])))
            return f"sha256:{hashlib.sha256(hashes.encode()).hexdigest()}"
        return str(path) if path.is_dir() else f"sha256:{sha256(path.absolute())}"

    identity = {**plain(recipe, content), "version": plain(recipe.version)}
    inner = [plain(each.version) for each in recipes_in(_arguments(recipe))]
    return identity | ({"inner_versions": inner} if inner else {})


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _arguments(value: Any) -> dict[str, Any]:
    """A dataclass's stored fields. A class that is no dataclass itself adds all its attributes."""
    cls = type(value)
    fields = dataclasses.fields(value) if _is_dataclass(value) else ()
    arguments = {field.name: getattr(value, field.name) for field in fields}
    if "__dataclass_fields__" not in vars(cls):
        derived = (n for n in vars(value) if isinstance(getattr(cls, n, 0), cached_property))
        arguments |= {name: vars(value)[name] for name in sorted(vars(value).keys() - derived)}
    for ours in filter(_ADDED_LATER.__contains__, cls.__mro__):
        for field in dataclasses.fields(ours):
            is_new = field.name in _ADDED_LATER[ours] and field.name in arguments
            if is_new and plain(arguments[field.name]) == plain(field.default):
                del arguments[field.name]
    return arguments


def recipes_in(value: Any) -> Iterator[Recipe]:
    """The recipes in a setting, at any depth."""
    if isinstance(value, Recipe):
        yield value
        yield from recipes_in(_arguments(value))
    elif isinstance(value, Mapping) or is_list(value):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from recipes_in(item)
