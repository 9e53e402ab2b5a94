"""One type for each column that several files have, which changes none of their values."""

from pathlib import Path

import polars as pl

from meds_lightning.errors import DataError
from meds_lightning.source.files import open_parquet
from meds_lightning.source.frames import stacked
from meds_lightning.source.row_files import RowFile
from meds_lightning.source.rows import ROW_SCHEMA
from meds_lightning.source.sorting import RunsByFile

_REMEDY = "Rename the column, or write it the same way in every file."


def common_schema(by_file: RunsByFile) -> pl.Schema:
    """A column beyond the standard ones that has a zone in any file is in UTC."""
    common = pl.DataFrame()
    zoned = set[str]()
    for path, runs in by_file.items():
        zoned |= _zoned_columns(path)
        try:
            common = stacked([common, RowFile(runs[0]).read(slice(0)).to_frame()])
        except pl.exceptions.PolarsError as error:
            raise DataError(
                f"A column of {path} has a type that does not go with that in the files before it "
                f"({str(error).splitlines()[0]}). {_REMEDY}"
            ) from error
    schema = common.schema
    for name in zoned - set(ROW_SCHEMA):
        kind = schema.get(name)
        if isinstance(kind, pl.Datetime):
            schema[name] = pl.Datetime(kind.time_unit, "UTC")
    return schema


def refuse_lossy_types(by_file: RunsByFile, schema: pl.Schema) -> None:
    """Refuse a column whose values `schema` would change."""
    names = [name for name in schema if name not in ROW_SCHEMA]
    if not names:
        return
    for path, runs in by_file.items():
        zoned = _zoned_columns(path)
        for run in runs:
            for column in RowFile(run).read().to_frame()[names]:
                name, common = column.name, schema[column.name]
                if column.null_count() == len(column):
                    continue
                if _is_lossy(column, common):
                    raise DataError(
                        f"Column {name!r} of {path} holds {column.dtype}, which would not survive "
                        f"as {common}, the type that other files force on it. {_REMEDY}"
                    )
                if getattr(common, "time_zone", None) and name not in zoned:
                    raise DataError(
                        f"The times in column {name!r} have a zone in another file, and none in "
                        f"{path}. {_REMEDY}"
                    )


def _zoned_columns(path: Path) -> set[str]:
    with open_parquet(path) as file:
        return {field.name for field in file.schema_arrow if getattr(field.type, "tz", None)}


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
