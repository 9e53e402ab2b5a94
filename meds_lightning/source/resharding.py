"""Writing a MEDS dataset from files that spread a subject's rows."""

import json
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import meds
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from meds_lightning.cache import Fingerprint, Workspace
from meds_lightning.cache.workspace import run_all
from meds_lightning.errors import DataError
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.settings.arguments import DAY
from meds_lightning.settings.split_names import TRAIN
from meds_lightning.source import life
from meds_lightning.source.columns import id_column
from meds_lightning.source.common_types import common_schema as common_schema
from meds_lightning.source.common_types import refuse_lossy_types as refuse_lossy_types
from meds_lightning.source.dataset_files import (
    SPLIT_FILE_NAMES,
    DatasetFiles,
    find_dataset_files,
    find_rows_as_text,
)
from meds_lightning.source.frames import fold
from meds_lightning.source.metadata import read_split_file
from meds_lightning.source.row_files import RowFile
from meds_lightning.source.rows import ROW_SCHEMA, time_series
from meds_lightning.source.shards import Shard, times_are_zoned
from meds_lightning.source.sorting import (
    Merge,
    RunsByFile,
    count_rows,
    plan_merges,
    run_paths,
    sort_segment,
    tally_of,
)
from meds_lightning.source.staging import staged as staged

_NOT_EXTRA = {*ROW_SCHEMA, "__index_level_0__"}  # The last is the index of pandas.
_GROUP_ROWS = 250_000


@dataclass(frozen=True)
class Resharded:
    n_files: int
    n_shards: int
    n_subjects: int
    n_rows: int
    tally: Tally


def reshard(source: Path, out: Path) -> Resharded:
    """Each subject gets one shard, and rows of one time keep the order of their files' names.

    `out` appears whole or not at all.
    """
    as_text = find_rows_as_text(source)
    if as_text:
        raise DataError(
            f"{as_text[0]} holds rows as text, which would be left out. Save it as parquet, with "
            "timestamps in 'time', and move the text file away."
        )
    files = find_dataset_files(source)
    with staged(out, [source], files.shards.values()) as (folder, workspace, executor):
        return _write(source, files, workspace, folder, executor)


def _write(
    source: Path, files: DatasetFiles, workspace: Workspace, out: Path, executor: Executor
) -> Resharded:
    by_file = sort_files(list(files.shards.values()), workspace, executor)
    runs = [run for own in by_file.values() for run in own]
    if not runs:
        raise DataError(f"The files in {source} have no rows. Check what wrote them.")
    tally = tally_of(by_file)
    counts = count_rows(runs, source)
    _check_joined(by_file, tally)
    _write_metadata(files, by_file, out)
    if not files.split_file and files.folder_splits() and not _named_splits(files):
        tally.note(len(files.folder_splits()), "file(s) named like a split, but not taken for one")
    merges = plan_merges(runs, counts)
    schema = common_schema(by_file)
    refuse_lossy_types(by_file, schema)
    data = out / meds.data_subdirectory
    data.mkdir()
    paths = (data / f"{number:05}.parquet" for number in range(len(merges)))
    write = partial(write_shard, schema=schema, zoned=bool(times_are_zoned(tally)))
    run_all([partial(write, *it) for it in zip(merges, paths, strict=True)], executor, "Writing")
    return Resharded(len(by_file), len(merges), len(counts), int(counts["n_rows"].sum()), tally)


def sort_files(
    paths: list[Path],
    workspace: Workspace,
    executor: Executor,
    modifiers: Mapping[Path, tuple[str, ...]] | None = None,
) -> RunsByFile:
    """A file's `modifiers` become part of its codes."""
    files = executor.map(Fingerprint.of, paths)
    modifiers = modifiers or {}
    shards = [Shard(file, modifiers.get(file.path, ())) for file in files]
    extra: list[str] = []
    for names in map(Shard.column_names, shards):
        extra += [name for name in names if name not in (*_NOT_EXTRA, id_column(names), *extra)]
    workspace.scratch.mkdir()
    runs: RunsByFile = {}
    tasks = {}
    for number, shard in enumerate(shards):
        for segment in shard.segments(extra):
            own = run_paths(workspace.scratch, number, segment)
            tasks[own] = partial(sort_segment, segment)
            runs.setdefault(shard.file.path, []).extend(own)
    workspace.make_groups(tasks, executor, "Reading files")
    return runs


