"""Signs that a source is wrong. What it says is served all the same."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from meds_lightning.arrays import noise
from meds_lightning.cache import open_executor
from meds_lightning.cache.workspace import run_all
from meds_lightning.cohort.identities import is_training
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.findings import ALL, COUNT, DOUBT, MIN_COUNT, Finding
from meds_lightning.settings.arguments import DAY
from meds_lightning.source import NO_TIME, CodedRows, fold, life
from meds_lightning.source.magnitudes import MIN_VALUES, Histogram, histograms, with_a_gap

_YEAR, _OLDEST = 366 * DAY, 130
_MAX_NAMED = 5
_PARTS_AT_ONCE = 64
_MIN_TIMED_ROWS = 20
_MIN_SAMPLED = 10
_SAMPLED_ROWS = 500_000
"""About so many training rows, evenly spaced, say which codes' values to look at in full."""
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
    sample: pl.DataFrame
    """`code` and `value`, of some training rows."""


def find_oddities(
    parts: Sequence[CohortPart], executor: Executor, fitted: pl.DataFrame | None = None
) -> list[Finding]:
    """`fitted` is the table of a fit made on these parts. Without it, values are not looked at."""
    if isinstance(executor, ThreadPoolExecutor):
        return _find(parts, executor, fitted)
    # In this process, since the tasks return codes, which must not cross a cluster's network.
    with open_executor(None) as threads:
        return _find(parts, threads, fitted)


def _find(
    parts: Sequence[CohortPart], executor: Executor, fitted: pl.DataFrame | None
) -> list[Finding]:
    stride = None
    if fitted is not None and fitted["n_values"].sum():
        stride = math.ceil(sum(part.n_rows for part in parts if part.trains) / _SAMPLED_ROWS)
    total = _survey_all(parts, executor, stride)
    findings = []
    for what, n in sorted(total.births.items()):
        text = f"{COUNT} subject(s) have {what}. Check their MEDS_BIRTH, from which ages count."
        findings.append(Finding(DOUBT, ALL, n, text))

    is_timed = pl.col("timed") >= pl.max_horizontal("untimed", pl.lit(_MIN_TIMED_ROWS))
    untimed = total.times.filter(is_timed, pl.col("untimed") > 0)
    found = {_UNTIMED: dict(untimed["code", "untimed"].rows())}
    if fitted is not None:
        values = dict(_histograms(parts, executor, _suspects(total.sample, fitted), fitted))
        found[_FLATTENED] = {code: each.count_flattening() for code, each in values.items()}
        found[_TWO_SCALES] = {code: each.count_on_second_scale() for code, each in values.items()}
    return findings + _describe(found, parts, executor)


def _describe(
    found: dict[str, dict[str, int]], parts: Sequence[CohortPart], executor: Executor
) -> list[Finding]:
    """A finding for each text that has a count for any code."""
    odd = sorted({code for counts in found.values() for code, n in counts.items() if n})
    if not odd:
        return []
    tasks = [partial(_count_subjects, part, odd) for part in parts]
    n_subjects = sum(run_all(tasks, executor, "Checking rows"), Counter[str]())
    findings = []
    for text, counts in found.items():
        total = sum(counts.values())
        if not total:
            continue
        # Logs are passed on, so a code that few subjects have is not named.
        common = [code for code, n in counts.items() if n and n_subjects[code] >= MIN_COUNT]
        named = sorted(common, key=lambda code: (-counts[code], code))[:_MAX_NAMED]
        codes = f", as in {', '.join(map(repr, named))}" if named else ""
        full = f"{COUNT} {text.format(codes=codes)}"
        hidden = f"Some {text.format(codes='')}"
        behind = min((total, *(n_subjects[code] for code in named)))
        findings.append(Finding(DOUBT, ALL, total, full, n_subjects=behind, hidden_text=hidden))
    return findings


def _survey_all(parts: Sequence[CohortPart], executor: Executor, stride: int | None) -> _Survey:
    surveys: list[_Survey] = []
    for first in range(0, len(parts), _PARTS_AT_ONCE):
        tasks = [partial(_survey, part, stride) for part in parts[first : first + _PARTS_AT_ONCE]]
        surveys += run_all(tasks, executor, "Checking rows")
        births, times, samples = zip(*surveys, strict=True)
        surveys = [_Survey(sum(births, Counter()), _add_up(times, "code"), pl.concat(samples))]
    return surveys[0]


def _add_up(frames: Iterable[pl.DataFrame], *keys: str) -> pl.DataFrame:
    return fold(frames, lambda batch: pl.concat(batch).drop_nulls().group_by(keys).sum())


