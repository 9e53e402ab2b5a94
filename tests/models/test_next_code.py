import pytest
import torch
from lightning.pytorch import Trainer

from meds_lightning import NextCodeModel
from tests.cohorts import Cohort, rows
from tests.models.test_classifier import QUIET


@pytest.mark.parametrize("statics", ["omit", "prepend"])
@pytest.mark.parametrize(
    "settings",
    [
        {"batch_mode": "packed"},
        {"batch_mode": "packed", "padding_side": "left"},
        {"padding_side": "left"},
        {"group_by_length": True},
    ],
    ids=str,
)
def test_the_loss_equals_that_of_one_sample_at_a_time(cohort, statics, settings):
    common = {"max_seq_len": 24, "static_inclusion_mode": statics, "test_split": "all"}
    common["accept"] = ["leakage"]
    alone = cohort.data(batch_size=1, **common)
    model, trainer = NextCodeModel(alone.vocab_size, width=16), Trainer(**QUIET)
    [expected] = trainer.test(model, datamodule=alone, verbose=False)
    together = cohort.data(batch_size=4, **common, **settings)
    [scores] = trainer.test(model, datamodule=together, verbose=False)
    assert scores == pytest.approx(expected, rel=1e-5)


def test_no_token_attends_to_its_future_or_to_another_subject(cohort):
    data = cohort.data(batch_mode="packed", max_seq_len=100, batch_size=1)
    batch, model = next(iter(data.val_dataloader())), NextCodeModel(data.vocab_size, width=16)
    end = batch.cu_seqlens[1].item()
    assert 3 < end < batch.mask.sum()
    before = model(batch)
    batch.code[0, 3] = batch.code[0, 3] % 5 + 1
    changed = ~torch.isclose(model(batch), before).all(-1)[0]
    assert changed.nonzero().flatten().tolist() == list(range(3, end))


def test_it_learns_a_cycle(tmp_path):
    entries = [
        (subject, time, "ABC"[(subject + time) % 3]) for subject in range(12) for time in range(9)
    ]
    data = Cohort(rows(*entries)).write(tmp_path).data(test_split="train", predict_split="train")
    torch.manual_seed(0)
    model, trainer = (
        NextCodeModel(data.vocab_size),
        Trainer(max_epochs=20, limit_val_batches=0, **QUIET),
    )
    trainer.fit(model, datamodule=data)
    [scores] = trainer.test(model, datamodule=data, verbose=False)
    [predicted] = trainer.predict(model, datamodule=data)
    assert scores["test/accuracy"] == 1
    assert predicted["n_predicted"].tolist() == [8] * 12
    assert -predicted["log_likelihood"].sum() / 96 == pytest.approx(scores["test/loss"], rel=1e-4)


def test_nested_batches_are_refused(cohort):
    data = cohort.data(batch_mode="SEM")
    with pytest.raises(ValueError, match="'SM' or 'packed'"):
        NextCodeModel(data.vocab_size)(next(iter(data.val_dataloader())))
