"""The DataModule under the rest of Lightning, in one process."""

import copy
import pickle
import warnings
from dataclasses import replace

import lightning.pytorch
import numpy as np
import polars as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.data import extract_batch_size

from meds_lightning import (
    FilterRareCodes,
    MEDSClassifier,
    MEDSDataModule,
    NextCodeModel,
    PatientSplit,
)
from meds_lightning.errors import MismatchError, SettingError
from tests.checks import assert_same_batches
from tests.cohorts import write
from tests.trainer.probes import LAYOUTS, Probe, Probing, fit, numbers, trainer, windows

SETTINGS = {"max_seq_len": 6, "batch_size": 6}


class Subclass(MEDSDataModule):
    pass


class Stateful(MEDSDataModule):
    def state_dict(self):
        return super().state_dict() | {"mine": 1}

    def load_state_dict(self, state_dict):
        self.mine = state_dict["mine"]
        super().load_state_dict(state_dict)


def saved(data, model=None, weights_only=False, **settings):
    running = trainer(max_steps=6, **settings)
    running.fit(model or Probe(), datamodule=data)
    running.save_checkpoint("saved.ckpt", weights_only=weights_only)
    return "saved.ckpt"


def test_a_trainer_is_served_what_a_plain_loop_is(cohort):
    loader = cohort.data(**SETTINGS).train_dataloader()
    model = fit(cohort.data(**SETTINGS), max_epochs=3, num_sanity_val_steps=2)
    assert model.trained == [windows(batch) for _ in range(3) for batch in loader]
    assert model.validations == [model.validations[0]] * 4
    assert numbers(model.validations[0]) == list(range(7))


@pytest.mark.parametrize(
    ("writer", "reader"),
    [(MEDSDataModule, MEDSDataModule), (Subclass, MEDSDataModule), (MEDSDataModule, Stateful)],
)
def test_a_resume_is_exact_or_refused_with_both_values(cohort, writer, reader):
    path = saved(writer(cohort.root, **SETTINGS))
    resumed = fit(reader(cohort.root, **SETTINGS), ckpt_path=path, max_epochs=3)
    assert resumed.trained == fit(cohort.data(**SETTINGS), max_epochs=3).trained[6:]
    for change, message in [
        ({"seed": 1}, "seed: 0 in the checkpoint, 1 now"),
        ({"batch_size": 7}, "global batch size: 6 in the checkpoint, 7 now"),
        ({"train_fraction": 0.5}, "steps per epoch: 4 in the checkpoint, 2 now"),
        ({"max_seq_len": 7}, "max_seq_len: 6 in the checkpoint, 7 now"),
    ]:
        with pytest.raises(MismatchError, match=f"(?s){message}.*load_from_checkpoint"):
            fit(reader(cohort.root, **SETTINGS | change), ckpt_path=path, max_epochs=3)
    with pytest.raises(MismatchError, match="steps per epoch: 4 in the checkpoint, 3 now"):
        fit(reader(cohort.root, **SETTINGS), ckpt_path=path, max_epochs=3, limit_train_batches=3)
    with pytest.raises(
        MismatchError, match=r"another fit.* in the checkpoint, .* now.*fitted_from"
    ):
        fit(reader(cohort.root, **SETTINGS, normalization="none"), ckpt_path=path, max_epochs=3)


@pytest.mark.parametrize("reader", [MEDSDataModule, Subclass])
@pytest.mark.parametrize("weights_only", [False, True])
def test_evaluation_may_change_anything_but_the_fit(cohort, reader, weights_only):
    path, model = saved(cohort.data(**SETTINGS), weights_only=weights_only), Probe()
    trainer().test(
        model, reader(cohort.root, batch_size=3, seed=5, max_seq_len=6), path, verbose=False
    )
    assert numbers(model.tested) == list(range(7))
    for run in (trainer().validate, trainer().test, trainer().predict):
        with pytest.raises(MismatchError, match="another fit"):
            run(model, reader(cohort.root, normalization="none"), ckpt_path=path)


