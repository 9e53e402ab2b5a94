"""Promise 6, on all three front ends: a score is real, or it is refused."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Subset

from meds_lightning import MEDSCLI, Grid, TokenAge
from meds_lightning.errors import (
    LeakageWarning,
    MismatchError,
    SettingError,
    SettingWarning,
    ShiftWarning,
)
from tests.distributed.ranks import FixedPort, free_port, launch
from tests.guard_cases import CASES, FITTED, Study, check, fold, quiet, write_sites
from tests.hospitals import FRONT_ENDS, OwnModel
from tests.trainer.probes import trainer


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture(params=FRONT_ENDS)
def study(request, sites, tmp_path):
    return Study(request.param, sites, tmp_path)


with_a_fit = pytest.mark.parametrize("study", FITTED, indirect=True)


@pytest.mark.parametrize("name", CASES)
def test_a_mistake_is_refused_and_its_twin_is_quiet(name, sites, tmp_path):
    check(name, sites, tmp_path, {})


def check_all_on_two_ranks(sites, folder):
    for name in CASES:
        (folder / name).mkdir(exist_ok=True)
        check(name, sites, folder / name, {"devices": 2, "strategy": "ddp"})
    return len(CASES)


def test_so_it_is_on_two_ranks(sites, tmp_path):
    assert launch(2, check_all_on_two_ranks, sites, tmp_path) == [len(CASES)] * 2


@pytest.mark.parametrize(
    "start_method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_a_stamp_goes_to_spawned_ranks_and_comes_back(study, start_method):
    def spawning(**settings):
        strategy = DDPStrategy(
            start_method=start_method, cluster_environment=FixedPort(free_port())
        )
        return trainer(strategy=strategy, devices=2, **settings)

    if start_method == "spawn" and study.kind != "events":
        pytest.skip("the way of starting does not depend on the front end")
    site, model, fitting = study.site(fitted=False), OwnModel(), spawning(max_epochs=1)
    fitting.fit(model, site.data(split=fold(0)))
    with quiet():
        study.test(model, site.data(split=fold(0)))
    with pytest.raises(MismatchError, match=r"'held_out' has .* trained"):
        study.test(model, site.data(split=fold(2)))
    with pytest.raises(Exception, match=r"'held_out' has .* trained"):
        spawning().test(model, site.data(split=fold(2)))
    fitting.save_checkpoint("parent.ckpt", weights_only=True)
    with pytest.raises(MismatchError, match="another fit"):
        study.test(OwnModel(), study.site("other").data(), "parent.ckpt")


def test_leakage_warns_where_it_is_not_refused(study):
    site = study.site()
    model = study.train(site.data())
    with pytest.warns(LeakageWarning, match="'train' has"):
        study.test(model, site.data(test_split="train"))
    with pytest.warns(LeakageWarning, match="'all' has"):
        study.test(model, site.data(test_split="all", accept=["leakage"]))
    with pytest.warns(LeakageWarning, match="'all' has"):
        study.trainer().predict(model, site.data(predict_split="all"))
    model = study.train(study.site(fitted=False).data(split=fold(0)))
    with pytest.warns(LeakageWarning, match="'tuning' has"):
        study.train(study.site(fitted=False).data(split=fold(2)), model)


def test_another_fit_and_another_window_may_be_meant(study):
    site = study.site()
    model = study.train(site.data(**{site.window: 16}))
    with pytest.warns(ShiftWarning, match="another fit"):
        study.test(model, study.site("other").data(accept=["fit"]))
    with pytest.warns(SettingWarning, match="16 in the checkpoint, 8 now"):
        study.test(model, site.data(**{site.window: 8}))
    with pytest.raises(SettingError, match="accept='all' is not valid"):
        site.data(accept=["all"])


def test_a_model_without_a_stamp_gets_a_warning_that_names_ckpt_path(study):
    with pytest.warns(SettingWarning, match="ckpt_path"):
        study.test(OwnModel(), study.site().data())


def test_where_the_overlap_cannot_be_worked_out_that_is_a_warning(study):
    path = study.published(study.train(study.site(fitted=False).data(), name="a.ckpt"))
    with pytest.warns(LeakageWarning, match=r"cannot be told.*meds-fit-\w+\.zip"):
        study.test(OwnModel(), study.site("abroad", fitted=False).data(), path)


@with_a_fit
def test_other_units_are_refused_in_a_plain_loop_but_can_be_looked_into(study):
    path, site = study.train(study.site().data(), name="a.ckpt"), study.site("fahrenheit")
    data = site.data(fitted_from=path)
    with pytest.warns(ShiftWarning, match="its median is 98"):
        data.setup()
    assert len(data.dataset("held_out"))
    for loader in (data.val_dataloader, data.test_dataloader, data.predict_dataloader):
        with pytest.raises(MismatchError, match="its median is 98"):
            loader()
    for run in (
        lambda: study.train(site.data(fitted_from=path)),
        lambda: study.test(OwnModel(), site.data(fitted_from=path, accept=["shift"]), path),
    ):
        with pytest.warns(ShiftWarning, match="its median is 98") as caught:
            run()
        assert sum(each.category is ShiftWarning for each in caught) == 1


@with_a_fit
def test_fitted_from_brings_the_window(study):
    site = study.site()
    path = study.train(site.data(**{site.window: 4}), name="a.ckpt")
    data = study.site("abroad").data(fitted_from=path)
    with quiet():
        study.test(OwnModel(), data, path)
    assert next(iter(data.test_dataloader())).mask.shape[1] == data.hparams[site.window] == 4


def test_fitted_from_brings_what_needs_labels_only_with_labels(cohort):
    fields = {"age": TokenAge(), "grid": Grid("30d", 2)}
    settings = {"max_history": "3y", "fields": fields, "include_time_delta": False}
    running = trainer(max_steps=1)
    running.fit(OwnModel(), cohort.data(labelled=True, **settings))
    running.save_checkpoint("a.ckpt")

    def served(labelled, **given):
        data = cohort.data(labelled, fitted_from="a.ckpt", **given)
        trainer().test(OwnModel(), data, "a.ckpt", verbose=False)
        has_deltas = next(iter(data.test_dataloader())).time_delta_days is not None
        return list(data.field_info), data.hparams["max_history"], has_deltas

    with quiet():
        assert served(True) == (["age", "grid"], "3y", False)
        assert served(False) == (["age"], None, False)
    with pytest.warns(SettingWarning, match="max_history: '3y' in the checkpoint, 'all' now"):
        assert served(True, max_history="all", fields={}) == ([], "all", False)


class Tuned(OwnModel):
    def __init__(self):
        super().__init__()
        self.lr = 1e-4


def test_the_tuner_stays_quiet_and_leaves_nothing(study, tmp_path):
    data, model = study.site().data(), Tuned()
    running = trainer(max_epochs=1, default_root_dir=tmp_path)
    with quiet():
        Tuner(running).lr_find(model, datamodule=data, num_training=3)
        study.train(study.site("other").data(), copy.deepcopy(model))
        Tuner(running).scale_batch_size(model, datamodule=data, max_trials=1)
        running.fit(model, data)
        running.test(model, data, verbose=False)
    assert list(tmp_path.iterdir()) == []


class Wrapper(LightningModule):
    def __init__(self, *members):
        super().__init__()
        self.members = torch.nn.ModuleList(members)

    def test_step(self, batch, batch_idx):
        pass


def test_a_model_is_judged_by_the_models_that_it_is_made_of(study):
    site = study.site(fitted=False)
    first, second = (study.train(site.data(split=fold(number))) for number in (0, 2))
    with quiet():
        study.test(Wrapper(first), site.data(split=fold(0)))
    with pytest.raises(MismatchError, match="'held_out' has"):
        study.test(Wrapper(first, second), site.data(split=fold(0)))


def test_a_copy_or_a_pickle_of_a_model_keeps_its_stamp(study):
    site = study.site(fitted=False)
    model = study.train(site.data(split=fold(0)))
    model.trainer = None
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.raises(MismatchError, match="'held_out' has"):
            study.test(twin, site.data(split=fold(2)))


def test_only_the_samples_of_a_subset_count(study):
    data = study.site().data()
    model, everyone = study.train(data), data.dataset("all")
    unseen = data.dataset("held_out").subject_ids()
    chosen = [n for n in range(len(everyone)) if everyone.subject_ids([n])[0] in unseen]
    with quiet():
        study.test(model, DataLoader(Subset(everyone, chosen), collate_fn=everyone.collate))
    with pytest.raises(MismatchError, match="'all' has"):
        study.test(model, DataLoader(everyone, collate_fn=everyone.collate))


def test_two_sites_with_their_own_fits_may_train_one_model(study):
    class OfBoth(OwnModel):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0], batch_idx)

    home, other = study.site().data(), study.site("other").data()
    with quiet():
        model = study.train([home.train_dataloader(), other.train_dataloader()], OfBoth())
        study.test(model, home)
        study.test(model, other)
    with pytest.raises(MismatchError, match="'all' has"):
        study.test(model, study.site("other").data(test_split="all"))


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_the_command_line_refuses_to_run_an_untrained_model(cohort, command):
    Path("run.yaml").write_text(
        f"ckpt_path: null\nmodel: NextCodeModel\ndata: {{data_dir: {cohort.root}}}\n"
        "trainer: {logger: false, enable_progress_bar: false, callbacks: {class_path: "
        "MEDSPredictionWriter, init_args: {output_path: out.parquet}}}\n"
    )
    with pytest.raises(SettingError, match=r"untrained.*--ckpt_path FILE.*--ckpt_path null"):
        MEDSCLI(args=[command, "-c", "run.yaml"])
    assert not Path("out.parquet").exists()
    with pytest.warns(SettingWarning, match="ckpt_path"):
        MEDSCLI(args=[command, "-c", "run.yaml", "--ckpt_path", "null"])
    assert Path("out.parquet").exists() == (command == "predict")
