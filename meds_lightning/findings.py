"""What a check found. Warnings, the report of `prepare` and `inspect` show the same findings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from meds_lightning import errors
from meds_lightning.arrays import Array, Ints
from meds_lightning.errors import DataWarning, MEDSWarning, warn_user

ALL = "all"
"""In place of a split's name: every subject."""
MIN_COUNT = 10
"""By default, a report that may be passed on hides what rests on fewer subjects."""
COUNT = "{count}"
"""Where a finding's text has its count."""

NOTE, DOUBT = "note", "doubt"
"""The kinds of a tally's findings: a line of the report, and one that may bias a result."""
_COUNTED, _IF_MOST, _AGAINST = "counted", "if most", "against"


@dataclass(frozen=True)
class Finding:
    """Something that was dropped, repaired, or is probably a mistake."""

    kind: str
    """A short name, such as `too_early`, by which `summary()` lists it."""
    split: str
    count: int | None
    text: str
    """With `COUNT` where the count goes."""
    category: type[MEDSWarning] | None = DataWarning
    """The warning that it is raised as. With None it is only reported."""
    n_subjects: int | None = None
    """The fewest subjects behind any figure or name in the text. By default the count."""
    hidden_text: str | None = None
    """What to show if those are too few. By default the text, with "some" for the count."""

    def __str__(self) -> str:
        return self.show()

    def show(self, min_count: int = 1) -> str:
        """The text, less whatever rests on fewer than `min_count` subjects."""
        behind = self.count if self.n_subjects is None else self.n_subjects
        text = self.text
        if behind and behind < min_count:
            text = self.hidden_text or text.replace(COUNT, "some", 1)
        elif self.count is not None:
            text = text.replace(COUNT, f"{self.count:,}", 1)
        return errors.printable(text)


def warn(findings: Iterable[Finding]) -> None:
    """Raise the warning of each finding that has one."""
    for finding in findings:
        if finding.category is not None:
            warn_user(finding.show(), finding.category)


def to_json(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """For a cache entry, so that every run shows what its build found."""
    listed = []
    for finding in findings:
        category = finding.category.__name__ if finding.category else None
        listed.append(vars(finding) | {"category": category})
    return listed


def from_json(listed: Iterable[Mapping[str, Any]]) -> list[Finding]:
    findings = []
    for fields in listed:
        category = getattr(errors, fields["category"]) if fields["category"] else None
        findings.append(Finding(**{**fields, "category": category}))
    return findings


@dataclass(frozen=True)
class Tally:
    """Counts that each shard adds to, and whose sums become findings.

    An argument `n` is a count, or a mask whose True elements are counted. `what` is the words that
    follow the number in a report.
    """

    counts: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """By kind, setting and text."""
    setting: str = ""
    subjects: dict[str, list[Ints]] = field(default_factory=lambda: defaultdict(list))
    """Whose the counted rows are, where a task needs to know. This is never stored."""

    @classmethod
    def of(cls, *stored: Iterable[list[Any]]) -> Self:
        """The sum of tallies, each as `to_list` gave it."""
        total = cls()
        for listed in stored:
            total.include(listed)
        return total

    def about(self, setting: str) -> Self:
        """The same tally, with what follows put down to this setting."""
        return replace(self, setting=setting)

    def note(self, n: Array | int, what: str) -> None:
        """Count something for the report."""
        self.add(NOTE, what, n)

    def note_all(self, counts: Mapping[str, int]) -> None:
        for what, n in counts.items():
            self.note(n, what)

    def doubt(self, n: Array | int, what: str) -> None:
        """Count something that may bias a result, for the report and a warning in every run."""
        self.add(DOUBT, what, n)

    def doubt_if_most(self, found: Array, what: str) -> None:
        """As `doubt`, if over all shards the mask is more often true than false."""
        self.add(_IF_MOST, what, found)
        self.add(_AGAINST, what, ~found)

    def count(self, n: Array | int, what: str) -> None:
        """Count something that is not shown. `total` reads it back."""
        self.add(_COUNTED, what, n)

    def total(self, what: str) -> int:
        """The count of something that was noted, doubted or only counted."""
        return sum(self.counts[kind, self.setting, what] for kind in (NOTE, DOUBT, _COUNTED))

    def see(self, counts: Mapping[str, int], what: str) -> None:
        """As `count`, for several things of one kind. `seen` reads them back."""
        for thing, n in counts.items():
            self.counts[what, self.setting, thing] += n

    def seen(self, what: str) -> dict[str, int]:
        return {key[2]: n for key, n in self.counts.items() if key[:2] == (what, self.setting)}

    def add(self, kind: str, text: str, n: Array | int) -> None:
        self.counts[kind, self.setting, text] += int(np.sum(n))

    def to_list(self) -> list[list[Any]]:
        return [[*key, n] for key, n in self.counts.items()]

    def include(self, listed: Iterable[list[Any]]) -> None:
        for kind, setting, text, n in listed:
            self.counts[kind, setting, text] += n

    def findings(self) -> Iterator[Finding]:
        """One for each note and each doubt that has a count."""
        for (kind, setting, text), n in self.counts.items():
            if kind == _IF_MOST and n > self.counts[_AGAINST, setting, text]:
                kind = DOUBT
            if kind in (NOTE, DOUBT) and n > 0:
                words = f"{setting}: {COUNT} {text}" if setting else f"{COUNT} {text}"
                yield Finding(kind, ALL, n, words, DataWarning if kind == DOUBT else None)


def report_lines(findings: Iterable[Finding]) -> list[str]:
    """The counts among these findings, as the indented lines of a report. Doubts come first."""
    counts = [finding for finding in findings if finding.kind in (DOUBT, NOTE)]
    counts.sort(key=lambda finding: finding.kind == NOTE)
    return [f"  {finding.show()}" for finding in counts]


def left_out(counts: Mapping[str, int], advice: str = "") -> Iterator[Finding]:
    """One finding for all that is not served, if anything is. `counts` is by what they count."""
    parts = [f"{n:,} {what}" for what, n in counts.items() if n]
    if parts:
        yield Finding("left_out", ALL, None, f"Left out: {'; '.join(parts)}. {advice}".rstrip())
