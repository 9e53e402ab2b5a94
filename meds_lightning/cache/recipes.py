"""Settings objects, such as splits and transforms, as built-in types and back.

The built-in form is the one that YAML uses: `{"class_path": ..., "init_args": {...}}`.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import date, timedelta
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from meds_lightning.errors import SettingError

_PACKAGE = __name__.partition(".")[0]
_PUBLIC_MODULES = (f"{_PACKAGE}.trajectories", f"{_PACKAGE}.signals", _PACKAGE)


class Recipe:
    """Base for frozen dataclasses whose class, fields and version go into a cache key."""

    version: ClassVar[int] = 1
    """Raise this when the same fields start to give another result."""

    @classmethod
    def _revive(cls, name: str, value: object) -> Self:
        """`value` itself, or the object of ours that it describes. This imports nothing."""
        if isinstance(value, cls):
            return value
        if isinstance(value, Mapping) and "class_path" in value:
            if found := cls._ours().get(value["class_path"]):
                return found(**value.get("init_args", {}))
            raise SettingError(
                f"{name} needs {value['class_path']}, and a class that a file names is never "
                f"imported. Pass the object itself in {name}."
            )
        raise SettingError(f"{name}={value!r} is not valid: use a {cls.__name__} object.")

    @classmethod
    def _ours(cls) -> dict[str, type[Self]]:
        found = {class_path(cls): cls} if cls.__module__.startswith(f"{_PACKAGE}.") else {}
        for subclass in cls.__subclasses__():
            found |= subclass._ours()
        return found


def class_path(cls: type) -> str:
    """Our own classes go by their public name, so that stored files outlive a reorganisation."""
    module = cls.__module__
    if module.startswith(f"{_PACKAGE}."):
        module = next(filter(module.startswith, _PUBLIC_MODULES))
    return f"{module.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def plain(value: Any, paths: Callable[[Path], str] = str) -> Any:
    """`value` in types that JSON and `torch.load(weights_only=True)` accept."""
    match value:
        case Enum():
            return plain(value.value, paths)
        case np.generic() | np.ndarray():
            return plain(value.tolist(), paths)
        case None | bool() | int() | float() | str():
            return value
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
        case list() | tuple() | range():
            return [plain(item, paths) for item in value]
    if not isinstance(value, Recipe) and not _is_dataclass(value):
        raise SettingError(
            f"A setting of type {type(value).__name__} cannot go into a cache key, so a change to "
            "it would go unnoticed. Use numbers, text, dates, paths, or collections of them."
        )
    return {"class_path": class_path(type(value)), "init_args": plain(_arguments(value), paths)}


def identify(recipe: Recipe, sha256: Callable[[Path], str]) -> dict[str, Any]:
    """A recipe as a cache key sees it. A field that is the `Path` of a file counts by content."""

    def content(path: Path) -> str:
        return str(path) if path.is_dir() else f"sha256:{sha256(path.absolute())}"

    identity = {**plain(recipe, content), "version": plain(recipe.version)}
    inner = [plain(each.version) for each in _recipes_in(_arguments(recipe))]
    return identity | ({"inner_versions": inner} if inner else {})


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _arguments(value: Any) -> dict[str, Any]:
    """A dataclass's fields, and all the attributes of a class that is not one itself."""
    fields = dataclasses.fields(value) if _is_dataclass(value) else ()
    arguments = {field.name: getattr(value, field.name) for field in fields}
    if "__dataclass_fields__" in vars(type(value)):
        return arguments
    derived = (n for n in vars(value) if isinstance(getattr(type(value), n, 0), cached_property))
    return arguments | {name: vars(value)[name] for name in sorted(vars(value).keys() - derived)}


def _recipes_in(value: Any) -> Iterator[Recipe]:
    if isinstance(value, Recipe):
        yield value
        yield from _recipes_in(_arguments(value))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _recipes_in(item)
