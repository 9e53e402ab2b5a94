"""Starting a model from another one's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from meds_lightning.errors import (
    MismatchError,
    MissingPathError,
    SettingError,
    SettingWarning,
    warn_user,
)
from meds_lightning.events.datamodule import MEDSDataModule
from meds_lightning.loading.stamp import is_saved_fit
from meds_lightning.models import hugging_face
from meds_lightning.models.causal_lm import CausalLM
from meds_lightning.settings import arguments
from meds_lightning.trainer.checkpoints import read_checkpoint, read_stamp
from meds_lightning.trainer.datamodule import DataModule
from meds_lightning.trainer.guarding import GuardCallback
from meds_lightning.trainer.stack import before_wrapping, will_resume
from meds_lightning.trainer.weights import read_weights


class PretrainedWeights(Callback):
    """Copies parts of a checkpoint's model into the model, when a new training run starts.

    The model keeps no trace of the path, so its own checkpoints load without that file.

    A module that holds ids needs the checkpoint's fit, or one that `extend_fit` has grown from it:
    the old ids' rows are then copied. Any other module, such as a trunk, moves to any fit.

    Args:
        path: The checkpoint. By default the DataModule's `fitted_from`.
        modules: The names of the submodules to copy, which both models must have in the same
            shapes. If the checkpoint names them otherwise, map each name here to its name there.
            "" stands for a whole model: `{"backbone": ""}` copies all of it into `backbone`.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        modules: dict[str, str] | Sequence[str] = ("embed",),
    ) -> None:
        self._path = arguments.optional_path("path", path)
        names = [modules] if isinstance(modules, str) else modules
        self._modules = dict(modules) if isinstance(modules, Mapping) else {n: n for n in names}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A resumed model has been trained further since. Copy before the strategy wraps it, since
        # ZeRO and FSDP then take master copies and shards of their own.
        if stage == "fit" and not (will_resume(trainer) or trainer.global_step):
            before_wrapping(trainer, lambda: self._copy(trainer, pl_module))

    def _copy(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        path = self._checkpoint(getattr(data, "hparams", {}).get("fitted_from"))
        stamp = read_stamp(path)
        n_old_ids = None
        if stamp and isinstance(data, DataModule):
            remedy = (
                f"Pass fitted_from={str(path)!r} to use the pretrained model's fit, and "
                "extend_fit=True to add this data's codes to it. Or copy only modules without ids."
            )
            guard = replace(data.front_end.guard, fit_remedy=lambda _: remedy)
            n_old_ids = guard.stamp.ids_shared_with(stamp)
            if n_old_ids is None and self._depends_on_fit(pl_module, data):
                guard.enforce(guard.judge_fit(stamp), GuardCallback.of(trainer).said)
            else:  # What is copied suits this fit, so only who trained it still counts.
                stamp = replace(stamp, fit=guard.stamp.fit)
        weights = read_weights(path)
        for name, saved_name in self._modules.items():
            prefix = saved_name and f"{saved_name}."
            part = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
            try:
                module = pl_module.get_submodule(name)
                if n_old_ids and isinstance(data, MEDSDataModule):
                    part = _with_new_ids(part, module, n_old_ids, data.vocab_size)
                module.load_state_dict(part)
            except (AttributeError, RuntimeError) as error:
                raise MismatchError(
                    f"{name!r} cannot be copied from {path}: {error} Name modules that both models "
                    "have, or map each to its name there, and give the new one the same sizes."
                ) from error
            if isinstance(module, CausalLM) and not saved_name:
                _warn_of_another_config(module, path)
        if stamp:
            GuardCallback.of(trainer).pretrained.append(stamp)
        rank_zero_info(f"Starting from the weights of {list(self._modules)} in {path}")

    def _depends_on_fit(self, model: nn.Module, data: object) -> bool:
        """Whether a module may hold ids: an embedding, or an axis as long as the data's."""
        if not isinstance(data, MEDSDataModule):
            return True
        sizes = {data.vocab_size, *(info["size"] for info in data.field_info.values())} - {1}
        modules = dict(model.named_modules(remove_duplicate=False))
        for module in (modules[name] for name in self._modules if name in modules):
            if any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules()):
                return True
            shapes = [getattr(tensor, "shape", ()) for tensor in module.state_dict().values()]
            if any(sizes.intersection(shape) for shape in shapes):
                return True
        return False

    def _checkpoint(self, fitted_from: str | None) -> Path:
        path = self._path or arguments.optional_path("fitted_from", fitted_from)
        if path is None or is_saved_fit(path):
            raise SettingError(
                "PretrainedWeights has no checkpoint. Give one as its path, or as the data's "
                "fitted_from. What save_fit writes holds no weights."
            )
        if not path.exists():
            raise MissingPathError(f"PretrainedWeights needs {path}, which does not exist.")
        return path


def _with_new_ids(
    saved: Mapping[str, Tensor], module: nn.Module, n_old: int, n_new: int
) -> dict[str, Tensor]:
    """The saved tensors. One with an entry for each id gets the module's own for the new ids."""
    grown = dict(saved)
    for name, own in module.state_dict().items():
        if not (name in saved and isinstance(own, Tensor) and own.ndim == saved[name].ndim):
            continue
        differing = {
            (old, new) for old, new in zip(saved[name].shape, own.shape, strict=True) if old != new
        }
        if differing == {(n_old, n_new)}:
            grown[name] = own.clone()
            grown[name][tuple(map(slice, saved[name].shape))] = saved[name]
    return grown


def _warn_of_another_config(module: CausalLM, path: Path) -> None:
    """With another number of heads, say, the weights still fit, and mean something else."""
    saved = read_checkpoint(path).get("hyper_parameters", {})
    if "architecture" not in saved:
        return
    found = hugging_face.differences(module.model, saved["architecture"], saved.get("config") or {})
    if found:
        warn_user(
            f"The model has {', '.join(found)}, which {path} was trained with. Give it the same "
            "architecture and config.",
            SettingWarning,
        )
