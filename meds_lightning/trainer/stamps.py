"""The stamp that a model carries in memory."""

from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch import nn

from meds_lightning.loading.stamp import Stamp

_ATTRIBUTE = "_meds_stamp"


class CheckpointData:
    """What `patches` asks of a DataModule of ours."""

    def _stamp_to_save(self) -> Stamp:
        raise NotImplementedError

    def _restore(self, state: dict[str, Any], stamp: Stamp) -> None:
        raise NotImplementedError


class ModelHolder:
    """A LightningModule that only runs its `model`, and so is judged by that."""

    model: Any


@dataclass(frozen=True)
class _Carried:
    """A stamp on a model. Only the ranks that a job spawns get its private part in a pickle."""

    stamp: Stamp

    def __deepcopy__(self, memo: object) -> "_Carried":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:
            return _Carried, (self.stamp,)
        return dict, (self.stamp.to_state(fit_in_checkpoint=False),)


def stamps_of(model: nn.Module) -> list[Stamp]:
    """The model's stamp or, without one, those of the models that it is made of."""
    stamp = own_stamp(model)
    if stamp is not None:
        return [stamp]
    return [stamp for part in model.children() for stamp in stamps_of(part)]


def own_stamp(model: nn.Module) -> Stamp | None:
    carried = vars(_judged(model)).get(_ATTRIBUTE)
    if isinstance(carried, dict):  # The model was unpickled.
        return Stamp.from_state(carried)
    return None if carried is None else carried.stamp


def joint_stamp(model: nn.Module) -> Stamp | None:
    """One stamp for all of `stamps_of`."""
    stamps = stamps_of(model)
    if len(stamps) > 1:
        return stamps[0].also_trained_by(*stamps)
    return next(iter(stamps), None)


def set_stamp(model: nn.Module, stamp: Stamp | None) -> None:
    vars(_judged(model))[_ATTRIBUTE] = None if stamp is None else _Carried(stamp)


def set_stamp_of_training(model: nn.Module, stamp: Stamp) -> None:
    """Also on the stamped models within it that learn, which may be used alone again."""
    for part in model.modules():
        if own_stamp(part) and any(weight.requires_grad for weight in part.parameters()):
            set_stamp(part, stamp)
    set_stamp(model, stamp)


def _judged(model: nn.Module) -> nn.Module:
    is_holder = isinstance(model, ModelHolder) and isinstance(model.model, nn.Module)
    return model.get_submodule("model") if is_holder else model
