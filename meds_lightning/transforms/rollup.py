"""Merging rare codes into their ancestors."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.settings import arguments
from meds_lightning.settings.recipes import stored_as
from meds_lightning.source import CodedRows, factorize, fold, index_in_sorted
from meds_lightning.transforms import hierarchy
from meds_lightning.transforms.base import Traits
from meds_lightning.transforms.coded import MatchingTransform

_DIGEST = re.compile("sha256:[0-9a-f]{64}")
"""What a fit holds in place of the path. Its summary has all that it needs of the table."""


@stored_as("meds_lightning.RollUpCodes", "codes min_subjects parents")
@dataclass(frozen=True)
class RollUpCodes(MatchingTransform):
    """Merges rare codes into their ancestors: `ICD//I2510` may become `ICD//I25`.

    From the deepest up, a code with too few training subjects, counting what was rolled into it,
    joins its parent. What is still too rare at the top keeps its own code. A code that training
    lacks goes to its nearest ancestor that was kept.

    Args:
        codes: A regular expression. Only the rows that match can change their code.
        min_subjects: How many distinct training subjects a code needs to be kept.
        parents: A parquet or CSV table of `code` and `parent`, or the standard's `codes.parquet`,
            where the first of several `parent_codes` counts. Without it, the parent is the code
            less its last character, as long as one remains after its last `//`.
    """

    codes: str
    min_subjects: int = 10
    parents: str | Path | None = None

    pipeline_traits = Traits(is_coded=True, keeps_events=True, selects_by_pattern=True)

    def __post_init__(self) -> None:
        arguments.pattern("codes", self.codes)
        arguments.whole("min_subjects", self.min_subjects, 1)
        if self.parents is not None and not _DIGEST.fullmatch(str(self.parents)):
            object.__setattr__(self, "parents", arguments.path("parents", self.parents))

    def summarize_coded(self, rows: CodedRows) -> pl.DataFrame:
        """Of all codes, since one that does not match may still be the parent of one that does."""
        subject = rows.timeline.for_rows(rows.timeline.subject_id)
        pairs = self._enough([pl.DataFrame({"code": rows.code, "subject_id": subject})])
        return pairs.with_columns(code=rows.codes.gather(pairs["code"])).drop_nulls()

    def merge(self, summaries: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """Where each `code` goes `to`. Without a table, it lists just the codes that are kept."""
        found = fold(summaries, self._enough).group_by("code").agg("subject_id")
        matching = found["code"].filter(found["code"].str.contains(self.codes))
        parents = self._parents(matching)
        order = hierarchy.top_down(parents)
        kept = self._kept(dict(found.iter_rows()), set(matching), parents, order)
        to = {code: code for code in kept}
        if self.parents is not None:
            for code in order:
                if code not in to and parents.get(code) in to:
                    to[code] = to[parents[code]]
        return pl.DataFrame(sorted(to.items()), {"code": pl.String, "to": pl.String}, orient="row")

    def apply_coded(self, rows: CodedRows, summary: pl.DataFrame) -> CodedRows:
        rolled = rows.codes.clone()
        at = rows.codes.str.contains(self.codes).arg_true()
        sought = rows.codes.gather(at)
        while len(at):
            entry = index_in_sorted(sought, summary["code"])
            rolled.scatter(at.filter(entry >= 0), summary["to"].gather(entry[entry >= 0]))
            sought = hierarchy.shortened(sought)
            goes_on = (entry < 0) & sought.is_not_null().to_numpy() & (self.parents is None)
            at = at.filter(goes_on)
            sought = sought.filter(goes_on)
        codes, number = factorize(rolled)
        return replace(rows, codes=codes, code=number.take(rows.code))

    def count_coded(self, before: CodedRows, after: CodedRows) -> dict[str, int]:
        becomes = np.zeros(len(before.codes), int)
        becomes[before.code] = after.code
        n_rolled = before.have(before.codes != after.codes.gather(becomes)).sum()
        return super().count_coded(before, after) | {"rows rolled up": int(n_rolled)}

    def _enough(self, frames: list[pl.DataFrame]) -> pl.DataFrame:
        """Distinct pairs of code and subject. Beyond `min_subjects`, a code is kept anyway."""
        pairs = pl.concat(frames).unique(maintain_order=True)
        return pairs.filter(pl.int_range(pl.len()).over("code") < self.min_subjects)

    def _parents(self, matching: pl.Series) -> dict[str, str]:
        if self.parents is None:
            return hierarchy.spelled_parents(matching)
        parents = hierarchy.read_parents(Path(self.parents))
        if len(matching) and {*parents, *parents.values()}.isdisjoint(matching):
            raise DataError(
                f"{self.parents} lists none of the training codes that match {self.codes!r}, such "
                f"as {matching.min()!r}. Write each code in full, exactly as the data has it."
            )
        return parents

    def _kept(
        self,
        subjects: dict[str, list[int]],
        matching: set[str],
        parents: dict[str, str],
        order: list[str],
    ) -> set[str]:
        kept = set()
        arrived = defaultdict[str, set[int]](set)
        for code in [*reversed(order), *subjects.keys() - order]:
            rolled = arrived.pop(code, set())
            everyone = rolled.union(subjects.get(code, ()))
            if len(everyone) >= self.min_subjects:
                kept.add(code)
            elif code in parents:
                arrived[parents[code]] |= everyone if code in matching else rolled
        return kept