def test_class_indices_mean_what_they_did_in_training(cohort, tmp_path):
    def with_classes(folder, *names):
        value = pl.Series("categorical_value", names * 74)[:74]
        write(cohort.labels[:, :2].with_columns(value), tmp_path / folder / "0.parquet")
        return cohort.data(task_labels_dir=tmp_path / folder)

    path, other = saved(with_classes("all", "a", "b", "c")), with_classes("some", "b", "c")
    trainer().test(Probe(), other, path, verbose=False)
    [batch] = other.test_dataloader()
    names = other.test_dataset.labels_df["categorical_value"]
    assert batch.label.tolist() == ["abc".index(name) for name in names]


def test_a_checkpoint_without_our_state_is_used_with_a_warning(cohort):
    running = trainer(max_steps=1)
    running.fit(Probe(), iter(list(cohort.data().train_dataloader())))
    running.save_checkpoint("bare.ckpt", weights_only=False)
    with pytest.warns(UserWarning, match="nothing checks"):
        trainer().test(Probe(), cohort.data(), "bare.ckpt", verbose=False)


def test_model_and_data_load_from_a_checkpoint_of_plain_types(cohort, tmp_path):
    lightning.pytorch.seed_everything(7)
    data = cohort.data(
        labelled=True,
        cache_dir=tmp_path / "cache",
        split=PatientSplit(seed=np.int64(1)),
        transforms=[FilterRareCodes(min_subjects=2)],
        batch_size=np.int64(8),
    )
    model = MEDSClassifier(data.vocab_size, data.num_classes, data.class_counts)
    path = saved(data, model)
    assert torch.load(path, weights_only=True)["datamodule_hyper_parameters"]["batch_size"] == 8
    lightning.pytorch.seed_everything(8)
    torch.testing.assert_close(
        MEDSClassifier.load_from_checkpoint(path).state_dict(), model.state_dict()
    )
    loaded = MEDSDataModule.load_from_checkpoint(path)
    assert_same_batches(loaded.train_dataloader(), data.train_dataloader())
    assert MEDSDataModule.load_from_checkpoint(path, batch_size=3).batch_size == 3
    with pytest.raises(MismatchError, match="another fit"):
        MEDSDataModule.load_from_checkpoint(path, transforms=None)


def test_a_function_is_not_stored_and_must_be_passed_again(cohort):
    path = saved(cohort.data(**SETTINGS, batch_transform=lambda batch: batch))
    with pytest.raises(SettingError, match="batch_transform='<"):
        MEDSDataModule.load_from_checkpoint(path)
    assert MEDSDataModule.load_from_checkpoint(path, batch_transform=copy.copy).batch_size == 6


def test_a_logged_model_may_have_a_batch_size_of_its_own(cohort):
    class Sized(Probe):
        def __init__(self, batch_size):
            super().__init__()
            self.save_hyperparameters()

    model = fit(cohort.data(**SETTINGS), Sized(99), max_steps=1, logger=CSVLogger("."))
    assert len(model.trained[0]) == 6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_overfit_batches_repeats_the_same_batches(cohort, layout):
    model = fit(cohort.data(**LAYOUTS[layout], batch_size=3), overfit_batches=2, max_epochs=3)
    assert len(model.trained) == 6
    assert model.trained == model.trained[:2] * 3


def test_fast_dev_run_and_limits(cohort):
    model = fit(cohort.data(**SETTINGS), fast_dev_run=True)
    assert (len(model.trained), len(model.validations[0])) == (1, 1)
    model = fit(cohort.data(**SETTINGS), max_epochs=2, limit_train_batches=2, limit_val_batches=0.5)
    whole = fit(cohort.data(**SETTINGS), max_epochs=2)
    assert model.trained == whole.trained[:2] + whole.trained[4:6]
    assert model.validations == [whole.validations[0][:1]] * 2


def test_a_second_fit_starts_afresh_with_a_new_trainer_and_goes_on_with_the_old(cohort):
    data, whole = cohort.data(**SETTINGS), fit(cohort.data(**SETTINGS), max_epochs=2)
    fit(data, max_epochs=2)
    model = fit(data, max_epochs=1)
    model.trainer.fit_loop.max_epochs = 2
    model.trainer.fit(model, datamodule=data)
    assert model.trained == whole.trained


def test_the_tuner_scales_the_batch_size(cohort):
    data, model, running = cohort.data(max_seq_len=6, batch_size=2), Probe(), trainer(max_epochs=2)
    found = Tuner(running).scale_batch_size(model, datamodule=data, max_trials=2, steps_per_trial=2)
    assert [len(step) for step in model.trained[:3]] == [2, 2, 4]
    model.trained.clear()
    running.fit(model, datamodule=data)
    assert model.trained == fit(cohort.data(max_seq_len=6, batch_size=found), max_epochs=2).trained


