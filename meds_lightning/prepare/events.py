"""The cache entry of a MEDS dataset: what goes into it, how it is built, and what comes out."""

import hashlib
import json
from collections import Counter
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import polars as pl

from meds_lightning import arguments
from meds_lightning.cache import Cache, Entry, Workspace, frame_bytes, open_executor, read_frame
from meds_lightning.errors import DataError, SettingError
from meds_lightning.prepare.cohort import Cohort, Source, enrol
from meds_lightning.prepare.encoding import encode
from meds_lightning.prepare.fitting import Fitter
from meds_lightning.source import read_descriptions
from meds_lightning.splits import Split
from meds_lightning.store import Store, read_shard_index, shard_name
from meds_lightning.transforms import Transform, Vocabulary
from meds_lightning.transforms.fit import Donor, Fit, Normalization, UnknownCodes, identify_all
from meds_lightning.transforms.pipeline import extra_columns

VERSION = 1
_FIT, _SUBJECTS = "fit.zip", "subjects.arrow"


@dataclass(frozen=True)
class Events:
    """A complete entry. Its files are checked and read when they are first needed."""

    entry: Entry
    codes_file: Path | None
    donor: Donor | None

    @cached_property
    def saved_fit(self) -> bytes:
        return self.entry.file(_FIT).read_bytes()

    @cached_property
    def fit(self) -> Fit:
        return Fit.from_bytes(self.saved_fit, self.entry.path / _FIT)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        descriptions = partial(read_descriptions, self.codes_file)
        return Vocabulary(self.fit.table, not self.fit.drops_unknown, descriptions)

    @cached_property
    def subjects(self) -> pl.DataFrame:
        """By ascending id: each subject's split, birth and place in the store."""
        return read_frame(self.entry.file(_SUBJECTS))

    @cached_property
    def store(self) -> Store:
        return Store([self.entry.file(shard_name(n)) for n in range(self.entry.result["n_shards"])])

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
    def reuses_fit_across_splits(self) -> bool:
        """Whether the fit was made on these very subjects, but with them split another way."""
        then, now = self.fit.origin, self.entry.result["digests"]
        return then["subjects"] == now["subjects"] and then["assignment"] != now["assignment"]

    def report(self) -> str:
        """A few lines that account for every row and subject."""
        result = self.entry.result
        splits = self.splits | ({"in no split": self.n_unassigned} if self.n_unassigned else {})
        return "\n".join(
            [
                f"Read {result['n_rows']:,} rows of {result['n_subjects']:,} subjects.",
                "  Subjects: " + ", ".join(f"{n:,} {name}" for name, n in splits.items()),
                *(f"  {n:,} {what}" for what, n in result["tally"].items()),
                f"Kept {result['n_stored']:,} rows, with {len(self.vocabulary):,} ids, in "
                f"{self.entry.path}",
            ]
        )


@dataclass(frozen=True)
class Preparation:
    """The settings that shape the cache. None means the default, or that of `fitted_from`."""

    data_dir: Path
    split: Split | None
    transforms: tuple[Transform, ...]
    normalization: Normalization | None
    unknown_codes: UnknownCodes | None
    fitted_from: Path | None

    @classmethod
    def checked(
        cls,
        data_dir: object,
        split: object,
        transforms: object,
        normalization: Normalization | None,
        unknown_codes: UnknownCodes | None,
        fitted_from: object,
    ) -> "Preparation":
        """From the user's arguments. No file is looked at yet: it may still be on its way."""
        if not isinstance(transforms, list | tuple | None):
            raise SettingError(f"transforms={transforms!r} is not valid: use a list of Transforms.")
        return cls(
            arguments.path("data_dir", data_dir),
            None if split is None else Split._revive("split", split),
            tuple(Transform._revive("transforms", each) for each in transforms or ()),
            arguments.one_of("normalization", normalization, (*get_args(Normalization), None)),
            arguments.one_of("unknown_codes", unknown_codes, (*get_args(UnknownCodes), None)),
            arguments.optional_path("fitted_from", fitted_from),
        )

    @cached_property
    def donor(self) -> Donor | None:
        """Read once: training may overwrite the checkpoint that it started from."""
        return Donor.read(self.fitted_from) if self.fitted_from else None

    def run(self, cache: Cache, executor: Executor | str | None) -> Events:
        transforms, fit_settings = self._fit_settings()
        source = Source.find(self.data_dir, self.split, cache, may_invent=self.donor is None)
        settings = {"version": VERSION, "split": source.split_identity, **fit_settings}
        if self.donor:
            settings["fitted_from"] = hashlib.sha256(self.donor.content).hexdigest()

        def build(workspace: Workspace) -> dict[str, Any]:
            with open_executor(executor) as pool:
                return _Build(source, transforms, workspace, pool).run(fit_settings, self.donor)

        entry = cache.entry(
            "events", settings=settings, sources=source.hashes, origin=self.data_dir, build=build
        )
        return Events(entry, source.layout.codes_file, self.donor)

    def _fit_settings(self) -> tuple[tuple[Transform, ...], dict[str, Any]]:
        if self.donor is None:
            return self.transforms, {
                "transforms": identify_all(self.transforms),
                "normalization": self.normalization or "zscore",
                "unknown_codes": self.unknown_codes or "unk",
            }
        fit = self.donor.fit
        for name in ("normalization", "unknown_codes"):
            if getattr(self, name) not in (None, fit.settings[name]):
                raise SettingError(
                    f"{name}={getattr(self, name)!r} differs from the {fit.settings[name]!r} of "
                    f"fitted_from. Leave {name} out: the fit brings its own."
                )
        return fit.match(self.transforms), fit.settings


