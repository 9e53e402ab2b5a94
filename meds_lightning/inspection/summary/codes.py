"""The commonest codes, their values, and the codes that differ most between splits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, noise
from meds_lightning.events.fields.base import ServedColumn
from meds_lightning.events.reader import SampleReader
from meds_lightning.fit.evidence import beyond_chance, evidence
from meds_lightning.inspection.summary.disclosure import Disclosure, n_subjects
from meds_lightning.inspection.summary.inputs import SummaryInputs, as_typed, table
from meds_lightning.inspection.summary.labels import QUANTILES
from meds_lightning.inspection.summary.views import views

_N_COMMONEST, _N_SHIFTED = 20, 10
_MAX_VALUES = 100_000  # About as many of a code's values are drawn, if it has more.
_N_BINS = 24


@dataclass(frozen=True)
class CodeCounts:
    """By id, of the rows that a dataset's samples can show."""

    rows: Ints
    values: Ints
    subjects: Ints
    n_subjects: int

    @classmethod
    def of(
        cls, reader: SampleReader, vocab_size: int, column: ServedColumn | None = None
    ) -> "CodeCounts":
        rows, values, subjects = np.zeros((3, vocab_size), np.int64)
        for view in views(reader, column):
            seen = view.sightings(view.code, np.arange(len(view.code)))
            has_value = ~np.isnan(view.value)
            rows += np.bincount(view.code, minlength=vocab_size)
            values += np.bincount(view.code[has_value], minlength=vocab_size)
            subjects += np.bincount(seen.token, minlength=vocab_size)
        return cls(rows, values, subjects, n_subjects(reader.samples.record))


def commonest(inputs: SummaryInputs, counts: dict[str, CodeCounts]) -> dict[str, pl.DataFrame]:
    """Of the main split: the frames `codes`, `values` and `value_bins`."""
    codes, values, bins, disclosure = [], [], [], inputs.disclosure
    if inputs.main is not None:
        main = counts[inputs.main]
        shown = np.flatnonzero(_nameable(inputs) & (main.subjects >= disclosure.min_count))
        top = shown[np.argsort(-main.rows[shown], kind="stable")[:_N_COMMONEST]]
        for code in top.tolist():
            subjects = disclosure.part(int(main.subjects[code]), main.n_subjects)
            # With a row for each subject, the rows would give the hidden count away.
            is_told = subjects is None and main.rows[code] <= main.n_subjects
            rows = None if is_told else int(main.rows[code])
            codes.append((*inputs.codes.row(code), rows, _share(subjects, main.n_subjects)))
        for code, value, owner in _values(inputs, inputs.served[inputs.main].reader, main, top):
            name = inputs.codes["code"][code]
            values.append((name, *disclosure.quantiles(value, owner, list(QUANTILES.values()))))
            bins += [(name, *row) for row in _bins(disclosure, value, owner)]
    return {
        "codes": table(codes, code=str, description=str, rows=int, subject_share=float),
        "values": table(values, code=str, **dict.fromkeys(QUANTILES, float)),
        "value_bins": table(bins, code=str, lower=float, upper=float, share=float),
    }


def shifts(inputs: SummaryInputs, counts: dict[str, CodeCounts]) -> pl.DataFrame:
    """For each other split, the codes whose share of subjects is least like the main split's."""
    min_count = inputs.disclosure.min_count
    splits = [split for split, each in counts.items() if each.n_subjects >= min_count]
    others = splits[1:] if inputs.main in splits else []
    rows = []
    for split in others:
        for row in _most_shifted(inputs, counts[splits[0]], counts[split], len(others)):
            rows.append((split, *row))
    columns = {"change": str, "main_share": float, "split_share": float, "beyond_chance": bool}
    return table(rows, split=str, code=str, description=str, **columns)


def _most_shifted(
    inputs: SummaryInputs, main: CodeCounts, other: CodeCounts, n_comparisons: int
) -> Iterator[tuple[object, ...]]:
    def share(counts: CodeCounts, code: int) -> float | None:
        shown = inputs.disclosure.part(int(counts.subjects[code]), counts.n_subjects)
        return _share(shown, counts.n_subjects)

    codes = np.flatnonzero(_nameable(inputs))
    hits = main.subjects[codes]
    other_hits = other.subjects[codes]
    found = evidence(np.array(main.n_subjects), hits, np.array(other.n_subjects), other_hits)
    is_clear = beyond_chance(found, len(codes) * n_comparisons)
    rise = other_hits * main.n_subjects - hits * other.n_subjects
    for at in np.argsort(-found, kind="stable")[:_N_SHIFTED].tolist():
        if rise[at] == 0:
            continue
        code = int(codes[at])
        change = "commoner" if rise[at] > 0 else "rarer"
        shares = share(main, code), share(other, code)
        yield *inputs.codes.row(code), change, *shares, bool(is_clear[at])


def _nameable(inputs: SummaryInputs) -> Array:
    """By id: the real codes that may be named. The unknown code has a column of its own."""
    nameable = inputs.codes["code"].is_not_null().to_numpy(writable=True)
    nameable[[0, inputs.vocabulary.unknown_index or 0]] = False
    return nameable


def _share(n: int | None, total: int) -> float | None:
    return None if n is None else n / total


def _values(
    inputs: SummaryInputs, reader: SampleReader, counts: CodeCounts, codes: Ints
) -> Iterator[tuple[int, Array, Array]]:
    """For each of the codes that has values: them in the source's units, and their owners."""
    codes = codes[counts.values[codes] > 0]
    rate = np.zeros(len(counts.values))
    rate[codes] = _MAX_VALUES / counts.values[codes]
    drawn = []
    if not len(codes):
        return
    unscaled = replace(reader, store=inputs.prepared.events.store_in_source_units)
    for number, view in enumerate(views(unscaled)):
        rows = np.flatnonzero((rate[view.code] > 0) & ~np.isnan(view.value))
        rows = rows[noise(rows, "values", number) / 2.0**64 <= rate[view.code[rows]]]
        drawn.append((view.code[rows], view.value[rows], view.record[rows]))
    if drawn:
        code, value, owner = map(np.concatenate, zip(*drawn, strict=True))
        for each in codes.tolist():
            own = code == each
            yield each, as_typed(value[own]), owner[own]


def _bins(disclosure: Disclosure, value: Array, owner: Array) -> Iterator[tuple[float, ...]]:
    """A histogram between the outermost quantiles that may be shown. Its shares sum to 1."""
    tails = [0.005, 0.02, 0.05, 0.1, 0.25, 0.5]
    levels = [*tails, *(1 - tail for tail in reversed(tails))]
    limits = [q for q in disclosure.quantiles(value, owner, levels) if q is not None]
    if not limits or limits[0] == limits[-1]:
        return
    inside = (value >= limits[0]) & (value <= limits[-1])
    value, owner = value[inside], owner[inside]
    if disclosure.are_few(owner):
        return
    # Bins are a whole number of the values' steps wide, or scores would be drawn as a comb.
    step = max(np.diff(np.unique(value)).min(), (limits[-1] - limits[0]) / 10_000)
    width = step * np.ceil(round((limits[-1] - limits[0]) / step / _N_BINS, 3))
    wanted = np.arange(limits[0] - step / 2, limits[-1] + width, width)
    edges = disclosure.edges(value, owner, wanted.tolist())
    shares = np.histogram(value, edges)[0] / len(value)
    for (lower, upper), share in zip(pairwise(edges), shares.tolist(), strict=True):
        yield lower, upper, share
