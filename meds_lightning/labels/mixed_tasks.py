"""Noticing the label files of several tasks, which would otherwise be read as those of one.

A task's folders are told apart by splits, periods and parts, and its files by numbers too. Any that
differ in another way, and label the same subject, are likely those of two tasks.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.findings import (
    ALL,
    Finding,
)
from meds_lightning.settings.split_names import is_standard
from meds_lightning.source.files import format_of

_PIECE = re.compile(
    r"""(?<![a-z\d]) (
        (part|shard|chunk|batch) [-_.=]? \d [^/]*
        | (year=|date=)? (19|2[0-2])\d\d ([-_/]?q?\d\d?){0,2} (?![a-z\d])
        | (quarter|month|day)=\d+
    )""",
    re.VERBOSE,
)
"""A part or a period. Any other number, as in `los_3`, may be all that tells two tasks apart."""
_GENERIC = re.compile(r"(labels?|data|file)?([-_.=]?\d+([-_.]of)?)*")


class _Names(NamedTuple):
    """What a path says of its task, each in more detail than the last."""

    words: str
    """Its folder, with the words of the file's name."""
    numbered: str
    """With its numbers too, if it has words."""

    @classmethod
    def of(cls, path: Path) -> "_Names":
        folder = _meaning(path.parent.as_posix())
        stem = _meaning(path.name.lower().removesuffix(format_of(path)))
        stem = "" if _GENERIC.fullmatch(stem) else stem
        words = _meaning(re.sub(r"(^|[-_.=])\d+(?=$|[-_.])", "", stem))
        return cls(f"{folder}/{words}", f"{folder}/{words and stem}")


class _Overlap(NamedTuple):
    files: str
    subject: int


def check_one_task(frames: Mapping[Path, pl.DataFrame], argument: str) -> list[Finding]:
    """Refuse what is all but certainly several tasks. What may be several is a finding."""
    names = {path: _Names.of(path) for path in frames}
    if len(set(names.values())) == 1:
        return []
    ids = pl.concat(frame["subject_id"].unique() for frame in frames.values())
    shared = ids.filter(ids.is_duplicated())
    if shared.is_empty():
        return []
    labels = pl.concat(
        frame.select(*frame.columns[:2], value=frame.columns[-1]).with_columns(
            file=pl.lit(str(path)), **{key: pl.lit(n) for key, n in names[path]._asdict().items()}
        )
        for path, frame in frames.items()
    ).filter(pl.col("subject_id").is_in(shared.implode()))
    value = pl.col("value").drop_nulls()  # The time, if there are no values.
    contested = labels.filter(value.n_unique().over("subject_id", "prediction_time") > 1)
    found = _overlap(labels, "words") or _overlap(contested, "numbered", "prediction_time")
    if found:
        raise DataError(
            f"{found.files} both label subject {found.subject}, so they look like two tasks. Point "
            f"{argument} at one task's folder or file. If they are one task, put them in one "
            "folder as 0.parquet, 1.parquet and so on."
        )
    found = _overlap(labels, "numbered", "prediction_time")
    if found is None:
        return []
    text = (
        f"{found.files} both label a subject, and are read as one task. If they are two, point "
        f"{argument} at one."
    )
    return [Finding("mixed_tasks", ALL, None, text)]


def _meaning(path: str) -> str:
    """The path without its splits, periods and parts."""
    parts = (part.strip("-_. ") for part in _PIECE.sub("", path.lower()).split("/"))
    return "/".join(part for part in parts if part and not is_standard(part.removeprefix("split=")))


def _overlap(labels: pl.DataFrame, group: str, *keys: str) -> _Overlap | None:
    """Two files, of different groups, that have labels for one subject and these keys."""
    keys = ("subject_id", *keys)
    once = labels.unique([*keys, group], keep="first", maintain_order=True)
    shared = once.filter(pl.len().over(keys) > 1).sort(keys, maintain_order=True)
    if shared.is_empty():
        return None
    return _Overlap(f"{shared['file'][0]} and {shared['file'][1]}", shared["subject_id"][0])
