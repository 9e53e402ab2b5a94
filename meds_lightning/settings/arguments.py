"""Checks on what users pass in. Each returns the value in the form that the code uses."""

import importlib
import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard, TypeVar

import polars as pl

from meds_lightning.errors import MissingExtraError, SettingError

T = TypeVar("T")

SECOND = 1_000_000
DAY = 86_400 * SECOND
YEAR = 36_525 * DAY // 100
_UNITS = {
    "s": SECOND,
    "m": 60 * SECOND,
    "h": 3_600 * SECOND,
    "d": DAY,
    "w": 7 * DAY,
    "mo": YEAR // 12,
    "y": YEAR,
}
_VARIABLE = re.compile(r"\$[{(A-Za-z_]|%[A-Za-z_]\w*%")
_TERM = r"(\d+(?:\.\d+)?) ?(mo|[smhdwy]) ?"


def one_of(name: str, value: T, choices: Collection[T]) -> T:
    for choice in choices:
        if choice == value:
            return choice
    raise SettingError(f"{name}={value!r} is not valid: use {', '.join(map(repr, choices))}.")


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Any sequence but text counts, such as a tuple or one of Hydra's lists."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def flag(name: str, value: object) -> bool:
    return bool(one_of(name, value, (True, False)))


def whole(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name}={value!r} is not valid: use a whole number from {least} up.")
    return int(value)


def is_number(value: object) -> TypeGuard[float]:
    """Any real number counts, NumPy's too, but neither NaN nor True and False."""
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)


def is_finite(value: object) -> TypeGuard[float]:
    return is_number(value) and math.isfinite(value)


def number(name: str, value: object, above_zero: bool = False, most: float = math.inf) -> float:
    """A finite number from 0, or above 0, up to `most`."""
    if is_finite(value) and 0 <= value <= most and not (above_zero and value == 0):
        return float(value)
    if most == math.inf:
        span = "above 0" if above_zero else "from 0 up"
    else:
        span = f"above 0, up to {most:g}" if above_zero else f"from 0 to {most:g}"
    raise SettingError(f"{name}={value!r} is not valid: use a number {span}.")


def share(name: str, value: object, above_zero: bool = False) -> float:
    return number(name, value, above_zero, most=1)


def duration(name: str, value: object, may_be_zero: bool = False) -> int:
    """Microseconds in a positive span such as "4h" or "1d12h". A year is 365.25 days."""
    span = -1
    if isinstance(value, timedelta):
        span = value // timedelta(microseconds=1)
    elif isinstance(value, str) and re.fullmatch(f"(?:{_TERM})+", value):
        span = sum(round(float(n) * _UNITS[unit]) for n, unit in re.findall(_TERM, value))
    shortest = 0 if may_be_zero else 1
    if not shortest <= span <= 100_000 * YEAR:
        raise SettingError(
            f"{name}={value!r} is not valid: use a positive duration such as '4h' or '365d', "
            f"with the units {', '.join(_UNITS)}."
        )
    return span


def pattern(name: str, value: object) -> str:
    """A regular expression, in the dialect of polars."""
    if isinstance(value, str):
        with suppress(pl.exceptions.PolarsError):
            pl.Series([""]).str.contains(value)
            return value
    raise SettingError(f"{name}={value!r} is not valid: use a regular expression, such as '^LAB'.")


def path(name: str, value: object) -> Path:
    """An absolute path, so that it survives a change of directory. It need not exist yet."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise SettingError(f"{name}={value!r} is not valid: use a path.")
    given = Path(value).expanduser()
    problem = _not_a_path(given)
    if problem:
        raise SettingError(
            f"{name}={str(value)!r} {problem}. If you do mean a folder of that name, make it, and "
            "give its absolute path."
        )
    return given.absolute()


def _not_a_path(given: Path) -> str | None:
    """Text that was meant as something else. Taken as a path, it would misplace patients' data."""
    if given.parts and given.parts[0].lower() in ("none", "null"):
        return "is text, and would name a folder. For no value, leave it out, or write null in YAML"
    if given.parts and re.fullmatch(r"[A-Za-z][\w+.-]+::?", given.parts[0]):
        return "is a URL, and only mounted file systems are supported. Give a local path"
    for part in (given, *given.parents):
        if _VARIABLE.search(part.name) and not (given.is_absolute() and part.exists()):
            return "has a variable in it, which nothing expands. Write its value in its place"
    return None


def optional(check: Callable[..., T], name: str, value: object, *more: object) -> T | None:
    """None, or a value that passes one of the checks above."""
    return None if value is None else check(name, value, *more)


def optional_path(name: str, value: object) -> Path | None:
    return optional(path, name, value)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, which is not installed. "
            f"In a checkout of meds_lightning, run: pip install '.[{extra}]'"
        ) from error
