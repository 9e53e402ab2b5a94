"""Writing a MEDS dataset from files that spread a subject's rows."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import meds
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from meds_lightning.cache import Access, Fingerprint, Workspace, open_executor
from meds_lightning.cache.workspace import run_all
from meds_lightning.errors import DataError, SettingError
from meds_lightning.findings import (
    Tally,
)
from meds_lightning.source.columns import ID_NAMES
from meds_lightning.source.dataset_files import DatasetFiles, find_dataset_files
from meds_lightning.source.frames import fold
from meds_lightning.source.metadata import read_split_file
from meds_lightning.source.row_files import RowFile
from meds_lightning.source.rows import ROW_SCHEMA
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

_NOT_EXTRA = {*ROW_SCHEMA, *ID_NAMES, "__index_level_0__"}  # The last is the index of pandas.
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
    files = find_dataset_files(source)
    with staged(out, [source], list(files.shards.values())) as (folder, workspace, executor):
        return _write(source, files, workspace, folder, executor)


@contextmanager
def staged(
    out: Path, sources: list[Path], files: list[Path]
) -> Iterator[tuple[Path, Workspace, Executor]]:
    """A folder to make, which becomes `out` once it is whole, and is as private as those files."""
    target = out.resolve()
    for source in sources:
        if target.is_relative_to(source.resolve()):
            raise SettingError(
                f"{out} is within {source}, and would be read as data. Name another."
            )
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise SettingError(f"{out} exists and is not an empty folder. Remove it, or name another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as temporary,
        open_executor(None) as executor,
    ):
        workspace = Workspace(Path(temporary))
        yield workspace.root / "out", workspace, executor
        Access.of(files, target.parent).restrict_all(workspace.root / "out")
        if target.exists():
            target.rmdir()
        (workspace.root / "out").rename(target)


def _write(
    source: Path, files: DatasetFiles, workspace: Workspace, out: Path, executor: Executor
) -> Resharded:
    by_file = sort_files(list(files.shards.values()), workspace, executor)
    if not (runs := [run for own in by_file.values() for run in own]):
        raise DataError(f"The files in {source} have no rows. Check what wrote them.")
    tally, counts = tally_of(by_file), count_rows(runs, source)
    _write_metadata(files, by_file, out)
    merges, schema = plan_merges(runs, counts), common_schema(by_file)
    refuse_lossy_types(by_file, schema)
    (data := out / meds.data_subdirectory).mkdir()
    paths = (data / f"{number:05}.parquet" for number in range(len(merges)))
    write = partial(write_shard, schema=schema, zoned=bool(times_are_zoned(tally)))
    run_all([partial(write, *it) for it in zip(merges, paths, strict=True)], executor, "Writing")
    return Resharded(len(by_file), len(merges), len(counts), int(counts["n_rows"].sum()), tally)


def sort_files(paths: list[Path], workspace: Workspace, executor: Executor) -> RunsByFile:
    shards = list(map(Shard, executor.map(Fingerprint.of, paths)))
    names = (name for shard in shards for name in shard.column_names() if name not in _NOT_EXTRA)
    extra = list(dict.fromkeys(names))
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


def common_schema(by_file: RunsByFile) -> pl.Schema:
    """For each column, a type that holds what every file has in it."""
    common = pl.DataFrame()
    for path, runs in by_file.items():
        try:
            own = RowFile(runs[0]).read(slice(0)).to_frame()
            common = pl.concat([common, own], how="diagonal_relaxed")
        except pl.exceptions.PolarsError as error:
            raise DataError(
                f"A column of {path} has a type that does not go with that in the files before it "
                f"({str(error).splitlines()[0]}). Rename the column, or write it the same way."
            ) from error
    return common.schema


def refuse_lossy_types(by_file: RunsByFile, schema: pl.Schema) -> None:
    """Numbers in one file make numbers of another's times, and floats round a 64-bit id."""
    names = [name for name in schema if schema[name].is_numeric() and name not in ROW_SCHEMA]
    if not names:
        return
    for path, runs in by_file.items():
        for run in runs:
            for column in RowFile(run).read().to_frame()[names]:
                if _is_lossy(column, common := schema[column.name]):
                    raise DataError(
                        f"Column {column.name!r} of {path} holds {column.dtype}, which would not "
                        f"survive as {common}, the type that other files force on it. Rename the "
                        "column, or write it the same way in every file."
                    )


def _is_lossy(column: pl.Series, common: pl.DataType) -> bool:
    if column.dtype.is_integer() and common.is_float():
        return (column.cast(pl.Float64).abs() >= 2**53).any()
    return column.dtype.is_temporal() and column.null_count() < len(column)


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
    codes, about = out / meds.code_metadata_filepath, out / meds.dataset_metadata_filepath
    codes.parent.mkdir(parents=True)
    if files.codes_file:
        shutil.copyfile(files.codes_file, codes)
    else:
        found = (RowFile(run).codes().to_frame() for runs in by_file.values() for run in runs)
        names = fold(found, lambda batch: pl.concat(batch).unique())["code"].sort().to_list()
        blank = dict.fromkeys(("description", "parent_codes"), pa.nulls(len(names)))
        pq.write_table(pa.table({"code": names, **blank}, meds.CodeMetadataSchema.schema()), codes)
    beside = (path.with_name(about.name) for path in (files.codes_file, files.split_file) if path)
    given = next(filter(Path.is_file, beside), None)
    about.write_bytes(given.read_bytes() if given else _about())
    if (splits := read_splits(files, by_file)) is not None:
        table = splits.to_arrow().cast(meds.SubjectSplitSchema.schema())
        pq.write_table(table, out / meds.subject_splits_filepath)


def _about() -> bytes:
    return json.dumps(
        {"etl_name": "meds-lightning reshard", "meds_version": meds.__version__}
    ).encode()


def read_splits(files: DatasetFiles, by_file: RunsByFile) -> pl.DataFrame | None:
    """The split file's or, without one, those that folders name. None is made up."""
    if files.split_file:
        return read_split_file(files.split_file)
    named = {files.shards[name]: split for name, split in files.folder_splits().items()}

    def members() -> Iterator[pl.DataFrame]:
        for path, runs in by_file.items():
            if path not in named:
                continue
            for run in runs:
                yield RowFile(run).count_rows().select("subject_id", split=pl.lit(named[path]))

    if not named.keys() & by_file.keys():
        return None
    splits = fold(members(), lambda batch: pl.concat(batch).unique()).sort(pl.all())
    if len(twice := splits.filter(pl.col("subject_id").is_duplicated())):
        raise DataError(
            f"Subject {twice['subject_id'][0]} has rows in the folders of two splits, "
            f"{twice['split'][0]!r} and {twice['split'][1]!r}. Add a split file that gives each "
            "subject one, or rename the folders."
        )
    return splits
