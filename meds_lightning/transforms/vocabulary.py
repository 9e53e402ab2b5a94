"""The ids of codes, and the scale of their values."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.errors import DataError, SettingError
from meds_lightning.source import index_in

PAD, UNKNOWN = "<pad>", "<unk>"
"""How the two ids without a code are shown. A real code of the same name has an id of its own."""

_COUNTS = ("count", "n_subjects", "n_values")
_LARGEST = np.finfo(np.float32).max


def build_table(statistics: pl.DataFrame, tokens: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """A row for each training code and each declared token, sorted by code."""
    table = statistics
    if tokens:
        declared = pl.concat(tokens, how="diagonal_relaxed")
        meaning = pl.exclude("code").drop_nulls().first()
        declared = declared.select(pl.exclude(set(table.columns) - {"code"}))
        table = table.join(
            declared.group_by("code").agg(meaning), on="code", how="full", coalesce=True
        )
    if table.is_empty():
        raise DataError("No training row has a known code. Loosen the transforms that drop codes.")
    return table.with_columns(pl.col(_COUNTS).fill_null(0)).sort("code")


class Vocabulary:
    """0 is padding, the codes follow in sorted order, and the unknown code, if any, is last."""

    def __init__(
        self,
        table: pl.DataFrame,
        has_unknown: bool,
        descriptions: Callable[[], pl.DataFrame] | None = None,
    ) -> None:
        self._table, self._descriptions = table, descriptions
        self._codes = table["code"]
        self.unknown_index = len(table) + 1 if has_unknown else None
        """None if unknown codes are dropped."""
        ends = (1, int(has_unknown))
        self._center = np.pad(table["center"].to_numpy(), ends, constant_values=np.nan)
        self._scale = np.pad(table["scale"].to_numpy(), ends, constant_values=np.nan)

    def __len__(self) -> int:
        """The number of ids, with padding and the unknown code."""
        return len(self._center)

    def __getitem__(self, code: str) -> int:
        return self._ids[code]

    def __contains__(self, code: object) -> bool:
        return code in self._ids

    def __iter__(self) -> Iterator[str]:
        """The codes, in the order of their ids."""
        return iter(self._codes)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self._codes):,} codes, unknown_index={self.unknown_index})"

    def decode(self, ids: Any) -> Any:
        """The codes of an id, or of a list, array or tensor of them, in lists nested likewise."""
        return self._names[self._checked(ids), ...].tolist()

    def denormalize(self, ids: Any, values: Any) -> Any:
        """Values in their source's units: a tensor for a tensor, or else an array.

        Where a code has no training values, the value is returned as it is.
        """
        ids = self._checked(ids)
        center, scale = np.nan_to_num(self._center[ids]), np.nan_to_num(self._scale[ids], nan=1)
        if not hasattr(values, "new_tensor"):
            return np.asarray(values) * scale + center
        values = values if values.is_floating_point() and values.itemsize > 2 else values.float()
        return values * values.new_tensor(scale) + values.new_tensor(center)

    def to_frame(self) -> pl.DataFrame:
        """A row for each id: its code, training counts and statistics, meaning and description."""
        table = self._table
        source = pl.col("source_code") if "source_code" in table.columns else pl.lit(None)
        table = table.with_columns(source_code=pl.coalesce(source, "code"))
        if self._descriptions is not None:
            described = self._descriptions().rename({"code": "source_code", "description": "given"})
            table = table.join(described, on="source_code", how="left", maintain_order="left")
        texts = [name for name in ("description", "given") if name in table.columns]
        table = table.with_columns(description=pl.coalesce(*texts, pl.lit(None, pl.String)))
        special = pl.DataFrame({"code": [PAD, UNKNOWN]})
        rows = pl.concat(
            [special[:1], table.drop("given", strict=False), special[1:]], how="diagonal"
        )
        rows = rows.head(len(self)).with_columns(pl.col(_COUNTS).fill_null(0))
        return rows.select(pl.int_range(pl.len()).alias("index"), pl.all())

    def _encode(self, rows: pl.DataFrame) -> tuple[Array, Array]:
        """Each row's id, and its normalised value or NaN."""
        ids = index_in(rows["code"], self._table["code"]) + 1
        ids[ids == 0] = len(self._codes) + 1
        values = rows["numeric_value"].to_numpy() - self._center.take(ids)
        values /= self._scale.take(ids)
        return ids, np.clip(values, -_LARGEST, _LARGEST, out=values).astype(np.float32)

    def _checked(self, ids: Any) -> Array:
        array = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids)
        whole = array.dtype.kind in "iu"
        if array.size and not (whole and array.min() >= 0 and array.max() < len(self)):
            raise SettingError(f"Ids must be whole numbers from 0 to {len(self) - 1}.")
        return array.astype(np.int64)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {code: index for index, code in enumerate(self._codes, 1)}

    @cached_property
    def _names(self) -> Array:
        return np.array([PAD, *self._codes, UNKNOWN], dtype=object)
