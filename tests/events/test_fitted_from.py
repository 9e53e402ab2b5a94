"""A fit that travels: in a file of its own, or in a checkpoint."""

import json
import shutil
import warnings
import zipfile
from dataclasses import replace
from datetime import timedelta
from unittest.mock import ANY

import polars as pl
import pytest
import torch
from lightning.pytorch import Trainer

from meds_lightning import (
    AgeTokens,
    ClipOutliers,
    FilterRareCodes,
    MEDSClassifier,
    MEDSDataModule,
    PatientSplit,
    QuantileBins,
    TimeGapTokens,
    TimelineTokens,
)
from meds_lightning.errors import DataError, MismatchError, MissingPathError, SettingError
from meds_lightning.models.pretrained import PretrainedWeights
from tests.checks import assert_same_batch
from tests.cohorts import random_cohort, write
from tests.trainer.probes import Probe
from tests.transforms.reading import whole_batch
from tests.transforms.test_pipeline import Change

OURS = [
    FilterRareCodes(min_subjects=2, keep="^MEDS"),
    ClipOutliers(0.1, 0.9),
    QuantileBins(3),
    TimeGapTokens([timedelta(hours=6), "1w"]),
    AgeTokens(20),
    TimelineTokens(),
]
SETTINGS = {"transforms": OURS, "normalization": "robust", "unknown_codes": "drop"}
NO_WARNING = pytest.mark.filterwarnings(
    "error::meds_lightning.errors.LeakageWarning", "error::meds_lightning.errors.ShiftWarning"
)


def trainer(**settings):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(
        **{"max_epochs": 1, "accelerator": "cpu"} | dict.fromkeys(quiet, False) | settings
    )


def train(data, path, **settings):
    model, fitting = MEDSClassifier(data.vocab_size, data.num_classes, width=4), trainer(**settings)
    fitting.fit(model, data)
    fitting.save_checkpoint(path)
    return model


def banded(cohort, *names):
    """The cohort with categorical labels that take these names in turn."""
    bands = pl.Series(names * len(cohort.labels))[: len(cohort.labels)]
    return replace(cohort, labels=cohort.labels[:, :2].with_columns(categorical_value=bands))


