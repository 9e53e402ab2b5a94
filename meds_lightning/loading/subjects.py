"""Recognising the subjects that trained a model, in a copy of its source that may have been edited.

Two hospitals often number their patients alike, so an id alone proves nothing. A *roster* therefore
keeps a hash of each id with three marks of the record. A mark is one byte: too little to give a
date away, but enough to tell, over many subjects, the same people from others with their ids.
Saved fits hold rosters, so a change here is a new version of their file.

Nothing here calls polars, which deadlocks in a forked rank.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from meds_lightning.arrays import Array, Ints, digest, noise

MARKS = ("first_time", "birth", "n_rows")
ROSTER = np.dtype([("subject", "<u8"), *((mark, "u1") for mark in MARKS)])
_MIN_DEVIATIONS = 4
_MIN_SAME_ORDER = 100
"""Two cohorts of this size are not split in the same order by chance."""


class Training(NamedTuple):
    """Who trained a fit, or a model in one run, told without naming anyone."""

    roster: str | None = None
    """The digest of their roster."""
    source: str | None = None
    """A digest of the source that they came from."""
    split: dict[str, Any] | None = None
    """The recipe that made them the training split of that source."""
    assignment: str | None = None
    """A digest of who was in which split."""

    @classmethod
    def of_origin(cls, origin: Mapping[str, Any]) -> "Training":
        """From what a saved fit says of where it was made."""
        return cls(None, origin.get("subjects"), origin.get("split"), origin.get("assignment"))


class Alias(NamedTuple):
    """Some subjects of a pooled source, as their own site knows them."""

    rows: Array
    """Their places among all subjects."""
    records: Array


@dataclass(frozen=True)
class Subjects:
    """Who is in a source. A subject has an entry in the arrays for each record of theirs."""

    ids: Ints
    records: Array
    """With the fields of a `ROSTER`."""
    trains: Array
    sources: tuple[str, str]
    """Digests of who is there and of the files. Either tells that a source is this one."""
    split: dict[str, Any]
    assignment: str
    split_anew: Callable[[dict[str, Any]], tuple[Ints, str] | None]
    """For another recipe, the ids that train and the `assignment`, if they can be worked out."""
    aliases: tuple[Alias, ...] = ()
    pid: int = field(default_factory=os.getpid)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, pid=os.getpid())

    @property
    def training(self) -> Training:
        """That of this source's training split, without a roster."""
        return Training(None, self.sources[0], self.split, self.assignment)

    def describe(self, ids: Ints) -> tuple[Training, Array]:
        """The training of a model on these subjects, and their roster."""
        is_chosen = np.isin(self.ids, ids)
        roster = in_order(self.records[is_chosen])
        if (is_chosen & ~self.trains).any():  # The split does not say who they are.
            return Training(digest(roster)), roster
        return self.training._replace(roster=digest(roster)), roster

    def describe_at_sites(self, ids: Ints) -> list[Array]:
        """Further rosters of these subjects, by which each one's own site recognises them."""
        is_chosen = np.isin(self.ids, ids)
        return [in_order(records[is_chosen[rows]]) for rows, records in self.aliases]

    def find(self, training: Training, rosters: Mapping[str, Array]) -> Ints | None:
        """The ids of those here who took part in a training, or None if that cannot be told."""
        if training.roster and training.roster in rosters:
            roster = rosters[training.roster]
            is_listed = recognise(self.records, roster)
            for rows, records in self.aliases:
                is_listed[rows] |= recognise(records, roster)
            return self.ids[is_listed]
        is_same_source = training.source in self.sources
        is_same_split = training.assignment == self.assignment
        if is_same_split and (is_same_source or len(self.ids) >= _MIN_SAME_ORDER):
            return self.ids[self.trains]
        if not is_same_source or not isinstance(training.split, dict):
            return None
        if training.assignment is None and training.split == self.split:
            return self.ids[self.trains]
        if os.getpid() != self.pid:  # Making a split takes polars.
            return None
        found = self.split_anew(training.split)
        if found is None or training.assignment not in (None, found[1]):
            return None
        return found[0]


def records_of(ids: Ints, marks: Mapping[str, Ints]) -> Array:
    """The hashes of these subjects' ids and of their `MARKS`."""
    hashes = {name: noise(values, name) for name, values in marks.items()}
    return as_records({"subject": noise(ids, "trainer"), **hashes})


def as_records(columns: Mapping[str, Any]) -> Array:
    """Columns as the fields of a `ROSTER`. A mark that is not given is 0."""
    records = np.zeros(len(columns["subject"]), ROSTER)
    for name, values in columns.items():
        records[name] = np.asarray(values).astype(ROSTER[name])
    return records


def in_order(records: Array) -> Array:
    """The records as a roster, which is sorted."""
    return records[np.argsort(records["subject"], kind="stable")]


def recognise(records: Array, roster: Array) -> Array:
    """For each record, whether it is on the roster."""
    if not len(roster):
        return np.zeros(len(records), bool)
    at = np.searchsorted(roster["subject"], records["subject"]).clip(max=len(roster) - 1)
    has_id = roster["subject"][at] == records["subject"]
    n_shared = int(has_id.sum())
    if not n_shared:
        return has_id

    all_agree = np.ones(n_shared, bool)
    for name in MARKS:
        ours, theirs = records[name][has_id], roster[name]
        agrees = ours == theirs[at[has_id]]
        # A mark that many share, such as a missing birth, agrees by chance.
        chance = np.bincount(theirs, minlength=256)[ours].mean() / len(theirs)
        deviation = np.sqrt(chance * (1 - chance) / n_shared)
        if agrees.mean() - chance > max((1 - chance) / 2, _MIN_DEVIATIONS * deviation):
            return has_id
        all_agree &= agrees
    return has_id & (all_agree.mean() > 0.5)
