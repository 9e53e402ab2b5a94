"""What the front ends that serve tasks have in common: a checkpoint's classes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

from meds_lightning.labels.kinds import TaskInfo, check_kinds, saved_classes, with_classes
from meds_lightning.loading.front_end import D, FrontEnd, Prepared


class PreparedTasks(Prepared, Protocol):
    @property
    def info(self) -> Mapping[str, TaskInfo]:
        """Of each target, with this data's classes."""


P = TypeVar("P", bound=PreparedTasks)


class TaskFrontEnd(FrontEnd[P, D]):
    _checkpoint_classes: Mapping[str, list[str]] = MappingProxyType({})

    @property
    def info(self) -> dict[str, TaskInfo]:
        """Of each target. A checkpoint's classes come first: its model's outputs mean them."""
        return with_classes(self.prepared.info, self._checkpoint_classes)

    def refresh(self, for_training: bool) -> None:
        if for_training and self._checkpoint_classes:  # A new model learns this data's classes.
            self._checkpoint_classes = {}
            self._forget_datasets()
        super().refresh(for_training)

    def compare(self, facts: Mapping[str, Any]) -> None:
        check_kinds(facts, self.info)

    def follow(self, facts: Mapping[str, Any]) -> None:
        classes = saved_classes(facts, self.info)
        if with_classes(self.info, classes) != self.info:
            self._checkpoint_classes = classes
            self._forget_datasets()