def _survey(part: CohortPart, stride: int | None) -> _Survey:
    """One row in `stride` is sampled, if it has a value and trains."""
    members = part.members()
    rows, _ = part.read(members)
    timeline = rows.timeline
    untimed = np.bincount(rows.code[timeline.static_rows()], minlength=len(rows.codes))
    timed = np.bincount(rows.code, minlength=len(rows.codes)) - untimed
    times = pl.DataFrame({"code": rows.codes, "timed": timed, "untimed": untimed})

    at = np.arange(0, len(rows) if stride else 0, stride or 1)
    if stride:  # Anywhere within its stretch, or a panel of that many codes would show just one.
        at += (noise(at, "sample") % np.uint64(stride)).astype(np.int64)
        at = at[at < len(rows)]
    subject = np.searchsorted(timeline.subject_rows, at, side="right") - 1
    at = at[is_training(members)[subject] & ~np.isnan(rows.value[at])]
    sample = pl.DataFrame({"code": rows.codes.gather(rows.code[at]), "value": rows.value[at]})
    return _Survey(_odd_births(rows), times, sample)


def _odd_births(rows: CodedRows) -> Counter[str]:
    timeline = rows.timeline
    events = life.events_with(rows, life.BIRTH)
    birth = timeline.first_time(events)
    start = life.first_time_apart_from(timeline, events)
    end = timeline.time[timeline.events[1:] - 1]
    known = (birth != NO_TIME) & (start != NO_TIME)
    timed_births = np.unique(events[timeline.is_timed[events]])
    whose = np.searchsorted(timeline.events, timed_births, side="right")
    masks = {
        f"an event at an age over {_OLDEST}": end[known] - birth[known] > _OLDEST * _YEAR,
        "an event over a year before their birth": birth[known] - start[known] > _YEAR,
        "births at two times": np.bincount(whose) > 1,
    }
    return Counter({what: int(mask.sum()) for what, mask in masks.items() if mask.any()})


def _suspects(sample: pl.DataFrame, fitted: pl.DataFrame) -> list[str]:
    """The codes whose sampled values may be flattened, or may lie on two scales.

    The fit's deviation is of all values, so an outlier shows even if the sample lacks it.
    """
    fitted = fitted.filter(pl.col("n_values") >= MIN_VALUES).select("code", "std")
    value = pl.col("value")
    sample = sample.join(fitted, on="code")
    middle = (value.quantile(0.9) - value.quantile(0.1)).alias("middle")
    spreads = sample.group_by("code", "std").agg(pl.len(), middle)
    # Normal values span 2.6 deviations between those, and flattened ones a tenth of that.
    narrow = spreads.filter(pl.col("len") >= _MIN_SAMPLED, pl.col("middle") < 0.4 * pl.col("std"))
    common = spreads.filter(pl.col("len") >= MIN_VALUES / 2)
    divided = with_a_gap(sample.join(common, on="code", how="semi"))
    return sorted({*narrow["code"], *divided})


def _histograms(
    parts: Sequence[CohortPart], executor: Executor, codes: list[str], fitted: pl.DataFrame
) -> Iterator[tuple[str, Histogram]]:
    """All training values of these codes, unless a transform has changed their spread."""
    if not codes:
        return
    tasks = [partial(_count_values, part, codes) for part in parts if part.trains]
    values = _add_up(run_all(tasks, executor, "Checking values"), "code", "bin")
    spread = dict(fitted.filter(pl.col("code").is_in(codes))["code", "std"].rows())
    for (code,), own in values.sort("code", "bin").group_by("code", maintain_order=True):
        histogram = Histogram(*(own[name].to_numpy() for name in Histogram._fields))
        if math.isclose(histogram.moments()[1], spread[code], rel_tol=0.1):
            yield str(code), histogram


def _count_values(part: CohortPart, codes: list[str]) -> pl.DataFrame:
    rows, _ = part.read(part.members(training_only=True))
    at = np.flatnonzero(rows.have(rows.codes.is_in(codes)))
    return histograms(rows.codes, rows.code[at], rows.value[at])


def _count_subjects(part: CohortPart, codes: list[str]) -> Counter[str]:
    rows, _ = part.read(part.members())
    at = np.flatnonzero(rows.have(rows.codes.is_in(codes)))
    subject = np.searchsorted(rows.timeline.subject_rows, at, side="right")
    pairs = pl.DataFrame({"code": rows.code[at], "subject": subject}).unique()
    return Counter(dict(rows.codes.gather(pairs["code"]).value_counts().rows()))
