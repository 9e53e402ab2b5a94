"""One type for each column that several files have, which changes none of their values."""

from pathlib import Path

import polars as pl
import pyarrow as pa

from meds_lightning.errors import DataError
from meds_lightning.source.files import open_parquet
from meds_lightning.source.row_files import RowFile
from meds_lightning.source.rows import ROW_SCHEMA
from meds_lightning.source.sorting import RunsByFile

_UNITS = ("ms", "us", "ns")
_REMEDY = "Rename the column, or write it the same way in every file."


def common_schema(by_file: RunsByFile) -> tuple[pl.Schema, list[str]]:
    """The types, and which columns beyond the standard ones had a zone."""
    schemas = {p: RowFile(runs[0]).read(slice(0)).to_frame() for p, runs in by_file.items()}
    common = pl.DataFrame()
    for path, own in schemas.items():
        try:
            common = pl.concat([common, own], how="diagonal_relaxed")
        except pl.exceptions.PolarsError as error:
            raise DataError(
                f"A column of {path} has a type that does not go with that in the files before it "
                f"({str(error).splitlines()[0]}). {_REMEDY}"
            ) from error
    schema = common.schema
    for name, kind in list(schema.items()):
        if isinstance(kind, pl.Datetime | pl.Duration):  # Polars chooses the coarsest unit.
            kinds = [own.schema[name] for own in schemas.values()]
            units = [k.time_unit for k in kinds if isinstance(k, pl.Datetime | pl.Duration)]
            schema[name] = type(kind)(max(units, key=_UNITS.index))
    return schema, _check_values(by_file, schema)


def _check_values(by_file: RunsByFile, schema: pl.Schema) -> list[str]:
    """Refuse a column that `schema` would change, and list those with zoned times."""
    names = [name for name in schema if name not in ROW_SCHEMA]
    if not names:
        return []
    example: dict[tuple[str, bool], Path] = {}
    for path, runs in by_file.items():
        with open_parquet(path) as file:
            zoned = {field.name for field in file.schema_arrow if _has_zone(field.type)}
        for run in runs:
            for column in RowFile(run).read().to_frame()[names]:
                if column.null_count() == len(column):
                    continue
                if _is_lossy(column, schema[column.name]):
                    raise DataError(
                        f"Column {column.name!r} of {path} holds {column.dtype}, which would not "
                        f"survive as {schema[column.name]}, the type that other files force on "
                        f"it. {_REMEDY}"
                    )
                example.setdefault((column.name, column.name in zoned), path)
    for name in names:
        if (name, True) in example and (name, False) in example:
            raise DataError(
                f"The times in column {name!r} have a zone in {example[name, True]} and none in "
                f"{example[name, False]}. {_REMEDY}"
            )
    return [name for name in names if (name, True) in example]


def _has_zone(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) and kind.tz is not None


def _is_lossy(column: pl.Series, common: pl.DataType) -> bool:
    """Numbers in one file make numbers of another's times, and floats round a 64-bit id."""
    if column.dtype == common:
        return False
    if column.dtype.is_integer() and common.is_float():
        return (column.cast(pl.Float64).abs() >= 2**53).any()
    if column.dtype.is_temporal() and not common.is_temporal():
        return True
    if column.dtype.is_nested() != common.is_nested():
        return True
    try:
        cast = column.cast(common)
        return common != pl.String and not cast.cast(column.dtype).equals(column)
    except pl.exceptions.PolarsError:
        return True
