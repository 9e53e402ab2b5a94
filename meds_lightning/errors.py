"""Errors that a user can put right, and warnings. Each message names the cause and the remedy."""

import inspect
import sys
import warnings
from traceback import walk_stack

LIBRARIES = frozenset(
    {
        *("meds_lightning", "lightning", "pytorch_lightning", "lightning_utilities", "torch"),
        *("jsonargparse", "yaml", "fsspec", "polars", "pyarrow", "wrapt", *sys.stdlib_module_names),
    }
)
"""The packages whose code is not the user's."""

_CONTROLS = (0x00, 0x09), (0x0B, 0x20), (0x7F, 0xA0), (0x202A, 0x202F), (0x2066, 0x206A)
_SPELLED = {point: ascii(chr(point))[1:-1] for ends in _CONTROLS for point in range(*ends)}


def printable(text: str) -> str:
    """With the characters that would steer a terminal spelled out. Lines and tabs stay."""
    return text.translate(_SPELLED)


class Refusal(ValueError):
    """Base of our errors. The command line prints one as a message, without a traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SettingError(Refusal):
    """An argument is wrong, or contradicts another."""


class DataError(Refusal):
    """A file cannot be read without guessing."""


class MissingPathError(Refusal, FileNotFoundError):
    """A path that the user gave does not exist."""


class CacheError(Refusal, OSError):
    """The cache cannot be written, or cannot be trusted."""


class MismatchError(Refusal):
    """A checkpoint, or another rank, does not belong with these data and settings."""


class MissingExtraError(Refusal, ImportError):
    """A feature needs an optional dependency."""


class MEDSWarning(UserWarning):
    """Base of our warnings: something is legal, but probably a mistake."""

    def __str__(self) -> str:
        return printable(super().__str__())


class LeakageWarning(MEDSWarning):
    """A score may be too good, because training has seen evaluation subjects."""


class ShiftWarning(MEDSWarning):
    """The data is unlike the data that a fit or a model was made on."""


class DataWarning(MEDSWarning):
    """Part of the data was left out, repaired, or read in a way that may surprise."""


class SettingWarning(MEDSWarning):
    """A setting is missing, has no effect, or does less than it seems to."""


def warn_user(text: str, category: type[MEDSWarning]) -> None:
    """Warn from the user's line: the nearest caller outside this package and its libraries."""
    level = 1
    for frame, _ in walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in LIBRARIES or frame.f_back is None:
            break
        level += 1
    warnings.warn(category(text), stacklevel=level)
