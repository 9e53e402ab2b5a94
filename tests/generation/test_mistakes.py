from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from meds_lightning import FilterRareCodes, MEDSClassifier, TimeGapTokens, TokenAge
from meds_lightning.errors import SettingError, SettingWarning
from meds_lightning.generation import Futures
from tests.generation.chains import DAY, TOKENS, Chain, generate, ward_chain
from tests.trainer.probes import trainer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"n_futures": 1.5}, "n_futures=1.5"),
        ({"max_rows": 0}, "max_rows=0"),
        ({"horizon": 30}, "horizon=30 .* duration"),
        ({"temperature": 0}, "temperature=0"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"estimator": "mean"}, "'count', 'reach'"),
        ({"estimator": "reach"}, "Give an outcome"),
        ({"outcome": "("}, "regular expression"),
        ({"stop_codes": ["DISCHARGE"]}, "regular expression"),
        ({"outcome": "^DEATH"}, "outcome='.DEATH' matches no token"),
        ({"stop_codes": "TIME_GAP|TIMELINE|unk"}, "stop_codes=.* matches no token"),
    ],
)
def test_wrong_settings(data, settings, message):
    with pytest.raises(SettingError, match=message):
        generate(ward_chain(data), data, **settings)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labelled": False}, "starts at a prediction time"),
        ({"transforms": []}, "one TimeGapTokens, and the data's transforms have 0"),
        ({"transforms": [*TOKENS, TimeGapTokens(["1h"])]}, "have 2"),
        ({"batch_mode": "SEM"}, "batch_mode='SEM' .* Use 'SM'"),
        ({"batch_mode": "packed"}, "batch_mode='packed' .* Use 'SM'"),
        ({"seq_sampling_strategy": "shared"}, "strategy='shared' .* Use 'to_end'"),
        ({"fields": {"age": TokenAge()}}, r"fields=\['age'\] does not go"),
        ({"batch_transform": ["code"]}, "batch_transform does not go"),
    ],
)
def test_data_that_cannot_be_continued(ward, settings, message):
    data = ward.data(**{"labelled": True, "transforms": TOKENS} | settings)
    with pytest.raises(SettingError, match=message):
        generate(Chain(data.vocabulary, {}), data)
    assert not Path("out").exists()


def test_gaps_that_a_later_transform_removed(ward):
    data = ward.data(labelled=True, transforms=[*TOKENS, FilterRareCodes()])
    with pytest.warns(SettingWarning, match="removed TIME_GAP//0-1d, TIME_GAP//2d-inf, so no"):
        generate(Chain(data.vocabulary, {}), data)


def test_a_model_without_next_logits():
    with pytest.raises(SettingError, match="MEDSClassifier has no next_logits"):
        Futures(MEDSClassifier(5, 2), "out", max_new_tokens=1)


def test_a_loader_in_place_of_the_datamodule(data):
    with pytest.raises(SettingError, match="datamodule=data"):
        trainer().predict(
            Futures(ward_chain(data), "out", max_new_tokens=1), data.test_dataloader()
        )


def test_a_strategy_that_keeps_the_ranks_in_step(data):
    futures = Futures(ward_chain(data), "out", max_new_tokens=1)
    futures.trainer = SimpleNamespace(strategy=ModelParallelStrategy())
    with pytest.raises(SettingError, match="Use the ddp strategy"):
        futures.setup("predict")


def test_logits_of_another_vocabulary(data):
    model = ward_chain(data)
    model.table = model.table[:, :-1]
    with pytest.raises(SettingError, match=r"logits of \[7, 10\], and a tensor of \[7, 11\]"):
        generate(model, data)


@pytest.mark.parametrize(
    ("after", "value"),
    [("ROUND", torch.nan), (DAY, torch.nan), (DAY, torch.inf), (DAY, -torch.inf)],
)
def test_logits_that_are_no_numbers(data, after, value):
    model = ward_chain(data)
    model.table[data.vocabulary[after]] = value
    with pytest.raises(SettingError, match="give no probabilities"):
        generate(model, data)


def test_a_folder_that_cannot_take_the_output(ward, data):
    for inside in ("data", "data/out", "labels/out"):
        with pytest.raises(SettingError, match=r"output_dir=.* is within"):
            generate(ward_chain(data), data, ward.root / inside)
    Path("file").touch()
    with pytest.raises(SettingError, match="cannot be written"):
        generate(ward_chain(data), data, "file")
