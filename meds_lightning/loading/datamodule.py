"""A Provider under a Lightning Trainer: its ranks, its position, and its checkpoints."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning.pytorch
import pytorch_lightning
from torch.utils.data import DataLoader

from meds_lightning.cache.recipes import plain
from meds_lightning.config import parse_data
from meds_lightning.errors import DataError, SettingError
from meds_lightning.loading import checkpoints
from meds_lightning.loading.batch import TensorBatch
from meds_lightning.loading.identity import Signature, check_fit, check_format, check_run
from meds_lightning.loading.loader import describe_run
from meds_lightning.loading.plan import Ranks
from meds_lightning.loading.progress import Follower, epoch_length, is_running
from meds_lightning.loading.provider import ASSIGNABLE, D, P, Provider
from meds_lightning.split_names import TRAIN, TUNING


def _left_alone(hook: str) -> Any:
    """A hook as the running Trainer's own base class has it.

    To a Trainer of the other namespace it would look overridden, and displace the model's.
    """

    def bind(self: Any) -> Any:
        legacy = isinstance(self.trainer, pytorch_lightning.Trainer)
        base = (pytorch_lightning if legacy else lightning.pytorch).LightningDataModule
        return getattr(base, hook).__get__(self)

    return property(bind)


class ExactDataModule(  # type: ignore[misc]
    Provider[P, D], lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule
):
    """The base of our DataModules. With both of Lightning's bases, either Trainer accepts it."""

    _fit_remedy: ClassVar[str] = "Use the data and settings that it was trained with."

    on_before_batch_transfer = _left_alone("on_before_batch_transfer")
    transfer_batch_to_device = _left_alone("transfer_batch_to_device")
    on_after_batch_transfer = _left_alone("on_after_batch_transfer")

    def __init__(self, arguments: Mapping[str, Any], batch_type: type[TensorBatch]) -> None:
        super().__init__(arguments, batch_type)
        self.hparams.update(_hyperparameters(arguments))
        self._run: dict[str, Any] | None = None
        """What a resumed job must not change."""
        self._failure: Exception | None = None
        self._checkpoint_seen = False

    @classmethod
    def from_config(cls, yaml_path: str | Path) -> Self:
        """The DataModule that the `data` section of a command-line YAML file describes."""
        return parse_data(["--config", str(yaml_path)], cls)[0]

    def prepare_data(self) -> None:
        try:
            super().prepare_data()
        except Exception as error:
            if not (self._running and self._is_distributed()):
                raise
            self._failure = error  # The other ranks go on regardless: fail where they will hear.

    def train_dataloader(self) -> DataLoader[Any]:
        self._check_unseen_checkpoint()
        if getattr(self._running, "overfit_batches", 0):
            return self._fixed_loader(TRAIN, training=True)
        if follower := self._driver():
            self._run = self._describe_run(follower)
        return super().train_dataloader()

    def val_dataloader(self) -> Any:
        has_tuning = TUNING in self._data.splits and len(self.val_dataset)
        if is_running(self.trainer, "fit") and not has_tuning:
            warnings.warn("There are no tuning samples: fitting without validation.", stacklevel=2)
            return []
        return super().val_dataloader()

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data, in built-in types."""
        # Not before the first batch: the Tuner saves then, and restores at another batch size.
        started = self.trainer and self.trainer.fit_loop.total_batch_idx >= 0
        return {
            "format": checkpoints.FORMAT,
            "version": checkpoints.VERSION,
            "fit": list(self._data.signature),
            **({"run": self._run} if self._run and started else {}),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuse a checkpoint that does not belong with this data, or cannot resume exactly."""
        self._checkpoint_seen = True
        check_format(state_dict, checkpoints.FORMAT, checkpoints.VERSION)
        check_fit(Signature(*state_dict["fit"]), self._data.signature, self._fit_remedy)
        if "run" in state_dict and (follower := self._driver()):
            check_run(state_dict["run"], self._describe_run(follower))
            self._run = state_dict["run"]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        saved = vars(self).get("_hparams", {})
        if name in saved and name in ASSIGNABLE:
            saved[name] = getattr(self, name)
        elif name in saved and _hyperparameters({name: value}) != {name: saved[name]}:
            warnings.warn(
                f"Assigning to {name} changes nothing that is served: it was read at construction. "
                f"Make a new DataModule with that {name}.",
                stacklevel=2,
            )

    @property
    def _running(self) -> lightning.pytorch.Trainer | None:
        return self.trainer if is_running(self.trainer) else None

    def _set_up(self, stage: str | None) -> dict[str, Any]:
        self._checkpoint_seen = False
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        self._driver()  # It must be in place before a checkpoint is loaded.
        if self.hparams.get("seed", 0) is None:
            self.hparams["seed"] = self._seed  # So that `load_from_checkpoint` has the same one.
        return super()._set_up(stage)

    def _fixed_loader(self, split: str, training: bool = False) -> DataLoader[Any]:
        self._check_unseen_checkpoint()
        return super()._fixed_loader(split, training)

    def _check_unseen_checkpoint(self) -> None:
        """Lightning files our state under the class's name, and hides it from any other class."""
        if self._checkpoint_seen or not (self._running and self._running.ckpt_path):
            return
        self._checkpoint_seen, path = True, Path(self._running.ckpt_path)
        try:
            state = checkpoints.read_state(path)
        except DataError:
            state = None
        if state is None:
            warnings.warn(
                f"No state of a meds_lightning DataModule could be read from {path}, so nothing "
                "checks that its model was trained on this preprocessing and these settings.",
                stacklevel=2,
            )
        else:
            self._load_found_state(state)

    def _load_found_state(self, state: dict[str, Any]) -> None:
        """Not `self.load_state_dict`: a user's override may expect keys of its own."""
        ours = next(c for c in type(self).__mro__ if c.__module__.startswith("meds_lightning."))
        ours.load_state_dict(self, state)  # type: ignore[attr-defined]

    def _describe_run(self, follower: Follower) -> dict[str, Any]:
        run = describe_run(self.train_dataset, self._training_sampler())
        return run | {"steps per epoch": epoch_length(follower.trainer, run["steps per epoch"])}

    def _is_distributed(self) -> bool:
        return super()._is_distributed() and not (self._running and self._running.world_size == 1)

    def _ranks(self) -> Callable[[], Ranks]:
        if not self._running:
            return super()._ranks()
        # Not `global_rank`: under model parallelism, several ranks take the same batch.
        given = self._running.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return partial(Ranks, given["rank"], given["num_replicas"])

    def _on_cuda(self) -> bool:
        if not self._running:
            return super()._on_cuda()
        return self._running.strategy.root_device.type == "cuda"

    def _driver(self) -> Follower | None:
        if self.trainer and is_running(self.trainer, "fit"):
            return Follower.of(self.trainer)
        return None


def _hyperparameters(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Built-in types only, or the model's checkpoint would not load under `weights_only`."""

    def storable(value: Any) -> Any:
        try:
            return plain(value)
        except SettingError:
            # A callable, say. Rebuilding from this text is refused, as it must be.
            return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"

    skipped = ("self", "__class__", "executor")
    return {name: storable(value) for name, value in arguments.items() if name not in skipped}