def unsplit(cohort, root, **settings):
    """A DataModule over the rows and labels alone, as another hospital might send them."""
    write(cohort.rows, root / "data" / "0.parquet")
    labels = write(cohort.labels, root / "labels" / "0.parquet")
    return MEDSDataModule(root, task_labels_dir=labels, **settings)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A cohort with three classes, its `fit`, and a `model.ckpt` that was trained on it."""
    cohort = banded(random_cohort(seed=0), "high", "low", "mid").write(
        tmp_path_factory.mktemp("home")
    )
    data = cohort.data(labelled=True, **SETTINGS)
    data.save_fit(cohort.root / "saved" / "fit")
    train(data, cohort.root / "saved" / "model.ckpt")
    return cohort


@pytest.fixture
def fit(home):
    return home.root / "saved" / "fit"


@pytest.fixture
def checkpoint(home):
    return home.root / "saved" / "model.ckpt"


@NO_WARNING
@pytest.mark.parametrize("name", ["fit", "model.ckpt"])
@pytest.mark.parametrize("repeated", [{}, SETTINGS])
def test_a_fit_brings_all_its_settings(home, name, repeated):
    original = home.data(labelled=True, **SETTINGS)
    reused = home.data(labelled=True, fitted_from=home.root / "saved" / name, **repeated)
    assert_same_batch(whole_batch(original, "all"), whole_batch(reused, "all"))
    assert original.vocabulary.to_frame().equals(reused.vocabulary.to_frame())
    assert original.fit_split == reused.fit_split


def test_a_saved_fit_is_json_and_parquet_at_exactly_its_path(fit):
    assert sorted(path.name for path in fit.parent.iterdir()) == ["fit", ANY, "model.ckpt"]
    with zipfile.ZipFile(fit) as archive:
        assert json.loads(archive.read("fit.json"))["version"] == 1
        assert {name.partition(".")[2] for name in archive.namelist()} == {"json", "parquet"}


@pytest.mark.parametrize(
    "other",
    [
        {"normalization": "zscore"},
        {"unknown_codes": "unk"},
        {"transforms": OURS[:1]},
        {"transforms": OURS[::-1]},
        {"transforms": [*OURS[:2], QuantileBins(4), *OURS[3:]]},
        {"transforms": [*OURS, Change("upper")]},
    ],
)
def test_other_settings_are_refused(home, fit, other):
    with pytest.raises(SettingError, match=f"{next(iter(other))}=.* differs from .* fitted_from"):
        home.data(fitted_from=fit, **other).setup()


def test_users_own_transforms_are_passed_again(home, tmp_path):
    transforms = [Change("divide"), QuantileBins(2), Change("upper")]
    original = home.data(transforms=transforms)
    original.save_fit(tmp_path / "fit")
    for given in (transforms, transforms[::2]):
        reused = home.data(fitted_from=tmp_path / "fit", transforms=given)
        assert_same_batch(whole_batch(original, "tuning"), whole_batch(reused, "tuning"))
    with pytest.raises(SettingError, match=r"Change.*never imported"):
        home.data(fitted_from=tmp_path / "fit").setup()
    with pytest.raises(SettingError, match="differs"):
        home.data(fitted_from=tmp_path / "fit", transforms=transforms[::-2]).setup()


def test_the_cache_follows_the_content_of_fitted_from(home, tmp_path):
    for n_codes in (2, 3):
        home.data(transforms=[FilterRareCodes(max_codes=n_codes)]).save_fit(tmp_path / "fit")
        with warnings.catch_warnings(action="error"):  # Mostly unknown, but as it was asked for.
            assert home.data(fitted_from=tmp_path / "fit").vocab_size == n_codes + 2


def test_another_hospital_is_scored_without_a_split(home, checkpoint, tmp_path):
    """It has some of the same records, so we know what their predictions must be."""
    shared = pl.col("subject_id").is_in(home.members("held_out"))
    abroad = replace(home, rows=home.rows.filter(shared), labels=home.labels.filter(shared))
    model = MEDSClassifier.load_from_checkpoint(checkpoint)
    with warnings.catch_warnings(action="error"):
        data = unsplit(abroad, tmp_path, fitted_from=checkpoint, test_split="all")
        data.setup("test")
    [expected] = trainer().test(model, home.data(labelled=True, **SETTINGS), verbose=False)
    [found] = trainer().test(model, data, ckpt_path=checkpoint, verbose=False)
    assert found == expected
    assert data.class_counts is None


def test_no_split_is_invented(home, fit, tmp_path):
    data = unsplit(random_cohort(seed=1), tmp_path, fitted_from=fit)
    for stage in ("test", "fit"):
        with pytest.raises(SettingError, match=r"no splits.*'all'.*split=PatientSplit"):
            data.setup(stage)


def test_new_training_subjects_do_not_change_the_fit(home, fit, tmp_path):
    data = random_cohort(seed=1).write(tmp_path / "abroad").data(fitted_from=fit)
    data.save_fit(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == fit.read_bytes()


def test_the_fits_own_source_under_another_split_is_reported(home, fit, tmp_path):
    resharded = home.write(tmp_path, n_shards=2)
    data = resharded.data(fitted_from=fit, split=PatientSplit())
    with pytest.warns(UserWarning, match="may have seen today's evaluation subjects"):
        assert data.fit_split["class_path"] == "meds_lightning.PredefinedSplit"
    with warnings.catch_warnings(action="error"):
        resharded.data(fitted_from=fit).setup()


@pytest.mark.parametrize("settings", [{}, SETTINGS, {"unknown_codes": "drop"}])
def test_another_coding_system_is_reported(home, tmp_path, settings):
    home.data(**settings).save_fit(tmp_path / "fit")
    abroad = random_cohort(seed=1)
    foreign = pl.when(pl.int_range(pl.len()) % 4 > 0).then(pl.lit("LOINC")).otherwise(pl.lit("C1"))
    abroad = replace(abroad, rows=abroad.rows.with_columns(code=foreign)).write(tmp_path / "abroad")
    with pytest.warns(UserWarning, match="75% of the rows have a code that fitted_from"):
        abroad.data(fitted_from=tmp_path / "fit").setup()


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_a_checkpoint_with_another_fit_is_refused(home, checkpoint, tmp_path, stage):
    """The codes are the same, and so is the size of every tensor."""
    other = replace(home, rows=home.rows.with_columns(pl.col("numeric_value") * 2)).write(tmp_path)
    model = MEDSClassifier.load_from_checkpoint(checkpoint)
    with pytest.raises(MismatchError, match="fitted_from"):
        getattr(trainer(), stage)(
            model, other.data(labelled=True, **SETTINGS), ckpt_path=checkpoint
        )


def test_a_published_checkpoint_holds_only_a_fingerprint(home, fit, tmp_path):
    path = tmp_path / "published.ckpt"
    model = train(home.data(labelled=True, fit_in_checkpoint=False, **SETTINGS), path)
    state = torch.load(path, weights_only=True)["MEDSDataModule"]
    assert len(json.dumps(state)) < 1000
    with pytest.raises(DataError, match="fit_in_checkpoint=False"):
        home.data(fitted_from=path).setup()
    assert trainer().predict(model, home.data(labelled=True, fitted_from=fit), ckpt_path=path)
    with pytest.raises(MismatchError, match="fitted_from"):
        trainer().predict(model, home.data(labelled=True), ckpt_path=path)


def named_labels(data):
    dataset = data.test_dataset
    batch = dataset.collate([dataset[index] for index in range(len(dataset))])
    return dict(zip(dataset.labels_df["categorical_value"], batch.label.tolist(), strict=True))


def test_a_checkpoint_lends_its_classes_to_data_without_training_labels(checkpoint, tmp_path):
    abroad = banded(random_cohort(seed=1), "mid", "extreme", "low")
    data = unsplit(abroad, tmp_path, fitted_from=checkpoint, test_split="all")
    with pytest.warns(UserWarning, match="extreme"):
        assert named_labels(data) == {"low": 1, "mid": 2, "extreme": -100}
    assert data.num_classes == 3


def test_a_model_is_scored_with_its_own_classes(checkpoint, tmp_path):
    abroad = banded(random_cohort(seed=1), "mid", "low").write(tmp_path)
    data = abroad.data(labelled=True, fitted_from=checkpoint, test_split="all")
    with pytest.warns(UserWarning, match="pass it as ckpt_path too"):
        assert named_labels(data) == {"low": 0, "mid": 1}
    model = MEDSClassifier.load_from_checkpoint(checkpoint)
    trainer().test(model, data, ckpt_path=checkpoint, verbose=False)
    assert named_labels(data) == {"low": 1, "mid": 2}


@NO_WARNING
def test_classes_belong_to_the_task(home, cohort, checkpoint, tmp_path):
    other_task = banded(home, "home", "ward").write(tmp_path)
    assert other_task.data(labelled=True, fitted_from=checkpoint).classes == ["home", "ward"]
    boolean = cohort.data(labelled=True, fitted_from=checkpoint)
    assert (boolean.classes, boolean.num_classes) == (None, 2)


def rewritten(fit, path, change):
    with zipfile.ZipFile(fit) as old, zipfile.ZipFile(path, "w") as new:
        header = json.loads(old.read("fit.json"))
        files = {name: old.read(name) for name in old.namelist()}
        change(header, files)
        for name, content in (files | {"fit.json": json.dumps(header)}).items():
            new.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda header, _: header.update(version=2), MismatchError, "Upgrade"),
        (lambda header, _: header["transforms"][2].update(version=9), MismatchError, "version 9"),
        (lambda _, files: files.pop("vocabulary.parquet"), DataError, "damaged"),
        (lambda _, files: files.update({"summary_0.parquet": b"?"}), DataError, "damaged"),
    ],
)
def test_a_fit_that_cannot_be_trusted_is_refused(home, fit, tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        home.data(fitted_from=rewritten(fit, tmp_path / "fit", change)).setup()


def test_a_file_that_is_no_fit_is_refused(home, fit, checkpoint, tmp_path):
    path = tmp_path / "wrong"
    with pytest.raises(MissingPathError, match="fitted_from"):
        home.data(fitted_from=path).setup()
    shard = (home.root / "data" / "0.parquet").read_bytes()
    for content in (b"", b"data: {}", shard, fit.read_bytes()[:999], checkpoint.read_bytes()[:999]):
        path.write_bytes(content)
        with pytest.raises(DataError, match="neither a saved fit nor a checkpoint"):
            home.data(fitted_from=path).setup()


def embedding(path):
    return torch.load(path, weights_only=True)["state_dict"]["embed.code.weight"]


def test_fine_tuning_starts_from_the_weights_and_then_does_without_them(
    cohort, checkpoint, tmp_path
):
    pretrained, tuned = tmp_path / "pretrained.ckpt", tmp_path / "tuned.ckpt"
    shutil.copy(checkpoint, pretrained)
    shutil.copy(next(checkpoint.parent.glob("meds-fit-*.zip")), tmp_path)
    data = cohort.data(labelled=True, fitted_from=pretrained)
    train(data, tuned, callbacks=PretrainedWeights(), max_epochs=0)
    assert torch.equal(embedding(tuned), embedding(checkpoint))
    train(data, tuned, callbacks=PretrainedWeights())
    pretrained.unlink()
    model, data = (
        MEDSClassifier.load_from_checkpoint(tuned),
        cohort.data(labelled=True, fitted_from=tuned),
    )
    trainer(callbacks=PretrainedWeights(pretrained)).fit(model, data, ckpt_path=tuned)
    assert torch.equal(model.embed.code.weight, embedding(tuned))
    assert not torch.equal(embedding(tuned), embedding(checkpoint))


@pytest.mark.parametrize("modules", [{"backbone": ""}, {"backbone.embed": "embed"}])
def test_a_whole_model_or_a_renamed_part_is_copied(cohort, checkpoint, modules):
    class Wrapper(Probe):
        def setup(self, stage):
            self.backbone = MEDSClassifier(**torch.load(checkpoint)["hyper_parameters"])

    model, data = Wrapper(), cohort.data(fitted_from=checkpoint)
    trainer(callbacks=PretrainedWeights(modules=modules), max_epochs=0).fit(model, data)
    saved, copied = torch.load(checkpoint)["state_dict"], model.backbone.state_dict()
    assert torch.equal(saved["embed.code.weight"], copied["embed.code.weight"])
    assert torch.equal(saved["head.2.weight"], copied["head.2.weight"]) == ("backbone" in modules)


def test_weights_that_do_not_belong_are_refused(cohort, fit, checkpoint, tmp_path):
    def start(callback, **settings):
        train(cohort.data(labelled=True, **settings), tmp_path / "unused", callbacks=callback)

    with pytest.raises(MismatchError, match="fitted_from"):
        start(PretrainedWeights(checkpoint))
    with pytest.raises(MismatchError, match="'head' cannot be copied"):
        start(PretrainedWeights(modules=["head"]), fitted_from=checkpoint)
    with pytest.raises(SettingError, match="has no checkpoint"):
        start(PretrainedWeights())
    with pytest.raises(SettingError, match="has no checkpoint"):
        start(PretrainedWeights(), fitted_from=fit)
