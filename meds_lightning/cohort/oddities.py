"""Signs that a source is wrong. What it says is served all the same."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import ranges
from meds_lightning.cache import open_executor
from meds_lightning.cache.workspace import run_all
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.findings import ALL, COUNT, DOUBT, MIN_COUNT, Finding
from meds_lightning.settings.arguments import DAY
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.source import NO_TIME, CodedRows, fold, life
from meds_lightning.source.magnitudes import MIN_VALUES, Histogram, histograms

_YEAR, _OLDEST = 366 * DAY, 130
_MAX_NAMED = 5
_PARTS_AT_ONCE = 64
_MIN_TIMED_ROWS = 20
_VALUE_ROWS = 3_000_000
"""Values are looked at in parts until those have this many rows, since that costs the most."""

_UNTIMED = (
    "row(s) have no time, though their code mostly has one{codes}. They are statics, which every "
    "sample of their subject sees, whenever they happened. Give them a time, or remove them."
)
_FLATTENED = (
    "far outlier(s) in training leave the other values of their code nearly equal after "
    "normalisation{codes}. If they are errors or stand for no value, mask them with a transform."
)
_TWO_SCALES = (
    "training value(s) lie on another scale than the rest of their code{codes}. If those are two "
    "units or two tests, give each a code of its own."
)


class _Survey(NamedTuple):
    births: Counter[str]
    times: pl.DataFrame
    """`code`, and how many of its rows are `timed` and `untimed`."""
    values: pl.DataFrame


def find_oddities(
    parts: Sequence[CohortPart], executor: Executor, fitted: pl.DataFrame | None = None
) -> list[Finding]:
    """`fitted` is the table of a fit made on these parts. Without it, values are not looked at."""
    if isinstance(executor, ThreadPoolExecutor):
        return _find(parts, executor, fitted)
    # In this process, since the tasks return codes, which must not cross a cluster's network.
    with open_executor(None) as threads:
        return _find(parts, threads, fitted)


def _parts_for_values(parts: Sequence[CohortPart]) -> tuple[set[int], float]:
    """The numbers of the first parts that train, and their share of the rows of all that do."""
    training = [part for part in parts if part.trains]
    chosen = set()
    n_rows = 0
    for part in training:
        if n_rows < _VALUE_ROWS:
            chosen.add(part.number)
            n_rows += part.n_rows
    return chosen, n_rows / max(sum(part.n_rows for part in training), 1)


def _find(
    parts: Sequence[CohortPart], executor: Executor, fitted: pl.DataFrame | None
) -> list[Finding]:
    valued, share = _parts_for_values(parts)
    total = _survey_all(parts, executor, set() if fitted is None else valued)
    findings = []
    for what, n in sorted(total.births.items()):
        text = f"{COUNT} subject(s) have {what}. Check their MEDS_BIRTH, from which ages count."
        findings.append(Finding(DOUBT, ALL, n, text))

    is_timed = pl.col("timed") >= pl.max_horizontal("untimed", pl.lit(_MIN_TIMED_ROWS))
    untimed = total.times.filter(is_timed, pl.col("untimed") > 0)
    found = {_UNTIMED: dict(untimed["code", "untimed"].rows())}
    if fitted is not None:
        candidates = list(_untreated(total.values, fitted, share))
        found[_FLATTENED] = {code: each.count_flattening() for code, each in candidates}
        found[_TWO_SCALES] = {code: each.count_on_second_scale() for code, each in candidates}
    suspects = sorted({code for counts in found.values() for code, n in counts.items() if n})
    if not suspects:
        return findings

    tasks = [partial(_count_subjects, part, suspects) for part in parts]
    n_subjects = sum(run_all(tasks, executor, "Checking rows"), Counter[str]())
    for text, counts in found.items():
        # Logs are passed on, so a code that few subjects have is not named.
        common = [code for code, n in counts.items() if n and n_subjects[code] >= MIN_COUNT]
        named = sorted(common, key=lambda code: (-counts[code], code))[:_MAX_NAMED]
        codes = f", as in {', '.join(map(repr, named))}" if named else ""
        n = sum(counts.values())
        if n:
            full = f"{COUNT} {text.format(codes=codes)}"
            hidden = f"Some {text.format(codes='')}"
            behind = min((n, *(n_subjects[code] for code in named)))
            findings.append(Finding(DOUBT, ALL, n, full, n_subjects=behind, hidden_text=hidden))
    return findings


def _survey_all(parts: Sequence[CohortPart], executor: Executor, valued: set[int]) -> _Survey:
    def add_up(frames: list[pl.DataFrame]) -> pl.DataFrame:
        keys = [name for name in ("code", "bin") if name in frames[0].columns]
        return pl.concat(frames).drop_nulls().group_by(keys).sum()

    surveys: list[_Survey] = []
    for first in range(0, len(parts), _PARTS_AT_ONCE):
        chosen = parts[first : first + _PARTS_AT_ONCE]
        tasks = [partial(_survey, part, part.number in valued) for part in chosen]
        births, times, values = zip(
            *surveys, *run_all(tasks, executor, "Checking rows"), strict=True
        )
        surveys = [_Survey(sum(births, Counter()), fold(times, add_up), fold(values, add_up))]
    return surveys[0]


def _survey(part: CohortPart, with_values: bool) -> _Survey:
    members = part.members()
    rows, _ = part.read(members)
    timeline = rows.timeline
    size = len(rows.codes)
    first = timeline.rows[timeline.events[:-1]]
    stop = timeline.rows[timeline.events[:-1] + 1]
    untimed = np.bincount(rows.code[ranges(first, stop - first)], minlength=size)
    timed = np.bincount(rows.code, minlength=size) - untimed
    times = pl.DataFrame({"code": rows.codes, "timed": timed, "untimed": untimed})

    trainers = members.filter(pl.col("split") == TRAIN)["subject_id"].to_numpy()
    training = rows.of_subjects(np.isin(timeline.subject_id, trainers) & with_values)
    return _Survey(_odd_births(rows), times, histograms(training))


def _odd_births(rows: CodedRows) -> Counter[str]:
    timeline = rows.timeline
    birth = life.time_of_first(rows, life.BIRTH)
    start = life.start_of_record(rows)
    known = (birth != NO_TIME) & (start != NO_TIME)
    birth = birth[known]
    start = start[known]
    end = timeline.time[timeline.events[1:] - 1][known]
    births = np.unique(life.events_with(rows, life.BIRTH))
    whose = np.searchsorted(timeline.events, births[timeline.is_timed[births]], side="right")
    masks = {
        f"an event at an age over {_OLDEST}": end - birth > _OLDEST * _YEAR,
        "an event over a year before their birth": birth - start > _YEAR,
        "births at two times": np.bincount(whose) > 1,
    }
    return Counter({what: int(mask.sum()) for what, mask in masks.items() if mask.any()})


def _untreated(
    values: pl.DataFrame, fitted: pl.DataFrame, share: float
) -> Iterator[tuple[str, Histogram]]:
    """The codes with enough values, whose spread in the fit agrees with that in these `values`.

    They are a `share` of the source, and all of it may have proportionally fewer or more outliers.
    """
    spread = dict(fitted["code", "std"].rows())
    values = values.filter(pl.col("n").sum().over("code") >= MIN_VALUES).sort("code", "bin")
    for (code,), own in values.group_by("code", maintain_order=True):
        histogram = Histogram(*(own[name].to_numpy() for name in Histogram._fields))
        deviation = histogram.moments()[1]
        leeway = share**0.5
        if 0.9 * deviation * leeway <= (spread.get(code) or 0) <= 1.1 * deviation / leeway:
            yield str(code), histogram


def _count_subjects(part: CohortPart, codes: list[str]) -> Counter[str]:
    rows, _ = part.read(part.members())
    at = np.flatnonzero(rows.have(rows.codes.is_in(codes)))
    subject = np.searchsorted(rows.timeline.subject_rows, at, side="right")
    pairs = pl.DataFrame({"code": rows.code[at], "subject": subject}).unique()
    return Counter(dict(rows.codes.gather(pairs["code"]).value_counts().rows()))
