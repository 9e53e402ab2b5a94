"""What a field declares: what it learns, stores, fills and weighs, and how far back it reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypedDict

import polars as pl

from meds_lightning.arrays import Array, Ints
from meds_lightning.errors import SettingError
from meds_lightning.events.layout import Canvas
from meds_lightning.features.moments import Times
from meds_lightning.fit.columns import SourceColumn
from meds_lightning.fit.learnt import Fit
from meds_lightning.loading.names import by_name
from meds_lightning.settings.recipes import Recipe, revive
from meds_lightning.source import CodedRows
from meds_lightning.transforms import Transform

ReadSource = Callable[[], Iterable[CodedRows]]


class FieldContext(NamedTuple):
    """All that a field may depend on, beside the rows. It is the same for every split."""

    fit: Fit
    transforms: Sequence[Transform]
    max_history: int | None

    def require_values(self, who: str) -> None:
        if any(transform.pipeline_traits.bins_values for transform in self.transforms):
            raise SettingError(
                f"{who} needs numeric values, and QuantileBins replaces every value with a token. "
                "Leave QuantileBins out of transforms, or use a fitted_from that was made without."
            )


class FieldInfo(TypedDict):
    """A plain dict, so that a model can keep it among its hyperparameters."""

    size: int
    """The number of a grid's columns or of a text's ids, and 1 for a number."""
    columns: list[str] | None
    """The code of each of those columns, or the text of each id from 1 on."""


class EventClock(Protocol):
    """A number for each event, which is worked out in advance and stored beside the events."""

    @property
    def stored(self) -> str:
        """Its column in a store."""

    @property
    def idle(self) -> str:
        """What to tell a user whose data has none of its moments."""

    def moments(self, subjects: pl.DataFrame, source: ReadSource) -> Times:
        """What it counts from."""

    def at(self, moments: Times, subject: Ints, time: Ints) -> Array:
        """Its value at each event, from that event's past alone. Statics have `NO_TIME`."""


class ServedColumn(Protocol):
    """A column of the source that a model gets, and that `inspect` therefore searches for leaks."""

    @property
    def name(self) -> str: ...

    @property
    def stored(self) -> str: ...

    @property
    def texts(self) -> list[str] | None:
        """The text of each id from 1 on, or None for numbers."""

    def decode(self, read: Callable[[str], Array]) -> dict[str, Array]:
        """Its tensors, from a function that reads a column of the store."""


class Filler(ABC):
    """A field with all that it needs of the fit. It runs in forked workers, so without polars."""

    is_by_measurement: ClassVar[bool] = False
    """In `SEM`, whether it has an element for each measurement, and not just for each event."""

    @property
    @abstractmethod
    def info(self) -> FieldInfo: ...

    @abstractmethod
    def __call__(self, canvas: Canvas) -> dict[str, Any]:
        """Its arrays, by the suffix of their names."""

    @property
    def bytes_per_position(self) -> int:
        return 9  # At most a 64-bit number and a mask.

    @property
    def bytes_per_label(self) -> int:
        return 0

    @property
    def lookback(self) -> int:
        """How many microseconds before a label it reads values, whatever the window."""
        return 0

    @property
    def served_columns(self) -> Sequence[ServedColumn]:
        return ()

    def describe_size(self, name: str) -> tuple[str, str]:
        """For the refusal of a batch that is too large: its size, and how to lower that."""
        return f"The field {name!r} has {self.bytes_per_label:,} bytes a label", "Lower batch_size."


class Field(Recipe, ABC):
    """The base of `TokenAge`, `VisitIndex`, `Column` and `Grid`. It is not for subclassing yet."""

    suffixes: ClassVar[tuple[str, ...]] = ("",)
    """Each of its tensors is called by the field's name and one of these."""
    needs_labels: ClassVar[bool] = False
    """Whether it ends at a prediction time."""

    @property
    def source_columns(self) -> Sequence[SourceColumn]:
        """The further columns of the source that the fit must learn, and the cache store."""
        return ()

    @property
    def clocks(self) -> Sequence[EventClock]:
        return ()

    @abstractmethod
    def filler(self, context: FieldContext) -> Filler: ...


def source_columns_of(fields: Mapping[str, Field]) -> list[SourceColumn]:
    return list(dict.fromkeys(each for field in fields.values() for each in field.source_columns))


def clocks_of(fields: Mapping[str, Field]) -> list[EventClock]:
    return list(dict.fromkeys(each for field in fields.values() for each in field.clocks))


def fillers_of(fields: Mapping[str, Field], context: FieldContext) -> dict[str, Filler]:
    return {name: field.filler(context) for name, field in fields.items()}


def checked_fields(fields: object) -> dict[str, Field]:
    named = by_name("fields", fields).items()
    return {name: revive(Field, f"fields[{name!r}]", each) for name, each in named}
