"""What to look into before training, in words."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from meds_lightning.events.shift import ORDER_REMEDY, REMEDY
from meds_lightning.fit.comparison import remedies_for
from meds_lightning.inspection.summary.disclosure import n_subjects
from meds_lightning.inspection.summary.inputs import SummaryInputs, table
from meds_lightning.inspection.summary.labels import has_classes
from meds_lightning.inspection.summary.lengths import Lengths
from meds_lightning.inspection.summary.midnight import find_dated_codes
from meds_lightning.labels.targets import IGNORE_INDEX, SurvivalTarget, TaskTarget
from meds_lightning.loading.guard import describe_leak
from meds_lightning.settings.split_names import ALL, TRAIN
from meds_lightning.source import NO_TIME, times_of

GRAVE = ("leak", "history_leak", "duplicates", "trainers", "fit_reused", "after_death", "midnight")
"""The kinds that can make a result look better than it is."""

_IN_TABLES = ("left_out", "masked_labels", "fit_shift")
"""Findings that have a table, which hides each of their counts by itself."""
_MAX_LEAKS = 3
_MANY_UNKNOWN = 0.05
_FEW_TOKENS = 0.5

_Finding = tuple[str, str]
"""Its kind and its message."""


def findings(
    inputs: SummaryInputs, frames: dict[str, pl.DataFrame], lengths: dict[str, Lengths]
) -> pl.DataFrame:
    """The gravest first."""
    leaks = *_leaks(inputs, frames["leaks"]), *_history_leaks(inputs, frames["history_leaks"])
    rows = [(kind, inputs.main, text) for kind, text in leaks]
    for split, other, count in frames["duplicates"].rows():
        text = (
            f"{split} has {_some(count, 'subject')} whose record is also in {other}, under another "
            "id. Find out how the ids were made, and keep one copy of each record."
        )
        rows.append(("duplicates", split, text))
    rows += [("trainers", *found) for found in _trainers(inputs)]
    rows += [(kind, ALL, text) for kind, text in _fit_shift(inputs, frames["fit_shift"])]
    rows += [("midnight", ALL, text) for text in find_dated_codes(inputs)]
    rows += _of_front_end(inputs)
    few = frames["epoch"].filter(pl.col("shown_share") < _FEW_TOKENS)
    if len(few):
        text = (
            f"An epoch shows {few['shown_share'].item():.1%} of the training tokens, since records "
            "are longer than their windows. To train on all of them, use draws=ByLength(), with "
            "random windows."
        )
        rows.append(("few_tokens", TRAIN, text))
    for split in inputs.datasets:
        found = [("no_samples", f"{split} has no samples. Check what is left out, and why.")]
        if split in inputs.served:
            found = [
                *_labels(inputs, split, frames["labels"]),
                *_inputs(inputs, split, frames, lengths[split]),
            ]
        rows += [(kind, split, text) for kind, text in found]
    rows.sort(key=lambda row: row[0] not in GRAVE)
    return table(rows, kind=str, split=str, message=str)


def _leaks(inputs: SummaryInputs, leaks: pl.DataFrame) -> Iterator[_Finding]:
    rare = f"A code that fewer than {inputs.disclosure.min_count} subjects have"
    for leak in leaks.head(_MAX_LEAKS).rows(named=True):
        often = _often(inputs, leak["label_share"])
        text = (
            f"{leak['code'] or rare} gives {_label(leak)} away: where it is {leak['when']} in the "
            f"window, the label is {leak['label']} {often}. If it is not "
            "known at prediction time, predict earlier, or remove it with DropCodes."
        )
        yield "leak", text
    if len(leaks) > _MAX_LEAKS:
        yield "leak", f"In all, {len(leaks):,} codes give the label away: see their table."


def _history_leaks(inputs: SummaryInputs, leaks: pl.DataFrame) -> Iterator[_Finding]:
    for leak in leaks.rows(named=True):
        often = _often(inputs, leak["label_share"])
        text = (
            f"{leak['measure'].capitalize()} gives {_label(leak)} away: where it is "
            f"{leak['when']}, the label is {leak['label']} {often}. Check "
            "that the outcome decides neither the prediction time nor how much of a record is kept."
        )
        yield "history_leak", text


def _trainers(inputs: SummaryInputs) -> Iterator[tuple[str, str]]:
    """The split and the message, for each split that may be evaluated on."""
    front_end, options = inputs.front_end, inputs.front_end.options
    trainers, _ = front_end.guard.find_trainers([])
    chosen = {options.test_split.strip().lower(), options.predict_split.strip().lower()}
    for split in dict.fromkeys([*inputs.datasets, ALL]):
        if split in chosen or split not in (TRAIN, ALL):
            dataset = front_end.dataset(split, training=False)
            n = len(np.intersect1d(dataset.subject_ids(), trainers))
            if n:
                count = inputs.disclosure.part(n, n_subjects(dataset.reader.samples.record))
                yield split, describe_leak(split, _some(count, "subject"))


def _fit_shift(inputs: SummaryInputs, shift: pl.DataFrame) -> Iterator[_Finding]:
    flagged = shift.filter(pl.col("flag") != "").unique("code", keep="first", maintain_order=True)
    if len(flagged):
        named = (f"{code} ({flag})" for code, flag in flagged["code", "flag"].head(10).rows())
        text = f"The data is unlike that of fitted_from in {_some(len(flagged), 'code')}"
        remedies = " ".join(remedies_for(flagged["flag"], REMEDY))
        yield "fit_shift", f"{text}: {', '.join(named)}. {remedies}"
    events = inputs.prepared.events
    if events.fitted_from and (other_order := events.profiler.other_order()):
        yield "fit_shift", f"{other_order} {ORDER_REMEDY}"


def _of_front_end(inputs: SummaryInputs) -> Iterator[tuple[str, str, str]]:
    """What `setup` would warn of, with small counts hidden."""
    for finding in inputs.front_end.findings():
        is_shown = finding.split in (ALL, *inputs.datasets) and finding.kind not in _IN_TABLES
        if finding.category and is_shown:
            yield finding.kind, finding.split, finding.show(inputs.disclosure.min_count)


def _labels(inputs: SummaryInputs, split: str, balance: pl.DataFrame) -> Iterator[_Finding]:
    dataset = inputs.served[split]
    samples = dataset.reader.samples
    if samples.prediction_time is None:
        return
    death = times_of(inputs.subjects_of(dataset)["death"])[samples.record]
    late = (death != NO_TIME) & (death <= samples.prediction_time)
    if late.any():
        text = (
            f"{split} has {_some(inputs.disclosure.size_of_part(samples.record, late), 'label')} "
            "at or after the subject's MEDS_DEATH. Check the prediction times, and whether "
            "deaths are recorded by date alone."
        )
        yield "after_death", text
    for target in dataset.reader.targets.values():
        yield from _target(inputs, split, target, balance.filter(split=split))


def _target(
    inputs: SummaryInputs, split: str, target: TaskTarget, balance: pl.DataFrame
) -> Iterator[_Finding]:
    is_named = "task" in balance.columns
    where = f"The task {target.name!r} in {split}" if is_named else split
    has_no_event = isinstance(target, SurvivalTarget) and not target.event.any()
    if has_no_event or not target.given.count():
        text = (
            f"{where} has no {'event' if has_no_event else 'label'}, so it can be neither "
            "learned nor scored there. Check that its labels cover the split's subjects."
        )
        yield "no_labels", text
    elif target.given.drop_nulls().n_unique() == 1:
        text = (
            f"{where} has one {'class' if has_classes(target) else 'label value'} only, so a score "
            "there means little. Use a larger split, or KFoldSplit."
        )
        yield "one_class", text
    elif (balance.filter(task=target.name) if is_named else balance)["share"].has_nulls():
        text = (
            f"{where} has a class that fewer than {inputs.disclosure.min_count} subjects have: too "
            "few to learn it or to score it well."
        )
        yield "small_class", text
    if target.classes and target.given.count() > np.count_nonzero(target.mask):
        # No count: beside those of the classes, it could give a hidden one away.
        fate = "Its labels are masked" if is_named else f"Its index is {IGNORE_INDEX}"
        yield "unseen_class", f"{where} has a class that training lacks. {fate}."


def _inputs(
    inputs: SummaryInputs, split: str, frames: dict[str, pl.DataFrame], lengths: Lengths
) -> Iterator[_Finding]:
    if lengths.n_empty != 0:
        text = (
            f"{split} has {_some(lengths.n_empty, 'sample')} with no visible history, where the "
            "model gets the statics at most."
        )
        yield "no_history", text
    unknown = frames["splits"].filter(split=split)["unknown_share"].item()
    if (unknown or 0) >= _MANY_UNKNOWN:
        text = (
            f"{unknown:.0%} of the rows of {split} have an unknown code. Check that the splits use "
            "the same codes, and that no transform is too strict."
        )
        yield "unknown_codes", text
    shifted = frames["shifts"].filter("beyond_chance", split=split)
    if len(shifted):
        text = (
            f"{split} differs from {inputs.main} by more than chance, most in "
            f"{shifted['code'][0]}. That is to be expected of a split by time or site, and not of "
            "a random one."
        )
        yield "shift", text


def _label(leak: dict[str, object]) -> str:
    return f"the label of {leak['task']!r}" if "task" in leak else "the label"


def _often(inputs: SummaryInputs, share: float | None) -> str:
    """A subject's samples share its weight, so with several it is no share of subjects."""
    if share is None or inputs.main is None:
        return "far more often"
    dataset = inputs.served[inputs.main]
    if len(dataset) > len(dataset.subject_ids()):
        return f"for {share:.0%} of such samples of the average subject"
    return f"for {share:.0%} of subjects"


def _some(count: int | None, noun: str) -> str:
    return f"{noun}s" if count is None else f"{count:,} {noun}{'s' * (count > 1)}"
