"""The kinds of task, and what is known of a task before any of its labels is looked at."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import polars as pl

from meds_lightning.errors import MismatchError

Kind = Literal["boolean", "integer", "float", "categorical", "multilabel", "survival"]

MEDS_COLUMNS: dict[Kind, str] = {
    "boolean": "boolean_value",
    "integer": "integer_value",
    "float": "float_value",
    "categorical": "categorical_value",
}
_KINDS: dict[type[pl.DataType], Kind] = {
    pl.Boolean: "boolean",
    pl.Int64: "integer",
    pl.Float32: "float",
    pl.String: "categorical",
    pl.List: "multilabel",
    pl.Struct: "survival",
}


class TaskInfo(TypedDict):
    """A plain dict, so that a model can keep it among its hyperparameters."""

    kind: Kind
    classes: list[str] | None
    """For a categorical or multilabel task, the class behind each index."""


def kind_of(labels: pl.Series) -> Kind:
    """Of a column that has been read, and so has one of our types."""
    return _KINDS[type(labels.dtype)]


def flattened(lists: pl.Series) -> pl.Series:
    """The classes of multilabel labels, end to end. Unlike `explode`, it adds no null."""
    return pl.Series(lists.to_arrow().flatten())


def info_of(training: pl.Series) -> TaskInfo:
    """From the labels of training alone."""
    kind = kind_of(training)
    if kind not in ("categorical", "multilabel"):
        return {"kind": kind, "classes": None}
    names = training if kind == "categorical" else flattened(training)
    return {"kind": kind, "classes": distinct_classes(names.drop_nulls().unique())}


def distinct_classes(names: Iterable[str]) -> list[str]:
    """In order, with one spelling of those that look the same: the plain one, if it is there."""
    spellings: dict[str, str] = {}
    for name in sorted(names):
        plain = _plain(name)
        if name == plain or plain not in spellings:
            spellings[plain] = name
    return sorted(spellings.values())


def spelled_as(classes: Sequence[str], labels: pl.Series) -> pl.Series:
    """Categorical or multilabel labels. A name that only looks like a class becomes that class."""
    is_multilabel = kind_of(labels) == "multilabel"
    names = flattened(labels) if is_multilabel else labels
    others = set(names.drop_nulls().unique()) - set(classes)
    by_look = {_plain(name): name for name in classes}
    changes = {name: by_look[_plain(name)] for name in others if _plain(name) in by_look}
    if not changes:
        return labels
    if is_multilabel:
        return labels.list.eval(pl.element().replace(changes)).list.unique().list.sort()
    return labels.replace(changes)


def _plain(name: str) -> str:
    """With each accent as part of its letter, and ordinary spaces for no-break ones."""
    return re.sub("[\xa0\u202f]", " ", unicodedata.normalize("NFC", name))


def lone_classes(info: Mapping[str, TaskInfo]) -> list[str] | None:
    """The classes of a categorical task that has no other beside it."""
    if [each["kind"] for each in info.values()] != ["categorical"]:
        return None
    [only] = info.values()
    return list(only["classes"] or ()) or None


def count_lone_classes(info: Mapping[str, TaskInfo]) -> int | None:
    """How many classes a task has that has no other beside it: 2 if it is boolean."""
    if [each["kind"] for each in info.values()] == ["boolean"]:
        return 2
    return len(lone_classes(info) or ()) or None


def saved_classes(state: Mapping[str, Any], info: Mapping[str, TaskInfo]) -> dict[str, list[str]]:
    """The classes that a checkpoint's state has for any of these tasks."""
    saved = state.get("task_info", {})
    found = {n: saved[n]["classes"] for n in info if n in saved and _is_alike(saved[n], info[n])}
    if [each["kind"] for each in info.values()] == ["categorical"]:  # Under whichever name.
        found = dict.fromkeys(info, state.get("classes")) | found
    return {name: classes for name, classes in found.items() if classes}


def with_classes(
    info: Mapping[str, TaskInfo], classes: Mapping[str, list[str]]
) -> dict[str, TaskInfo]:
    return {
        name: {"kind": each["kind"], "classes": classes.get(name, each["classes"])}
        for name, each in info.items()
    }


def check_kinds(state: Mapping[str, Any], info: Mapping[str, TaskInfo]) -> None:
    """Refuse a checkpoint whose model learned another kind of task under one of these names."""
    for name, saved in state.get("task_info", {}).items():
        if name in info and not _is_alike(saved, info[name]):
            raise MismatchError(
                f"The task {name!r} is {saved['kind']} in the checkpoint, and "
                f"{info[name]['kind']} here. Write its labels in the same type, or rename the task."
            )


def _is_alike(first: TaskInfo, second: TaskInfo) -> bool:
    kinds = {first["kind"], second["kind"]}
    return len(kinds) == 1 or kinds == {"integer", "float"}
