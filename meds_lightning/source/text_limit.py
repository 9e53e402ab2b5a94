"""Refusing text that would not fit in memory, before it is spelled out for each row.

Parquet stores a repeated text once and compresses it, so a small file can hold terabytes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from meds_lightning.errors import DataError

_MAX_CODE_BYTES = 10_000
_MAX_TEXT_BYTES = 10_000_000
MAX_PART_BYTES = 4 << 30


@dataclass
class TextLimit:
    """The bytes of text that one task may still read from its row groups."""

    path: Path
    columns: list[str]
    """Those that hold text. They must be read as dictionaries."""
    room: int

    @classmethod
    def of(
        cls, path: Path, file: pq.ParquetFile, names: list[str], groups: range, n_parts: int
    ) -> Self:
        """Refuses at once if the file's footer shows that there is too much text."""
        text = [name for name in names if _is_text(file.schema_arrow.field(name).type)]
        limit = cls(path, text, n_parts * MAX_PART_BYTES)
        stored = 0
        for group in map(file.metadata.row_group, groups):
            for chunk in map(group.column, range(group.num_columns)):
                name = chunk.path_in_schema
                if name in names or name.partition(".")[0] in names:
                    stored += chunk.total_uncompressed_size
                limit._check_total(name, stored)
        return limit

    def check(self, batch: pa.RecordBatch) -> None:
        for name in self.columns:
            lengths = pc.binary_length(batch[name].dictionary)
            self._check_length(name, pc.max(lengths).as_py() or 0)
            if name != "code":  # Codes are never spelled out.
                size = pc.sum(lengths.take(batch[name].indices)).as_py() or 0
                self._check_total(name, size)
                self.room -= size

    def _check_length(self, name: str, n_bytes: int) -> None:
        limit = _MAX_CODE_BYTES if name == "code" else _MAX_TEXT_BYTES
        if n_bytes > limit:
            remedy = "Put notes in text_value, under a short code" if name == "code" else "Cut it"
            raise DataError(
                f"Column {name!r} of {self.path} has a text of {n_bytes:,} bytes or more, and the "
                f"limit is {limit:,}. {remedy}."
            )

    def _check_total(self, name: str, n_bytes: int) -> None:
        if n_bytes > self.room:
            raise DataError(
                f"Column {name!r} of {self.path} has too much text: the limit is "
                f"{MAX_PART_BYTES / 2**30:g} GiB for the rows that are read at once. Write the "
                "subjects to more, smaller files, or shorten the text."
            )


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
    )
