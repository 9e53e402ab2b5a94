"""For each split and code: how many subjects have it, and where its values lie.

Values are taken before clipping and bins, which would hide another unit. The profile is a cache
entry of its own, so that only a comparison with a fit pays for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.cache import (
    Entry,
    Workspace,
    frame_bytes,
    read_frame,
)
from meds_lightning.cohort.parts import CohortPart
from meds_lightning.cohort.source import Source
from meds_lightning.settings.split_names import ALL
from meds_lightning.source import CodedRows, factorize, index_in_sorted
from meds_lightning.source.cuts import Cuts
from meds_lightning.transforms import ClipOutliers, QuantileBins, Transform
from meds_lightning.transforms.coded import runs_coded
from meds_lightning.transforms.fit import Fit
from meds_lightning.transforms.loaded import forget_loaded, load_fit
from meds_lightning.transforms.quantiles import sample_values
from meds_lightning.transforms.shift import merge_profile
from meds_lightning.transforms.statistics import count_codes

VERSION = 1
_FILE = "profile.arrow"


@dataclass(frozen=True)
class Profiler:
    """Makes the profile that belongs to an entry of events."""

    events: Entry
    fit_name: str
    source: Source
    transforms: Sequence[Transform]
    columns: Sequence[str]
    """What the entry of events read of the source, beside the usual columns."""

    def entry(self) -> Entry:
        """It is built if need be."""
        return self.source.cache.entry(
            "profile",
            settings={"version": VERSION, "events": self.events.key},
            sources={},
            origin=self.source.root,
            build=self._build,
        )

    def read(self) -> pl.DataFrame:
        """`split`, `code`, `n_subjects`, the `n_valued` of those with a value, `median` and `p90`.

        The split "all" has every subject.
        """
        return read_frame(self.entry().file(_FILE))

    def _build(self, workspace: Workspace) -> dict[str, Any]:
        fit_path = self.events.file(self.fit_name)
        paths: dict[str, list[Path]] = {ALL: []}
        tasks = {}
        with self.source.open_cohort(self.columns, workspace) as (cohort, pool):
            for part in cohort.parts:
                for n, split in enumerate(part.members()["split"].unique().sort()):
                    path = workspace.scratch / f"profile-{part.number}-{n}.arrow"
                    tasks[path] = partial(_summarize, part, split, fit_path, self.transforms)
                    for name in {split or ALL, ALL}:
                        paths.setdefault(name, []).append(path)
            workspace.make_all(tasks, pool, "Comparing with the fit")
        forget_loaded()
        frames = (
            merge_profile(own).with_columns(split=pl.lit(name)) for name, own in paths.items()
        )
        workspace.make(
            workspace.root / _FILE, lambda: frame_bytes(pl.concat(frames).sort("split", "code"))
        )
        return {}


def _summarize(
    part: CohortPart, split: str | None, fit_path: Path, transforms: Sequence[Transform]
) -> bytes:
    rows, cuts = part.read(part.members().filter(pl.col("split").eq_missing(split)))
    fit = load_fit(fit_path)
    unbinned = list(takewhile(lambda each: not isinstance(each, QuantileBins), transforms))
    values = _in_terms_of(fit, unbinned, rows, cuts)
    valued = count_codes(values.filter(~np.isnan(values.value)))
    summary = count_codes(_in_terms_of(fit, transforms, rows, cuts)).drop("count")
    for more in (valued.select("code", n_valued="n_subjects"), sample_values(values)):
        summary = summary.join(more, on="code", how="left")
    return frame_bytes(summary.sort("code"), compressed=False)


def _in_terms_of(
    fit: Fit, transforms: Sequence[Transform], rows: CodedRows, cuts: Cuts
) -> CodedRows:
    """A user's own transform may rename or convert, and the fit knows only the result."""
    own = [n for n, transform in enumerate(transforms, 1) if not runs_coded(transform)]
    if not own:
        return rows
    pipeline = fit.pipeline(transforms[: own[-1]])
    steps = tuple(step for step in pipeline.steps if not isinstance(step.transform, ClipOutliers))
    rows = replace(pipeline, steps=steps).apply(rows, cuts, None)
    at = pl.Series(index_in_sorted(rows.codes, fit.table["code"])).replace(-1, None)
    codes, number = factorize(
        fit.table["source_code"].gather(at).zip_with(at.is_not_null(), rows.codes)
    )
    return replace(rows, codes=codes, code=number.take(rows.code))
