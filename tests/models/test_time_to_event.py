"""The time-to-event loss against values worked out by hand, and against known hazards."""

import math

import numpy as np
import pytest
import torch

from meds_lightning import MEDSDataModule, MEDSEncoder, NextOccurrence, TokenAge
from meds_lightning.errors import MismatchError, SettingError
from meds_lightning.loading.plan import Step
from meds_lightning.models import (
    CausalClassifier,
    PretrainedWeights,
    TimeToEventHead,
    TimeToEventModel,
)
from tests.cohorts import Cohort, rows
from tests.trainer.probes import trainer

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")

NEXT = {"next": NextOccurrence(max_targets=6)}


def small(data, **settings):
    torch.manual_seed(0)
    return TimeToEventModel(data.vocab_size, data.field_info, width=16, n_layers=1, **settings)


def test_the_loss_and_the_base_rates_by_hand(tmp_path):
    cohort = Cohort(rows((1, 0, "A"), (1, 1, "B"), (1, 5, "B"))).write(tmp_path / "meds")
    [batch] = cohort.data(fields=NEXT).train_dataloader()
    head, hidden = TimeToEventHead(4, 2, edges=["2d"]), torch.randn(1, 3, 4)
    losses = head(hidden, batch, "next")

    # From day 0, A is censored after 5 days and B comes after 1. From day 1, both take 4.
    a = [0.5 / (4 + 2), 0.5 / (5 + 198)]
    b = [1.5 / (3 + 2), 1.5 / (2 + 198)]
    torch.testing.assert_close(head.log_hazards(hidden[0, 0]).exp(), torch.tensor([a, b]))
    first = 2 * a[0] + 3 * a[1] + b[0] - math.log(b[0])
    second = 2 * a[0] + 2 * a[1] + 2 * b[0] + 2 * b[1] - math.log(b[1])
    assert losses.tolist() == pytest.approx([first / 2, second / 2], rel=1e-5)


def test_the_base_rates_come_from_32_batches_also_across_a_resume(cohort):
    data = cohort.data(fields=NEXT, max_seq_len=24, batch_size=1)
    batches = [*data.train_dataloader(), *data.train_dataloader()][:34]
    assert len(batches) == 34

    def rates_after(head, batches):
        for batch in batches:
            head(torch.zeros(*batch.code.shape, 16), batch, "next")
        return head.log_base_rates.clone()

    whole, resumed = small(data).head, small(data).head
    early = rates_after(whole, batches[:10])
    rates_after(resumed, batches[:1])
    resumed.load_state_dict(whole.state_dict())
    settled = rates_after(whole, batches[10:32])
    assert not settled.equal(early)
    assert rates_after(whole, batches[32:]).equal(settled)
    assert rates_after(resumed, batches[10:]).equal(settled)


@pytest.mark.slow
def test_it_finds_known_hazards(tmp_path):
    rng, entries = np.random.default_rng(0), []
    rates = {"SLOW": np.array([0.2, 0.5]), "FAST": np.array([1.0, 0.5])}
    for subject in range(600):
        group = list(rates)[subject % 2]
        entries.append((subject, None, group))
        for code, rate in zip("AB", rates[group], strict=True):
            times = rng.uniform(0, 100, rng.poisson(100 * rate))
            entries += [(subject, float(time), code) for time in times]
    cohort = Cohort(rows(*entries)).write(tmp_path / "meds")
    data = cohort.data(fields=NEXT, max_seq_len=32, batch_size=100)
    model = small(data, edges=["1d"])
    trainer(max_epochs=25, limit_val_batches=0).fit(model, data)

    batch = data.train_dataset.gather(Step(np.arange(200)))
    hazards = model.head.log_hazards(model(batch)).exp().detach()
    for number, expected in enumerate(rates.values()):
        found = hazards[batch.mask & (batch.subject_id % 2 == number)[:, None]].mean(0)
        np.testing.assert_allclose(found, np.column_stack([expected] * 2), rtol=0.1)


def test_the_layout_does_not_change_a_window_s_loss(cohort):
    def losses(**layout):
        data = cohort.data(fields=NEXT, max_seq_len=24, **layout)
        model = small(data).eval()
        torch.nn.init.normal_(model.head.output.weight, std=0.1)
        batch = data.dataset("all").gather(Step(np.arange(20)))
        return model.predict_step(batch, 0)

    for layout in ({"batch_mode": "packed"}, {"padding_side": "left"}):
        torch.testing.assert_close(losses(**layout), losses(), rtol=1e-4, atol=1e-4)


def test_a_filler_gives_every_weight_a_gradient_of_zero(cohort):
    data = cohort.data(fields=NEXT)
    model = small(data)
    filler = data.train_dataset.gather(Step(np.arange(2), is_filler=True))
    model.head(model(filler), filler, "next").sum().backward()
    assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_a_resumed_run_ends_with_the_same_weights(cohort, precision):
    def fit(n_steps, ckpt_path=None):
        data = cohort.data(fields=NEXT, batch_size=2, batch_mode="packed", max_seq_len=32)
        model, running = small(data), trainer(max_steps=n_steps, precision=precision)
        running.fit(model, data, ckpt_path=ckpt_path)
        running.save_checkpoint("last.ckpt")
        return model.state_dict()

    whole = fit(4)
    fit(2)
    torch.testing.assert_close(fit(4, "last.ckpt"), whole, rtol=0, atol=0)


def test_a_checkpoint_serves_labels_and_refuses_other_targets(cohort):
    data = cohort.data(fields=NEXT | {"age": TokenAge()})
    model, running = small(data, target="next"), trainer(max_steps=2)
    running.fit(model, data)
    running.save_checkpoint("last.ckpt")
    loaded = TimeToEventModel.load_from_checkpoint("last.ckpt")
    again = MEDSDataModule.load_from_checkpoint("last.ckpt")
    assert trainer().test(loaded, again) == trainer().test(model, data)
    assert list(MEDSEncoder("last.ckpt").field_info) == ["age"]

    other = {"next": NextOccurrence("^C[2-9]", max_targets=6), "age": TokenAge()}
    with pytest.raises(MismatchError, match="targets are not"):
        trainer().test(loaded, cohort.data(fields=other))
    with pytest.raises(SettingError, match="no NextOccurrence called 'next'"):
        trainer().test(loaded, cohort.data(fitted_from="last.ckpt"))

    labelled = cohort.data(True, fitted_from="last.ckpt")
    assert list(labelled.field_info) == ["age"]
    classifier = CausalClassifier(data.vocab_size, width=16, n_layers=1, learning_rate=0)
    copy = PretrainedWeights(modules=["embed", "blocks"])
    trainer(max_steps=1, callbacks=[copy]).fit(classifier, labelled)
    batch = next(iter(labelled.val_dataloader()))
    torch.testing.assert_close(classifier.hidden_states(batch), loaded.hidden_states(batch))


@pytest.mark.slow
def test_two_ranks_learn_what_one_does(cohort):
    def fit(devices, **settings):
        data = cohort.data(fields=NEXT, batch_size=8 // devices)
        model = small(data)
        trainer(max_steps=2, devices=devices, **settings).fit(model, data)
        return model.head.state_dict()

    torch.testing.assert_close(fit(2, strategy="ddp_spawn"), fit(1), rtol=1e-3, atol=1e-4)


def test_wrong_settings():
    with pytest.raises(SettingError, match="finds no target"):
        TimeToEventModel(9, {})
    with pytest.raises(SettingError, match="ascending"):
        TimeToEventHead(4, 2, edges=["2d", "1d"])
