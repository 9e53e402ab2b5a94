"""Finding and opening the user's files. A path is never a pattern."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from meds_lightning.errors import DataError, MissingPathError
from meds_lightning.settings.spelling import folded
from meds_lightning.source.text_tables import read_text_table

PARQUET = (".parquet", ".pq", ".parq", ".parquet.gzip", ".parquet.snappy")
CSV = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
"""Tables as text. The suffix says whether one is compressed, and its header how it is separated."""
ID_NAMES = ("subject_id", "patient_id")  # The second is MEDS 0.3.0's.
BIDS_ID = "participant_id"
ANY_ID = (*ID_NAMES, BIDS_ID)


def format_of(path: Path) -> str:
    """The file's suffix if it is one of ours, which may have two parts, and otherwise ""."""
    return next(filter(path.name.lower().endswith, (*PARQUET, *CSV)), "")


def is_csv(path: Path) -> bool:
    return format_of(path) in CSV


def find_files(root: Path, suffixes: tuple[str, ...], argument: str) -> list[Path]:
    """`root` if it is a file, or else the visible files below it, by sorted path."""
    if not root.exists():
        raise MissingPathError(f"{argument} is {root}, which does not exist. Check the path.")
    if not root.is_dir():
        return [root]

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed ({error.strerror}). Check it.")

    found: list[Path] = []
    visited = set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        real = Path(folder).resolve()
        if real in visited:  # A link to a folder that was seen.
            folders.clear()
            continue
        visited.add(real)
        # Writers keep unfinished output in folders such as `_temporary`.
        folders[:] = sorted(name for name in folders if not name.startswith((".", "_")))
        paths = [Path(folder, name) for name in names if not name.startswith(".")]
        wanted = [path for path in paths if path.name.lower().endswith(suffixes)]
        maybe_folders = [path for path in paths if not path.suffix]
        broken = [path for path in wanted + maybe_folders if not path.exists()]
        if broken:
            raise MissingPathError(f"{broken[0]} is a link to nothing. Restore it or remove it.")
        found += wanted
    return sorted(found)


@contextmanager
def open_parquet(path: Path, dictionaries: list[str] | None = None) -> Iterator[pq.ParquetFile]:
    """Opens with pyarrow, which unlike polars never looks at the columns that nobody asks for."""
    try:
        with pa.OSFile(str(path)) as file:
            yield pq.ParquetFile(
                file,
                read_dictionary=dictionaries,
                pre_buffer=False,
                buffer_size=1 << 20,  # Or a whole column of a row group is read at once.
                coerce_int96_timestamp_unit="us",  # Spark's times would overflow after 2262.
            )
    except FileNotFoundError as error:
        raise MissingPathError(f"{path} does not exist. Check the path.") from error
    except PermissionError as error:
        raise DataError(f"{path} cannot be read (permission denied). Ask its owner.") from error
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise DataError(
            f"{path} is not a readable parquet file ({error}). "
            "If it is truncated, copy or write it again. If it is not data, move it away."
        ) from error


def read_table(
    path: Path,
    required: Sequence[str | tuple[str, ...]] = (ANY_ID,),
    optional: Sequence[str] = (),
) -> pa.Table:
    """A small parquet or CSV file. Every column of a CSV file is text, so nothing is guessed.

    Args:
        path: The file.
        required: The names by which a CSV file's header is found. Of a tuple, any one will do.
            The caller refuses a table that lacks one.
        optional: Other names. Columns take the spelling of these, and of the required ones.
    """
    choices = [(names,) if isinstance(names, str) else names for names in required]

    def share_found(cells: list[str]) -> float:
        found = set(map(bare_name, cells))
        return sum(not found.isdisjoint(map(bare_name, names)) for names in choices) / len(choices)

    if is_csv(path):
        table = read_text_table(path, share_found)
    else:
        with open_parquet(path) as file:
            table = file.read(use_threads=False)
    given = table.column_names
    known = [name for names in (*choices, optional) for name in names]
    spellings = {bare_name(name): name for name in known if name not in given}
    renamed = table.rename_columns([spellings.get(bare_name(name), name) for name in given])
    return renamed.replace_schema_metadata(table.schema.metadata)


def bare_name(name: str) -> str:
    """A column's name without what makes no difference: case, spaces, hyphens and underscores."""
    return re.sub(r"^#|[-.]", "", folded(name))


def parquet_columns(path: Path) -> list[str]:
    """The names of a parquet file's columns, from its footer alone."""
    with open_parquet(path) as file:
        return file.schema_arrow.names
