"""Which files of a dataset are its shards, and which are its metadata."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from meds_lightning.cache.fingerprints import FileStat
from meds_lightning.errors import DataError
from meds_lightning.settings.split_names import is_standard, standardize
from meds_lightning.source.files import (
    CSV,
    ID_NAMES,
    PARQUET,
    bare_name,
    find_files,
    parquet_columns,
)
from meds_lightning.source.text_tables import read_header

_DATA, _METADATA = "data", "metadata"
_SPLIT_FILES = ("subject_splits", "patient_splits")
SPLIT_FILE_NAMES = [stem + suffix for stem in _SPLIT_FILES for suffix in (*PARQUET, *CSV)]
_LABEL_FOLDERS = {"labels", "tasks", "task_labels"}


@dataclass(frozen=True)
class DatasetFiles:
    shards: dict[str, Path]
    """By a name that does not change when the dataset moves, in sorted order."""
    split_file: Path | None
    codes_file: Path | None
    about_file: Path | None = None
    """`dataset.json`."""

    def folder_splits(self) -> dict[str, str]:
        """The split that each shard's path names, for the shards whose path names one."""
        places = {
            name: [part.removeprefix("split=") for part in _without_suffixes(name).parts]
            for name in self.shards
        }
        found = {name: next(filter(is_standard, parts), None) for name, parts in places.items()}
        if any(len(parts) > 1 and is_standard(parts[0]) for parts in places.values()):
            # Beside `train/`, a folder such as `calibration/` is a split too.
            found |= {n: parts[0] for n, parts in places.items() if len(parts) > 1 and not found[n]}
        standard = standardize(filter(None, found.values()))
        return {name: standard[split] for name, split in found.items() if split}


def find_dataset_files(data_dir: Path) -> DatasetFiles:
    """`data_dir` is a MEDS root, a folder of shards, or one parquet file."""
    top = _top(data_dir)
    files = find_files(top, PARQUET, "data_dir")
    folder = top if top.is_dir() else top.parent
    shards = {
        path.relative_to(folder).as_posix(): path
        for path in files
        if path == data_dir or _is_shard(path, path.relative_to(folder))
    }
    if not shards:
        raise DataError(
            f"There are no MEDS shards in {top}. Point data_dir at a folder that holds "
            f"{_DATA}/*.parquet, with the columns subject_id, time and code, or at one such file."
        )
    # Whoever points at `data/`, or at a file in it, still means that dataset's splits.
    roots = [folder.parent, folder] if folder.name == _DATA else [folder]
    split_file = find_split_file(*roots)
    below = [path for path in files if path.stem in _SPLIT_FILES and path.parent.name == _METADATA]
    if below and not split_file:
        raise DataError(
            f"{data_dir} is above the dataset {below[0].parent.parent}, whose split file would be "
            "ignored. Point data_dir at that dataset."
        )
    codes_file = _first(roots, ["codes.parquet"])
    about_file = _first(roots, ["dataset.json"])
    return DatasetFiles(shards, split_file, codes_file, about_file)


def find_split_file(*roots: Path) -> Path | None:
    """The split file, parquet or CSV, in a root's `metadata/` or in the root itself."""
    return _first(roots, SPLIT_FILE_NAMES)


def find_rows_as_text(data_dir: Path) -> list[Path]:
    """The CSV files among the shards that have the columns of one."""
    wanted = [set(map(bare_name, ID_NAMES)), {"code"}]

    def share_found(cells: list[str]) -> float:
        return sum(not names.isdisjoint(map(bare_name, cells)) for names in wanted) / len(wanted)

    top = _top(data_dir)
    found = []
    for path in find_files(top, CSV, "data_dir") if top.is_dir() else []:
        names = read_header(path, share_found)
        is_labels = "predictiontime" in map(bare_name, names)
        is_metadata = _METADATA in path.relative_to(top).parts
        if share_found(names) == 1 and not (is_labels or is_metadata):
            found.append(path)
    return found


def _top(data_dir: Path) -> Path:
    return data_dir / _DATA if (data_dir / _DATA).is_dir() else data_dir


def _is_shard(path: Path, relative: Path) -> bool:
    """Anything not known to be something else: a malformed shard is refused, not skipped."""
    if _METADATA in relative.parts[:-1]:
        return False
    names = _column_names(path, FileStat.of(path))
    # Some label files keep the time and the code of the event that they were made from.
    is_set_apart = bool(_LABEL_FOLDERS & set(_without_suffixes(relative).parts))
    is_labels = "prediction_time" in names and ("code" not in names or is_set_apart)
    is_splits = "split" in names and not names & {"time", "code"}
    is_codes = path.stem == "codes" and not names & set(ID_NAMES)
    return not (is_labels or is_splits or is_codes)


@lru_cache(maxsize=1024)
def _column_names(path: Path, _: FileStat) -> frozenset[str]:
    """Remembered while the file is unchanged, since `prepare_data` and each `setup` ask."""
    return frozenset(parquet_columns(path))


def _without_suffixes(name: str | Path) -> Path:
    path = Path(name)
    return path.parent / path.name.partition(".")[0]


def _first(roots: Sequence[Path], names: list[str]) -> Path | None:
    folders = (folder for root in roots for folder in (root / _METADATA, root))
    paths = (folder / name for folder in folders for name in names)
    # A link to nothing counts, so that it is reported, not replaced by an invented split.
    return next((path for path in paths if path.exists() or path.is_symlink()), None)
