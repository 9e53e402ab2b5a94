from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from meds_lightning import KFoldSplit, MEDSDataModule, PatientSplit
from meds_lightning.errors import DataError, LeakageWarning, MissingPathError, SettingError
from meds_lightning.models import MEDSClassifier
from meds_lightning.splits.dealing import deal, deal_groups
from meds_lightning.trajectories import TrajectoryDataModule
from tests.checks import assert_same_batches
from tests.cohorts import Cohort, labels, random_cohort, write
from tests.signals import studies
from tests.splits.subjects import parts, subjects
from tests.trainer.probes import trainer
from tests.trajectories import stays

WEIGHTS = st.sampled_from([(0.8, 0.1, 0.1), (0.7, 0.2, 0.1), (0.5, 0, 0.5), (1,) * 5])
VALUES = st.lists(st.integers(0, 12), min_size=1, max_size=90)
RATIOS = {"train": 0.8, "tuning": 0.1, "held_out": 0.1}


def table(path, values):
    """`values` is a mapping from ids, or a list for the subjects from 0."""
    values = values if isinstance(values, dict) else dict(enumerate(values))
    frame = pl.DataFrame({"subject_id": list(values), "site": list(values.values())})
    (frame.write_csv if path.suffix == ".csv" else frame.write_parquet)(path)
    return path


def assignment(split, n, given=None):
    return np.array(list(parts(split, subjects(range(n), given)).values()))


