"""What holds for all the reference models, since people copy them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meds_lightning import MEDSClassifier, NextCodeModel, PatientSplit
from meds_lightning.errors import SettingError
from meds_lightning.models import SignalClassifier
from meds_lightning.signals import SignalEncoder
from meds_lightning.trajectories import BehaviorCloning
from tests.cohorts import Cohort, labels, rows
from tests.distributed.ranks import launch
from tests.trainer.probes import fit, trainer
from tests.trainer.twins import write_twins

SEVEN = PatientSplit((0.5, 0.5))
MODELS = ("MEDSClassifier", "NextCodeModel", "BehaviorCloning", "SignalEncoder", "SignalClassifier")


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return write_twins(tmp_path_factory.mktemp("twins"))


def pair(twins, name, **settings):
    """The data, and a model of it that has no dropout."""
    torch.manual_seed(0)
    events = twins["events"]
    if name == "MEDSClassifier":
        data = events(task_labels_dir=events.args[0] / "labels", **settings)
        return data, MEDSClassifier(data.vocab_size, width=8, dropout=0)
    if name == "NextCodeModel":
        data = events(**settings)
        return data, NextCodeModel(data.vocab_size, width=8, n_layers=1)
    if name == "BehaviorCloning":
        data = twins["trajectories"](normalize=True, **settings)
        return data, BehaviorCloning(data.state_dim, data.action_sizes, width=8)
    if name == "SignalClassifier":
        data = twins["signals"](tasks={"death": events.args[0] / "labels"}, **settings)
        return data, SignalClassifier(data.n_patches, data.task_info, width=4, dropout=0)
    data = twins["signals"](**settings)
    return data, SignalEncoder(data.n_patches, width=4, dropout=0)


def gradients(twins, n_ranks):
    """Of each step of an epoch of seven samples, which go as 4 and 3."""
    found = {name: [] for name in MODELS}
    for name, steps in found.items():
        data, model = pair(twins, name, batch_size=4 // n_ranks, split=SEVEN)
        model.on_before_optimizer_step = lambda _, model=model, steps=steps: steps.append(
            torch.cat([each.grad.flatten() for each in model.parameters()]).tolist()
        )
        strategy = "ddp" if n_ranks > 1 else "auto"
        fit(data, model, max_epochs=1, limit_val_batches=0, devices=n_ranks, strategy=strategy)
    return found


@pytest.mark.slow
def test_gradients_do_not_depend_on_the_number_of_ranks(tmp_path):
    twins = write_twins(tmp_path)
    torch.testing.assert_close(
        launch(2, gradients, twins, 2)[0], gradients(twins, 1), rtol=1e-4, atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_compiled_model_trains_as_the_plain_one_does(twins, name):
    torch.compiler.reset()
    (data, plain), (_, compiled) = pair(twins, name, batch_size=8), pair(twins, name)
    for model in (plain, torch.compile(compiled, backend="eager")):
        fit(data, model, max_epochs=1)
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict())
    torch.testing.assert_close(compiled.trainer.callback_metrics, plain.trainer.callback_metrics)


def one_label_each(root, values, kind):
    subjects = range(len(values))
    marks = labels(*((s, 1, value) for s, value in enumerate(values)), kind=kind)
    return Cohort(rows(*((s, 0, f"C{s % 3}", s % 5) for s in subjects)), labels=marks).write(root)


@pytest.mark.slow
def test_metrics_keep_their_precision_under_true_half_precision(tmp_path):
    cohort = one_label_each(tmp_path, [n % 4 == 0 for n in range(600)], "boolean_value")
    data = cohort.data(labelled=True, test_split="all", accept=["leakage"], batch_size=600)
    torch.manual_seed(0)
    model = MEDSClassifier(data.vocab_size, width=8)
    [exact] = trainer().test(model, data, verbose=False)
    data.batch_size = 1
    [half] = trainer(precision="bf16-true").test(model, data, verbose=False)
    assert half["test/loss"] == pytest.approx(exact["test/loss"], abs=0.003)


def test_labels_keep_their_precision_and_a_regression_takes_single_samples(tmp_path):
    class Keeping(MEDSClassifier):
        def on_test_batch_start(self, batch, batch_idx):
            self.batch = batch

    data = one_label_each(tmp_path, [1234.5] * 3, "float_value").data(
        True, test_split="all", accept=["leakage"], batch_size=1
    )
    model = Keeping(data.vocab_size, None, width=8).eval()
    [found] = trainer(precision="bf16-true", limit_test_batches=1).test(model, data, verbose=False)
    assert (model.batch.label.tolist(), model.batch.numeric_value.dtype) == (
        [1234.5],
        torch.bfloat16,
    )
    with torch.inference_mode():
        assert found["test/mae"] == pytest.approx(1234.5 - model(model.batch).item(), abs=0.01)
    [found] = trainer().test(MEDSClassifier(data.vocab_size, None), data, verbose=False)
    assert found["test/mae"] == pytest.approx(1234.5, abs=2)
    model.batch.float_value = (model.batch.float_value - 1234).bfloat16()  # A user's own change.
    assert model.batch.label.tolist() == [0.5]


def test_integer_labels_may_be_classes(tmp_path):
    data = one_label_each(tmp_path, [0, 1, 2, 3] * 3, "integer_value").data(
        True, test_split="all", accept=["leakage"]
    )
    assert (
        "test/auroc" in trainer().test(MEDSClassifier(data.vocab_size, 4), data, verbose=False)[0]
    )
    with pytest.raises(SettingError, match="label 3: its classes are 0 to 2"):
        trainer().test(MEDSClassifier(data.vocab_size, 3), data)


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in MODELS), *((name, {"batch_mode": "packed"}) for name in MODELS[:2])],
)
def test_no_step_makes_float64_which_apples_gpus_lack(twins, name, settings):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dtypes.add(getattr(result, "dtype", None))
            return result

    (data, model), dtypes = pair(twins, name, **settings), set()
    batch, model.log = next(iter(data.train_dataloader())), lambda *_, **__: None
    with Watch():
        model.training_step(batch, 0).backward()
        model.validation_step(batch, 0)
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


@pytest.mark.parametrize("name", MODELS)
def test_each_of_two_loaders_gets_its_own_scores(twins, name):
    data, model = pair(twins, name)
    loaders = [data.val_dataloader(), data.dataset("train").get_dataloader(batch_size=3)]
    alone = [trainer().test(model, loader, verbose=False)[0] for loader in loaders]
    assert alone[0] != alone[1]
    for _ in range(2):
        both = trainer().test(model, loaders, verbose=False)
        for n, scores in enumerate(alone):
            assert both[n] == pytest.approx({f"{k}/dataloader_idx_{n}": scores[k] for k in scores})
    assert len(trainer().predict(model, loaders)) == 2
    trainer().validate(model, loaders, verbose=False)
    trainer(max_epochs=1).fit(model, data.train_dataloader(), loaders)
    assert "val/loss/dataloader_idx_1" in model.trainer.callback_metrics
    pair(twins, name)[1].load_state_dict(model.state_dict())
