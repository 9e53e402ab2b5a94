"""Whole studies, on made-up data, as release 0.2.0 wrote them into `v2/`.

They have tasks and fields, pretraining and fine-tuning, futures, and the splits that release 0.3.0
makes otherwise. Never write them again: the files stand for those that users have kept.
"""

import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import polars as pl

from meds_lightning import MEDSDataModule, NextCodeModel
from meds_lightning.generation import Futures
from tests.cohorts import Cohort, random_cohort, write
from tests.signals import studies
from tests.stored import runs
from tests.stored.runs import FOLDER, named
from tests.trainer.probes import trainer
from tests.trajectories import stays

BY_TIME = named("TemporalSplit", tuning_from="2021-09-01", held_out_from="2022-01-01")
TASKS = {
    "flag": "sources/events/labels",
    "grade": named("meds_lightning.Labels", path="sources/tasks.parquet", column="grade"),
    "end": named(
        "meds_lightning.Survival", path="sources/tasks.parquet", time="last", observed="died"
    ),
}
FIELDS = {
    "age": named("TokenAge"),
    "visit": named("VisitIndex", start="^C1$"),
    "unit": named("Column", name="unit", min_subjects=2),
    "grid": named("Grid", step="30d", n_steps=2, codes="^C[12]$"),
}
NEXT_CODE = named("NextCodeModel", width=4, n_layers=1)
CLASSIFIER = named("MEDSClassifier", width=2, dropout=0.0)
TOKENS = [
    named("QuantileBins", n_bins=2),
    named("TimeGapTokens", edges=["1w"]),
    named("TimelineTokens"),
]
STUDY = {"data_dir": "sources/study", "pattern": studies.PATTERN, "window": 4}


def events(data_dir="sources/events", **settings):
    return named("MEDSDataModule", data_dir=data_dir, max_seq_len=12, **settings)


RUNS = {
    "tasks": (CLASSIFIER, events(tasks=TASKS, fields=FIELDS, split=BY_TIME, max_history="3y")),
    "pretrained": (NEXT_CODE, events(transforms=TOKENS, static_inclusion_mode="omit")),
    "tuned": (
        CLASSIFIER,
        events(
            "sources/site",
            task_labels_dir="sources/site/labels",
            fitted_from="pretrained/saved.ckpt",
            draws=named("ByClass"),
        ),
    ),
    "unfitted": (
        NEXT_CODE,
        events(split=named("KFoldSplit", n_folds=3, fold=0), fit_in_checkpoint=False),
    ),
    "mapped": (
        NEXT_CODE,
        events(
            "sources/site",
            code_map="sources/map.csv",
            split=named("TemporalSplit", tuning_from="1990-01-01", held_out_from="2021-01-01"),
            batch_size=2,
        ),
    ),
    "stays": (
        runs.RUNS["trajectories"][0],
        named("TrajectoryDataModule", **runs.RUNS["trajectories"][1]["init_args"]),
    ),
    "study": (
        named("SignalClassifier", width=2, dropout=0.0),
        named(
            "SignalDataModule",
            **STUDY,
            tasks={
                "ill": named(
                    "meds_lightning.Labels", path="sources/study/participants.tsv", column="ill"
                )
            },
        ),
    ),
    "study_folds": (
        named("SignalEncoder", width=2, dropout=0.0),
        named(
            "SignalDataModule",
            **STUDY,
            split=named("KFoldSplit", n_folds=3, fold=0),
            predict_split="tuning",
        ),
    ),
}


def write_sources(root):
    cohort = random_cohort(seed=1, n_subjects=20)
    unit = pl.Series("unit", ["mg", "g", None] * len(cohort.rows))[: len(cohort.rows)]
    Cohort(cohort.rows.with_columns(unit), cohort.splits, cohort.labels).write(root / "events", 2)
    keys = cohort.labels[:, :2].unique(maintain_order=True)
    number = pl.int_range(pl.len())
    tasks = keys.with_columns(
        grade=pl.format("grade {}", number % 3),
        last=pl.col("prediction_time") + pl.duration(days=number + 1),
        died=number % 2 == 0,
    )
    write(tasks, root / "tasks.parquet")

    site = random_cohort(seed=2, n_subjects=20)
    renamed = site.rows.with_columns(pl.col("code").replace("MEDS_BIRTH", "DOB"))
    Cohort(renamed, site.splits, site.labels).write(root / "site", 2)
    (root / "map.csv").write_text("code,to\nDOB,MEDS_BIRTH\n")

    rng = np.random.default_rng(0)
    records = pl.concat(stays.record(subject, *stays.random_entries(rng)) for subject in range(7))
    names = dict.fromkeys(range(5), "train") | {5: "tuning", 6: "held_out"}
    Cohort(records, names).write(root / "stays", n_shards=2)

    subjects = [f"{number:02}" for number in range(10)]
    studies.write_study(root / "study", subjects=subjects)
    participants = {
        "participant_id": [f"sub-{subject}" for subject in subjects],
        "ill": [True, False] * 5,
        "split": ["train"] * 4 + ["tuning"] + ["held_out"] * 5,
    }
    pl.DataFrame(participants).write_csv(root / "study" / "participants.tsv", separator="\t")


def generate(output_dir, **limits):
    checkpoint = "pretrained/saved.ckpt"
    data = MEDSDataModule(
        "sources/events",
        cache_dir="pretrained/cache",
        task_labels_dir="sources/events/labels",
        fitted_from=checkpoint,
        static_inclusion_mode="omit",
        max_seq_len=12,
        batch_size=2,
    )
    model = NextCodeModel.load_from_checkpoint(checkpoint)
    futures = Futures(model, output_dir, max_new_tokens=400, n_futures=2, outcome="^C2$")
    trainer(**limits).predict(futures, data)


def make():
    with (
        TemporaryDirectory() as scratch,
        chdir(scratch),  # Stored files hold the data's path.
        patch("meds_lightning.events.tables.MAPPED_FROM", 30),
        patch("meds_lightning.events.fields.clock_columns.MAPPED_FROM", 0),
    ):
        write_sources(Path("sources"))
        for name, (model, data) in RUNS.items():
            runs.write_run(name, model, data)
        generate("futures/finished")
        generate("futures/unfinished", limit_predict_batches=2)
        shutil.copytree(scratch, FOLDER / "v2" / "runs")
