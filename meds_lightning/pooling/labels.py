"""Joining the sites' label folders of one name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from meds_lightning.errors import DataError
from meds_lightning.findings import Tally
from meds_lightning.labels.files import KEYS, VALUE_COLUMNS, check_zones
from meds_lightning.labels.specs import Labels
from meds_lightning.labels.values import column_of, filled_meds_columns
from meds_lightning.pooling.sites import Site
from meds_lightning.source.columns import ID_NAMES, Columns, id_column, require
from meds_lightning.source.files import CSV, PARQUET, find_files, format_of, read_table

_FOLDER = "labels"
_NOT_LABELS = {*KEYS, *ID_NAMES, *VALUE_COLUMNS, "", "__index_level_0__"}


@dataclass(frozen=True)
class _LabelFile:
    site: str
    path: Path
    place: Path
    """Where it goes, within the pool's folder of labels."""
    frame: pl.DataFrame
    is_zoned: bool


def label_files(root: Path) -> list[Path]:
    folder = root / _FOLDER
    return find_files(folder, (*PARQUET, *CSV), _FOLDER) if folder.is_dir() else []


def pool_labels(sites: Sequence[Site], out: Path, tally: Tally) -> None:
    """Files keep their places, so a folder holds what it held, for all sites. A task at a time."""
    tasks = defaultdict[str, list[tuple[Site, Path]]](list)
    for site in sites:
        for path in label_files(site.root):
            tasks[_place(site, path).parts[0]].append((site, path))

    for task, found in tasks.items():
        own = tally.about(f"{_FOLDER}/{task}")
        opened = [(site, _open(path)) for site, path in found]
        files = [_read(site, columns, own) for site, columns in opened if len(columns.table)]
        _check_kinds(task, files)
        is_zoned = check_zones({file.path: file.is_zoned for file in files})
        for site in sites:
            if all(file.site != site.name for file in files):
                own.doubt(len(site.subjects), f"subject(s) of {site.name!r} lack these labels")
        for place in sorted({file.place for file in files}):
            frames = [file.frame for file in files if file.place == place]
            _write(pl.concat(frames, how="diagonal_relaxed"), out / _FOLDER / place, is_zoned)


def _open(path: Path) -> Columns:
    return Columns(path, read_table(path, [ID_NAMES, "prediction_time"], VALUE_COLUMNS))


def _place(site: Site, path: Path) -> Path:
    name = path.name[: -len(format_of(path))] + ".parquet"
    return path.relative_to(site.root / _FOLDER).with_name(name)


def _read(site: Site, file: Columns, tally: Tally) -> _LabelFile:
    names = file.table.column_names
    require(file.path, names, id_column(names), "prediction_time")
    columns = [file.subject_ids(), file.complete(file.times("prediction_time"))]
    for name in filled_meds_columns(file):
        [values] = Labels(file.path, name).read([file])
        columns.append(values.alias(name))
    columns += [column_of(file, name).anything(name) for name in names if name not in _NOT_LABELS]

    # The id of a subject without rows here may be someone else's at another site.
    old, new = site.subjects["original_id"], site.subjects["subject_id"]
    ids = pl.col("subject_id").replace_strict(old, new, default=None)
    frame = pl.DataFrame(columns).with_columns(ids)
    n_lost = frame["subject_id"].null_count()
    tally.doubt(n_lost, f"label(s) of {site.name!r} are left out, as their subject has no rows")
    is_zoned = bool(file.is_zoned("prediction_time"))
    kept = frame.drop_nulls("subject_id")
    return _LabelFile(site.name, file.path, _place(site, file.path), kept, is_zoned)


def _check_kinds(task: str, files: Sequence[_LabelFile]) -> None:
    """The sites must have their labels in the same columns, and one kind of value in a column."""
    kinds = defaultdict[str, set[tuple[str, str]]](set)
    for file in files:
        kinds[file.site] |= {(name, _kind(it)) for name, it in file.frame[:, 2:].schema.items()}
    sites = list(kinds)
    for site in sites[1:]:
        first, second = kinds[sites[0]], kinds[site]
        differing = {name for name, _ in first ^ second}
        if any(name in VALUE_COLUMNS for name, _ in first | second):  # The others may be notes.
            in_both = dict(first).keys() & dict(second).keys()
            differing &= in_both | set(VALUE_COLUMNS)
        if differing:
            raise DataError(
                f"{_FOLDER}/{task} holds other kinds of label at {sites[0]!r} and at {site!r}: "
                f"{dict(sorted(first))} and {dict(sorted(second))}. Write both the same way or, "
                "if they are two tasks, give them two names."
            )


def _kind(dtype: pl.DataType) -> str:
    if dtype.is_numeric():
        return "number"
    return "text" if dtype in (pl.String, pl.Categorical, pl.Enum) else str(dtype.base_type())


def _write(labels: pl.DataFrame, path: Path, is_zoned: bool) -> None:
    if is_zoned:
        labels = labels.with_columns(pl.col("prediction_time").dt.replace_time_zone("UTC"))
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without Arrow's own schema, whose `large_string` the MEDS validator refuses.
    pq.write_table(labels.to_arrow(compat_level=pl.CompatLevel.oldest()), path, store_schema=False)
