"""Labels as a batch holds them: values with a mask. Filling a batch never calls polars."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, offsets, ranges
from meds_lightning.findings import (
    COUNT,
    Finding,
)
from meds_lightning.labels.kinds import MEDS_COLUMNS, TaskInfo, flattened, spelled_as
from meds_lightning.source import index_in

IGNORE_INDEX = -100
"""In `categorical_value`, for a label that is masked. Torch's losses skip it by default."""


class TaskTarget:
    """One boolean or number to predict for each sample."""

    values: Array
    """0 where the label is masked."""
    mask: Array
    """False where a loss must skip the label."""

    def __init__(self, given: pl.Series, info: TaskInfo) -> None:
        self.kind = info["kind"]
        self.classes = info["classes"] or []
        self.given = spelled_as(self.classes, given) if self.classes else given
        self.name = given.name
        self.mask = given.is_not_null().to_numpy()
        self._encode()

    @staticmethod
    def of(given: pl.Series, info: TaskInfo) -> "TaskTarget":
        types = {"categorical": _ClassTarget, "multilabel": _SetTarget, "survival": SurvivalTarget}
        return types.get(info["kind"], TaskTarget)(given, info)

    def arrays(self, index: Array) -> dict[str, Array]:
        """For a batch of these samples, by the suffix of each tensor's name."""
        return {"": self.values[index], "_mask": self.mask[index]}

    def meds_values(self, index: Array | slice) -> Array:
        """For the MEDS column of its kind."""
        return self.values[index]

    def columns(self, index: Array) -> list[pl.Series]:
        """What `labels_df` shows of these samples."""
        return [self.given[index]]

    def contents(self) -> list[Array]:
        """All that tells these labels from others."""
        return [self.values, self.mask]

    def repairs(self) -> dict[str, Array]:
        """The samples whose label is not served as a file gave it, by reason."""
        return {"masked, as they are missing": self.given.is_null().to_numpy()}

    def _encode(self) -> None:
        given = self.given
        self.values = (given.fill_null(strategy="zero") if given.has_nulls() else given).to_numpy()

    def _number(self, names: pl.Series) -> Array:
        """Each name's index among the classes, or -1."""
        return index_in(names, pl.Series(self.classes, dtype=pl.String)).astype(np.int32)


class _ClassTarget(TaskTarget):
    """One class for each sample, as its index."""

    def arrays(self, index: Array) -> dict[str, Array]:
        return {"": self.values[index].astype(np.int64), "_mask": self.mask[index]}

    def meds_values(self, index: Array | slice) -> Array:
        return np.where(self.mask[index], self.values[index].astype(np.int64), IGNORE_INDEX)

    def repairs(self) -> dict[str, Array]:
        """As one count, since that of a new class alone could give a small class away."""
        return {"masked, as they are missing or training lacks their class": ~self.mask}

    def _encode(self) -> None:
        index = self._number(self.given)
        self.values = np.maximum(index, 0)
        self.mask = index >= 0


class _SetTarget(TaskTarget):
    """Any number of classes for each sample. `values` has their indices end to end, or -1."""

    def arrays(self, index: Array) -> dict[str, Array]:
        start = self._bounds[index]
        sizes = self._bounds[index + 1] - start
        row = np.repeat(np.arange(len(index)), sizes)
        found = self.values[ranges(start, sizes)]
        applies = np.zeros((len(index), len(self.classes)), bool)
        applies[row[found >= 0], found[found >= 0]] = True
        return {"": applies, "_mask": self.mask[index]}

    def contents(self) -> list[Array]:
        return [*super().contents(), self._bounds]

    def repairs(self) -> dict[str, Array]:
        has_new = np.diff(offsets(self.values < 0)[self._bounds]) > 0
        return super().repairs() | {"served without a class that training lacks": has_new}

    def _encode(self) -> None:
        self._bounds = offsets(self.given.list.len().fill_null(0).to_numpy())
        self.values = self._number(flattened(self.given))


