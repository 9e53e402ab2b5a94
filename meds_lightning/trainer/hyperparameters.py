"""A DataModule's constructor arguments: their signature, and their life as `hparams`."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.utilities.parsing import AttributeDict

from meds_lightning.loading.front_end import FrontEnd, signature_of
from meds_lightning.settings import recipes
from meds_lightning.settings.recipes import Recipe

A = ParamSpec("A")
_LONGEST_LOGGED = 100


def arguments_of(
    front_end: Callable[A, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, A], None]]:
    """Give a DataModule's `__init__` the arguments of its front end, for YAML and for `help`.

    They are written on the front end because `prepare` reads them without importing Lightning.
    """

    def adopt(init: Any) -> Any:
        own = vars(front_end)["__init__"].__doc__ or ""
        shared = vars(FrontEnd)["__init__"].__doc__ or ""
        init.__doc__ = own.rstrip() + shared.partition("Args:")[2]
        init.__signature__ = signature_of(front_end)
        return init

    return adopt


def from_command_line(cls: type) -> dict[str, Any]:
    """What a LightningCLI gives a class that it is making, if that saves its hyperparameters."""
    for package in (lightning.pytorch, pytorch_lightning):
        given: dict[str, Any] = package.core.mixins.hparams_mixin._given_hyperparameters.get()
        if given:
            name = given.get("_class_path", "").rpartition(".")[2]
            return given if name == cls.__name__ else {}
    return {}


def storable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Built-in types only, or the model's checkpoint would not load under `weights_only`."""

    return {
        name: recipes.storable(value) for name, value in arguments.items() if name != "executor"
    }


class Hyperparameters(AttributeDict):
    """`data.hparams`. Assigning to an item is the same as assigning to the DataModule.

    Lightning copies the dict's own storage into checkpoints, so `seal` turns our arguments there
    into built-in types. Reading an item still gives the original object.
    """

    def __init__(self, assign: Callable[[str, Any], Any], values: Mapping[str, Any]) -> None:
        super().__init__(values)
        vars(self).update(_assign=assign, originals=dict(values))

    def record(self, values: Mapping[str, Any]) -> None:
        """Store values without telling the DataModule."""
        self.originals.update(values)
        dict.update(self, values)

    def seal(self, ours: Collection[str], without: Collection[str]) -> None:
        """A subclass's own values stay as they are, unless they are paths or recipes."""
        kept = {name: value for name, value in self.originals.items() if name not in without}
        converted = storable({n: v for n, v in kept.items() if n in ours or _is_path_or_recipe(v)})
        self.clear()
        dict.update(self, kept | converted)

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self.originals:
            self[name] = default
        return self[name]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def pop(self, name: str, *default: Any) -> Any:
        self.originals.pop(name, None)
        return super().pop(name, *default)

    def get(self, name: str, default: Any = None) -> Any:
        return self.originals.get(name, default)

    def __getitem__(self, name: str) -> Any:
        return self.originals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.record({name: self._assign(name, value)})

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to no DataModule."""
        return AttributeDict, (self.originals,)


def _is_path_or_recipe(value: object) -> bool:
    value = list(value.values()) if isinstance(value, Mapping) else value
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, Recipe | Path) for item in items)


def for_loggers(data: Mapping[str, Any], model: Mapping[str, Any]) -> AttributeDict:
    """Lightning logs both in one table, and refuses a name that has two values there."""
    logged = AttributeDict()
    for name, value in storable(data).items():
        if name.startswith("_"):
            continue
        clashes = name in model and (type(model[name]) is not type(value) or model[name] != value)
        key = f"data_{name}" if clashes else name
        is_long = isinstance(value, list) and len(value) > _LONGEST_LOGGED
        logged[key] = f"<{len(value)} values>" if is_long else value
    return logged
