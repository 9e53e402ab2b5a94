"""A front end under a Lightning Trainer: its ranks, its loaders, and its checkpoints."""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self

import lightning.pytorch
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from meds_lightning.cache import Access, check_replaceable, write_atomically
from meds_lightning.errors import DataWarning, SettingError, SettingWarning
from meds_lightning.loading.collate import Collate
from meds_lightning.loading.dataset import Served
from meds_lightning.loading.front_end import D, FrontEnd, signature_of
from meds_lightning.loading.guard import Use
from meds_lightning.loading.identity import check_run, differences
from meds_lightning.loading.inputs import input_settings
from meds_lightning.loading.loader import TrainingLoader, describe_run, show_batching
from meds_lightning.loading.plan import Ranks
from meds_lightning.loading.ranks import agree, current_ranks
from meds_lightning.loading.sampler import FixedSampler, StepBatchSampler, StepSampler
from meds_lightning.loading.stamp import Stamp, is_saved_fit
from meds_lightning.migrations.checkpoints import upgrade_state
from meds_lightning.settings import arguments
from meds_lightning.settings.config import parse_data
from meds_lightning.settings.split_names import TRAIN, TUNING
from meds_lightning.trainer.guarding import GuardCallback
from meds_lightning.trainer.hyperparameters import (
    Hyperparameters,
    for_loggers,
    from_command_line,
    storable,
)
from meds_lightning.trainer.passes import TrainerDriver
from meds_lightning.trainer.patches import without_codes
from meds_lightning.trainer.resume import ResumeCallback, epoch_length, is_running
from meds_lightning.trainer.stack import running_trainer, will_resume
from meds_lightning.trainer.stamps import CheckpointData, joint_stamp, stamps_of

_ASSIGNABLE = ("batch_size", "test_split", "predict_split")
"""The arguments that are attributes too. Lightning's Tuner assigns to the first."""
_USES: dict[str, Use] = {"fit": "fit", "validate": "score", "test": "score", "predict": "predict"}
_DATASETS = ("train_dataset", "val_dataset", "test_dataset", "predict_dataset")


def _not_overridden(hook: str) -> Any:
    """A hook as the running Trainer's own base class has it.

    We inherit from both of Lightning's packages. A Trainer of one would take the other's hook for
    an override, and call it in place of the model's.
    """

    def bind(self: Any) -> Any:
        legacy = isinstance(self.trainer, pytorch_lightning.Trainer)
        base = (pytorch_lightning if legacy else lightning.pytorch).LightningDataModule
        return getattr(base, hook).__get__(self)

    return property(bind)


