"""A field that serves another column of the source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from meds_lightning.arrays import Array
from meds_lightning.errors import SettingError
from meds_lightning.events.fields.base import (
    BuiltInField,
    FieldContext,
    FieldInfo,
    Filler,
    ServedColumn,
)
from meds_lightning.events.layout import Canvas
from meds_lightning.fit.columns import SourceColumn
from meds_lightning.settings.arguments import whole
from meds_lightning.settings.recipes import stored_as
from meds_lightning.source import ROW_SCHEMA
from meds_lightning.store.reading import split_values


@stored_as("meds_lightning.Column", "name min_subjects")
@dataclass(frozen=True)
class Column(BuiltInField):
    """Another column of the source, in the shape of `code`.

    Text becomes int64 ids: 0 for null and padding, and the last for any text that is rare in
    training. Integers stay int64 and floats are float32, both as they are, with a `_mask`.

    Args:
        name: The source's column, such as `unit` or `hadm_id`.
        min_subjects: A text needs this many training subjects to get an id. The fit keeps no
            rarer text, so free text does not reach a checkpoint.
    """

    name: str
    min_subjects: int = 10
    suffixes = ("", "_mask")

    def __post_init__(self) -> None:
        whole("min_subjects", self.min_subjects, 1)
        if not isinstance(self.name, str) or self.name in ("", *ROW_SCHEMA):
            raise SettingError(
                f"Column(name={self.name!r}) is not valid: name a column of the source other than "
                f"{', '.join(ROW_SCHEMA)}, which a batch has already."
            )

    @property
    def source(self) -> SourceColumn:
        return SourceColumn(self.name, int(self.min_subjects))

    @property
    def source_columns(self) -> Sequence[SourceColumn]:
        return (self.source,)

    def filler(self, context: FieldContext) -> "ColumnFiller":
        fitted = context.fit.column(self.source)
        texts = fitted.known.to_list() if fitted.kind == "text" else None
        return ColumnFiller(self.name, fitted.stored, fitted.kind, texts)


@dataclass(frozen=True)
class ColumnFiller(Filler):
    is_by_measurement = True

    name: str
    stored: str
    kind: str
    texts: list[str] | None

    @property
    def info(self) -> FieldInfo:
        return {"size": 1 if self.texts is None else len(self.texts) + 2, "columns": self.texts}

    @property
    def served_columns(self) -> Sequence[ServedColumn]:
        return (self,)

    def __call__(self, canvas: Canvas) -> dict[str, Any]:
        return self.decode(canvas.tokens.read)

    def decode(self, read: Callable[[str], Array]) -> dict[str, Array]:
        """Its tensors, from a function that reads a column of the store."""
        values = read(self.stored)
        if self.kind == "text":
            return {"": values.astype(np.int64)}
        if self.kind == "integer":
            return {"": values, "_mask": read(f"{self.stored}_mask")}
        return dict(zip(Column.suffixes, split_values(values), strict=True))
