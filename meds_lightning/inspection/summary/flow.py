"""The study's flow: from the source's subjects and label rows to the samples that are served."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.inspection.summary.inputs import SummaryInputs, table
from meds_lightning.settings.split_names import ALL

_SOURCE, _ASSIGNED, _SERVED = "in the source", "in the split", "served"
NO_DATA = "labels for subjects without data"
NO_SPLIT = "subjects in no split"
NOT_IN_FRACTION = "subjects outside train_fraction"
PAST_PERIOD = "labels past their split's period"
NO_LABEL = "subjects without a usable label"
TOO_SHORT = "samples shorter than min_seq_len"
_STEPS, _DRAWS = "further windows of step_through", "further draws"


class _FlowRow(NamedTuple):
    """A loss is negative. A count that must stay hidden is None."""

    split: str
    step: str
    subjects: int | None
    samples: int | None


def study_flow(inputs: SummaryInputs) -> pl.DataFrame:
    """Without labels, each subject of the source is one sample."""
    subjects, task = inputs.prepared.events.subjects, inputs.prepared.task
    usable = np.ones(len(subjects), np.int64)
    cut = np.zeros(len(subjects), np.int64)
    if task:
        usable = np.bincount(task.subject, minlength=len(cut))
        cut = np.bincount(task.cut_subject, minlength=len(cut))
    n_orphans = task.n_without_data if task else 0
    unassigned = subjects["split"].is_null().to_numpy() & (ALL not in inputs.datasets)
    losses = [
        _FlowRow(ALL, NO_DATA, 0, _negative(inputs.disclosure.count(n_orphans))),
        _loss(inputs, ALL, NO_SPLIT, unassigned, (usable + cut) * unassigned),
    ]
    splits = [step for split in inputs.datasets for step in _of_split(inputs, split, usable, cut)]
    sizes = len(subjects), int((usable + cut).sum()) + n_orphans
    steps = [_total(ALL, _SOURCE, *sizes, [*losses, *splits]), *losses, *splits]
    shown = (s for s in steps if s.step in (_SOURCE, _SERVED) or (s.subjects, s.samples) != (0, 0))
    return table(shown, split=str, step=str, subjects=int, samples=int)


def _of_split(inputs: SummaryInputs, split: str, usable: Array, cut: Array) -> Iterator[_FlowRow]:
    """`usable` and `cut` count each subject's labels."""
    subjects = inputs.prepared.events.subjects
    reader = inputs.front_end.dataset(split).reader.unshared()
    is_member = (subjects["split"].eq_missing(split) | (split == ALL)).to_numpy()
    row = np.searchsorted(subjects["subject_id"].to_numpy(), reader.records.subject_id)
    is_kept = np.bincount(row, minlength=len(subjects)) > 0
    windows = np.bincount(row[reader.samples.record], minlength=len(subjects))
    served = np.bincount(row[reader.samples.distinct().record], minlength=len(subjects))
    nobody = np.zeros_like(is_kept)
    is_skipped = is_member & ~is_kept
    is_labelled = is_kept & (usable > 0)
    further = _samples(inputs, windows - served)
    # Beside the number of labels, their draws would tell how small a hidden class is.
    n_served = None if further is None and inputs.prepared.task else _samples(inputs, windows)
    steps = [
        _loss(inputs, split, NOT_IN_FRACTION, is_skipped, (usable + cut) * is_skipped),
        _loss(inputs, split, PAST_PERIOD, nobody, cut * is_kept),
        _loss(inputs, split, NO_LABEL, is_kept & ~is_labelled, nobody),
        _loss(inputs, split, TOO_SHORT, is_labelled & (served == 0), (usable - served) * is_kept),
        _FlowRow(split, _DRAWS if inputs.front_end.draws else _STEPS, 0, further),
        _FlowRow(split, _SERVED, _subjects(inputs, served), n_served),
    ]
    yield _total(
        split, _ASSIGNED, int(is_member.sum()), int((usable + cut)[is_member].sum()), steps
    )
    yield from steps


def _total(split: str, step: str, subjects: int, samples: int, parts: list[_FlowRow]) -> _FlowRow:
    """A total would give a hidden part away, by subtraction."""
    if any(None in part for part in parts):
        return _FlowRow(split, step, None, None)
    return _FlowRow(split, step, subjects, samples)


def _loss(inputs: SummaryInputs, split: str, step: str, leaves: Array, lost: Array) -> _FlowRow:
    """For each subject: whether it `leaves`, and how many samples it has `lost`."""
    n_subjects = _negative(_subjects(inputs, leaves))
    n_samples = _negative(_samples(inputs, lost))
    return _FlowRow(split, step, n_subjects, n_samples)


def _subjects(inputs: SummaryInputs, by_subject: Array) -> int | None:
    return inputs.disclosure.count(int(np.count_nonzero(by_subject)))


def _samples(inputs: SummaryInputs, by_subject: Array) -> int | None:
    return None if _subjects(inputs, by_subject) is None else int(by_subject.sum())


def _negative(count: int | None) -> int | None:
    return count and -count