def test_the_learning_rate_finder_uses_up_no_batches(cohort):
    data, model, running = cohort.data(**SETTINGS), Probe(), trainer(max_epochs=2)
    Tuner(running).lr_find(model, datamodule=data, num_training=6, update_attr=False)
    model.trained.clear()
    running.fit(model, datamodule=data)
    assert model.trained == fit(cohort.data(**SETTINGS), max_epochs=2).trained


def test_true_half_precision_casts_values_and_spares_times(cohort):
    class Keeping(NextCodeModel):
        def on_train_batch_start(self, batch, batch_idx):
            self.batch = batch

    data = cohort.data(include_time=True, **SETTINGS)
    model = fit(data, Keeping(data.vocab_size, width=8), max_steps=1, precision="bf16-true")
    assert model.batch.numeric_value.dtype == torch.bfloat16
    assert torch.equal(model.batch.time, next(iter(data.train_dataloader())).time)
    assert model.trainer.callback_metrics["train/loss"].isfinite()


def test_a_compiled_model_takes_batches_without_a_graph_break(cohort):
    class Small(Probe):
        def forward(self, batch):
            return (
                (self.weight - batch["code"][:, 0] * batch.mask[:, 0] + batch.label).square().sum()
            )

        def training_step(self, batch, batch_idx):
            return self(batch)

    data = cohort.data(labelled=True, num_workers=1, pad_to_multiple_of=8, max_seq_len=8)
    compiled = torch.compile(Small(), backend="aot_eager", fullgraph=True)
    settings = {"max_epochs": 1, "limit_val_batches": 0}
    assert fit(data, compiled, **settings).weight == fit(data, Small(), **settings).weight != 0


@pytest.mark.parametrize("namespace", [lightning.pytorch, pytorch_lightning], ids=["new", "old"])
@pytest.mark.filterwarnings("ignore:You have overridden")
def test_transfer_hooks_are_the_models_unless_a_subclass_has_its_own(cohort, namespace):
    calls = []

    class Hooks:
        def on_before_batch_transfer(self, batch, dataloader_idx):
            calls.append(type(self).__name__)
            return super().on_before_batch_transfer(batch, dataloader_idx)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            calls.append(type(self).__name__)
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            calls.append(type(self).__name__)
            return super().on_after_batch_transfer(batch, dataloader_idx)

    class Model(Hooks, Probing, namespace.LightningModule):
        pass

    class Data(Hooks, MEDSDataModule):
        pass

    for data in (cohort.data(), Data(cohort.root)):
        fit(data, Model(), namespace=namespace, max_steps=1, limit_val_batches=0)
    assert calls == ["Model"] * 3 + ["Data"] * 3


@pytest.mark.filterwarnings("error")
def test_lightning_infers_the_batch_size(cohort):
    assert extract_batch_size(next(iter(cohort.data(**SETTINGS).train_dataloader()))) == 6


def test_without_a_tuning_split_fit_runs_without_validation(cohort, tmp_path):
    data = replace(cohort, splits=None).write(tmp_path / "all").data()
    with pytest.warns(UserWarning, match="without validation"):
        model = fit(data, max_epochs=2, num_sanity_val_steps=2)
    assert (len(model.trained), model.validations) == (4, [])


def test_beside_a_longer_loader_ours_is_cycled(cohort):
    class Pair(MEDSDataModule):
        def train_dataloader(self):
            return CombinedLoader([super().train_dataloader(), range(6)], "max_size_cycle")

    class First(Probe):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0], batch_idx)

    trained = fit(Pair(cohort.root, **SETTINGS), First(), max_epochs=1).trained
    assert trained == (fit(cohort.data(**SETTINGS), max_epochs=1).trained * 2)[:6]


def test_a_pickle_carries_settings_and_no_arrays(cohort):
    data = cohort.data(**SETTINGS)
    before = len(pickle.dumps(data))
    data.setup()
    assert len(pickle.dumps(data)) < before + 100
    with warnings.catch_warnings(action="error"):
        assert_same_batches(copy.deepcopy(data).train_dataloader(), data.train_dataloader())
