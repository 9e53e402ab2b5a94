"""The arguments that say how samples are served."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jsonargparse.typing import restricted_string_type

from meds_lightning.errors import SettingError
from meds_lightning.settings.arguments import flag, optional, whole
from meds_lightning.settings.split_names import ALL, HELD_OUT

if TYPE_CHECKING:
    FieldName = str
else:  # With no dot in it, so that `{class_path: module.Class}` is still read as a callable.
    FieldName = restricted_string_type("FieldName", r"^[^.]+$")

BatchTransform = dict[str, FieldName] | list[FieldName] | Callable[[Any], Any]
"""The callable is last, because jsonargparse saves a value as the first type that lets it."""


@dataclass(frozen=True)
class Workers:
    """The DataLoader arguments that have no effect on what is served."""

    num_workers: int = 0
    pin_memory: bool | None = None
    persistent_workers: bool = False
    prefetch_factor: int | None = None

    def __post_init__(self) -> None:
        whole("num_workers", self.num_workers)
        flag("persistent_workers", self.persistent_workers)
        optional(flag, "pin_memory", self.pin_memory)
        optional(whole, "prefetch_factor", self.prefetch_factor, 1)
        for name in ("persistent_workers", "prefetch_factor"):
            if getattr(self, name) and not self.num_workers:
                raise SettingError(
                    f"{name}={getattr(self, name)!r} needs workers, and num_workers is 0. "
                    f"Raise num_workers, or leave {name} out."
                )


@dataclass(frozen=True)
class LoaderOptions:
    batch_size: int
    drop_last: bool
    test_split: str
    predict_split: str
    transform: Callable[[Any], Any] | None
    workers: Workers

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", whole("batch_size", self.batch_size, 1))
        object.__setattr__(self, "drop_last", flag("drop_last", self.drop_last))
        for name in ("test_split", "predict_split"):
            value = getattr(self, name)
            if not isinstance(value, str) or not value:
                raise SettingError(
                    f"{name}={value!r} is not valid: use a split's name, such as {HELD_OUT!r}, or "
                    f"{ALL!r}."
                )

    def for_dataloader(self, on_cuda: bool) -> dict[str, Any]:
        """A DataLoader's keyword arguments that say how it works, and not what it serves."""
        import torch

        pin_memory = self.workers.pin_memory
        return vars(self.workers) | {
            "generator": torch.Generator(),  # Or every pass would draw from the global one.
            "pin_memory": on_cuda if pin_memory is None else pin_memory,
        }
