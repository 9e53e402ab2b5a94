"""A dataset with its split and its `code_map`, fingerprinted: the first stage of a preparation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from meds_lightning.cache import (
    Cache,
    Entry,
    Fingerprint,
    Storage,
    Workspace,
    frame_bytes,
    open_executor,
    read_frame,
)
from meds_lightning.cache.entries import hash_of
from meds_lightning.cohort.cohort import Cohort, survey
from meds_lightning.errors import DataError, SettingError, SettingWarning, warn_user
from meds_lightning.settings.recipes import identify
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.source import (
    CodedRows,
    DatasetFiles,
    Shard,
    code_map,
    find_dataset_files,
    modifiers,
    read_split_file,
)
from meds_lightning.source.code_map import CodeMap
from meds_lightning.source.ingest import Ingested, ingest
from meds_lightning.source.modifiers import Modifiers
from meds_lightning.source.row_files import RowFile
from meds_lightning.splits import PatientSplit, PredefinedSplit, Split, assign_checked

MAX_SHARDS = 50_000  # Each is mapped, and Linux allows a process 65,530 maps.


@dataclass(frozen=True)
class Source:
    root: Path
    paths: DatasetFiles
    files: dict[str, Fingerprint]
    """The shards under their names, and the files that decide the split."""
    split: Split
    split_identity: dict[str, Any]
    map_file: Fingerprint | None
    cache: Cache
    executor: Executor | str | None
    modifiers: Modifiers = field(default_factory=Modifiers)

    @classmethod
    def find(
        cls, storage: Storage, split: Split | None, map_path: Path | None, may_invent_split: bool
    ) -> "Source":
        """`may_invent_split` allows a random split where none is given or found."""
        root = storage.data_dir
        paths = find_dataset_files(storage.data_dir)
        if len(paths.shards) > MAX_SHARDS:
            raise DataError(
                f"{root} has {len(paths.shards):,} shards, and the limit is {MAX_SHARDS:,}. "
                "Write the subjects to fewer, larger files."
            )
        split = split or _default_split(root, paths, may_invent_split)
        cache = storage.open_cache(paths.shards.values())

        named = paths.shards | ({"//splits": paths.split_file} if paths.split_file else {})
        by_path = {file.path: file for file in cache.fingerprint(named.values())}
        files = {name: by_path[path] for name, path in named.items()}

        def sha256(path: Path) -> str:
            [file] = cache.fingerprint([path])
            files[f"//{file.digest}"] = file
            return file.digest

        identity = identify(split._in_one_spelling(), sha256)  # noqa: SLF001
        map_file = cache.fingerprint([map_path])[0] if map_path else None
        source = cls(root, paths, files, split, identity, map_file, cache, storage.executor)
        return replace(source, modifiers=Modifiers.of(paths.about_file, source.has_column))

    def following(self, fit_settings: Mapping[str, Any]) -> "Source":
        """Read as a borrowed fit's own source was: with modifiers only if that had any."""
        theirs = fit_settings.get(modifiers.SETTING, ())
        return replace(self, modifiers=self.modifiers.following(theirs, self.has_column))

    @property
    def modifier_settings(self) -> dict[str, Any]:
        """For a new fit to keep. Empty without modifiers."""
        names = self.modifiers.names
        return {modifiers.SETTING: list(names)} if names else {}

    @property
    def hashes(self) -> dict[str, str]:
        return {name: file.digest for name, file in self.files.items()}

    @property
    def digest(self) -> str:
        """Of the shards, and of the files that decide the split."""
        return hash_of(sorted(self.hashes.values()))[:16]

    @property
    def rows_digest(self) -> str:
        """Of the shards and the `code_map`, which make the rows, however those are split."""
        shards = sorted(self.files[name].digest for name in self.paths.shards)
        return hash_of([shards, self.map_identity])[:16]

    @property
    def map_identity(self) -> dict[str, Any]:
        """The part of a cache key that says how codes are rewritten. Empty if they are not."""
        identity = self.modifier_settings
        if self.map_file is not None:
            identity["code_map"] = {"version": code_map.VERSION, "sha256": self.map_file.digest}
        return identity

    @property
    def shards(self) -> dict[str, Shard]:
        to_fold = self.modifiers.to_fold
        return {name: Shard(self.files[name], to_fold) for name in self.paths.shards}

    def entry(
        self,
        kind: str,
        settings: dict[str, Any],
        build: Callable[[Workspace], dict[str, Any]],
        also_from: Iterable[Path] = (),
    ) -> Entry:
        """The entry of this kind, built if need be. It is as private as those files too."""
        cache = self.cache.also_from(also_from)
        return cache.entry(
            kind, settings=settings, sources=self.hashes, origin=self.root, build=build
        )

    def ingest(self, columns: Sequence[str]) -> Ingested:
        return ingest(self.cache, self.shards, self.root, columns, self.executor)

    def rows(self, columns: Sequence[str]) -> Iterator[CodedRows]:
        """The rows a part at a time: mapped, but not cut."""
        ingested = self.ingest(columns)
        mapping = self._read_map()
        for name in ingested.parts:
            rows = RowFile(ingested.entry.file(name)).read()
            yield mapping.apply(rows) if mapping else rows

    @contextmanager
    def open_cohort(
        self, columns: Sequence[str], workspace: Workspace
    ) -> Iterator[tuple[Cohort, Executor]]:
        """The cohort and an executor, while an entry is built. Its rows also have `columns`."""
        with open_executor(self.executor) as executor:
            ingested = ingest(self.cache, self.shards, self.root, columns, executor)
            try:
                yield self._enrol(ingested, workspace, executor), executor
                self._check_files()
            except (DataError, SettingError):  # A refused run leaves no patients' rows behind.
                if ingested.entry.is_new:
                    self.cache.discard(ingested.entry)
                raise

    def describe_origin(self, cohort: Cohort) -> dict[str, Any]:
        """What a fit keeps of where it was made."""
        split = {**self.split_identity, "n_subjects": cohort.split_sizes()}
        return {"split": split, **cohort.digests(), "rows": self.rows_digest}

    def has_column(self, name: str) -> bool:
        return any(name in shard.column_names() for shard in self.shards.values())

    def count_absent(self, subject_ids: pl.Series) -> int:
        """How many subjects the split file lists besides these. A missing shard shows up here."""
        own = self.split.path if isinstance(self.split, PredefinedSplit) else None
        path = own or self.paths.split_file
        if path is None:
            return 0
        listed = read_split_file(Path(path))["subject_id"]
        return len(listed.filter(~listed.is_in(subject_ids.implode())))

    def require_training(self, cohort: Cohort) -> None:
        sizes = cohort.split_sizes()
        if TRAIN not in sizes:
            raise DataError(
                f"{self.split} finds no training subjects in {self.paths.split_file or self.root}: "
                f"of {len(cohort.subjects):,} subjects, the splits have {sizes or 'none'}. Check "
                "the split's ids and names, pass another split, or pass fitted_from to use a fit "
                "made elsewhere."
            )

    def _enrol(self, ingested: Ingested, workspace: Workspace, executor: Executor) -> Cohort:
        mapping = self._read_map()

        def assign() -> bytes:
            subjects = survey(ingested, self.shards, mapping, executor)
            subjects = assign_checked(self.split, self._with_given_split(subjects, ingested))
            self._check_files()
            return frame_bytes(subjects)

        # Stored, so that a resumed build keeps its split even if a user's `assign` would not.
        path = workspace.scratch / "subjects.arrow"
        workspace.make(path, assign)
        return Cohort.of(read_frame(path), ingested, mapping, workspace)

    def _with_given_split(self, subjects: pl.DataFrame, ingested: Ingested) -> pl.DataFrame:
        if self.paths.split_file:
            given = read_split_file(self.paths.split_file).rename({"split": "given_split"})
            return subjects.join(given, on="subject_id", how="left")
        folders = self.paths.folder_splits()
        by_part = pl.Series(
            [folders.get(name) for name in ingested.parts.values()], dtype=pl.String
        )
        return subjects.with_columns(given_split=by_part.gather(subjects["part"]))

    def _read_map(self) -> CodeMap | None:
        if self.map_file is None:
            return None
        mapping = CodeMap.read(self.map_file.path)
        self.map_file.check()  # What is made with it is cached under its fingerprint.
        return mapping

    def _check_files(self) -> None:
        for file in self.files.values():
            file.check()


def _default_split(root: Path, paths: DatasetFiles, may_invent: bool) -> Split:
    if paths.split_file or paths.folder_splits() or not may_invent:
        return PredefinedSplit()
    warn_user(
        f"{root} has no split file and no split folders, so {PatientSplit()} is used. "
        "Pass a split to choose your own.",
        SettingWarning,
    )
    return PatientSplit()
