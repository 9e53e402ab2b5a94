"""A second site with codes of its own: the comparison names them, and `extend_fit` learns them."""

import warnings

import numpy as np
import polars as pl
import pytest
import torch
from lightning import Trainer

from meds_lightning import (
    ClipOutliers,
    Column,
    DropCodes,
    FilterRareCodes,
    MEDSEncoder,
    NextCodeModel,
    QuantileBins,
    RollUpCodes,
    TimeGapTokens,
)
from meds_lightning.errors import MEDSWarning, MismatchError, SettingError, ShiftWarning
from meds_lightning.models import PretrainedWeights
from tests.cohorts import Cohort, rows
from tests.hospitals import SPLITS
from tests.transforms.test_sorting import whole

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def site(root, seed, shares, n_subjects=100):
    """Each code is in that share of the records. All sites number their subjects alike."""
    rng, entries = np.random.default_rng(seed), []
    for subject in range(n_subjects):
        start = float(rng.integers(1000))
        for step, (code, share) in enumerate(shares.items()):
            if rng.random() < share:
                entries.append((subject, start + step, code, rng.normal(50, 5)))
        entries += [(subject, start + 9, "HR", rng.normal(80, 9))] * int(rng.integers(1, 9))
    records = rows(*entries).with_columns(ward=pl.lit("ICU"))
    return Cohort(records, {n: SPLITS[n % 5] for n in range(n_subjects)}).write(root)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    return site(root / "a", 0, {"NA": 1}), site(root / "b", 1, {"NA": 1, "CO2": 0.9, "K": 0.5})


@pytest.fixture(autouse=True)
def _without_false_alarms():
    warnings.simplefilter("error", MEDSWarning)


def train(data, path, *callbacks, steps=1):
    model = NextCodeModel(data.vocab_size, width=16, learning_rate=0.0 if callbacks else 0.1)
    trainer = Trainer(max_steps=steps, devices=1, callbacks=list(callbacks), **QUIET)
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(path)
    return model


def test_codes_that_are_new_or_much_commoner_are_named_with_their_remedies(tmp_path):
    site(tmp_path / "a", 0, {"HCO3": 0.02, "LAC": 0.3}, 400).data().save_fit("fit.zip")
    other = site(tmp_path / "b", 1, {"HCO3": 0.97, "LAC": 0.6, "CO2": 0.16, "ODD": 0.01}, 400)
    data = other.data(fitted_from="fit.zip")
    with pytest.warns(ShiftWarning, match=r"(?s)HCO3: 9.*CO2: 1.*seldom seen.*extend_fit"):
        data.setup()
    flagged = data.shift("all").filter("flagged").select("code", "reason").rows()
    assert flagged == [("HCO3", "much commoner"), ("CO2", "new")]


@pytest.mark.parametrize(
    "transforms",
    [
        [DropCodes("CO2")],
        [FilterRareCodes(max_codes=1)],
        [FilterRareCodes(min_subjects=150)],
        [QuantileBins(), FilterRareCodes(min_subjects=25)],
        [RollUpCodes("CO2", min_subjects=150)],
    ],
)
def test_a_code_that_a_transform_removed_is_not_new(tmp_path, transforms):
    shares = {"CO2a": 0.4, "CO2b": 0.4, "CO2c": 0.4}
    site(tmp_path / "a", 0, shares, 400).data(transforms=transforms).save_fit("fit.zip")
    data = site(tmp_path / "b", 1, shares, 400).data(fitted_from="fit.zip")
    with warnings.catch_warnings(action="ignore", category=ShiftWarning):
        assert not data.shift("all")["flagged"].any()


