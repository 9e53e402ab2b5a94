"""What a field declares: what it learns, stores, fills and weighs, and how far back it reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypedDict

import polars as pl
from numpy.typing import ArrayLike

from meds_lightning.arrays import Array, Ints
from meds_lightning.errors import SettingError
from meds_lightning.events.fields.window import Chance, Window, by_token, by_window, windows_of
from meds_lightning.events.layout import Canvas
from meds_lightning.features.moments import Times
from meds_lightning.fit.columns import SourceColumn
from meds_lightning.fit.learnt import Fit
from meds_lightning.loading.names import by_name
from meds_lightning.settings.recipes import Recipe, plain, revive
from meds_lightning.source import CodedRows
from meds_lightning.transforms import Transform

ReadSource = Callable[[], Iterable[CodedRows]]


class FieldContext(NamedTuple):
    """All that a field may depend on, beside the rows."""

    fit: Fit
    transforms: Sequence[Transform]
    max_history: int | None
    subjects: pl.DataFrame | None = None
    """The entry's table of subjects. `MEDSEncoder`, which serves no target, has none."""
    chance: Chance = Chance()

    def require_values(self, who: str) -> None:
        if any(transform.pipeline_traits.bins_values for transform in self.transforms):
            raise SettingError(
                f"{who} needs numeric values, and QuantileBins replaces every value with a token. "
                "Leave QuantileBins out of transforms, or use a fitted_from that was made without."
            )


class FieldUse(NamedTuple):
    """The settings with which a field may be unable to work."""

    is_labelled: bool
    is_nested: bool
    is_shared: bool


class FieldInfo(TypedDict):
    """A plain dict, so that a model can keep it among its hyperparameters."""

    size: int
    """The number of a grid's columns, a text's ids or `NextOccurrence`'s targets, and else 1."""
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


class Field(Recipe):
    """A further input of a model. Subclass it as a frozen dataclass, with `per` and `compute`."""

    per: ClassVar[str | None] = None
    """"token" for an element on each row of the window, or "window" for one array of one shape."""
    causal: ClassVar[bool] = False
    """Promises that each element depends only on the rows up to its own, for shared windows."""
    sees_future: ClassVar[bool] = False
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

    def compute(self, window: Window) -> ArrayLike:
        """Numbers or booleans for one window. It may run in a forked worker, so use no polars."""
        raise NotImplementedError

    def check(self, name: str, use: FieldUse) -> None:
        """Refuse the settings that it cannot work with."""
        kind = type(self).__name__
        is_complete = self.per in ("token", "window") and type(self).compute is not Field.compute
        if not is_complete:
            raise SettingError(
                f"The field {name!r} is a {kind}, which needs a method compute(window), and "
                "per = 'token' or per = 'window' in its class."
            )
        plain(self)  # A checkpoint must be able to record it.
        if use.is_shared and not (self.per == "token" and self.causal):
            raise SettingError(
                f"The field {name!r} does not go with 'shared' windows, which hold the future of "
                f"their earlier labels. Use 'to_end'. Or, if {kind} is per token and each element "
                "depends only on the rows up to its own, declare causal = True."
            )

    def filler(self, context: FieldContext) -> Filler:
        return _Computed(self, context.chance)


class Target(Field):
    """A `Field` to pretrain on. Its window's arrays run on to the record's end, or the split's cut.

    Labels refuse it. It is no input setting, so `fitted_from` and `MEDSEncoder` leave it out.
    """

    sees_future = True

    def check(self, name: str, use: FieldUse) -> None:
        self.refuse_labels(name, use)
        super().check(name, use)

    def refuse_labels(self, name: str, use: FieldUse) -> None:
        if use.is_labelled:
            raise SettingError(
                f"The field {name!r} is a Target, which reads past its window, so it does not go "
                "with task_labels_dir or tasks: it would show a label's future. Leave it out."
            )


class BuiltInField(Field):
    """A field of ours. It fills a whole step at once, and from each token's past alone."""

    def check(self, name: str, use: FieldUse) -> None:
        if self.needs_labels and not use.is_labelled:
            raise SettingError(
                f"A {type(self).__name__} ends at a prediction time, so it needs "
                "task_labels_dir or tasks. Give labels, or leave the field out."
            )


@dataclass(frozen=True)
class _Computed(Filler):
    """A user's field, computed window by window."""

    is_by_measurement = True

    field: Field
    chance: Chance

    @property
    def info(self) -> FieldInfo:
        return {"size": 1, "columns": None}

    def __call__(self, canvas: Canvas) -> dict[str, Any]:
        windows = windows_of(canvas, self.chance, self.field.sees_future)
        lay_out = by_token if self.field.per == "token" else by_window
        return {"": lay_out(self.field.compute, windows, canvas)}


def source_columns_of(fields: Mapping[str, Field]) -> list[SourceColumn]:
    return list(dict.fromkeys(each for field in fields.values() for each in field.source_columns))


def clocks_of(fields: Mapping[str, Field]) -> list[EventClock]:
    return list(dict.fromkeys(each for field in fields.values() for each in field.clocks))


def fillers_of(fields: Mapping[str, Field], context: FieldContext) -> dict[str, Filler]:
    return {name: field.filler(context) for name, field in fields.items()}


def without_targets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A DataModule's arguments, with only those of its `fields` that are a model's input."""
    given = settings["fields"]
    if not given:
        return dict(settings)
    inputs = [name for name, field in checked_fields(given).items() if not field.sees_future]
    return {**settings, "fields": {name: given[name] for name in inputs}}


def checked_fields(fields: object) -> dict[str, Field]:
    named = by_name("fields", fields).items()
    return {name: revive(Field, f"fields[{name!r}]", each) for name, each in named}
