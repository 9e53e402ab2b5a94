"""The reference classifiers on several tasks, and on labels that share windows."""

import math
from dataclasses import replace
from itertools import permutations

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from meds_lightning import (
    MEDSCLI,
    ByClass,
    Labels,
    MEDSClassifier,
    MEDSPredictionWriter,
    Survival,
)
from meds_lightning.errors import MismatchError, SettingError
from meds_lightning.models import CausalClassifier
from meds_lightning.models.objectives import Hazard
from meds_lightning.models.scores import concordance
from tests.cohorts import Cohort, day, random_cohort, rows, write
from tests.distributed.ranks import launch
from tests.events.test_sharing import at_every_event
from tests.events.test_user_fields import FIELDS, with_columns
from tests.trainer.probes import trainer
from tests.transforms.reading import whole_batch

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")

COLUMNS = ("died", "score", "stay", "ward", "drugs")


def outcomes(index, sick, path):
    """A task of each kind that follows from being `sick`. A fifth of the labels is missing."""
    rng, sick = np.random.default_rng(0), np.asarray(sick)
    frame = index.with_columns(
        died=sick,
        score=sick * 20 + 3,
        stay=sick * 9.0 + rng.random(len(sick)),
        ward=pl.when(pl.Series(sick))
        .then(pl.lit("icu"))
        .otherwise(pl.Series(rng.choice(["a", "b"], len(sick)))),
        drugs=pl.Series([["x", "y"] if each else ["z"] for each in sick]),
        seen=pl.col("prediction_time")
        + pl.duration(days=pl.Series(rng.integers(1, 9, len(sick))) * (30 - 29 * sick)),
        event=rng.random(len(sick)) < 0.8,
    )
    kept = (
        pl.when(pl.Series(rng.random(len(sick)) < 0.8)).then(n).alias(n) for n in (*COLUMNS, "seen")
    )
    write(frame.with_columns(kept), path)
    return {name: Labels(path, name) for name in COLUMNS} | {
        "life": Survival(path, "seen", "event")
    }


@pytest.fixture(scope="module")
def hourly(tmp_path_factory):
    cohort, root = with_columns(random_cohort(seed=1)), tmp_path_factory.mktemp("hourly")
    labels = at_every_event(cohort)
    tasks = outcomes(labels[:, :2], labels["boolean_value"], root / "outcomes.parquet")
    return replace(cohort, labels=labels).write(root), tasks


@pytest.mark.parametrize("model_type", [MEDSClassifier, CausalClassifier])
def test_one_model_learns_every_kind_of_task(tmp_path, model_type):
    torch.manual_seed(0)
    subjects = range(200)
    frame = rows(*((s, 0, f"C{s % 2}") for s in subjects))
    cohort = Cohort(frame, {s: "train" if s < 150 else "held_out" for s in subjects}).write(
        tmp_path
    )
    index = pl.DataFrame({"subject_id": subjects}).with_columns(prediction_time=day(1))
    data = cohort.data(
        tasks=outcomes(index, [s % 2 == 1 for s in subjects], tmp_path / "y.parquet")
    )
    model = model_type(data.vocab_size, task_info=data.task_info, width=16, learning_rate=0.02)
    runner = trainer(max_epochs=12, limit_val_batches=0)
    runner.fit(model, datamodule=data)
    [scores] = runner.test(model, datamodule=data, verbose=False)
    least = {"died/auroc": 0.99, "drugs/auroc": 0.99, "ward/auroc": 0.75, "life/concordance": 0.65}
    least |= {"score/r2": 0.8, "stay/r2": 0.8}
    assert {
        name: scores[f"test/{name}"] for name in least if scores[f"test/{name}"] < least[name]
    } == {}


def test_a_masked_label_does_not_reach_the_loss(hourly):
    cohort, tasks = hourly
    for chosen, knows in ((tasks, True), ({"died": tasks["died"]}, False)):
        data = cohort.data(tasks=chosen)
        model = MEDSClassifier(data.vocab_size, task_info=data.task_info if knows else None).eval()
        batch = whole_batch(data, "train")
        before = model._losses(batch)
        assert len(before) == sum(batch[f"{name}_mask"].sum() for name in chosen)
        for name in chosen:
            batch[name][~batch[f"{name}_mask"]] = 1
        assert torch.equal(model._losses(batch), before)