@given(VALUES, WEIGHTS)
def test_each_stratum_is_cut_in_the_ratios_and_so_is_the_whole(strata, weights):
    found, shares = deal(pl.Series(strata), weights), np.divide(weights, sum(weights))
    for stratum, n in Counter(strata).items():
        sizes = np.bincount(found[np.equal(strata, stratum)], minlength=len(weights))
        assert np.abs(sizes - n * shares).max() < 1 - 1e-9
    assert np.abs(np.bincount(found, minlength=len(weights)) - len(strata) * shares).max() < 2


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("grouped", [False, True])
def test_small_strata_do_not_all_train(tmp_path, size, grouped):
    path = table(tmp_path / "strata.csv", np.arange(200) // size)
    found = assignment(PatientSplit(stratify=path, groups=path if grouped else None), 200)
    assert Counter(found) == {"train": 160, "tuning": 20, "held_out": 20}


@settings(max_examples=50)
@given(VALUES, WEIGHTS, st.integers(1, 3))
def test_no_group_is_divided_and_no_part_is_empty(groups, weights, n_strata):
    groups = [*groups, *range(5)]
    found = deal_groups(pl.Series(groups), pl.Series(np.arange(len(groups)) % n_strata), weights)
    assert len(set(zip(groups, found, strict=True))) == len(set(groups))
    assert set(found) == set(np.flatnonzero(weights))


def test_grouped_splits_are_alike_in_size_outcome_and_size_of_group(tmp_path):
    rng = np.random.default_rng(0)
    stays_of = rng.geometric(0.3, 1500)
    person = np.repeat(np.arange(1500), stays_of)
    dies = rng.random(len(person)) < rng.beta(0.5, 9, 1500)[person]
    tables = table(tmp_path / "dies.parquet", dies.tolist()), table(tmp_path / "who.csv", person)
    first, second = (
        assignment(PatientSplit((0.8, 0.1, 0.1), s, *tables), len(dies)) for s in (0, 1)
    )
    for name, ratio in RATIOS.items():
        assert (first == name).mean() == pytest.approx(ratio, abs=0.002)
        assert dies[first == name].sum() == pytest.approx(ratio * dies.sum(), abs=1.5)
        typical = stays_of[person[first == name]].mean()
        assert typical == pytest.approx(stays_of[person].mean(), rel=0.2)
    assert np.mean(second[first == "held_out"] == "held_out") < 0.3


def test_they_are_the_same_in_every_release(tmp_path):
    strata = table(tmp_path / "strata.csv", np.arange(20) % 3)
    groups = table(tmp_path / "groups.csv", np.arange(20) % 7)
    splits = [PatientSplit(stratify=strata), KFoldSplit(3, 0, stratify=strata, groups=groups)]
    found = [np.flatnonzero(assignment(split, 20) != "train").tolist() for split in splits]
    assert found == [[1, 6, 8, 13], [2, 5, 6, 9, 12, 13, 16, 19]]


def test_one_stratum_changes_nothing(tmp_path):
    split = PatientSplit(stratify=table(tmp_path / "one.csv", ["a"] * 37))
    assert (assignment(split, 37) == assignment(PatientSplit(), 37)).all()


@pytest.mark.parametrize("argument", ["stratify", "groups"])
def test_how_a_table_was_saved_does_not_matter(tmp_path, argument):
    sites = np.arange(60) * 7 % 11
    lines = [f"{i},{i}.0, site {10 - site}" for i, site in enumerate([*sites, 3, 4])][::-1] * 2
    (typed := tmp_path / "typed.csv").write_text("\ufeff,Patient_ID,x\r\n" + "\r\n".join(lines))
    paths = typed, table(tmp_path / "a.parquet", sites), table(tmp_path / "b.parquet", sites / 2)
    found = {tuple(assignment(PatientSplit(**{argument: path}), 60)) for path in paths}
    assert len(found) == 1


def test_a_subject_with_any_true_label_is_positive(tmp_path):
    write(labels(*((s, 0, False) for s in range(50))), tmp_path / "labels/0.parquet")
    write(labels(*((s, 1, s < 10) for s in range(30))), tmp_path / "labels/1.parquet")
    write(labels((0, 2, True), (49, 2, None), (69, 2, None)), tmp_path / "labels/2.parquet")
    strata = table(tmp_path / "strata.csv", ["any"] * 10 + ["none"] * 40 + ["no label"] * 20)
    found = assignment(PatientSplit(stratify=tmp_path / "labels"), 70)
    assert Counter(found[:10]) == {"train": 8, "tuning": 1, "held_out": 1}
    assert (found == assignment(PatientSplit(stratify=strata), 70)).all()


@pytest.mark.parametrize("tables", [(), ("stratify",), ("groups",), ("stratify", "groups")])
def test_rotation_holds_everyone_out_once_and_tunes_on_the_next_fold(tmp_path, tables):
    paths = {n: table(tmp_path / f"{n}.csv", np.arange(40) % (len(n) + 1)) for n in tables}
    given = ["train", "held_out", None, "calibration"] * 10
    splits = [KFoldSplit(4, fold, rotate_held_out=True, **paths) for fold in range(4)]
    folds = np.array([assignment(split, 40, given) for split in splits])
    assert ((folds == "held_out").sum(0) == 1).all()
    assert ((folds == "tuning") == (np.roll(folds, -1, 0) == "held_out")).all()
    assert ((folds == "train").sum(0) == 2).all()


def test_as_many_folds_as_hospitals_hold_out_one_each(tmp_path):
    sites = np.repeat(np.arange(4), [50, 1, 7, 2])
    split = KFoldSplit(4, 0, groups=table(tmp_path / "sites.csv", sites), rotate_held_out=True)
    held = [{*sites[assignment(replace(split, fold=f), 60) == "held_out"]} for f in range(4)]
    assert sorted(map(sorted, held)) == [[0], [1], [2], [3]]


def test_folds_keep_the_other_splits_unless_that_divides_a_group(tmp_path):
    given = ["train", "tuning", "train", "train", "held_out", "held_out", None]
    split = KFoldSplit(2, 0, groups=table(tmp_path / "sites.csv", list("aabbcc")))
    found = assignment(split, 7, given).tolist()
    assert found[0] == found[1] != found[2] == found[3]
    assert found[4:] == given[4:]
    table(split.groups, list("aabbbc"))
    with pytest.raises(DataError, match=r"group 'b' .* 'held_out' .* rotate_held_out=True"):
        assignment(split, 7, given)


@pytest.mark.parametrize("argument", ["stratify", "groups"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subject_id,site\n0,a\n1,b", "no site for 1 subject.* such as 2"),
        ("subject_id,site\n0,a\n1,\n2,n/a", "no site for 2 subject"),
        ('"","subject_id","site"\n"1",0,"a"\n"2",1,NA\n"3",2,#N/A', "no site for 2 subject"),
        ("subject_id,site\n0,a\n1,b\n2,c\n2,d", "subject 2 two values, 'c' and 'd'"),
        ("subject_id,site\n7,a", "none of the data's subjects"),
        ("subject_id,site\n", "none of the data's subjects"),
        ("subject_id,site,age\n0,a,1", "exactly one more column"),
        ("subject_id\n0", "exactly one more column"),
        ("subject;site\n0;a", "no 'subject_id' column"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(tmp_path, argument, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        assignment(PatientSplit(**{argument: path}), 3)


def test_other_mistakes_are_refused(tmp_path):
    days = write(labels((0, 0, 1.5), kind="float_value"), tmp_path / "days.parquet")
    for split, error, message in [
        (PatientSplit(groups=table(tmp_path / "two.csv", list("aab"))), DataError, "2 group"),
        (PatientSplit(groups=tmp_path), DataError, "is a folder"),
        (PatientSplit(stratify=days), DataError, "not boolean"),
        (PatientSplit(stratify="missing.csv"), MissingPathError, "missing.csv"),
    ]:
        with pytest.raises(error, match=message):
            assignment(split, 3)
    with pytest.raises(SettingError, match="stratify=True"):
        PatientSplit(stratify=True)
    with pytest.raises(SettingError, match="none to train on"):
        KFoldSplit(2, 0, rotate_held_out=True)


def test_tables_and_folders_of_labels_count_by_content(tmp_path):
    def key(root):
        split = PatientSplit(stratify=root / "labels", groups=root / "sites.csv")
        return cohort.data(split=split).front_end.prepared.key

    cohort = random_cohort(0).write(tmp_path / "meds")
    for root in (first := tmp_path / "first", second := tmp_path / "second"):
        write(cohort.labels, root / "labels" / f"{root.name}.parquet")
        table(root / "sites.csv", {subject: subject % 9 for subject in cohort.splits})
    assert key(first) == key(second)
    table(second / "sites.csv", {subject: subject % 8 for subject in cohort.splits})
    write(cohort.labels.with_columns(~pl.col("boolean_value")), first / "labels/first.parquet")
    assert len({key(first), key(second), *(p.name for p in cohort.root.glob(".*/events-*"))}) == 3


def test_from_yaml_to_a_checkpoint_and_on_to_fitted_from(tmp_path):
    cohort = random_cohort(0).write(tmp_path / "meds")
    table(tmp_path / "sites.csv", {subject: subject % 9 for subject in cohort.splits})
    arguments = {"stratify": "meds/labels", "groups": "sites.csv", "rotate_held_out": True}
    split = {"class_path": "KFoldSplit", "init_args": {"n_folds": 3, "fold": 1, **arguments}}
    config = {"data_dir": "meds", "task_labels_dir": "meds/labels", "split": split}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": {"init_args": config}}))
    data, fitter = MEDSDataModule.from_config("run.yaml"), trainer(max_epochs=1)
    fitter.fit(MEDSClassifier(data.vocab_size, data.num_classes, width=2), data)
    fitter.save_checkpoint("saved.ckpt")
    sites = [set(data.dataset(name).schema_df["subject_id"] % 9) for name in RATIOS]
    assert sum(map(len, sites)) == 9

    again = MEDSDataModule.load_from_checkpoint("saved.ckpt")
    assert_same_batches(again.test_dataloader(), data.test_dataloader())
    split = KFoldSplit(3, 1, **arguments)
    reused = cohort.data(labelled=True, split=split, fitted_from="saved.ckpt")
    assert_same_batches(reused.test_dataloader(), data.test_dataloader())
    with pytest.warns(LeakageWarning):
        cohort.data(split=replace(split, fold=0), fitted_from="saved.ckpt").setup()


def test_trajectories_and_signals_keep_groups_whole_too(tmp_path):
    split = PatientSplit((0.5, 0.5), groups=table(tmp_path / "families.csv", [0, 1, 0, 1]))
    rng = np.random.default_rng(0)
    records = pl.concat(stays.record(s, *stays.random_entries(rng)) for s in range(4))
    Cohort(records).write(tmp_path / "meds")
    data = TrajectoryDataModule("meds", features={"a": "^HR"}, actions={"b": "^FLUID"}, split=split)
    assert {each.subject_id for each in data.episodes("train")} in ({0, 2}, {1, 3})
    studies.write_study(tmp_path / "study", subjects=("00", "01", "02", "03"))
    trainers = studies.module("study", split=split).subjects.filter(split="train")
    assert set(trainers["subject_id"]) in ({"00", "02"}, {"01", "03"})
