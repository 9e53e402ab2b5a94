"""What the batches of all front ends have in common, and how users reshape them."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from meds_lightning.errors import SettingError
from meds_lightning.loading.transfer import send_through_shared_memory
from meds_lightning.settings.arguments import one_of

B = TypeVar("B", bound="TensorBatch")


@dataclasses.dataclass(repr=False, eq=False)
class TensorBatch:
    """A dataclass of tensors that also reads like a mapping of the fields that are not None.

    It is not frozen and not a Mapping, because Lightning's precision plugins convert neither.
    Lightning takes the batch size from the first field. A field that is a dict holds tensors that
    a user named, and stands for them. One whose name starts with an underscore is not listed.
    """

    _KEPT_PRECISE: ClassVar[tuple[str, ...]] = ()
    _replaced: dataclasses.InitVar[Any] = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self, _replaced: Any) -> None:
        """FSDP casts a batch through `dataclasses.replace`, which passes the old one here."""
        if _replaced is None:
            return
        for name in self._KEPT_PRECISE:
            vars(self)[name] = _more_precise(getattr(_replaced, name), getattr(self, name))

    _training: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def training(self) -> bool:
        """True only in batches of the training loader, for a `batch_transform` that augments."""
        return self._training

    @training.setter
    def training(self, value: bool) -> None:
        self._training = value

    def __init_subclass__(cls) -> None:
        send_through_shared_memory(cls)

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> Self:
        """A batch that shares the memory of these NumPy arrays."""
        return cls(**_converted(arrays, np.ndarray, torch.from_numpy))

    def keys(self) -> list[str]:
        return [name for name, _ in self.items()]

    def values(self) -> list[Any]:
        return [value for _, value in self.items()]

    def items(self) -> list[tuple[str, Any]]:
        own = {name: getattr(self, name) for name in _listed(type(self))}
        for group in self._groups():
            own |= group
        return [(name, value) for name, value in own.items() if value is not None]

    def __getitem__(self, name: str) -> Any:
        for group in self._groups():
            if name in group:
                return group[name]
        if name not in self.__dataclass_fields__ and name not in _readable_names(type(self)):
            raise KeyError(name)
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        group = next((group for group in self._groups() if name in group), None)
        if group is None and name not in _listed(type(self)):
            raise KeyError(name)
        (vars(self) if group is None else group)[name] = value

    def __contains__(self, name: str) -> bool:
        return name in dict(self.items())

    def __iter__(self) -> Iterator[Tensor]:
        """The tensors. Lightning would otherwise find the size ambiguous, for the None fields."""
        return (value for value in self.values() if isinstance(value, Tensor))

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> Self:
        """A batch on `device`. Unless told otherwise, a copy to a CUDA device does not block."""
        if non_blocking is None:
            non_blocking = torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            if not isinstance(value, Tensor):
                return repr(value)
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"

        fields = ", ".join(f"{name}={show(value)}" for name, value in self.items())
        return f"{type(self).__name__}({fields})"

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        own = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return type(self)(**_converted(own, Tensor, function))

    def _groups(self) -> list[dict[str, Any]]:
        values = (getattr(self, name) for name in self.__dataclass_fields__)
        return [value for value in values if isinstance(value, dict)]


# `dataclasses.replace` reads each argument that it is not given from the attribute of that name.
TensorBatch._replaced = property(lambda batch: batch)  # type: ignore[attr-defined]  # noqa: SLF001


def _converted(
    values: Mapping[str, Any], kind: type, function: Callable[[Any], Tensor]
) -> dict[str, Any]:
    converted = dict(values)
    for name, value in values.items():
        if isinstance(value, kind):
            converted[name] = function(value)
        elif isinstance(value, dict):
            converted[name] = _converted(value, kind, function)
    return converted


def _listed(cls: type[TensorBatch]) -> tuple[str, ...]:
    plain = (f.name for f in dataclasses.fields(cls) if f.default_factory is not dict)
    return tuple(name for name in plain if not name.startswith("_"))


class _KeptPrecise:
    """A field that stays as it is when its own values are assigned to it in half precision."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, batch: TensorBatch, new: Any) -> None:
        vars(batch)[self._name] = _more_precise(vars(batch).get(self._name), new)


def _more_precise(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: _more_precise(old.get(name), each) for name, each in new.items()}
    is_half = getattr(new, "dtype", None) in (torch.float16, torch.bfloat16)
    was_wider = getattr(old, "dtype", None) in (torch.float32, torch.float64)
    if not (is_half and was_wider and old.shape == new.shape and old.device == new.device):
        return new
    rounded = old.to(new.dtype)
    is_only_rounded = ((rounded == new) | (rounded.isnan() & new.isnan())).all()
    if new.is_cpu:
        return old if is_only_rounded else new
    return torch.where(is_only_rounded, old, new)  # An `if` would wait for the device.


def keeps_precision(*names: str) -> Callable[[type[B]], type[B]]:
    """Spare these fields the cast that `bf16-true`, `16-true` and FSDP make of every float."""

    def decorate(cls: type[B]) -> type[B]:
        cls._KEPT_PRECISE = names
        for name in names:
            setattr(cls, name, _KeptPrecise(name))
        return cls

    return decorate


def _readable_names(cls: type[TensorBatch]) -> tuple[str, ...]:
    """What `batch[name]` accepts, beside users' names: the fields and the properties."""
    properties = [name for name in dir(cls) if isinstance(getattr(cls, name), property)]
    return (*_listed(cls), *(name for name in properties if not name.startswith("_")))


@dataclasses.dataclass(frozen=True)
class Picker:
    """Turns a batch into a tuple of some fields or, given keys for them, into a dict."""

    fields: tuple[str, ...]
    keys: tuple[str, ...] | None = None
    optional: Collection[str] = ()
    """The fields that are None, and no error, where a batch lacks them."""

    def __call__(self, batch: TensorBatch) -> tuple[Any, ...] | dict[str, Any]:
        values = tuple(self._picked(batch, name) for name in self.fields)
        return values if self.keys is None else dict(zip(self.keys, values, strict=True))

    def _picked(self, batch: TensorBatch, name: str) -> Any:
        with suppress(KeyError):
            if batch[name] is not None:
                return batch[name]
        if name in self.optional:
            return None
        raise SettingError(
            f"batch_transform asks for {name!r}, which these settings leave out. "
            f"Turn it on, or choose among {', '.join(batch.keys())}."
        )


def as_function(
    transform: object, batch_type: type[TensorBatch], named: Sequence[str] | None = ()
) -> Callable[[Any], Any]:
    """The function that a `batch_transform` argument stands for.

    A user has `named` these tensors. If they are not known yet, the first batch checks the names.
    """
    if callable(transform):
        return transform
    if isinstance(transform, str) or not isinstance(transform, Mapping | Sequence) or not transform:
        raise SettingError(
            f"batch_transform={transform!r} is not valid: use a callable, a mapping such as "
            "{'input_ids': 'code'} for a dict, or a list of fields for a tuple."
        )
    keys = tuple(transform) if isinstance(transform, Mapping) else None
    names = transform.values() if isinstance(transform, Mapping) else transform
    if named is None:
        return Picker(tuple(names), keys)
    choices = *_readable_names(batch_type), *named
    return Picker(tuple(one_of("batch_transform", name, choices) for name in names), keys)