@dataclass(frozen=True)
class _Build:
    source: Source
    transforms: tuple[Transform, ...]
    workspace: Workspace
    executor: Executor

    def run(self, fit_settings: dict[str, Any], donor: Donor | None) -> dict[str, Any]:
        root = self.workspace.root
        self._check_columns()
        cohort = enrol(self.source, self.workspace, self.executor)
        self.workspace.make(
            root / _FIT, lambda: donor.content if donor else self._fit(cohort, fit_settings)
        )
        tasks = {
            root / shard_name(member.number): partial(encode, member, root / _FIT, self.transforms)
            for member in cohort.members
        }
        self.workspace.make_all(tasks, self.executor, "Encoding shards")

        indexes, tallies = zip(*map(read_shard_index, tasks), strict=True)
        index = pl.concat([index.with_columns(shard=n) for n, index in enumerate(indexes)])
        subjects = cohort.subjects.join(index, on="subject_id", maintain_order="left")
        self.workspace.make(root / _SUBJECTS, partial(frame_bytes, subjects))
        noticed = {
            "values masked, as they are not finite": subjects["n_non_finite"].sum(),
            "times rounded down to the microsecond": subjects["n_rounded"].sum(),
            "subjects of the split file have no rows": self.source.count_absent(
                subjects["subject_id"]
            ),
        }
        self._check_transforms(fit_settings)
        return {
            "n_shards": len(tasks),
            "n_subjects": len(subjects),
            "n_rows": subjects["n_rows"].sum(),
            "n_stored": (subjects["n_static"] + subjects["n_measurements"]).sum(),
            "splits": cohort.split_sizes(),
            "tally": dict(sorted(sum(map(Counter, [*tallies, noticed]), Counter()).items())),
            "zoned": cohort.zoned,
            "digests": cohort.digests(),
        }

    def _fit(self, cohort: Cohort, settings: dict[str, Any]) -> bytes:
        cohort.require_training(self.source)
        fitter = Fitter(cohort.members, self.workspace, self.executor)
        drops_unknown = settings["unknown_codes"] == "drop"
        summaries, table = fitter.fit(self.transforms, settings["normalization"], drops_unknown)
        split = {**self.source.split_identity, "n_subjects": cohort.split_sizes()}
        return Fit(settings, {"split": split, **cohort.digests()}, summaries, table).to_bytes()

    def _check_transforms(self, settings: dict[str, Any]) -> None:
        then, now = settings["transforms"], identify_all(self.transforms)
        if json.dumps(then, sort_keys=True) != json.dumps(now, sort_keys=True):
            raise DataError(
                f"A field of {list(self.transforms)}, or a file that one names, changed during "
                "the preparation. Run again, and keep no state in a transform."
            )

    def _check_columns(self) -> None:
        for column in extra_columns(self.transforms):
            if not any(column in shard.column_names() for shard in self.source.shards.values()):
                raise DataError(
                    f"A transform needs the column {column!r}, and no shard in {self.source.root} "
                    "has it. Correct the transform's `columns`, or leave the transform out."
                )
