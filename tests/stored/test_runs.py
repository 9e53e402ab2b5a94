"""What users kept of runs under the first release, opened by today's code."""

import json
import re
import shutil
from pathlib import Path

import lightning.pytorch
import polars as pl
import pytest
import torch
import yaml
from lightning.pytorch import Callback, LightningModule
from polars.testing import assert_frame_equal
from safetensors.torch import load_file

from meds_lightning import MEDSCLI, MEDSDataModule, PredefinedSplit
from meds_lightning.errors import MismatchError, Refusal
from meds_lightning.trajectories import TrajectoryDataModule
from tests.checks import assert_same_batches
from tests.stored import studies
from tests.stored.runs import (
    CLASSES,
    FOLDER,
    N_EPOCHS,
    RUNS,
    SAVED_AT,
    OwnFilter,
    all_batches,
    flattened,
    predict,
)
from tests.trainer.probes import trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORTENED = Path("trajectories")
"""A run whose episodes went on into the next stay, as they no longer do."""

VERSIONS = {"v1": RUNS, "v2": studies.RUNS}
STORED = {
    name: (version, settings["class_path"])
    for version, runs in VERSIONS.items()
    for name, (_, settings) in runs.items()
}
WITHOUT_GAP = {"nested", "tasks"}
OF_RAW_SPLITS = {"mapped", "study", "study_folds"}
"""Their configs now make a better split. Only their checkpoints bring back the old one."""


