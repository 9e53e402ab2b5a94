"""Nothing of another split, and nothing of the future, reaches a sample or the fit."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations, cycle, product
from multiprocessing import get_context

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from examples.text_transform import TextCodes
from meds_lightning import (
    AgeTokens,
    ClipOutliers,
    Column,
    Draws,
    DropCodes,
    FilterRareCodes,
    Grid,
    KFoldSplit,
    Labels,
    PatientSplit,
    PredefinedSplit,
    QuantileBins,
    RollUpCodes,
    TemporalSplit,
    TimeGapTokens,
    TimelineTokens,
    TokenAge,
    Transform,
    VisitIndex,
)
from meds_lightning.cohort.parts import CohortPart
from tests.checks import assert_same_batch
from tests.cohorts import Cohort, day, random_cohort, rows, write
from tests.transforms.reading import whole_batch

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")

SPLITS = {
    "predefined": PredefinedSplit(),
    "patient": PatientSplit((0.6, 0.2, 0.2), seed=3),
    "kfold": KFoldSplit(3, 1),
    "temporal": TemporalSplit(day(500), day(750), gap="5d"),
}
EVERYTHING = [
    FilterRareCodes(min_subjects=2),
    TimelineTokens(),
    ClipOutliers(0.1, 0.9),
    AgeTokens(years=1),
    QuantileBins(3),
    TimeGapTokens(),
]
FITS = {
    "zscore": {},
    "robust": {"normalization": "robust", "unknown_codes": "drop"},
    "rare": {"transforms": [FilterRareCodes(min_count=2, max_codes=8)], "normalization": "none"},
    "clip": {"transforms": [ClipOutliers(0.1, 0.9)]},
    "fused": {"transforms": [QuantileBins(4)]},
    "shared": {"transforms": [QuantileBins(4, "shared")]},
    "gaps": {"transforms": [TimeGapTokens()]},
    "age": {"transforms": [AgeTokens(years=1)]},
    "timeline": {"transforms": [TimelineTokens()]},
    "own": {"transforms": [TextCodes(min_count=2)]},
    "dropped": {"transforms": [DropCodes("^C[12]$|BIRTH"), TimeGapTokens(), TimelineTokens()]},
    "rolled": {"transforms": [RollUpCodes("^C", min_subjects=4)]},
    "everything": {"transforms": EVERYTHING, "unknown_codes": "drop"},
}
# Each fit under two of the splits, and all the transforms together under every split.
CASES = sorted({*zip(cycle(SPLITS), [*FITS, *FITS]), *product(SPLITS, ["everything"])})


class Experiment:
    """A random cohort under some settings, to compare with altered copies of itself."""

    def __init__(self, root, seed, **settings):
        rng, cohort = np.random.default_rng(seed), random_cohort(seed)
        texts = rng.choice(["high", "low"], len(cohort.rows))
        events = cohort.rows.filter(pl.col("time") > day(-1))  # Not births, nor statics.
        moments = {s: rng.choice(g["time"].to_list()) for (s,), g in _by_subject(events)}
        labels = pl.DataFrame(
            {"subject_id": list(moments), "prediction_time": list(moments.values())}
        )
        self.cohort = replace(
            cohort, rows=cohort.rows.with_columns(text_value=texts), labels=labels
        )
        self.root, self.settings = root, settings | {"include_time": True}
        self.original = self.cohort.write(root / "original", n_shards=1)
        trainers = self.original.data(**settings).train_dataset.schema_df["subject_id"]
        self.others = ~pl.col("subject_id").is_in(trainers.implode())
        moment = pl.col("subject_id").replace_strict(moments, default=None)
        self.their_future = self.others & (pl.col("time") > moment).fill_null(False)

    def compare(self, name, rows, **settings):
        altered = replace(self.cohort, rows=rows).write(self.root / name, n_shards=1)
        return (each.data(**self.settings, **settings) for each in (self.original, altered))

    def spoiled(self, where):
        """The chosen rows have other values and texts, and each is followed by two more."""
        rows = self.cohort.rows
        changed = rows.filter(where).with_columns(
            pl.col("numeric_value") + 100, text_value=pl.lit("?")
        )
        later = pl.col("time") + pl.duration(minutes=7)
        new = changed.with_columns(code="A//" + pl.col("code"), time=later)
        new = new.filter(pl.col("code") != "A//MEDS_BIRTH")  # It would count as the first event.
        return pl.concat([rows.filter(~where), changed, new, new.with_columns(code=pl.lit("C9"))])

    def check_other_subjects(self):
        before, after = self.compare("others", self.spoiled(self.others))
        assert_same_fit(before, after)
        assert_same_batch(whole_batch(before, "train"), whole_batch(after, "train"))

    def check_the_future(self, change, **settings):
        deleted = self.cohort.rows.filter(~self.their_future)
        assert len(deleted) < len(self.cohort.rows)
        rows = self.spoiled(self.their_future) if change == "spoiled" else deleted
        before, after = self.compare(change, rows, labelled=True, **settings)
        assert_same_batch(whole_batch(before, "all"), whole_batch(after, "all"))
        assert_frame_equal(before.dataset("all").schema_df, after.dataset("all").schema_df)


def _by_subject(frame):
    return frame.group_by("subject_id", maintain_order=True)


def assert_same_fit(first, second):
    first, second = first.front_end.prepared.events.fit, second.front_end.prepared.events.fit
    for pair in zip(
        [*first.summaries, first.table], [*second.summaries, second.table], strict=True
    ):
        if pair[0] is not None:
            assert_frame_equal(*pair, check_exact=True, check_row_order=False)


@pytest.mark.parametrize(("split", "fit"), CASES)
def test_other_subjects_and_their_futures_change_nothing(tmp_path, split, fit):
    seed = CASES.index((split, fit))
    experiment = Experiment(tmp_path, seed, split=SPLITS[split], **FITS[fit])
    experiment.check_other_subjects()
    experiment.check_the_future("spoiled", batch_mode="SEM", max_history="60d")
    experiment.check_the_future("deleted", max_seq_len=12, static_inclusion_mode="prepend")


@pytest.mark.parametrize(("split", "fit"), list(zip(cycle(SPLITS), FITS)))
def test_a_fit_on_all_subjects_fails_those_checks(tmp_path, monkeypatch, split, fit):
    members = CohortPart.members
    monkeypatch.setattr(CohortPart, "members", lambda part, training_only=False: members(part))
    experiment = Experiment(tmp_path, 0, split=SPLITS[split], **FITS[fit])
    with pytest.raises(AssertionError, match="DataFrames are different"):
        experiment.check_other_subjects()
    with pytest.raises(AssertionError, match=r"Tensor-likes|shape"):
        experiment.check_the_future("spoiled")


@pytest.mark.parametrize("split", ["predefined", "temporal"])
def test_a_code_map_lets_neither_in(tmp_path, split):
    dropped = "C4,,\n" * (split != "temporal")  # It would move first events, and so the split.
    (path := tmp_path / "map.csv").write_text(f"code,to,factor\nC1,C2,3\n{dropped}A//C1,C1,2\n")
    experiment = Experiment(tmp_path, 0, split=SPLITS[split], transforms=EVERYTHING, code_map=path)
    experiment.check_other_subjects()
    experiment.check_the_future("spoiled")


def test_strata_and_groups_let_neither_in(tmp_path):
    cohort = random_cohort(0).write(tmp_path / "tables")
    sites = "".join(f"{subject},{subject % 11}\n" for subject in cohort.splits)
    (groups := tmp_path / "sites.csv").write_text(f"subject_id,site\n{sites}")
    split = KFoldSplit(4, 3, stratify=cohort.root / "labels", groups=groups, rotate_held_out=True)
    experiment = Experiment(tmp_path, 0, split=split, transforms=EVERYTHING)
    experiment.check_other_subjects()
    experiment.check_the_future("spoiled")


@pytest.mark.parametrize("split", ["predefined", "temporal"])
def test_fields_and_tables_let_neither_in(tmp_path, split):
    fields = {
        "age": TokenAge(),
        "visit": VisitIndex("C[19]$"),
        "text": Column("text_value", min_subjects=1),
        "grid": Grid("30d", 5, aggregate="max"),
    }
    transforms = [ClipOutliers(0.1, 0.9), TimeGapTokens(), TimelineTokens()]
    experiment = Experiment(tmp_path, 0, split=SPLITS[split], transforms=transforms)
    experiment.settings["fields"] = {name: fields[name] for name in ("age", "visit", "text")}
    experiment.check_other_subjects()
    experiment.settings["fields"] = fields
    experiment.check_the_future("deleted", seq_sampling_strategy="shared", max_seq_len=6)
    experiment.check_the_future("spoiled", batch_mode="SEM")
    rows = experiment.spoiled(experiment.their_future)
    before, after = experiment.compare("table", rows, labelled=True, draws=Twice())
    assert_frame_equal(before.tabulate("all"), after.tabulate("all"), check_exact=True)
    assert_same_batch(whole_batch(before, "train"), whole_batch(after, "train"))


class Twice(Draws):
    def counts(self, samples):
        return [2] * len(samples)


def test_the_classes_of_tasks_come_from_training_alone(cohort, tmp_path):
    def served(others):
        trains = pl.col("subject_id").is_in(cohort.members("train"))
        ward = (
            pl.when(trains).then(pl.col("boolean_value").cast(pl.String)).otherwise(pl.lit(others))
        )
        frame = cohort.labels.with_columns(ward=ward, wards=pl.concat_list(ward))
        path = write(frame, tmp_path / f"{others}.parquet")
        data = cohort.data(tasks={name: Labels(path, name) for name in ("ward", "wards")})
        return whole_batch(data, "train")

    assert_same_batch(served("true"), served("another"))


@dataclass(frozen=True)
class Clairvoyant(Transform):
    def apply(self, rows, summary):
        return rows.with_columns(numeric_value=pl.len().over("subject_id"))


def test_a_transform_that_looks_ahead_fails_the_check_on_the_future(tmp_path):
    experiment = Experiment(tmp_path, 0, transforms=[Clairvoyant()])
    experiment.check_other_subjects()
    with pytest.raises(AssertionError, match="numeric_value"):
        experiment.check_the_future("deleted")


@dataclass(frozen=True)
class CentreOnWhateverIsThere(Transform):
    def apply(self, rows, summary):
        return rows.with_columns(pl.col("numeric_value") - pl.col("numeric_value").mean())


def test_even_a_careless_transform_cannot_mix_splits(tmp_path):
    Experiment(tmp_path, 0, transforms=[CentreOnWhateverIsThere()]).check_other_subjects()


def test_a_temporal_fit_ignores_what_its_own_subjects_do_later(tmp_path):
    experiment = Experiment(tmp_path, 0, split=SPLITS["temporal"], transforms=EVERYTHING)
    late = ~experiment.others & (pl.col("time") >= day(500)).fill_null(False)
    assert len(experiment.cohort.rows.filter(late))
    before, after = experiment.compare("late", experiment.spoiled(late))
    assert_same_fit(before, after)
    assert_same_batch(whole_batch(before, "train"), whole_batch(after, "train"))


@contextmanager
def dask_scheduler():
    distributed = pytest.importorskip("distributed")
    settings = {"protocol": "tcp", "processes": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, host="127.0.0.1", **settings) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize(
    "open_executor",
    [
        lambda: ThreadPoolExecutor(11),
        lambda: ProcessPoolExecutor(2, get_context("spawn")),
        dask_scheduler,
    ],
    ids=["threads", "processes", "dask"],
)
def test_served_subjects_are_disjoint_with_13_shards(tmp_path, open_executor):
    ids = range(1, 53)
    entries = [(s, time, "ID", s) for s in ids for time in range(200 * (s % 5), 900, 300)]
    given = {s: ["train", "tuning", "train", "held_out"][s % 4] for s in ids}
    cohort = Cohort(rows(*entries), given).write(tmp_path, n_shards=13)
    with open_executor() as executor:
        for split in SPLITS.values():
            data = cohort.data(split=split, executor=executor, normalization="none", batch_size=5)
            served = []
            for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader()):
                served.append([s for batch in loader for s in batch.subject_id.tolist()])
                for batch in loader:  # Each value says whose row it really is.
                    assert (batch.numeric_value == batch.subject_id[:, None])[batch.mask].all()
            assert not any(set(a) & set(b) for a, b in combinations(served, 2))
            assert sorted(s for subjects in served for s in subjects) == list(ids)
