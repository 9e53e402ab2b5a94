"""A digest of a user's own code, so that an edit to it builds the cache again.

It covers a class, its bases, and whatever its methods name: functions, classes and constants, in
their own module or in another of the user's. It is taken from the running code and not from files,
so it works in a notebook, and comments and unrelated edits change nothing.
"""

import dis
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial
from itertools import pairwise
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.settings.recipes import recipes_in

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SHOWN_BY_REPR = (
    *(type(None), str, bytes, Number, np.generic, np.dtype, range, slice),
    *(date, time, timedelta, PurePath, Enum, pl.DataType),
)
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_MUTATORS = ("add", "append", "clear", "extend", "insert", "pop", "setdefault", "update")


def identify_code(*settings: object) -> dict[str, str]:
    """The part of a cache key for the classes in these settings. It is empty if all are ours."""
    classes = {type(recipe): None for recipe in recipes_in(settings)}
    users = [cls for cls in classes if _package(cls) != "meds_lightning"]
    if not users:
        return {}
    walk = _Walk({_package(cls) for cls in users})
    return {"code": hashlib.sha256(repr(walk.describe(users)).encode()).hexdigest()[:16]}


class _Walk:
    """Describes objects in built-in types that are the same in every process."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._seen: dict[int, object] = {}
        """It holds the objects too, so that no id is used twice."""

    def describe(self, value: Any) -> object:
        if isinstance(value, _SHOWN_BY_REPR):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, Set):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, type | FunctionType) and not self._is_users(value):
            return f"{_package(value)}.{value.__qualname__}"
        if id(value) in self._seen:
            return "described above"
        self._seen[id(value)] = value
        return self._describe_parts(value)

    def _describe_parts(self, value: Any) -> object:
        match value:
            case type():
                return self._describe_class(value)
            case FunctionType():
                return self._describe_function(value)
            case CodeType():
                return value.co_code, value.co_names, self.describe(value.co_consts)
            case list():
                return self.describe(tuple(value))
            case Mapping():
                return self.describe(tuple(value.items()))
            case property():
                return self.describe(value.fget)
            case cached_property():
                return self.describe(value.func)
            case partial():
                return self.describe((value.func, value.args, value.keywords))
            case MethodType():
                return self.describe((value.__func__, value.__self__))
            case ModuleType():
                return value.__name__
            case re.Pattern():
                return value.pattern, int(value.flags)
            case np.ndarray():
                return self.describe(value.tolist())
            case pl.Series():
                return self.describe(value.to_list())
            case pl.DataFrame():
                return self.describe((value.columns, value.rows()))
            case pl.Expr():
                return _describe_expression(value)
        return self._describe_instance(value)

    def _describe_class(self, cls: type) -> object:
        functions = [getattr(each, "__func__", each) for each in vars(cls).values()]
        state = set[str]()
        for function in functions:
            if isinstance(function, FunctionType):
                state.update(_changed_names(function.__code__))
        members = {
            name: member
            for name, member in vars(cls).items()
            if name not in state and not _is_pythons_own(name)
        }
        return self.describe((cls.__bases__, members))

    def _describe_function(self, function: FunctionType) -> object:
        code = function.__code__
        scope = function.__globals__ | _closure(function)
        names = sorted(set(_used_names(code)) - set(_changed_names(code)))
        used = {}
        for name in names:
            if name in scope and not name.startswith("__"):
                used[name] = self._with_members(scope[name], names)
        return self.describe((code, function.__defaults__, function.__kwdefaults__, used))

    def _with_members(self, value: object, names: list[str]) -> object:
        """A user's module stands for those of its members that the code names."""
        if not isinstance(value, ModuleType) or not self._is_users(value):
            return value
        members = {name: vars(value)[name] for name in names if name in vars(value)}
        for name, member in members.items():
            is_submodule = getattr(member, "__name__", None) == f"{value.__name__}.{name}"
            if is_submodule:
                members[name] = self._with_members(member, names)
        return members

    def _describe_instance(self, value: object) -> object:
        """An object of a library counts by its class, and by any function that it wraps."""
        own = getattr(value, "__dict__", {}) if self._is_users(type(value)) else None
        return self.describe((type(value), own, getattr(value, "__wrapped__", None)))

    def _is_users(self, value: Any) -> bool:
        package = _package(value)
        if package in self._packages:
            return True
        file = getattr(sys.modules.get(package), "__file__", None)
        return package != "meds_lightning" and bool(file and not file.startswith(_LIBRARY_FOLDERS))


def _package(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(module).partition(".")[0].replace("__mp_main__", "__main__")


def _is_pythons_own(name: str) -> bool:
    is_special = name.startswith(("__", "_abc_"))
    return is_special and name not in ("__post_init__", "__call__", "__getitem__")


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _used_names(code: CodeType) -> Iterator[str]:
    for each in _with_inner(code):
        yield from (*each.co_names, *each.co_freevars)


def _changed_names(code: CodeType) -> Iterator[str]:
    """What the code itself assigns to or adds to, such as a counter or a memo. It is no setting."""
    for each in _with_inner(code):
        steps = list(dis.get_instructions(each))
        indexed = {_start(step) for step in steps if step.opname == "STORE_SUBSCR"}
        for step, following in pairwise(steps):
            is_mutated = following.argval in _MUTATORS or _start(step) in indexed
            if isinstance(step.argval, str) and (step.opname in _ASSIGNMENTS or is_mutated):
                yield step.argval


def _start(step: dis.Instruction) -> object:
    """Where its expression starts in the source: `memo[key] = 1` starts where `memo` does."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _describe_expression(expression: pl.Expr) -> object:
    try:
        return expression.meta.serialize()
    except pl.exceptions.PolarsError:  # It holds a Python function.
        return str(expression)