@pytest.mark.parametrize(
    "layout", [{}, {"batch_mode": "packed", "static_inclusion_mode": "prepend"}]
)
def test_a_causal_output_at_a_label_is_that_on_its_own_context(hourly, layout):
    data = hourly[0].data(labelled=True, seq_sampling_strategy="shared", max_seq_len=9, **layout)
    model, shared = CausalClassifier(data.vocab_size).eval(), whole_batch(data, "tuning")
    alone = data.dataset("tuning").by_label()
    expected = [model(alone.collate([alone[number]])) for number in shared.label_index.tolist()]
    torch.testing.assert_close(model(shared), torch.cat(expected), atol=1e-5, rtol=1e-5)
    with pytest.raises(SettingError, match="holds the future of its earlier labels"):
        MEDSClassifier(data.vocab_size)(shared)


def study(cohort, tasks, n_ranks, folder):
    """Train, test and predict with every kind of task and field, at one global batch size."""
    found = {}
    for name, settings in {
        "shared": {"seq_sampling_strategy": "shared", "batch_mode": "packed"},
        "drawn": {"draws": ByClass(task="died")},
    }.items():
        torch.manual_seed(0)
        data = cohort.data(
            tasks=tasks, fields=FIELDS, max_seq_len=9, batch_size=24 // n_ranks, **settings
        )
        model = CausalClassifier(data.vocab_size, task_info=data.task_info, width=8, n_layers=1)
        model.configure_optimizers = lambda model=model: torch.optim.SGD(model.parameters(), 0.01)
        path = folder / f"{name}{n_ranks}.parquet"
        runner = trainer(max_epochs=1, devices=n_ranks, callbacks=[MEDSPredictionWriter(path)])
        runner.fit(model, datamodule=data)
        [found[name]] = runner.test(model, datamodule=data, verbose=False)
        runner.predict(model, datamodule=data)
    return found


def test_a_study_is_the_same_on_two_ranks_and_has_a_prediction_for_each_label(hourly, tmp_path):
    cohort, tasks = hourly
    frame = pl.read_parquet(tasks["died"].path).drop_nulls(["died", "seen"])
    few = [
        frame.filter(pl.col("subject_id").is_in(cohort.members(s)))[0]
        for s in ("train", "held_out")
    ]
    path = write(pl.concat(few), tmp_path / "few.parquet")  # So one rank never has a label.
    tasks = tasks | {f"few_{name}": replace(tasks[name], path=path) for name in ("died", "life")}
    two, one = launch(2, study, cohort, tasks, 2, tmp_path)[0], study(cohort, tasks, 1, tmp_path)
    labels = cohort.data(tasks=tasks).test_dataset.labels_df
    for name in one:
        assert two[name] == pytest.approx(one[name], rel=1e-3, nan_ok=True)
        first, second = (pl.read_parquet(tmp_path / f"{name}{n}.parquet") for n in (1, 2))
        assert_frame_equal(first[:, : labels.width], labels)
        assert first["life/predicted_risk"].to_list() == pytest.approx(
            second["life/predicted_risk"].to_list(), abs=1e-4
        )


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_the_command_line_passes_task_info_on(hourly, tmp_path):
    cohort, tasks = hourly
    path = tasks["died"].path
    words = [
        *("--model=MEDSClassifier", f"--data.data_dir={cohort.root}", "--trainer.logger=false"),
        f"--data.tasks={{died: {{class_path: Labels, init_args: {{path: {path}, column: died}}}}}}",
        "--trainer.enable_progress_bar=false",
    ]
    cli = MEDSCLI(args=["fit", *words, "--trainer.max_steps=1"])
    assert cli.model.hparams.task_info == {"died": {"kind": "boolean", "classes": None}}
    [checkpoint] = tmp_path.rglob("*.ckpt")
    writer = [
        "--trainer.callbacks+=MEDSPredictionWriter",
        "--trainer.callbacks.output_path=p.parquet",
    ]
    MEDSCLI(args=["predict", *words, *writer, f"--ckpt_path={checkpoint}"])
    assert pl.read_parquet("p.parquet").columns[2:] == [
        *("died", "boolean_value", "predicted_boolean_value", "predicted_boolean_probability")
    ]
    with pytest.raises(SettingError, match=r"within tasks\['died'\]"):
        trainer(callbacks=[MEDSPredictionWriter(path)]).predict(
            cli.model, datamodule=cli.datamodule
        )


