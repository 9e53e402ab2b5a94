"""When a private part of Lightning changes, a run is still exact, or it is refused."""

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _FitLoop

from meds_lightning.errors import MismatchError
from meds_lightning.trainer import patches, privates
from tests.trainer.probes import Probe, fit, trainer
from tests.trainer.test_resume import Saver


@pytest.mark.parametrize("has_datamodule", [True, False])
def test_a_resume_does_not_rest_on_the_name_of_run(cohort, monkeypatch, has_datamodule):
    def run(ckpt_path, *callbacks):
        data, model = cohort.data(batch_size=2), Probe()
        given = data if has_datamodule else data.train_dataloader()
        trainer(max_epochs=2, callbacks=list(callbacks)).fit(model, given, ckpt_path=ckpt_path)
        return model.trained

    monkeypatch.setattr(Trainer._run, "__code__", Trainer._run.__code__.replace(co_name="_go"))
    whole = run(None, Saver(on_train_batch_end=3))
    assert run("on_train_batch_end.ckpt") == whole[3:]


def test_a_missing_attribute_is_refused(cohort, monkeypatch):
    monkeypatch.delattr(_FitLoop, "_should_accumulate")
    with pytest.raises(MismatchError, match=r"lacks fit_loop\._should_accumulate.*pip install"):
        fit(cohort.data(), max_epochs=1)


def test_a_function_that_cannot_be_wrapped_is_refused_at_the_run(cohort, monkeypatch):
    def wrap(module, name, wrapper):
        if name == "_load_state":
            raise AttributeError(name)

    not_wrapped = []
    for module in (patches, privates):
        monkeypatch.setattr(module, "NOT_WRAPPED", not_wrapped)
    monkeypatch.setattr(patches.wrapt, "wrap_function_wrapper", wrap)
    patches.install(pytest.importorskip("lightning.pytorch"))
    with pytest.raises(MismatchError, match="_load_state"):
        trainer().test(Probe(), cohort.data())