@pytest.mark.parametrize("unknown_codes", ["unk", "drop"])
@pytest.mark.parametrize(
    "transforms",
    [
        [],
        [FilterRareCodes(5), ClipOutliers(0.1, 0.9), TimeGapTokens()],
        [QuantileBins(4)],
        [QuantileBins(4, "shared")],
    ],
)
def test_all_that_is_old_stays_and_the_new_is_learnt_from_training(
    sites, tmp_path, transforms, unknown_codes
):
    settings = {"transforms": transforms, "unknown_codes": unknown_codes}
    old, alone = (each.data(**settings) for each in sites)
    old.save_fit("a.zip")
    grown = sites[1].data(fitted_from="a.zip", extend_fit=True)
    before, after = old.vocabulary.to_frame(), grown.vocabulary.to_frame()
    assert after.head(len(before)).equals(before)
    assert grown.vocabulary.unknown_index == old.vocabulary.unknown_index
    new = alone.vocabulary.to_frame().join(before, on="code", how="anti").drop("index")
    assert len(new) >= 2
    assert after.slice(len(before)).drop("index").equals(new.sort("code"))
    assert len(after) == grown.vocab_size
    assert [grown.vocabulary[code] for code in new["code"]] == after["index"][
        len(before) :
    ].to_list()

    grown.save_fit("b.zip")
    expected, found = whole(old), MEDSEncoder("b.zip").encode(sites[0].rows)
    assert torch.equal(found.code, expected.code)
    assert torch.equal(found.numeric_value, expected.numeric_value)
    served = whole(grown).code
    assert set(served[served >= len(before)].tolist()) == set(range(len(before), len(after)))

    third = site(tmp_path / "c", 2, {"NA": 1, "CO2": 0.9, "K": 0.5, "AST": 1})
    again = third.data(fitted_from="b.zip", extend_fit=True).vocabulary
    assert again.to_frame().head(len(after)).equals(after)
    assert again.unknown_index == old.vocabulary.unknown_index
    if unknown_codes == "unk":
        codes = MEDSEncoder("b.zip").encode(third.rows).code
        assert (codes == again.unknown_index).sum() == 100


def test_a_column_can_be_added(sites):
    sites[0].data().save_fit("a.zip")
    settings = {"fitted_from": "a.zip", "fields": {"ward": Column("ward")}}
    with pytest.raises(SettingError, match="extend_fit=True"):
        sites[1].data(**settings).setup()
    grown = sites[1].data(**settings, extend_fit=True)
    assert grown.field_info["ward"]["columns"][0] == "ICU"
    assert whole(grown)["ward"].max() == 1
    with pytest.raises(SettingError, match="no fit to extend"):
        sites[1].data(extend_fit=True)


def test_fine_tuning_copies_the_old_rows_and_remembers_both_sites(sites):
    old = train(sites[0].data(), "a.ckpt").state_dict()
    grown = sites[1].data(fitted_from="a.ckpt", extend_fit=True)
    model = train(grown, "b.ckpt", PretrainedWeights(modules=[""]))
    assert len(model.embed.code.weight) == len(old["embed.code.weight"]) + 2
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor[tuple(map(slice, old[name].shape))], old[name])

    assert next(iter(grown.val_dataloader())).code.max() >= len(old["embed.code.weight"])
    trainer = Trainer(devices=1, **QUIET)
    trainer.test(model, datamodule=sites[1].data(fitted_from="b.ckpt", extend_fit=True))
    with pytest.raises(MismatchError, match="before extend_fit"):
        trainer.test(NextCodeModel.load_from_checkpoint("a.ckpt"), datamodule=grown)
    warnings.simplefilter("ignore", ShiftWarning)
    grown.save_fit("b.zip")
    for each in sites:
        for source in ("b.ckpt", "b.zip"):
            with pytest.raises(MismatchError, match="has 60 subject"):
                each.data(fitted_from=source, test_split="all").test_dataloader()


def test_a_trunk_moves_to_another_fit_but_ids_do_not(sites):
    old = train(sites[0].data(), "a.ckpt")
    model = train(sites[1].data(), "b.ckpt", PretrainedWeights("a.ckpt", ["blocks"]))
    torch.testing.assert_close(model.blocks.state_dict(), old.blocks.state_dict())
    with pytest.raises(MismatchError, match="another fit"):
        train(sites[1].data(), "c.ckpt", PretrainedWeights("a.ckpt", ["blocks", "embed"]))
    warnings.simplefilter("ignore", ShiftWarning)
    with pytest.raises(MismatchError, match="has 60 subject"):
        sites[0].data(fitted_from="b.ckpt", test_split="all").test_dataloader()
