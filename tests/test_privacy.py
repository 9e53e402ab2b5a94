"""Promise 7, on all three front ends: patients stay home."""

import os
import pickle
import shutil
import stat
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from meds_lightning import Grid, MEDSEncoder, MEDSPredictionWriter
from meds_lightning.cache import EVERYONE, OWNER, Access
from meds_lightning.errors import DataError, MissingPathError, SettingError
from meds_lightning.source.resharding import reshard
from tests.guard_cases import FITTED, Study
from tests.hospitals import FRONT_ENDS, OwnModel, write_site
from tests.trainer.probes import trainer

with_a_fit = pytest.mark.parametrize("study", FITTED, indirect=True)


@pytest.fixture(params=FRONT_ENDS)
def study(request, tmp_path):
    write_site(tmp_path / "sites" / "home", seed=0)
    (tmp_path / "out").mkdir()
    before = os.umask(0o022)
    yield Study(request.param, tmp_path / "sites", tmp_path / "out")
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def protect(folder, file_mode):
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(file_mode)


def widest_mode(*folders):
    """The read permissions that anything in these folders has."""
    found = {mode(path) & 0o044 for folder in folders for path in Path(folder).rglob("*")}
    assert found
    return max(found)


def test_a_checkpoint_holds_neither_the_fit_nor_who_trained(study):
    path = study.train(study.site().data(), name="a.ckpt")
    [beside] = study.folder.glob("meds-fit-*.zip")
    state = torch.load(path, weights_only=True)[type(study.site().data()).__name__]
    assert (mode(beside), state["fit_file"]) == (0o600, beside.name)
    assert set(state) <= {
        *(
            "format",
            "version",
            "fit",
            "other_fits",
            "fit_file",
            "inputs",
            "trainings",
            "run",
            "data",
        ),
        *("classes", "task_info", "channels", "repetition_times"),
    }
    assert b"HOSPITAL_DISCHARGE" not in pickle.dumps(state)
    assert len(pickle.dumps(state)) < 1500


def test_a_pickled_model_holds_neither(study):
    model = study.train(study.site().data())
    model.trainer = None
    assert len(pickle.dumps(model)) < len(pickle.dumps(OwnModel())) + 1500


def test_the_fit_is_written_once_for_all_checkpoints(study):
    saver = ModelCheckpoint(study.folder, every_n_train_steps=1, save_top_k=-1)
    data, model = study.site().data(batch_size=2), OwnModel()
    running = trainer(max_steps=3, callbacks=saver, enable_checkpointing=True)
    running.fit(model, data)
    [beside] = study.folder.glob("*.zip")
    written = beside.stat()
    running.save_checkpoint(study.folder / "later.ckpt")
    assert len(list(study.folder.glob("*.ckpt"))) == 4
    assert (beside.stat().st_ino, beside.stat().st_mtime_ns) == (
        written.st_ino,
        written.st_mtime_ns,
    )


@with_a_fit
@pytest.mark.parametrize("where", [None, True, False])
def test_fitted_from_finds_the_fit_or_says_where_it_is(study, where):
    site = study.site()
    path = study.train(site.data(fit_in_checkpoint=where), name="a.ckpt")
    beside = list(study.folder.glob("*.zip"))
    assert len(beside) == (where is None)
    if where is False:
        with pytest.raises(DataError, match=r"holds no fit.*save_fit"):
            site.data(fitted_from=path).setup()
        return
    for source in (path, *beside):
        assert len(site.data(fitted_from=source).test_dataset)
    alone = study.published(path)
    if where:
        assert len(site.data(fitted_from=alone).test_dataset)
        return
    with pytest.raises(MissingPathError, match=beside[0].name):
        site.data(fitted_from=alone).setup()
    with pytest.raises(MissingPathError, match=beside[0].name):
        MEDSEncoder(alone)


def test_a_model_saves_the_sizes_of_field_info_and_no_code(cohort, tmp_path):
    class Sized(OwnModel):
        def __init__(self, field_info):
            super().__init__()
            self.save_hyperparameters()

    data = cohort.data(labelled=True, fields={"grid": Grid("30d", 2)})
    model, running = Sized(data.field_info), trainer(max_steps=1, logger=CSVLogger(tmp_path))
    running.fit(model, data)
    running.save_checkpoint("a.ckpt", weights_only=True)
    size = data.field_info["grid"]["size"]
    saved = torch.load("a.ckpt", weights_only=True)["hyper_parameters"]
    assert saved == {"field_info": {"grid": {"size": size, "columns": None}}}
    assert "C1" not in next(tmp_path.rglob("hparams.yaml")).read_text()
    assert "C1" in model.hparams["field_info"]["grid"]["columns"]


@pytest.mark.parametrize(("source", "expected"), [(0o600, 0), (0o640, 0o040), (0o644, 0o044)])
def test_what_is_written_is_as_readable_as_the_source(study, source, expected):
    protect(study.sites, source)
    data = study.site().data(cache_dir="cache")
    model = study.train(data)
    trainer(callbacks=MEDSPredictionWriter(study.folder / "out.parquet")).predict(model, data)
    if study.kind != "signals":
        data.save_fit(study.folder / "fit")
        reshard(study.sites / "home" / "meds", study.folder / "resharded")
    assert widest_mode("cache") == widest_mode(study.folder) == expected


def test_a_private_folder_counts_as_private_files_do(study):
    (study.sites / "home").chmod(0o700)
    study.site().data(cache_dir="cache").setup()
    assert widest_mode("cache") == 0


def test_a_cache_is_closed_once_its_source_is(study):
    study.site().data(cache_dir="cache").setup()
    entries = [path for path in Path("cache").iterdir() if path.is_dir()]
    assert widest_mode(*entries) == 0o044
    protect(study.sites, 0o600)
    study.site().data(cache_dir="cache").setup()
    assert widest_mode(*entries) == 0


@with_a_fit
def test_a_borrowed_fit_stays_private_in_the_cache_of_a_public_source(study):
    data = study.site().data(fitted_from=study.train(study.site().data(), name="a.ckpt"))
    data.save_fit("copy")
    assert widest_mode(data.front_end.prepared.entries[0].path) == mode(Path("copy")) & 0o044 == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_the_cache_goes_to_the_group_of_the_source(study):
    protect(study.sites, 0o640)
    for path in study.sites.rglob("*"):
        shutil.chown(path, group=4321)
    study.site().data(cache_dir="cache").setup()
    assert {path.stat().st_gid for path in Path("cache").rglob("*")} == {4321}


def test_two_groups_leave_only_the_owner():
    first, second = Access(0o770, 1), Access(0o770, 2)
    assert (first & second, first & EVERYONE, EVERYONE & first, first & first) == (
        OWNER,
        *[first] * 3,
    )


@with_a_fit
def test_save_fit_replaces_only_a_saved_fit(study):
    data = study.site().data()
    path = study.train(data, name="a.ckpt")
    for taken in (path, *study.folder.glob("*.zip"), next(study.sites.rglob("0.parquet"))):
        before = taken.read_bytes()
        with pytest.raises(SettingError, match="is not a saved fit"):
            data.save_fit(taken)
        assert taken.read_bytes() == before
    data.save_fit("fit")
    data.save_fit("fit")
    assert len(study.site().data(fitted_from="fit").test_dataset)