class Keeper(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.batches.append(batch)


def copy_of(name):
    """The run, its sources and the runs that it starts from, in the working directory."""
    root = FOLDER / STORED[name][0] / "runs"
    for folder in {name, "sources", "tokens", "pretrained"}:
        if (root / folder).exists():
            shutil.copytree(root / folder, folder, dirs_exist_ok=True)
    return Path(name)


@pytest.fixture(params=[name for name in STORED if name != SHORTENED.name])
def run(request):
    if request.param == "surfaces":
        pytest.importorskip("nibabel")
    return copy_of(request.param)


def class_of(run):
    return CLASSES[STORED[run.name][1]]


def upgraded_config(run):
    """The saved config, after the steps of the changelog."""
    config = yaml.safe_load((run / "config.yaml").read_text())
    settings = config["data"]["init_args"]
    if run.name in WITHOUT_GAP:
        settings["split"]["init_args"]["gap"] = "0d"
    if run.name == "transfer":
        settings["accept"] = ["leakage"]
    (run / "upgraded.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return run / "upgraded.yaml"


def data_of(run):
    if run.name in OF_RAW_SPLITS:
        return loaded_data_of(run)
    return class_of(run).from_config(upgraded_config(run))


def loaded_data_of(run):
    """From the checkpoint. A user's class is never imported, and the files have moved."""
    saved = torch.load(run / "saved.ckpt", weights_only=True)["datamodule_hyper_parameters"]
    given = {
        "packed": {"transforms": [OwnFilter(min_count=2)]},
        "transfer": {"split": PredefinedSplit("sources/splits.csv"), "accept": ["leakage"]},
    }.get(run.name, {})
    if saved.get("tasks"):
        given["tasks"] = json.loads(
            re.sub(r'"[^"]*/sources/', '"sources/', json.dumps(saved["tasks"]))
        )
    return class_of(run).load_from_checkpoint(run / "saved.ckpt", **given)


def model_of(run):
    return LightningModule.load_from_checkpoint(run / "saved.ckpt")


def manifests(run):
    return {path.parent.name: path.read_bytes() for path in run.glob("cache/*/manifest.json")}


def assert_serves_the_stored_batches(data, run, **tolerance):
    stored, today = load_file(run / "batches.safetensors"), flattened(all_batches(data))
    torch.testing.assert_close(today, stored, **tolerance)


def test_an_older_cache_is_built_again_once_to_the_same_batches(run):
    before = manifests(run)
    assert_serves_the_stored_batches(data_of(run), run)
    rebuilt = manifests(run)
    data_of(run).setup()
    assert before.items() <= rebuilt.items() == manifests(run).items()


def test_a_fresh_build_gives_the_same_batches(run):
    shutil.rmtree(run / "cache")
    assert_serves_the_stored_batches(data_of(run), run)


@pytest.mark.parametrize("cache", ["kept", "removed"])
def test_training_resumes_exactly(run, cache):
    if cache == "removed":
        shutil.rmtree(run / "cache")
    data, keeper = data_of(run), Keeper()
    trainer(max_epochs=N_EPOCHS, callbacks=keeper).fit(
        model_of(run), data, ckpt_path=run / "saved.ckpt"
    )
    n_trained = N_EPOCHS * len(data.train_dataloader())
    assert_same_batches(keeper.batches, all_batches(data)[SAVED_AT:n_trained])


def test_a_loader_resumes_from_its_state(run):
    data = data_of(run)
    loader = data.train_dataloader()
    loader.load_state_dict(json.loads((run / "loader.json").read_text()))
    assert_same_batches([*loader, *loader], all_batches(data)[SAVED_AT : N_EPOCHS * len(loader)])


def test_the_checkpoint_rebuilds_its_data_and_predicts_as_it_did(run):
    stored = pl.read_parquet(run / "predictions.parquet")
    predict(model_of(run), loaded_data_of(run), run / "saved.ckpt", run / "predictions.parquet")
    today = pl.read_parquet(run / "predictions.parquet")
    if run.name in ("packed", "transfer"):  # Statics and repeated tokens are no longer scored.
        assert (today["n_predicted"] <= stored["n_predicted"]).all()
        today, stored = (
            frame.filter(today["n_predicted"] == stored["n_predicted"]) for frame in (today, stored)
        )
    # Probabilities are now float32, and survival has a further column.
    assert_frame_equal(today.select(stored.columns), stored, check_dtypes=False)


def test_the_checkpoint_knows_who_trained_it(run):
    data = loaded_data_of(run)
    if run.name == "transfer":
        pytest.skip("it is evaluated on its own training subjects by design")
    data.test_split = "all"
    with pytest.raises(MismatchError, match=r"'all' has \d+ subject.* that trained"):
        trainer().test(model_of(run), data)


def test_the_saved_config_runs_again(run):
    saved_by = torch.load(run / "saved.ckpt", weights_only=True)["pytorch-lightning_version"]
    if lightning.pytorch.__version__ < saved_by:
        pytest.skip("it names Trainer arguments that this older Lightning lacks")
    words = ["fit", f"--config={upgraded_config(run)}", f"--ckpt_path={run}/saved.ckpt"]
    if run.name in OF_RAW_SPLITS:
        with pytest.raises(Refusal):
            MEDSCLI(args=words)
        return
    cli = MEDSCLI(args=words)
    assert cli.trainer.global_step == N_EPOCHS * len(cli.datamodule.train_dataloader())


@pytest.mark.parametrize("name", ["saved.fit", "saved.ckpt"])
def test_a_fit_serves_in_place_of_fitting(name):
    run = copy_of("tokens")
    data = MEDSDataModule.load_from_checkpoint(
        run / "saved.ckpt", transforms=None, fitted_from=run / name
    )
    assert_serves_the_stored_batches(data, run)


def test_a_checkpoint_of_episodes_that_now_end_sooner_is_refused_with_the_reason():
    data, model = data_of(copy_of(SHORTENED.name)), model_of(SHORTENED)
    assert sum(map(len, data.episodes("train"))) < 72
    with pytest.raises(MismatchError, match=r"another fit.* 0\.1\.0 .* let 5 of these episodes"):
        trainer(max_epochs=N_EPOCHS).fit(model, data, ckpt_path=SHORTENED / "saved.ckpt")


def test_an_export_has_the_same_provenance():
    pytest.importorskip("d3rlpy")
    data_of(copy_of("regular_stays")).episodes("train").to_d3rlpy("today.json")
    today, stored = (
        json.loads(Path(name).read_text())
        for name in ("today.json", "regular_stays/provenance.json")
    )
    assert today | {"versions": None} == stored | {"versions": None}


@pytest.mark.parametrize("name", ["saved.fit", "saved.ckpt"])
def test_a_fit_of_trajectories_serves_in_place_of_fitting(name):
    run = copy_of("stays")
    data = TrajectoryDataModule.load_from_checkpoint(run / "saved.ckpt", fitted_from=run / name)
    assert_serves_the_stored_batches(data, run)


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_a_folder_of_futures_is_kept_or_continued(name):
    copy_of("pretrained")
    stored = FOLDER / "v2" / "runs" / "futures"
    shutil.copytree(stored / name, "out")
    studies.generate("out")
    for path in (stored / "finished").rglob("*.parquet"):
        today = pl.read_parquet("out" / path.relative_to(stored / "finished"))
        assert_frame_equal(today, pl.read_parquet(path))
