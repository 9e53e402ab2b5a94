"""The outcomes that a clue may give away, and the rule that says when it does.

An outcome is a class, or a range of a numeric label. Everything is counted in subjects: one with
many samples is still one witness, and its samples share that weight.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.events.reader import SampleReader
from meds_lightning.fit.evidence import beyond_chance, entropy, evidence
from meds_lightning.inspection.summary.disclosure import Disclosure
from meds_lightning.inspection.summary.inputs import SummaryInputs
from meds_lightning.inspection.summary.labels import RARE, classes_of, has_classes, named_classes
from meds_lightning.labels.targets import SurvivalTarget, TaskTarget
from meds_lightning.source import index_in

_MAX_CLASSES = 32


class Side(NamedTuple):
    """The subjects with samples on one side of a clue, and how many of them have an outcome."""

    subjects: Array
    hits: Array

    def at(self, index: int) -> "Side":
        return Side(self.subjects[index], self.hits[index])


@dataclass(frozen=True)
class Outcomes:
    """Samples come in a few groups, and an outcome is some of those."""

    names: list[str]
    members: Array
    """bool [outcomes, groups]"""
    group: Array
    """[samples]"""
    owner: Array
    """[samples]"""

    def among(self, chosen: Array | slice = slice(None)) -> Side:
        """Of these samples: the subjects, and for each outcome its hits."""
        owner = self.owner[chosen]
        n_samples = np.bincount(owner)
        by_group = np.bincount(self.group[chosen], 1 / n_samples[owner], self.members.shape[1])
        return Side(np.full(len(self.names), np.count_nonzero(n_samples)), self.members @ by_group)

    def are_real(self, strength: Array, n_clues: int) -> Array:
        """Whether chance would give no evidence this strong, among so many clues."""
        return beyond_chance(strength, n_clues * max(len(self.names) // 2, 1))


_Groups = tuple[list[str], Array, Array]
"""The `names`, `members` and `group` of some outcomes."""


def outcomes_to_scan(inputs: SummaryInputs) -> Iterator[tuple[str, SampleReader, Outcomes]]:
    """For each target: its name, the main split's samples that have a label, and their outcomes."""
    for split, target, owner in inputs.targets(inputs.main):
        if has_classes(target):
            labelled = np.flatnonzero(target.given.is_not_null().to_numpy())
            names, members, group = _by_class(inputs, target, owner)
        else:
            labelled = np.flatnonzero(target.mask)
            names, members, group = _by_value(target) if len(labelled) else ([], owner, owner)
        if names:
            reader = inputs.served[split].reader
            own = replace(reader, samples=reader.samples.take(labelled))
            yield target.name, own, Outcomes(names, members, group[labelled], owner[labelled])


def _by_class(inputs: SummaryInputs, target: TaskTarget, owner: Array) -> _Groups:
    """A group is a combination of the commonest classes."""
    classes = classes_of(target, owner)
    named = set(named_classes(inputs, target))
    counts = classes["name"].value_counts().sort("count", "name", descending=True)
    top = counts["name"].head(_MAX_CLASSES)
    number = index_in(classes["name"], top)
    bits = np.zeros(len(owner), np.int64)
    np.add.at(bits, classes["sample"].to_numpy()[number >= 0], np.int64(1) << number[number >= 0])
    combinations, group = np.unique(bits, return_inverse=True)
    members = combinations >> np.arange(len(top))[:, None] & 1 == 1
    return [name if name in named else RARE for name in top], members, group


def _by_value(target: TaskTarget) -> _Groups:
    value = target.values
    low, median, high = np.quantile(value[target.mask], [0.25, 0.5, 0.75])
    if isinstance(target, SurvivalTarget):
        group = target.event * (1 + (value <= median))
        outcomes = {"an event": [0, 1, 1], "censored": [1, 0, 0], "an early event": [0, 0, 1]}
    else:
        group = (value >= low).astype(np.uint8) + (value > median) + (value > high)
        outcomes = {
            "above its median": [0, 0, 1, 1],
            "at most its median": [1, 1, 0, 0],
            "in its top quarter": [0, 0, 0, 1],
            "in its bottom quarter": [1, 0, 0, 0],
        }
    return list(outcomes), np.array([*outcomes.values()], bool), group


def giveaway(inside: Side, outside: Side, overall: Array) -> Array:
    """The evidence where a clue gives away an outcome with that overall share, and elsewhere 0."""
    found = evidence(*inside, *outside)
    share = inside.hits / np.maximum(inside.subjects, 1)
    # A common outcome has small, nearly pure groups in honest data too: those at no risk. So the
    # commoner it is, the fewer exceptions a clue may have, and the more cases it must cover.
    coverage = inside.hits / np.maximum(inside.hits + outside.hits, 1)
    is_near_certain = (1 - share <= (1 - overall) ** 3 / 6) & (coverage >= overall**2 / 4)
    doubt = entropy(inside.subjects + outside.subjects, inside.hits + outside.hits)
    explains_most = (found >= doubt / 2) & (share > overall)
    return np.where(is_near_certain | explains_most, found, 0)


def figures(disclosure: Disclosure, inside: Side, outside: Side) -> tuple[int | None, float | None]:
    """For one clue and outcome: how many subjects have the clue, and the outcome's share there."""
    sizes, hits = np.array([inside, outside]).T
    if disclosure.is_few(sizes).any():
        return None, None
    is_told = disclosure.is_few(np.append(hits, sizes - hits).round(6)).any()
    return int(sizes[0]), None if is_told else float(hits[0] / sizes[0])
