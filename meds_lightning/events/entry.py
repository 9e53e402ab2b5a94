"""A complete cache entry of events."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from meds_lightning.cache import ArrayFile, Entry, Workspace, read_frame
from meds_lightning.cohort.source import Source
from meds_lightning.errors import (
    CacheError,
)
from meds_lightning.events.shift import Profiler, compare, describe
from meds_lightning.events.tables import TableCache, Tables
from meds_lightning.findings import (
    Finding,
    from_json,
    report_lines,
)
from meds_lightning.fit.comparison import splits_in_other_units
from meds_lightning.fit.encoding import encode_source_values
from meds_lightning.fit.learnt import Fit, forget_loaded
from meds_lightning.fit.saved import SavedFit
from meds_lightning.fit.vocabulary import Vocabulary
from meds_lightning.settings.split_names import ALL
from meds_lightning.source import read_descriptions
from meds_lightning.store import Store, shard_name
from meds_lightning.transforms import Transform

FIT, SUBJECTS = "fit.zip", "subjects.arrow"


@dataclass(frozen=True)
class CachedEvents:
    """A complete entry. Its files are checked and read when they are first needed."""

    entry: Entry
    rows: Entry | None
    """The source's rows, if any shard takes its columns of time from there."""
    source: Source
    settings: dict[str, Any]
    """All that went into the entry, beside the source's files."""
    fitted_from: SavedFit | None
    transforms: tuple[Transform, ...]
    columns: list[str]
    """What was read of the source, beside the usual columns."""

    @property
    def profiler(self) -> Profiler:
        return Profiler(self.entry, FIT, self.source, self.transforms, self.columns)

    @property
    def tables(self) -> TableCache:
        return TableCache(self.source.cache, self.entry, self.source.root)

    @property
    def source_digest(self) -> str:
        digest, map_file = self.source.digest, self.source.map_file
        return f"{digest}, mapped by {map_file.digest[:16]}" if map_file else digest

    @cached_property
    def saved_fit(self) -> bytes:
        return self.entry.file(FIT).read_bytes()

    @cached_property
    def fit(self) -> Fit:
        return Fit.from_bytes(self.saved_fit, self.entry.path / FIT)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        descriptions = partial(read_descriptions, self.source.paths.codes_file)
        return Vocabulary(self.fit.table, not self.fit.drops_unknown, descriptions)

    @cached_property
    def subjects(self) -> pl.DataFrame:
        """By ascending id: each subject's split, birth and place in the store."""

        def read() -> Tables:
            return Tables({"subjects": read_frame(self.entry.file(SUBJECTS))})

        size = self.entry.result["n_subjects"]
        return self.tables.tables({"table": "subjects"}, size, read).frames["subjects"]

    @cached_property
    def store(self) -> Store:
        return Store([self._files(shard_name(n)) for n in range(self.entry.result["n_shards"])])

    @cached_property
    def store_in_source_units(self) -> Store:
        """With the values as the transforms left them, which normalised ones cannot give back."""
        if self.fit.settings["normalization"] == "none":
            return self.store
        names = [shard_name(number) for number in range(self.entry.result["n_shards"])]
        with suppress(CacheError):  # A complete cache may be read-only.
            entry = self.tables.entry("values", {"version": 1}, self._build_source_values)
            return self.store.extended([entry.file(name) for name in names])
        with TemporaryDirectory() as folder:
            workspace = Workspace(Path(folder))
            workspace.scratch.mkdir()
            self._build_source_values(workspace)
            return self.store.extended([ArrayFile.map(workspace.root / n).arrays for n in names])

    def _build_source_values(self, workspace: Workspace) -> dict[str, Any]:
        encode = partial(
            encode_source_values, fit_path=self.entry.file(FIT), transforms=self.transforms
        )
        with self.source.open_cohort(self.columns, workspace) as (cohort, executor):
            tasks = {
                workspace.root / shard_name(p.number): partial(encode, p) for p in cohort.parts
            }
            workspace.make_all(tasks, executor, "Reading values")
        forget_loaded()
        return {}

    def _files(self, shard: str) -> list[Path]:
        if self.rows is None or shard not in self.entry.result["shared_times"]:
            return [self.entry.file(shard)]
        name, digest = self.entry.result["shared_times"][shard]
        if name not in self.rows.files or self.rows.files[name].digest != digest:
            raise CacheError(
                f"{self.rows.path} was rebuilt, and differs from what {self.entry.path} was made "
                "from. Remove the latter with `meds-lightning cache remove`, and run again."
            )
        return [self.rows.file(name), self.entry.file(shard)]

    @property
    def splits(self) -> dict[str, int]:
        """The number of subjects in each split."""
        return self.entry.result["splits"]

    @property
    def n_unassigned(self) -> int:
        return self.entry.result["n_subjects"] - sum(self.splits.values())

    @property
    def zoned(self) -> bool | None:
        return self.entry.result["zoned"]

    @property
    def is_fitted_here(self) -> bool:
        """Whether the fit was made on these very subjects."""
        return bool(self.fit.origin["subjects"] == self.entry.result["digests"]["subjects"])

    @property
    def reuses_fit_across_splits(self) -> bool:
        """Whether the fit was made on these very subjects, but with them split another way."""
        then, now = self.fit.origin, self.entry.result["digests"]
        return self.is_fitted_here and then["assignment"] != now["assignment"]

    @property
    def sizes(self) -> dict[str, int]:
        """As `splits`, and with all subjects."""
        return {ALL: self.entry.result["n_subjects"], **self.splits}

    @cached_property
    def shift(self) -> pl.DataFrame:
        """Each split, and all subjects together, compared with the fit."""
        return compare(self.fit, self.transforms, self.profiler.read(), self.sizes)

    @cached_property
    def unlike_fit(self) -> str | None:
        """The warning that this data is unlike that of `fitted_from`, if it is."""
        if not self.fitted_from:
            return None
        n_unknown, n_rows = self.subjects.select("n_unknown", "n_rows").sum().row(0)
        # On the fit's own data, it is the fit's filters that made rows unknown.
        foreign_share = 0 if self.is_fitted_here else min(n_unknown / n_rows, 1)
        return describe(self.shift, foreign_share, self.profiler.other_order())

    @property
    def has_other_units(self) -> bool:
        is_fits_own = self.fit.origin.get("rows") == self.source.rows_digest
        if not self.fitted_from or is_fits_own:
            return False
        return ALL in splits_in_other_units(self.shift)

    @property
    def traces(self) -> str | None:
        """The complaint that rows which `DropCodes` removes can still be told, if they can."""
        if not self.entry.result["has_traces"]:
            return None
        return (
            "A transform before DropCodes leaves traces of the rows that it removes, such as the "
            "token for their gap, and a trace can give a label away. Put DropCodes first in "
            "transforms, and fit anew."
        )

    @property
    def findings(self) -> list[Finding]:
        """What the build dropped and repaired, and the settings that changed nothing."""
        return from_json(self.entry.result["findings"])

    def report(self) -> str:
        """A few lines that account for every row and subject."""
        result = self.entry.result
        splits = self.splits | ({"in no split": self.n_unassigned} if self.n_unassigned else {})
        return "\n".join(
            [
                f"Read {result['n_rows']:,} rows of {result['n_subjects']:,} subjects.",
                "  Subjects: " + ", ".join(f"{n:,} {name}" for name, n in splits.items()),
                *report_lines(self.findings),
                f"Kept {result['n_stored']:,} rows, with {len(self.vocabulary):,} ids, in "
                f"{self.entry.path}",
            ]
        )
