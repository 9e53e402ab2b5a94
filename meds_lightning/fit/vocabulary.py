"""The ids of codes, and the scale of their values."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError

PAD, UNKNOWN = "<pad>", "<unk>"
"""How the two ids without a code are shown. A real code of the same name has an id of its own."""

_COUNTS = ("count", "n_subjects", "n_values")


def build_table(statistics: pl.DataFrame, tokens: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """A row for each training code and each declared token, sorted by code."""
    frames = [pl.DataFrame(schema={"code": pl.String, "source_code": pl.String}), *tokens]
    declared = pl.concat(frames, how="diagonal_relaxed")
    declared = declared.drop("index", *set(statistics.columns) - {"code"}, strict=False)
    declared = declared.group_by("code").agg(pl.all().drop_nulls().first())
    table = statistics.join(declared, on="code", how="full", coalesce=True)
    is_made = pl.col("code").is_in(declared["code"].implode())
    source = pl.when(is_made).then("source_code").otherwise("code")
    return table.with_columns(pl.col(_COUNTS).fill_null(0), source_code=source).sort("code")


class Vocabulary:
    """The ids of codes. Get it from `data.vocabulary`: users never construct one.

    `vocabulary["HR"]` is the id of a code, and `len(vocabulary)` is the number of ids. 0 is
    padding, the codes follow in sorted order, and the unknown code, if any, is next. Codes that
    `extend_fit` has added come after it.
    """

    def __init__(
        self,
        table: pl.DataFrame,
        has_unknown: bool,
        descriptions: Callable[[], pl.DataFrame] | None = None,
    ) -> None:
        self._table, self._descriptions = table, descriptions
        self._codes = table["code"]
        is_last = has_unknown and not self._codes.has_nulls()  # Else a row keeps its place.
        place = len(table) if is_last else self._codes.is_null().arg_max()
        self.unknown_index = int(place or 0) + 1 if has_unknown else None
        """None if unknown codes are dropped."""
        ends = (1, int(is_last))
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
        return iter(self._codes.drop_nulls())

    def __repr__(self) -> str:
        return f"Vocabulary({self._codes.count():,} codes, unknown_index={self.unknown_index})"

    def decode(self, ids: Any) -> Any:
        """The codes of an id, or of a list, array or tensor of them, in lists nested likewise."""
        return self._names[self._checked(ids), ...].tolist()

    def denormalize(self, ids: Any, values: Any, mask: Any = None) -> Any:
        """Values in their source's units: a tensor for a tensor, or else an array.

        Where a code has no training values, the value is returned as it is.

        Args:
            ids: The id of each value's code, such as `batch.code`.
            values: Normalised values of the same shape, such as `batch.numeric_value`.
            mask: True where there is a value, such as `batch.numeric_value_mask`. The result is
                NaN elsewhere. Without it, the 0 of a missing value becomes its code's centre.
        """
        ids = self._checked(ids)
        center = np.nan_to_num(self._center[ids])
        scale = np.nan_to_num(self._scale[ids], nan=1)
        if mask is not None:
            present = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
            if present.dtype != bool or present.shape != ids.shape:
                raise SettingError("mask must be booleans in the shape of ids, as a batch has it.")
            center = np.where(present, center, np.nan)
        if not hasattr(values, "new_tensor"):
            return np.asarray(values) * scale + center
        values = values if values.is_floating_point() and values.itemsize > 2 else values.float()
        return values * values.new_tensor(scale) + values.new_tensor(center)

    def to_frame(self) -> pl.DataFrame:
        """A row for each id: its code, training counts and statistics, meaning and description.

        `source_code` is the code in the data that a token stands for, and null if there is none.
        """
        table = self._table.drop("n_static", "n_static_values", "n_trainers", strict=False)
        given = pl.lit(None, pl.String)
        own = pl.col("description") if "description" in table.columns else given
        if self._descriptions is not None and len(known := self._descriptions()):
            given = pl.coalesce("source_code", "code").replace_strict(
                known["code"], known["description"], default=None
            )
        table = table.select(pl.exclude("description"), description=pl.coalesce(own, given))
        special = pl.DataFrame({"code": [PAD, UNKNOWN]})
        rows = pl.concat(
            [special[:1], table.with_columns(pl.col("code").fill_null(UNKNOWN)), special[1:]],
            how="diagonal",
        )
        rows = rows.head(len(self)).with_columns(pl.col(_COUNTS).fill_null(0))
        return rows.select(pl.int_range(pl.len()).alias("index"), pl.all())

    def _checked(self, ids: Any) -> Array:
        array = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids)
        whole = array.dtype.kind in "iu"
        if array.size and not (whole and array.min() >= 0 and array.max() < len(self)):
            raise SettingError(f"Ids must be whole numbers from 0 to {len(self) - 1}.")
        return array.astype(np.int64)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {code: index for index, code in enumerate(self._codes, 1) if code is not None}

    @cached_property
    def _names(self) -> Array:
        return np.array([PAD, *self._codes.fill_null(UNKNOWN), UNKNOWN], dtype=object)
