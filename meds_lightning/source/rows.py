"""The canonical form of MEDS rows: by subject, statics first, then by time, ties in file order."""

from typing import cast

import numpy as np
import polars as pl
import pyarrow as pa

from meds_lightning.arrays import Array, Ints
from meds_lightning.source.columns import TIME

ROW_SCHEMA = pl.Schema(
    {"subject_id": pl.Int64(), "time": TIME, "code": pl.String(), "numeric_value": pl.Float32()}
)
NO_TIME = np.iinfo(np.int64).min


def times_of(times: pl.Series) -> Ints:
    """Microseconds since 1970, with `NO_TIME`, which sorts first, for a missing time."""
    if times.dtype == TIME:  # NumPy's missing time has the bits of NO_TIME.
        return times.to_numpy().view(np.int64)
    return times.to_physical().fill_null(NO_TIME).to_numpy()


def time_series(times: Ints) -> pl.Series:
    """The reverse of `times_of`."""
    return cast(pl.Series, pl.from_arrow(pa.array(times, mask=times == NO_TIME))).cast(TIME)


def index_in(codes: pl.Series, known: pl.Series) -> Array:
    """The position of each code among the distinct `known` ones, or -1."""
    numbers = codes.cast(pl.Enum(known), strict=False).to_physical()
    return numbers.cast(pl.Int32).fill_null(-1).to_numpy()


def index_in_sorted(codes: pl.Series, known: pl.Series) -> Ints:
    """As `index_in`, with the first of equal ones. Its cost hardly grows with `known`."""
    if known.is_empty() or codes.is_empty():
        return np.full(len(codes), -1)
    at = known.search_sorted(codes.fill_null(""), side="left").clip(upper_bound=len(known) - 1)
    return np.where(known.gather(at).eq_missing(codes).to_numpy(), at.to_numpy().astype(int), -1)


def factorize(codes: pl.Series) -> tuple[pl.Series, Ints]:
    """The distinct codes in order, a null among them, and each element's position there."""
    text = codes.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    encoded = text.dictionary_encode(null_encoding="encode")
    distinct = cast(pl.Series, pl.from_arrow(encoded.dictionary)).alias("code")
    order = distinct.arg_sort()
    rank = np.empty(len(order), np.int64)
    rank[order.to_numpy()] = np.arange(len(order))
    return distinct.gather(order), rank.take(encoded.indices.to_numpy())


def finite_values(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows with NaN and infinite values missing."""
    value = pl.col("numeric_value")
    return rows.with_columns(pl.when(value.is_finite()).then(value))