@pytest.mark.parametrize("seed", range(5))
def test_concordance_counts_every_pair(seed):
    risk, days, event = torch.from_numpy(np.random.default_rng(seed).integers(0, 11, (3, 40)))
    pairs = [
        (risk[i] > risk[j]) + (risk[i] == risk[j]) / 2
        for i, j in permutations(range(40), 2)
        if event[i] > 4 and (days[i] < days[j] or (days[i] == days[j] and event[j] <= 4))
    ]
    assert concordance(risk.float(), days.float(), event > 4) == pytest.approx(np.mean(pairs))


def test_the_survival_loss_by_hand():
    """Two hours pass all of the first interval, of one hour, and half of the second."""
    losses = Hazard()(torch.ones(2, 1), torch.tensor([[2 / 24, 0], [2 / 24, 1]]))
    assert losses.tolist() == pytest.approx([1.5 * math.exp(-2), 1.5 * math.exp(-2) + 2])


def test_a_task_with_no_label_to_score_has_nan_for_every_score(hourly, tmp_path):
    cohort, tasks = hourly
    frame = pl.read_parquet(tasks["died"].path)
    trains = pl.col("subject_id").is_in(cohort.members("train"))
    blank = frame.with_columns(pl.when(trains).then(n).alias(n) for n in (*COLUMNS, "seen"))
    path = write(blank, tmp_path / "blank.parquet")
    sparse = {name: replace(task, path=path) for name, task in tasks.items()}
    data = cohort.data(tasks=sparse | {"full": tasks["died"]})
    model = MEDSClassifier(data.vocab_size, task_info=data.task_info, width=8)
    [scores] = trainer().validate(model, data, verbose=False)
    known = {name for name, score in scores.items() if not math.isnan(score)}
    assert known == {
        "val/loss",
        "val/full/loss",
        "val/full/auroc",
        "val/full/auprc",
        "val/full/accuracy",
    }
    assert {"val/died/auroc", "val/ward/accuracy", "val/drugs/auroc"} < scores.keys()
    found = data.summary()["warnings"].filter(kind="no_labels", split="tuning")["message"]
    assert [text.split("'")[1] for text in found] == sorted(sparse)


@pytest.mark.parametrize(("kind", "classes"), [("categorical", ["a"]), ("multilabel", [])])
def test_a_task_with_too_few_classes_is_named(kind, classes):
    with pytest.raises(SettingError, match=r"task 'ward' has . class"):
        MEDSClassifier(5, task_info={"ward": {"kind": kind, "classes": classes}})


def test_a_resume_refuses_a_renamed_task_which_the_model_would_skip(hourly, tmp_path):
    cohort, tasks = hourly
    data = cohort.data(tasks={"a": tasks["died"], "b": tasks["stay"]})
    model = MEDSClassifier(data.vocab_size, task_info=data.task_info, width=8)
    (first := trainer(max_steps=1)).fit(model, data)
    first.save_checkpoint(path := tmp_path / "first.ckpt")
    renamed = cohort.data(tasks={"a": tasks["died"], "c": tasks["stay"]})
    with pytest.raises(MismatchError, match=r"tasks: \['a', 'b'\] in the checkpoint"):
        trainer(max_steps=2).fit(model, renamed, ckpt_path=path)


def test_a_loaded_model_is_never_scored_on_other_class_indices(hourly, tmp_path):
    cohort, tasks = hourly
    data = cohort.data(tasks={"ward": tasks["ward"]})
    (first := trainer(max_steps=1)).fit(
        MEDSClassifier(data.vocab_size, task_info=data.task_info, width=8), data
    )
    first.save_checkpoint(path := tmp_path / "first.ckpt")
    model = MEDSClassifier.load_from_checkpoint(path)
    fewer = pl.read_parquet(tasks["ward"].path).filter(pl.col("ward") != "a")
    other = cohort.data(tasks={"ward": Labels(write(fewer, tmp_path / "fewer.parquet"), "ward")})
    with pytest.raises(MismatchError, match="'ward' has other classes"):
        trainer().test(model, other)
    with pytest.raises(MismatchError, match="'ward' is categorical"):
        trainer().test(model, cohort.data(tasks={"ward": tasks["stay"]}))
    trainer().test(model, other, ckpt_path=path, verbose=False)
    assert other.classes == ["a", "b", "icu"]


def test_num_classes_is_not_silently_ignored_for_an_integer_task():
    with pytest.raises(SettingError, match="integer task is a regression"):
        MEDSClassifier(5, 4, task_info={"grade": {"kind": "integer", "classes": None}})