def _check_joined(by_file: RunsByFile, tally: Tally) -> None:
    """Count the subjects of several files, and refuse if their births show different people."""

    def births(number: int, run: Path) -> pl.DataFrame:
        rows = RowFile(run).read()
        birth = time_series(life.time_of_first(rows, life.BIRTH)).to_physical()
        found = pl.DataFrame({"subject_id": rows.timeline.subject_id.copy(), "birth": birth})
        return found.with_columns(file=pl.lit(number))

    found = (births(n, run) for n, runs in enumerate(by_file.values()) for run in runs)
    subjects = (
        fold(found, pl.concat)
        .group_by("subject_id")
        .agg(
            is_joined=pl.col("file").n_unique() > 1,
            is_compared=pl.col("file").filter(pl.col("birth").is_not_null()).n_unique() > 1,
            differs=pl.col("birth").max() - pl.col("birth").min() > 366 * DAY,
        )
    )
    compared = subjects.filter("is_compared")
    n_differing = len(compared.filter("differs"))
    if 2 * n_differing > len(compared):
        raise DataError(
            f"Of {len(compared):,} subject(s) with a birth in several files, {n_differing:,} were "
            "born in different years. These seem to be different people who share ids, and their "
            "records would be merged. Give each dataset ids of its own first."
        )
    tally.note(len(subjects.filter("is_joined")), "subject(s) joined from several files, by id")
    tally.doubt(n_differing, "of the joined subjects have births over a year apart")


def write_shard(merge: Merge, path: Path, schema: pl.Schema, zoned: bool) -> None:
    rows = merge.read().to_frame().cast(schema)
    if zoned:  # As the labels' times are.
        rows = rows.with_columns(pl.col("time").dt.replace_time_zone("UTC"))
    groups = map(_as_meds, rows.iter_slices(_GROUP_ROWS))
    with pq.ParquetWriter(path, _as_meds(rows.clear()).schema, compression="zstd") as writer:
        for group in groups:
            writer.write_table(group)


def _as_meds(rows: pl.DataFrame) -> pa.Table:
    table = rows.to_arrow(compat_level=pl.CompatLevel.oldest())
    return table.set_column(2, "code", table["code"].cast(pa.string()))


def _write_metadata(files: DatasetFiles, by_file: RunsByFile, out: Path) -> None:
    codes = out / meds.code_metadata_filepath
    about = out / meds.dataset_metadata_filepath
    codes.parent.mkdir(parents=True)
    if files.codes_file:
        shutil.copyfile(files.codes_file, codes)
    else:
        found = (RowFile(run).codes().to_frame() for runs in by_file.values() for run in runs)
        names = fold(found, lambda batch: pl.concat(batch).unique())["code"].sort().to_list()
        blank = dict.fromkeys(("description", "parent_codes"), pa.nulls(len(names)))
        pq.write_table(pa.table({"code": names, **blank}, meds.CodeMetadataSchema.schema()), codes)
    about.write_bytes(files.about_file.read_bytes() if files.about_file else _about())
    for path in _other_metadata(files):
        copy = about.with_name(path.name)
        if not copy.exists():
            shutil.copyfile(path, copy)
    splits = read_splits(files, by_file)
    if splits is not None:
        table = splits.to_arrow().cast(meds.SubjectSplitSchema.schema())
        pq.write_table(table, out / meds.subject_splits_filepath)


def _other_metadata(files: DatasetFiles) -> list[Path]:
    """The files in the source's `metadata/`, but for the split's."""
    known = filter(None, (files.about_file, files.codes_file, files.split_file))
    folders = {path.parent for path in known if path.parent.name == "metadata"}
    paths = (path for folder in folders for path in folder.iterdir() if path.is_file())
    return sorted(path for path in paths if path.name not in SPLIT_FILE_NAMES)


def _named_splits(files: DatasetFiles) -> dict[str, str]:
    """Beside files that name no split, a lone `test.parquet` or `training.parquet` is a table."""
    named = files.folder_splits()
    has_several = TRAIN in named.values() and len(set(named.values())) > 1
    return named if has_several or len(named) == len(files.shards) else {}


def _about() -> bytes:
    return json.dumps(
        {"etl_name": "meds-lightning reshard", "meds_version": meds.__version__}
    ).encode()


def read_splits(files: DatasetFiles, by_file: RunsByFile) -> pl.DataFrame | None:
    """The split file's or, without one, those that folders name. None is made up."""
    if files.split_file:
        return read_split_file(files.split_file)
    named = {files.shards[name]: split for name, split in _named_splits(files).items()}

    def members() -> Iterator[pl.DataFrame]:
        for path, runs in by_file.items():
            if path not in named:
                continue
            for run in runs:
                yield RowFile(run).count_rows().select("subject_id", split=pl.lit(named[path]))

    if not named.keys() & by_file.keys():
        return None
    splits = fold(members(), lambda batch: pl.concat(batch).unique()).sort(pl.all())
    twice = splits.filter(pl.col("subject_id").is_duplicated())
    if len(twice):
        raise DataError(
            f"Subject {twice['subject_id'][0]} has rows in the folders of two splits, "
            f"{twice['split'][0]!r} and {twice['split'][1]!r}. Add a split file that gives each "
            "subject one, or rename the folders."
        )
    return splits
