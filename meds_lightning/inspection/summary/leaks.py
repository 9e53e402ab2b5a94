"""Codes that give the label away, in the windows that the model gets.

A clue is a code, its absence, or a value of it in some place relative to its training mean.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, offsets, run_starts
from meds_lightning.events.reader import SampleReader
from meds_lightning.inspection.summary.clues import Clues, tokens_to_scan
from meds_lightning.inspection.summary.codes import CodeCounts
from meds_lightning.inspection.summary.inputs import SummaryInputs
from meds_lightning.inspection.summary.outcomes import (
    Outcomes,
    Side,
    figures,
    giveaway,
    outcomes_to_scan,
)
from meds_lightning.inspection.summary.views import Sightings, View, views

_BY_VALUE: dict[str, Callable[[Array], Array]] = {
    "above its mean": lambda z: z > 0,
    "not above its mean": lambda z: z <= 0,
    "over 1 deviation from its mean": lambda z: abs(z) > 1,
    "over 2 deviations from its mean": lambda z: abs(z) > 2,
    "over 4 deviations from its mean": lambda z: abs(z) > 4,
    "within 1 deviation of its mean": lambda z: abs(z) <= 1,
}
_SIGNS = ("present", *_BY_VALUE, "absent")
"""The kinds of clue, the plainest first. The last is the first one's other side."""
_PASS_CELLS = 1 << 23
"""How many pairs of a clue and an outcome one pass over the rows counts. It bounds the memory."""


class _Leak(NamedTuple):
    code: int
    sign: int
    strength: float
    outcome: int
    inside: Side
    outside: Side


def find_leaks(inputs: SummaryInputs, counts: dict[str, CodeCounts]) -> pl.DataFrame:
    """A row for each code that gives the label away in the main split, the clearest first."""
    rows = []
    if inputs.main and (dataset := inputs.served[inputs.main]).has_task_labels:
        scanned = list(tokens_to_scan(inputs, dataset.reader, counts[inputs.main]))
        for (task, reader, outcomes), tokens in product(outcomes_to_scan(inputs), scanned):
            plainest: dict[int, _Leak] = {}
            leaks = _search(reader, outcomes, tokens)
            for leak in sorted(leaks, key=lambda leak: (leak.sign, -leak.strength)):
                plainest.setdefault(leak.code, leak)
            for leak in sorted(plainest.values(), key=lambda leak: -leak.strength):
                words = (
                    *tokens.names.row(leak.code),
                    _SIGNS[leak.sign],
                    outcomes.names[leak.outcome],
                )
                rows.append((task, *words, *figures(inputs.disclosure, leak.inside, leak.outside)))
    columns = {"when": str, "label": str, "subjects": int, "label_share": float}
    return inputs.by_task(rows, code=str, description=str, **columns)


def _search(reader: SampleReader, outcomes: Outcomes, tokens: Clues) -> list[_Leak]:
    """A block of codes at a time."""
    codes = tokens.ids
    size = _PASS_CELLS // (len(_SIGNS) * len(outcomes.names))
    found: list[_Leak] = []
    n_clues = 0
    for start in range(0, len(codes), size):
        tally = _ClueCounts(codes[start : start + size], outcomes, tokens.moments)
        for view in views(reader, tokens.column):
            tally.add(view)
        n_clues += tally.n_clues
        found += tally.leaks(n_clues)
    return [leak for leak in found if outcomes.are_real(np.array(leak.strength), n_clues)]


class _ClueCounts:
    """For the clues of some codes: the samples that show each, and those that do not."""

    def __init__(self, codes: Ints, outcomes: Outcomes, stats: pl.DataFrame) -> None:
        self._codes, self._outcomes = codes, outcomes
        self._mean, self._deviation = (column.to_numpy() for column in stats.iter_columns())
        self._place = np.full(len(stats), -1)
        self._place[codes] = np.arange(len(codes))
        everyone = outcomes.among()
        self._overall = everyone.hits / everyone.subjects
        # Row 0 counts subjects, and each further row an outcome's hits. Everyone starts outside.
        self._members = np.insert(outcomes.members, 0, True, axis=0)
        self._inside = np.zeros((len(self._members), (len(_SIGNS) - 1) * len(codes)))
        self._outside = self._inside + np.append(everyone.subjects[0], everyone.hits)[:, None]

    @property
    def n_clues(self) -> int:
        """Those that were a test of anything."""
        divides = (self._inside[0] > 1) & (self._outside[0] > 1)
        return int(divides.sum() + divides[: len(self._codes)].sum())

    def add(self, view: View) -> None:
        rows = np.flatnonzero(self._place[view.code] >= 0)
        code = view.code[rows]
        z = (view.value[rows] - self._mean[code]) / self._deviation[code]
        present = np.ones(len(rows), bool)
        for sign, shows in enumerate([present, *(test(z) for test in _BY_VALUE.values())]):
            clue = self._place[code[shows]] + sign * len(self._codes)
            if len(clue):
                self._count(view.samples, view.sightings(clue, rows[shows]))

    def leaks(self, n_clues: int) -> Iterator[_Leak]:
        """Those that would be beyond chance if there were no more than `n_clues`."""
        size = len(self._codes)
        for outcome, overall in enumerate(self._overall):
            shown = self._inside[[0, 1 + outcome]]
            unshown = self._outside[[0, 1 + outcome]]
            inside = Side(*np.hstack((shown, unshown[:, :size])))
            outside = Side(*np.hstack((unshown, shown[:, :size])))
            strength = giveaway(inside, outside, overall)
            for clue in np.flatnonzero(self._outcomes.are_real(strength, n_clues)).tolist():
                sign, at = divmod(clue, size)
                sides = inside.at(clue), outside.at(clue)
                yield _Leak(int(self._codes[at]), sign, strength[clue], outcome, *sides)

    def _count(self, samples: Ints, seen: Sightings) -> None:
        starts = np.flatnonzero(run_starts(seen.token))
        clues, owner = seen.token[starts], self._outcomes.owner[samples]
        # A view holds all the samples of its subjects, and those of one subject together.
        first = np.searchsorted(owner, seen.record, "left")
        stop = np.searchsorted(owner, seen.record, "right")
        own = stop - first
        shown = seen.count(np.ones(len(samples), bool))
        rest = np.maximum(own - shown, 1)
        group = self._outcomes.group[samples]
        for row, members in enumerate(self._members):
            has = members[group]
            totals = offsets(has)
            shown_hits = seen.count(has)
            own_hits = totals[stop] - totals[first]
            self._inside[row, clues] += np.add.reduceat(shown_hits / shown, starts)
            # A subject that shows the clue stays outside with its other samples.
            change = (own_hits - shown_hits) / rest - own_hits / own
            self._outside[row, clues] += np.add.reduceat(change, starts)
