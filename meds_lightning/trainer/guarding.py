"""The guard under a Trainer: it judges each loader before its first batch, and stamps the model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from meds_lightning.errors import SettingWarning, warn_user
from meds_lightning.loading.dataset import BatchDataset, Served
from meds_lightning.loading.guard import Use
from meds_lightning.loading.stamp import Stamp
from meds_lightning.trainer.callbacks import OwnCallback
from meds_lightning.trainer.stamps import CheckpointData, set_stamp_of_training, stamps_of


class GuardCallback(OwnCallback):
    """Joins a Trainer that gets a DataModule of ours, or any loader over one of our datasets."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._forget_run()

    def _forget_run(self) -> None:
        self.said: set[str] = set()
        self.pretrained: list[Stamp] = []
        """Of the checkpoints that gave the model some of its weights in this run."""
        self._before: list[Stamp] | None = None
        """The model's stamps before this run trained it."""
        self._trained: set[object] = set()
        self._judged: set[object] = set()
        self._expected: list[BatchDataset[Any]] = []

    def expect(self, dataset: BatchDataset[Any]) -> None:
        """Judge this dataset when evaluation starts, even if a wrapper hides its loader."""
        self._expected.append(dataset)

    def trains_on(self, trainer: Any, served: Served) -> None:
        """Judge a dataset of the training loop, and put it on the model's stamp."""
        if served.key in self._trained:
            return
        model, guard = trainer.lightning_module, served.guard
        if self._before is None:
            self._before = stamps_of(model)
            self._warn_of_foreign_checkpoint(trainer)
        resumes = bool(trainer.ckpt_path)
        guard.enforce(guard.judge_model(self._before, "fit", resumes), self.said)

        if not isinstance(trainer.datamodule, CheckpointData):  # Nothing could check them sooner.
            for pretrained in self.pretrained:
                guard.enforce(guard.judge_fit(pretrained), self.said)
        stamp = guard.stamp_after_training([*self.pretrained, *self._before], served.subject_ids())
        if self._trained:
            stamp = _joined(stamps_of(model)[0], stamp)
        set_stamp_of_training(model, stamp)
        self._trained.add(served.key)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for served in _served_by(trainer.fit_loop._combined_loader.flattened):
            self.trains_on(trainer, served)

    on_train_epoch_start = on_train_start  # The loaders may have been made anew.

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._judge_evaluation(trainer, "fit" if trainer.state.fn == "fit" else "score")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._judge_evaluation(trainer, "score")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        is_score = getattr(pl_module, "_predicts_a_score", False)
        self._judge_evaluation(trainer, "score" if is_score else "predict")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._forget_run()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._forget_run()

    def _judge_evaluation(self, trainer: Any, use: Use) -> None:
        found = list(_served_by(trainer._active_loop._combined_loader.flattened))
        in_sight = [served.dataset for served in found]
        found += [Served(dataset) for dataset in self._expected if dataset not in in_sight]
        self._expected = []
        for served in found:
            key = served.key, len(self._trained)
            if key not in self._judged:
                self._judge(trainer, served, use)
                self._judged.add(key)

    def _judge(self, trainer: Any, served: Served, use: Use) -> None:
        guard = served.guard
        stamps = stamps_of(trainer.lightning_module)
        objections = list(served.judge(stamps, use))
        can_learn = any(True for _ in trainer.lightning_module.parameters())
        if use != "fit" and can_learn and not (stamps or trainer.ckpt_path):
            objections += guard.judge_unstamped(use)
        guard.enforce(objections, self.said)
        if use != "fit":
            self._warn_of_foreign_checkpoint(trainer)

    def _warn_of_foreign_checkpoint(self, trainer: Any) -> None:
        if trainer.ckpt_path and not stamps_of(trainer.lightning_module):
            warn_user(
                f"No state of a meds_lightning DataModule could be read from ckpt_path, "
                f"{trainer.ckpt_path}, so nothing checks that its model was trained on this "
                "preprocessing and these settings.",
                SettingWarning,
            )


def _served_by(loaders: Iterable[object]) -> Iterator[Served]:
    return filter(None, map(Served.by, loaders))


def _joined(first: Stamp, second: Stamp) -> Stamp:
    """The stamp of a model that trains on two loaders in one run."""
    joined = first.also_trained_by(second)
    if first.knows(second.fit):
        return joined
    return replace(joined, other_fits=(*first.other_fits, second.fit))
