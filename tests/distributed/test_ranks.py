"""The same global batches, metrics and predictions on 1, 2 and 3 real processes."""

import os
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.strategies import DDPStrategy
from polars.testing import assert_frame_equal

from meds_lightning import MEDSClassifier, MEDSPredictionWriter, NextCodeModel
from meds_lightning.trainer.predictions import writer
from tests.distributed.ranks import joined, launch
from tests.trainer.probes import LAYOUTS, Probe, fit, numbers, trainer, windows

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.SettingWarning")


def serve(cohort, n_ranks, settings, **options):
    """Each rank's training, validation and test batches under a Trainer."""
    data = cohort.data(**{"batch_size": 6 // n_ranks} | settings)
    model = fit(data, devices=n_ranks, max_epochs=2, **options)
    model.trainer.test(model, data, verbose=False)
    return model.trained, model.validations[-1], model.tested


def serve_every_way(cohort, n_ranks):
    found = {name: serve(cohort, n_ranks, settings) for name, settings in LAYOUTS.items()}
    plain = LAYOUTS["plain"]
    found["own sampler"] = serve(cohort, n_ranks, plain, use_distributed_sampler=False)
    torch.multiprocessing.set_start_method("fork", force=True)
    found["workers"] = serve(cohort, n_ranks, plain | {"num_workers": 1})
    return found


@pytest.mark.parametrize("n_ranks", [2, 3])
def test_ranks_share_the_global_batches_of_one(cohort, n_ranks):
    ranks = launch(n_ranks, serve_every_way, cohort, n_ranks)
    for name in ranks[0]:
        expected = serve(cohort, 1, LAYOUTS.get(name, LAYOUTS["plain"]))
        stages = [joined(shares) for shares in zip(*(rank[name] for rank in ranks), strict=True)]
        assert stages == list(expected), name
        counts = [sorted(numbers(stage)) for stage in stages]
        assert counts == [sorted([*range(23)] * 2), list(range(7)), list(range(7))]


def few(cohort, root):
    """Two subjects in each split, for three ranks."""
    splits = {
        s: name for name in ("train", "tuning", "held_out") for s in cohort.members(name)[2:4]
    }
    rows = cohort.rows.filter(pl.col("subject_id").is_in(list(splits)))
    return replace(cohort, rows=rows, splits=splits).write(root)


def serve_with_fillers(cohort, tiny):
    return serve(cohort, 3, {"batch_size": 1}), serve(tiny, 3, {"batch_size": 4})


def test_batch_size_one_and_fewer_samples_than_ranks(cohort, tmp_path):
    tiny = few(cohort, tmp_path / "tiny")
    single, scarce = zip(*launch(3, serve_with_fillers, cohort, tiny), strict=True)
    for ranks, expected in [
        (single, serve(cohort, 1, {"batch_size": 3})),
        (scarce, serve(tiny, 1, {"batch_size": 12})),
    ]:
        assert [joined(shares) for shares in zip(*ranks, strict=True)] == list(expected)
    assert scarce[2] == ([[], []], [[]], [[]])  # Rank 2 had only fillers.


def score(cohort, tiny, n_ranks):
    """Test metrics of the reference models, untrained. Training on fillers must then be finite."""
    scores = {}
    for name, source, model_type, settings in [
        ("classifier", cohort, MEDSClassifier, {"labelled": True, "batch_size": 1}),
        ("grouped", cohort, MEDSClassifier, {"labelled": True, **LAYOUTS["grouped"]}),
        (
            "packed",
            cohort,
            MEDSClassifier,
            {"labelled": True, "batch_size": 1, **LAYOUTS["packed"]},
        ),
        ("next code", cohort, NextCodeModel, {"batch_size": 1, **LAYOUTS["packed"]}),
        ("few", tiny, NextCodeModel, {}),
        ("one row", tiny, MEDSClassifier, {"labelled": True, "batch_mode": "packed"}),
    ]:
        data = source.data(**settings)
        torch.manual_seed(0)
        model = model_type(data.vocab_size, width=8)
        [found] = trainer(devices=n_ranks).test(model, data, verbose=False)
        scores |= {f"{name} {key}": value for key, value in found.items()}
        fit(data, model, devices=n_ranks, max_epochs=1)
        assert all(weight.isfinite().all() for weight in model.parameters())
    return scores


def test_metrics_are_the_same_on_one_rank_and_three(cohort, tmp_path):
    tiny = few(cohort, tmp_path / "tiny")
    expected = score(cohort, tiny, 1)
    assert len(expected) == 20
    assert launch(3, score, cohort, tiny, 3) == [pytest.approx(expected, rel=1e-5)] * 3


def predict_every_way(cohort, tiny, n_ranks):
    """Each rank is a node with a folder of its own."""
    writer._GROUP_BYTES = 64
    folder = Path(f"node{os.environ['RANK']}")
    ways = {name: cohort.data(True, batch_size=2, **each) for name, each in LAYOUTS.items()}
    ways |= {"single": cohort.data(True, batch_size=1), "few": tiny.data()}
    for name, data in ways.items():
        callback = MEDSPredictionWriter(folder / f"{name}.parquet")
        trainer(num_nodes=n_ranks, strategy="ddp", callbacks=callback).predict(Probe(), data)
    return list(ways)


@pytest.mark.parametrize("n_ranks", [2, 3])
def test_predictions_come_in_order_without_a_shared_folder(cohort, tmp_path, n_ranks):
    tiny = few(cohort, tmp_path / "tiny")
    names = launch(n_ranks, predict_every_way, cohort, tiny, n_ranks, per_node=1)[0]
    labels = cohort.labels.filter(pl.col("subject_id").is_in(cohort.members("held_out")))
    for name in names:
        ids = pl.DataFrame({"subject_id": tiny.members("held_out")}) if name == "few" else labels
        expected = ids.with_columns(number=pl.int_range(pl.len()), subject="subject_id")
        assert_frame_equal(pl.read_parquet(f"node0/{name}.parquet"), expected)
    assert sorted(Path().glob("node*/*")) == sorted(Path(f"node0/{n}.parquet") for n in names)


class OneReplica(DDPStrategy):
    """As under tensor parallelism, all the processes take the same batch."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}


def work_unsharded(cohort):
    data, callback = cohort.data(batch_size=6), MEDSPredictionWriter("replicated.parquet")
    model = fit(data, devices=2, strategy=OneReplica(), max_epochs=1, callbacks=callback)
    model.trainer.predict(model, data)
    callback = MEDSPredictionWriter(f"alone{dist.get_rank()}.parquet")
    trainer(devices=1, callbacks=callback).predict(model, data)
    return model.trained


def test_the_trainer_says_who_shares_the_data_and_not_the_process_group(cohort):
    expected = fit(cohort.data(batch_size=6), max_epochs=1).trained
    assert launch(2, work_unsharded, cohort) == [expected] * 2
    for name in ("replicated", "alone0", "alone1"):
        assert pl.read_parquet(f"{name}.parquet")["number"].to_list() == list(range(7))


def loop(cohort, n_ranks, with_fabric, state=None):
    """Three epochs in a loop of one's own, and the state after six batches."""
    if with_fabric:
        fabric = Fabric(accelerator="cpu", devices=n_ranks)
        fabric.launch()
    elif n_ranks > 1:
        dist.init_process_group("gloo")
    data = cohort.data(max_seq_len=6, batch_size=6 // n_ranks)
    loader, seen = data.train_dataloader(), []
    batches = fabric.setup_dataloaders(loader) if with_fabric else loader
    if state:
        loader.load_state_dict(state)
    for _ in range(loader.epoch, 3):
        for batch in batches:
            seen.append(windows(batch))
            if len(seen) == 6:
                state = loader.state_dict()
    return seen, [windows(batch) for batch in data.test_dataloader()], state


@pytest.mark.parametrize("with_fabric", [False, True])
def test_a_loop_of_ones_own_resumes_on_another_number_of_ranks(cohort, with_fabric):
    expected, tested, state = loop(cohort, 1, False)
    first = list(zip(*launch(2, loop, cohort, 2, with_fabric), strict=True))
    assert (joined(first[0]), joined(first[1]), first[2]) == (expected, tested, (state, state))
    second = launch(3, loop, cohort, 3, with_fabric, state)
    assert joined([seen for seen, *_ in second]) == expected[6:]