class SurvivalTarget(TaskTarget):
    """`values` are days, and `event` says whether the event ended them."""

    event: Array

    def arrays(self, index: Array) -> dict[str, Array]:
        return super().arrays(index) | {"_event": self.event[index]}

    def columns(self, index: Array) -> list[pl.Series]:
        is_masked = pl.Series(~self.mask[index])
        name = self.name
        parts = {name: self.values[index], f"{name}_event": self.event[index]}
        return [pl.Series(name, part).set(is_masked, None) for name, part in parts.items()]

    def contents(self) -> list[Array]:
        return [*super().contents(), self.event]

    def repairs(self) -> dict[str, Array]:
        is_early = self.given.is_not_null().to_numpy() & ~self.mask
        return super().repairs() | {
            "masked, as their time is not after the prediction time": is_early,
            "censored at their split's cut": self._field("is_cut") & self.mask,
        }

    def _encode(self) -> None:
        days = self._field("days")
        self.mask = self.mask & (days > 0)
        self.values = np.where(self.mask, days, np.float32(0))
        self.event = self._field("event") & self.mask

    def _field(self, name: str) -> Array:
        return self.given.struct.field(name).fill_null(strategy="zero").to_numpy()


class Targets(Mapping[str, TaskTarget]):
    """All that a dataset's samples have to predict.

    A target of `tasks` has the name that the user gave it. The target of `task_labels_dir` has the
    name of its MEDS column, such as `boolean_value`.
    """

    def __init__(self, given: pl.DataFrame, info: Mapping[str, TaskInfo]) -> None:
        self._info = info
        self._all = {column.name: TaskTarget.of(column, info[column.name]) for column in given}
        self.named = {n: t for n, t in self._all.items() if n not in MEDS_COLUMNS.values()}
        kinds = [target.kind for target in self._all.values()]
        is_lone = len(kinds) == 1 and kinds[0] in MEDS_COLUMNS
        self.lone = next(iter(self._all.values())) if is_lone else None
        """The only target, if MEDS has a column for its kind."""

    def __getitem__(self, name: str) -> TaskTarget:
        return self._all[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def take(self, index: Array) -> "Targets":
        given = pl.DataFrame([target.given[index] for target in self._all.values()])
        return Targets(given, self._info)

    def arrays(self, index: Array) -> dict[str, Any]:
        """The fields of a batch of these samples."""
        found: dict[str, Any] = {}
        if self.lone:
            found[MEDS_COLUMNS[self.lone.kind]] = self.lone.meds_values(index)
        if self.named:
            found["task_tensors"] = {
                name + suffix: array
                for name, target in self.named.items()
                for suffix, array in target.arrays(index).items()
            }
        return found

    def columns(self, index: Array) -> list[pl.Series]:
        """A nullable column for each target, and the MEDS column of a lone one."""
        found = [column for target in self.named.values() for column in target.columns(index)]
        if self.lone:
            found.append(self.lone.given[index].alias(MEDS_COLUMNS[self.lone.kind]))
        return found

    def contents(self) -> list[Array]:
        """For the digest that checkpoints hold."""
        if self.lone and not self.named:
            return [self.lone.meds_values(slice(None))]
        return [array for target in self.named.values() for array in target.contents()]

    def findings(self, split: str) -> Iterator[Finding]:
        """The labels that are not served as a file gave them."""
        repaired = []
        for name, target in self.named.items():
            for reason, chosen in target.repairs().items():
                if chosen.any():
                    repaired.append(f"{np.count_nonzero(chosen):,} of {name!r} are {reason}")
        if repaired:
            text = (
                f"Among the labels of {split}, {'; '.join(repaired)}. A loss must leave out those "
                "where batch[name + '_mask'] is False."
            )
            yield Finding("masked_labels", split, None, text)
        elif self.lone and self.lone.classes:
            yield from _unindexed(self.lone, split)


def _unindexed(target: TaskTarget, split: str) -> Iterator[Finding]:
    """The labels of an unnamed task that get no class index."""
    masked = target.given.filter(~target.mask)
    unseen = masked.drop_nulls()
    fate = f"their index is {IGNORE_INDEX}."
    if masked.has_nulls():
        text = f"{COUNT} {split} label(s) are empty, or say NA or the like: {fate}"
        yield Finding("missing_labels", split, masked.null_count(), text)
    if len(unseen):
        named = unseen.unique().sort().head(5).to_list()
        text = f"{COUNT} {split} label(s) have a class that training lacks ({named}): {fate}"
        yield Finding("masked_labels", split, len(unseen), text)