class DataModule(  # type: ignore[misc]
    lightning.pytorch.LightningDataModule,
    pytorch_lightning.LightningDataModule,
    CheckpointData,
    Generic[D],
):
    """The base of our DataModules. With both of Lightning's bases, either Trainer accepts it."""

    front_end: FrontEnd[Any, D]
    batch_size: int
    test_split: str
    predict_split: str
    _saved_names: set[str] | None = None

    on_before_batch_transfer = _not_overridden("on_before_batch_transfer")
    transfer_batch_to_device = _not_overridden("transfer_batch_to_device")
    on_after_batch_transfer = _not_overridden("on_after_batch_transfer")

    def __init__(self, front_end: Callable[..., FrontEnd[Any, D]], /, *args: Any, **kwargs: Any):
        logs = vars(self).get("_log_hyperparams", True)  # A subclass may have chosen already.
        super().__init__()
        kwargs.pop("_class_path", None)  # From a checkpoint, through a subclass's `**kwargs`.
        given = signature_of(front_end).bind(self, *args, **kwargs)
        given.apply_defaults()
        del given.arguments["self"]
        self.front_end = front_end(**given.arguments)
        self._arguments = storable(given.arguments)
        self.hparams.record(self._arguments | self.hparams.originals)
        if from_cli := from_command_line(type(self)):
            self._set_hparams(from_cli)
        self._log_hyperparams = logs
        vars(self).update({name: getattr(self.front_end.options, name) for name in _ASSIGNABLE})
        self._run: dict[str, Any] | None = None
        """What a resumed job must not change."""
        self._failure: Exception | None = None
        self._is_restored = self._ranks_agree = False
        self._restored_stamps: list[Stamp] = []
        """Of a checkpoint that was loaded with no Trainer, for the loaders of a plain loop."""
        if given.arguments.get("fitted_from") is None:  # That file is read later.
            self._record_inputs()

    @classmethod
    def from_config(cls, yaml_path: str | Path) -> Self:
        """The DataModule that the `data` section of a command-line YAML file describes."""
        return parse_data(["--config", str(yaml_path)], cls)[0]

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's, but never through its parser, which imports the classes a file names."""
        return super().load_from_checkpoint(*args, **kwargs, _instantiator=None)

    def prepare_data(self) -> None:
        """Build the cache, unless it is there already."""
        try:
            self.front_end.prepare()
        except Exception as error:
            if not (self._running and self._is_distributed()):
                raise
            self._failure = error  # The other ranks go on regardless. They hear of it in `setup`.

    def setup(self, stage: str | None = None) -> None:
        """Make the datasets of a stage, or of every split that exists. All ranks must call this."""
        if self._is_distributed():
            agree(current_ranks(), lambda: self._set_up(stage))
            self._ranks_agree = True
        else:
            self._set_up(stage)

    def dataset(self, split: str) -> D:
        """The samples of any split, or of "all". Only "train" is served as for training."""
        self.front_end.warn_of_trainers(split)
        return self.front_end.dataset(split)

    @property
    def train_dataset(self) -> D:
        """The samples of the "train" split."""
        return self.dataset(TRAIN)

    @property
    def val_dataset(self) -> D:
        """The samples of the "tuning" split."""
        return self.dataset(TUNING)

    @property
    def test_dataset(self) -> D:
        """The samples of `test_split`, served as for evaluation."""
        self.front_end.warn_of_trainers(self.test_split)
        return self.front_end.dataset(self.test_split, training=False)

    @property
    def predict_dataset(self) -> D:
        """The samples of `predict_split`, served as for evaluation."""
        self.front_end.warn_of_trainers(self.predict_split)
        return self.front_end.dataset(self.predict_split, training=False)

    def train_dataloader(self) -> DataLoader[Any]:
        self._seal_hyperparameters()  # A subclass's `setup` may not call ours.
        if getattr(self._running, "overfit_batches", 0):
            return self._fixed_loader(self.train_dataset, TRAIN)
        if resume := self._resume_callback():
            self._run = self._describe_run(resume)
        if self._is_distributed() and not self._ranks_agree:
            DataModule.setup(self, "fit")
        dataset, driver = self.train_dataset, TrainerDriver(resume and resume.trainer)
        settings = self._loader_arguments(dataset, self._training_sampler())
        return TrainingLoader(dataset, self.front_end.prepared.signature, driver, **settings)

    def val_dataloader(self) -> Any:
        has_tuning = TUNING in self.front_end.prepared.splits and len(
            self.front_end.dataset(TUNING)
        )
        if is_running(self.trainer, "fit") and not has_tuning:
            message = "There are no tuning samples: fitting without validation."
            warnings.warn(message, SettingWarning, stacklevel=2)
            return []
        return self._evaluation_loader(TUNING, "validate")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.test_split, "test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.predict_split, "predict")

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of the data, in built-in types."""
        stamp = self._stamp_to_save()
        state = stamp.to_state(stamp.fit_in_checkpoint)
        # No run before the first batch: the Tuner saves then, and restores at another batch size.
        has_started = self.trainer and self.trainer.fit_loop.total_batch_idx >= 0
        if self._run and has_started:
            state |= {"run": self._run, "data": self._describe_data()}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuse a checkpoint that does not belong with this data, or cannot resume exactly."""
        if not (self._running and self._is_restored):
            state = upgrade_state(state_dict, {})
            self._restore(state, Stamp.from_state(state))

    @property
    def hparams(self) -> Hyperparameters:
        if not isinstance(found := vars(self).get("_hparams", {}), Hyperparameters):
            found = vars(self)["_hparams"] = Hyperparameters(self._assign, found)
        return found

    @property
    def hparams_initial(self) -> Any:
        """What Lightning hands to the loggers."""
        model = getattr(self.trainer, "lightning_module", None)
        return for_loggers(self.hparams.originals, getattr(model, "hparams_initial", {}))

    def save_hyperparameters(self, *args: Any, frame: Any = None, **kwargs: Any) -> None:
        """As Lightning's. A subclass's arguments take the place of ours of the same name."""
        super().save_hyperparameters(*args, frame=frame or sys._getframe(1), **kwargs)
        if args or kwargs.get("ignore"):  # Some of its arguments cannot rebuild it alone.
            self._saved_names = None

    def _set_hparams(self, hp: Any) -> None:
        """Where `save_hyperparameters` ends. Saving a value is no assignment."""
        self.hparams.record(saved := self._to_hparams_dict(hp))
        self._saved_names = set(saved)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DATASETS and getattr(type(self), name) is vars(DataModule)[name]:
            _refuse_dataset(name)
        value = self._assign(name, value)
        if name in _ASSIGNABLE and name in self.hparams.originals:
            self.hparams.record({name: value})
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        own = {"front_end": copy(self.front_end), "_hparams": copy(self.hparams)}
        return vars(self) | own | {"_ranks_agree": False}

    def _save_fit(self, path: str | Path) -> None:
        target = arguments.path("path", path)
        check_replaceable("path", target, "a saved fit", is_saved_fit)
        target.parent.mkdir(parents=True, exist_ok=True)
        access, borrowed = self.front_end.access_in(target.parent), self.front_end.fitted_from
        if borrowed:
            access &= Access.of([borrowed.holder], target.parent)
        write_atomically(target, self.front_end.prepared.stamp.private.fit, access)

    def _assign(self, name: str, value: Any) -> Any:
        """Have an argument's new value take effect, or warn that it cannot. Returns it, checked."""
        given = vars(self).get("_arguments", {})
        if name in given and name in _ASSIGNABLE:
            self.front_end.options = replace(self.front_end.options, **{name: value})
            value = vars(self)[name] = getattr(self.front_end.options, name)
        elif name in given and storable({name: value})[name] != given[name]:
            warnings.warn(
                f"Assigning to {name} changes nothing that is served: it was read at construction. "
                f"Make a new DataModule with that {name}.",
                SettingWarning,
                stacklevel=3,
            )
        return value

    @property
    def _running(self) -> lightning.pytorch.Trainer | None:
        return self.trainer if is_running(self.trainer) else None

    def _set_up(self, stage: str | None) -> dict[str, Any]:
        """Make the stage's datasets, and return what all ranks must agree on."""
        self._is_restored = False
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        self._resume_callback()  # It must be in place before a checkpoint is loaded.
        front_end = self.front_end
        front_end.refresh(for_training=stage == "fit")
        self._seal_hyperparameters()
        if self._running:
            self._meet_model(self._running, stage)
        elif stage is None:
            for split in sorted(front_end.prepared.splits):
                front_end.warn_of_trainers(split)
        prepared = front_end.prepared
        facts = {"data": prepared.key, "fit": prepared.signature.digest, "seed": front_end.seed}
        for name, dataset in self._stage_datasets(stage).items():
            if stage and name != TRAIN and not self._running:
                self._judge(dataset, _USES[stage], self._restored_stamps)
            facts |= {f"{name} {key}": value for key, value in dataset.identity().items()}
        return facts | {"batch_size": self.batch_size, "drop_last": front_end.options.drop_last}

    def _seal_hyperparameters(self) -> None:
        """Leave what `load_from_checkpoint` can rebuild this class from."""
        self._record_inputs()
        if self.hparams.get("seed", 0) is None:
            self.hparams.record({"seed": self.front_end.seed})
            if self._saved_names is not None:
                self._saved_names.add("seed")
        without, takes_any = {"executor"}, inspect.getfullargspec(type(self).__init__).varkw
        if self._saved_names is not None and takes_any:  # It may pass some of ours on itself.
            without |= set(self._arguments) - self._saved_names
        self.hparams.seal(self._arguments, without)

    def _stage_datasets(self, stage: str | None) -> dict[str, D]:
        splits, dataset = self.front_end.prepared.splits, self.front_end.dataset
        match stage:
            case None:
                return {split: dataset(split) for split in sorted(splits)}
            case "fit":
                tuning = {TUNING: dataset(TUNING)} if TUNING in splits else {}
                return {TRAIN: dataset(TRAIN), **tuning}
            case "validate":
                return {TUNING: dataset(TUNING)}
            case "test":
                return {"test": dataset(self.test_split, training=False)}
            case "predict":
                return {"predict": dataset(self.predict_split, training=False)}
        raise SettingError(f"stage={stage!r} is not valid: use fit, validate, test or predict.")

    def _training_sampler(self) -> StepSampler:
        order, seed = _not_empty(self.train_dataset, TRAIN).order(), self.front_end.seed
        drop_last = self.front_end.options.drop_last
        return StepSampler(order, self.batch_size, self._ranks(), seed, drop_last)

    def _evaluation_loader(self, split: str, stage: str) -> DataLoader[Any]:
        dataset = _not_empty(self.front_end.dataset(split, training=False), split)
        trainer = self._running or running_trainer()
        if trainer is None:
            self._judge(dataset, _USES[stage], self._restored_stamps)
        elif trainer.state.fn == stage or (trainer.state.fn, stage) == ("fit", "validate"):
            GuardCallback.of(trainer).expect(dataset)
        else:  # A hook asks for the loader of another stage.
            use: Use = "fit" if trainer.state.fn == "fit" else "predict"
            self._judge(dataset, use, stamps_of(trainer.lightning_module))
        return self._fixed_loader(dataset, split)

    def _judge(self, dataset: D, use: Use, stamps: list[Stamp]) -> None:
        self.front_end.guard.enforce(Served(dataset).judge(stamps, use), self.front_end.said)

    def _fixed_loader(self, dataset: D, split: str) -> DataLoader[Any]:
        sampler = FixedSampler(_not_empty(dataset, split).order(), self.batch_size, self._ranks())
        return show_batching(DataLoader(dataset, **self._loader_arguments(dataset, sampler)))

    def _loader_arguments(self, dataset: D, sampler: StepSampler) -> dict[str, Any]:
        device = self._running and self._running.strategy.root_device
        on_cuda = device.type == "cuda" if device else torch.cuda.is_available()
        options = self.front_end.options
        return options.for_dataloader(on_cuda) | {
            "batch_sampler": StepBatchSampler(sampler, sampler.batch_size, sampler.drop_last),
            "collate_fn": Collate(dataset, options.transform, self.front_end.seed),
        }

    def _record_inputs(self) -> None:
        """Put in `hparams` the value of each input setting that was not given."""
        for name, value in input_settings(self.front_end.inputs).items():
            if self.front_end.given[name] is None and self.hparams.get(name, 0) is None:
                self.hparams.record({name: value})
                self._arguments |= storable({name: value})

    def _meet_model(self, trainer: Any, stage: str | None) -> None:
        """Put the guard in place, and compare a trained model with the data."""
        GuardCallback.of(trainer).said |= self.front_end.said
        model = trainer.lightning_module
        if "_hparams_initial" in vars(model):  # They go to the loggers.
            model._hparams_initial = without_codes(model._hparams_initial)
        if stage == "fit" or will_resume(trainer):
            return
        stamp = joint_stamp(model) or self.front_end.stand_in
        if stamp and stamp.knows(self.front_end.prepared.signature):
            self.front_end.compare(stamp.facts)

    def _stamp_to_save(self) -> Stamp:
        model = getattr(self.trainer, "lightning_module", None)
        stamp = None if model is None else joint_stamp(model)
        if stamp is None:  # All that can be said is that it may have trained on this data.
            stamp = self._presumed_stamp()
        return replace(stamp, fit_in_checkpoint=self.front_end.fit_in_checkpoint)

    def _presumed_stamp(self) -> Stamp:
        guard = self.front_end.guard
        return guard.stamp_after_training([], guard.subjects.ids[guard.subjects.trains])

    def _restore(self, state: dict[str, Any], stamp: Stamp) -> None:
        self._is_restored = True
        front_end = self.front_end
        front_end.guard.refuse(front_end.guard.judge_fit(stamp))
        front_end.compare(stamp.facts)
        front_end.follow(stamp.facts)
        if "run" in state and (resume := self._resume_callback()):
            check_run(state["run"], self._describe_run(resume))
            self._run = state["run"]
            _warn_of_other_data(state.get("data", {}), self._describe_data())
        if not self._running:
            self._restored_stamps = [stamp]
            front_end.guard.enforce(front_end.guard.judge_inputs(stamp, warns=True), front_end.said)

    def _describe_run(self, resume: ResumeCallback) -> dict[str, Any]:
        run = describe_run(self.train_dataset, self._training_sampler())
        return run | {"steps per epoch": epoch_length(resume.trainer, run["steps per epoch"])}

    def _describe_data(self) -> dict[str, Any]:
        """What may change the outcome of a resumed job, though its epochs keep their plan."""
        prepared = self.front_end.prepared
        tuning = None
        if TUNING in prepared.splits:
            tuning = self.front_end.dataset(TUNING).identity()["samples"]
        return {"source files": prepared.source_digest, "tuning samples": tuning}

    def _is_distributed(self) -> bool:
        """A rank of a larger job may run a Trainer of its own, on one device."""
        return current_ranks().size > 1 and not (self._running and self._running.world_size == 1)

    def _ranks(self) -> Callable[[], Ranks]:
        if not self._running:
            return current_ranks
        # Not `global_rank`: under model parallelism, several ranks take the same batch.
        given = self._running.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return partial(Ranks, given["rank"], given["num_replicas"])

    def _resume_callback(self) -> ResumeCallback | None:
        if self.trainer and is_running(self.trainer, "fit"):
            return ResumeCallback.of(self.trainer)
        return None


def _warn_of_other_data(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    named = {name: current.get(name) for name in saved}
    if found := differences(saved, named, "in the checkpoint", "now"):
        warnings.warn(
            f"The data has changed since the checkpoint was saved:\n{found}\n"
            "Unless the files were only rewritten or resharded, this job will not learn or "
            "validate as the first would have. Restore the data, or start a new run.",
            DataWarning,
            stacklevel=3,
        )


def _not_empty(dataset: D, split: str) -> D:
    if not len(dataset):
        raise SettingError(
            f"The {split!r} split has subjects but no samples. Check that the labels cover it, "
            "and that no length setting leaves everything out."
        )
    return dataset


def _refuse_dataset(name: str) -> None:
    raise SettingError(
        f"{name} cannot be assigned to: exact epochs and resumes rest on our own dataset. For "
        "fewer samples, pass a split that lists only their subjects, as in "
        "split=PredefinedSplit(path), or give MEDSDataModule a train_fraction or fewer labels. For "
        "a torch Subset, return DataLoader(subset, collate_fn=subset.dataset.collate) from your "
        "own dataloader method."
    )
