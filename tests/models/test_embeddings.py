"""Embeddings, against each label's window on its own."""

from pathlib import Path

import polars as pl
import pytest
import torch

from meds_lightning import MEDSCLI, MEDSPredictionWriter, NextCodeModel, QuantileBins
from meds_lightning.cli.embed import EmbedCLI
from meds_lightning.errors import MismatchError, SettingError, SettingWarning
from meds_lightning.models import CausalLM, Embeddings, TimeToEventModel
from tests.cli.test_recipes import QUICK
from tests.trainer.probes import trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:LightningCLI's args parameter", "ignore::meds_lightning.errors.MEDSWarning"
)


def embed(model, data, pool="mean", **settings):
    writer = MEDSPredictionWriter("out.parquet")
    trainer(callbacks=[writer]).predict(Embeddings(model, pool), data, **settings)
    return pl.read_parquet("out.parquet")


@pytest.mark.parametrize("pool", ["mean", "last"])
@pytest.mark.parametrize(
    "layout",
    [
        {"padding_side": "left"},
        {"batch_mode": "packed", "labelled": False},
        {"seq_sampling_strategy": "shared"},
        {"seq_sampling_strategy": "shared", "batch_mode": "packed"},
    ],
)
def test_each_label_pools_what_it_may_see(cohort, pool, layout):
    settings = {"predict_split": "all", "max_seq_len": 64}
    data = cohort.data(**{"labelled": True} | settings | layout)
    model = NextCodeModel(data.vocab_size, width=8).eval()
    found = embed(model, data, pool)

    expected = []
    for batch in cohort.data(layout.get("labelled", True)).dataset("all").get_dataloader():
        states = model(batch)[batch.mask].detach()
        if not len(states):
            states = torch.zeros(1, 8)
        expected.append(states.mean(0) if pool == "mean" else states[-1])
    served = torch.tensor(found["embedding"].to_list())
    torch.testing.assert_close(served, torch.stack(expected), rtol=1e-4, atol=1e-5)
    assert found["split"].to_list() == [cohort.splits[each] for each in found["subject_id"]]


def test_events_are_pooled_in_sem(cohort):
    class Sizes:
        def hidden_states(self, batch):
            return batch.mask.sum(2, keepdim=True)

    batch = next(iter(cohort.data(True, batch_mode="SEM").train_dataloader()))
    expected = batch.mask.sum((1, 2)) / batch.event_mask.sum(1).clamp(min=1)
    torch.testing.assert_close(Embeddings(Sizes())(batch)[:, 0], expected)


def test_the_command_writes_what_python_does_and_the_guard_judges_the_model(cohort):
    Path("run.yaml").write_text(f"""
model: {{class_path: TimeToEventModel, init_args: {{width: 8}}}}
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: {cohort.root}
    fields:
      next: {{class_path: NextOccurrence, init_args: {{points: 4}}}}
""")
    MEDSCLI(args=["fit", "-c", "run.yaml", *QUICK])
    [checkpoint] = Path().rglob("*.ckpt")
    assert "C1" not in str(torch.load(checkpoint)["hyper_parameters"])
    words = ["embed", "-c", "run.yaml", f"--ckpt_path={checkpoint}", "--data.fields=null"]
    words += [f"--data.task_labels_dir={cohort.root}/labels", "--embeddings.pool=last"]
    writer = (
        "--trainer.callbacks=MEDSPredictionWriter",
        "--trainer.callbacks.output_path=risks.parquet",
    )
    EmbedCLI(args=[*words, *writer])
    assert not Path("risks.parquet").exists()
    EmbedCLI(args=[*words, "--output_path=shell.parquet"])
    assert pl.read_parquet("embeddings.parquet").equals(pl.read_parquet("shell.parquet"))

    model = TimeToEventModel.load_from_checkpoint(checkpoint)
    found = embed(model, cohort.data(True), "last")
    assert found.equals(pl.read_parquet("shell.parquet"))
    assert found.columns == ["subject_id", "prediction_time", "boolean_value", "embedding"]
    with pytest.raises(MismatchError, match="another fit"):
        embed(model, cohort.data(True, normalization="none"))


def test_wrong_settings(cohort):
    with pytest.raises(SettingError, match="Linear has no hidden_states"):
        Embeddings(torch.nn.Linear(1, 1))
    data = cohort.data(batch_transform=["code"])
    with pytest.raises(SettingError, match="Leave batch_transform out"):
        embed(NextCodeModel(data.vocab_size), data)


def test_a_model_of_codes_warns_of_the_values_that_it_ignores(cohort, recwarn):
    pytest.importorskip("transformers")

    def fit(**settings):
        data = cohort.data(max_seq_len=8, **settings)
        trainer(max_steps=1, limit_val_batches=0).fit(CausalLM(data.vocab_size), data)

    fit(transforms=[QuantileBins(2)])
    fit(include_numeric_value=False)
    assert not [each for each in recwarn if "codes alone" in str(each.message)]
    with pytest.warns(SettingWarning, match="CausalLM reads codes alone"):
        fit()
