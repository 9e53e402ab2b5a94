"""A front end under a Lightning Trainer: `setup` on every rank, and the loaders."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import lightning.pytorch
import torch
from torch.utils.data import DataLoader

from meds_lightning.errors import SettingError, SettingWarning, warn_user
from meds_lightning.loading.collate import Collate
from meds_lightning.loading.dataset import Served
from meds_lightning.loading.front_end import D
from meds_lightning.loading.guard import Use
from meds_lightning.loading.loader import TrainingLoader, describe_run, show_batching
from meds_lightning.loading.plan import Ranks
from meds_lightning.loading.ranks import agree, current_ranks
from meds_lightning.loading.sampler import FixedSampler, StepBatchSampler, StepSampler
from meds_lightning.loading.stamp import Stamp
from meds_lightning.settings.split_names import TRAIN, TUNING
from meds_lightning.trainer.configured import ConfiguredDataModule
from meds_lightning.trainer.guarding import GuardCallback
from meds_lightning.trainer.passes import TrainerDriver
from meds_lightning.trainer.patches import without_codes
from meds_lightning.trainer.resume import ResumeCallback, epoch_length, is_running
from meds_lightning.trainer.stack import running_trainer, will_resume
from meds_lightning.trainer.stamps import joint_stamp, stamps_of

_USES: dict[str, Use] = {"fit": "fit", "validate": "score", "test": "score", "predict": "predict"}
_DATASETS = ("train_dataset", "val_dataset", "test_dataset", "predict_dataset")


class ServingDataModule(ConfiguredDataModule[D]):
    """Makes each stage's datasets and loaders, and has the guard judge them."""

    _run: dict[str, Any] | None = None
    """What a resumed job must not change."""
    _failure: Exception | None = None
    _is_restored = _ranks_agree = False
    _restored_stamps: Sequence[Stamp] = ()
    """Of a checkpoint that was loaded with no Trainer, for the loaders of a plain loop."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DATASETS:
            is_our_property = getattr(type(self), name) is vars(ServingDataModule)[name]
            if is_our_property:
                _refuse_dataset(name)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_ranks_agree": False}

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
        resume = self._resume_callback()
        if resume:
            self._run = self._describe_run(resume)
        if self._is_distributed() and not self._ranks_agree:
            ServingDataModule.setup(self, "fit")
        dataset = self.train_dataset
        driver = TrainerDriver(resume and resume.trainer)
        settings = self._loader_arguments(dataset, self._training_sampler())
        return TrainingLoader(dataset, self.front_end.prepared.signature, driver, **settings)

    def val_dataloader(self) -> Any:
        front_end = self.front_end
        has_tuning = TUNING in front_end.prepared.splits and len(front_end.dataset(TUNING)) > 0
        if is_running(self.trainer, "fit") and not has_tuning:
            message = "There are no tuning samples: fitting without validation."
            warn_user(message, SettingWarning)
            return []
        return self._evaluation_loader(TUNING, "validate")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.test_split, "test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.predict_split, "predict")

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
        order = _not_empty(self.train_dataset, TRAIN).order()
        seed = self.front_end.seed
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

    def _judge(self, dataset: D, use: Use, stamps: Sequence[Stamp]) -> None:
        self.front_end.guard.enforce(Served(dataset).judge(stamps, use), self.front_end.said)

    def _fixed_loader(self, dataset: D, split: str) -> DataLoader[Any]:
        sampler = FixedSampler(_not_empty(dataset, split).order(), self.batch_size, self._ranks())
        return show_batching(DataLoader(dataset, **self._loader_arguments(dataset, sampler)))

    def _loader_arguments(self, dataset: D, sampler: StepSampler) -> dict[str, Any]:
        device = self._running and self._running.strategy.root_device
        # Pinning starts CUDA, after which a notebook cannot fork its ranks.
        on_cuda = device.type == "cuda" if device else torch.cuda.is_initialized()
        options = self.front_end.options
        return options.for_dataloader(on_cuda) | {
            "batch_sampler": StepBatchSampler(sampler, sampler.batch_size, sampler.drop_last),
            "collate_fn": Collate(dataset, options.transform, self.front_end.seed),
        }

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

    def _describe_run(self, resume: ResumeCallback) -> dict[str, Any]:
        run = describe_run(self.train_dataset, self._training_sampler())
        return run | {"steps per epoch": epoch_length(resume.trainer, run["steps per epoch"])}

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
