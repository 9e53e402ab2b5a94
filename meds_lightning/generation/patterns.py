"""The tokens that `outcome` and `stop_codes` name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError, SettingWarning, warn_user

_FLAGS = r"(?:\(\?[a-zA-Z-]+\))*"
_PIECE = re.compile(
    r"\\."  # An escape.
    r"|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]])*\]"  # A class of characters.
    r"|\(\?[a-zA-Z-]+\)"  # Flags.
    rf"|(?P<opens>\((?:\?(?:P?<\w+>|[a-zA-Z-]*:))?{_FLAGS})"
    r"|.",
    re.DOTALL,
)


class _Branch(NamedTuple):
    """Where an alternative lies in a pattern, and where all of its group's do."""

    start: int
    stop: int
    group_start: int
    group_stop: int


def matching_tokens(name: str, pattern: str | None, vocabulary: pl.DataFrame) -> Array:
    """For each id, whether the pattern names it: by its source's code, or as a fused bin."""
    if pattern is None:
        return np.zeros(len(vocabulary), bool)
    found = _matches(pattern, vocabulary)
    hint = (
        "It is a regular expression over the source's codes, which `data.vocabulary.to_frame()` "
        "lists as source_code, and over fused bins, such as MAP//BIN_0. A code that training "
        "lacks, or that a transform dropped, cannot be generated."
    )
    if not found.any():
        raise SettingError(f"{name}={pattern!r} matches no token. {hint}")
    for alternative, narrowed in _alternatives(pattern):
        with suppress(pl.exceptions.ComputeError):  # It may make no sense on its own.
            if not _matches(narrowed, vocabulary).any():
                text = f"In {name}={pattern!r}, {alternative!r} matches no token. {hint}"
                warn_user(text, SettingWarning)
    return found


def _matches(pattern: str, vocabulary: pl.DataFrame) -> Array:
    source = vocabulary["source_code"]
    found = source.str.contains(pattern).fill_null(False)
    if "BIN_" in pattern.upper():  # Otherwise a bin's number could pass for a part of its code.
        found |= source.is_not_null() & vocabulary["code"].str.contains(pattern)
    return found.to_numpy()


def _alternatives(pattern: str) -> Iterator[tuple[str, str]]:
    """Each alternative that names something, and the pattern that can match only through it."""
    branches = _branches(pattern)
    for own in branches:
        text = pattern[own.start : own.stop]
        if not re.search(r"\w", re.sub(r"\\.", "", text)):  # Such as either side of (//|$).
            continue
        is_kept = np.ones(len(pattern), bool)
        for outer in branches:
            if outer.start <= own.start and own.stop <= outer.stop:
                is_kept[outer.group_start : outer.start] = False
                is_kept[outer.stop : outer.group_stop] = False
        yield text, "".join(np.array(list(pattern))[is_kept])


def _branches(pattern: str) -> list[_Branch]:
    """Those of every group that has several, the whole pattern included."""
    found: list[_Branch] = []
    open_groups: list[list[int]] = []  # For each, where its alternatives start.
    for piece in _PIECE.finditer(f"({pattern})"):
        start = piece.start() - 1
        stop = piece.end() - 1
        if piece["opens"]:
            open_groups.append([stop])
        elif open_groups and piece[0] == "|":
            open_groups[-1].append(stop)
        elif open_groups and piece[0] == ")":
            starts = open_groups.pop()
            stops = [*(each - 1 for each in starts[1:]), start]
            if len(starts) > 1:
                found += [
                    _Branch(*own, starts[0], start) for own in zip(starts, stops, strict=True)
                ]
    return found
