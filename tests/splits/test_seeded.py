from collections import Counter

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meds_lightning import KFoldSplit, PatientSplit
from meds_lightning.errors import SettingError
from tests.splits.subjects import parts, subjects

ID_SETS = st.sets(st.integers(-(2**63), 2**63 - 1), min_size=5, max_size=60).map(list)


@pytest.mark.parametrize(
    ("n", "ratios", "sizes"),
    [
        (100, (0.8, 0.1, 0.1), {"train": 80, "tuning": 10, "held_out": 10}),
        (10, (0.7, 0.2, 0.1), {"train": 7, "tuning": 2, "held_out": 1}),
        (17, (0.8, 0.1, 0.1), {"train": 13, "tuning": 2, "held_out": 2}),  # 13.6, 1.7, 1.7
        (5, (0.8, 0.1, 0.1), {"train": 4, "tuning": 1}),  # The earlier part wins a tie.
        (9, (1 / 3, 1 / 3, 1 / 3), {"train": 3, "tuning": 3, "held_out": 3}),
        (7, [0.75, 0.25], {"train": 5, "held_out": 2}),
        (4, (1, 0), {"train": 4}),
    ],
)
def test_sizes_follow_the_largest_remainder(n, ratios, sizes):
    assert Counter(parts(PatientSplit(ratios), subjects(range(n))).values()) == sizes


def test_seeded_splits_are_the_same_in_every_release():
    """Published results name a seed, so these are pinned."""
    everyone = subjects(range(1, 11))
    found = parts(PatientSplit((0.6, 0.2, 0.2), seed=7), everyone)
    assert [s for s in found if found[s] == "tuning"] == [4, 5]
    assert [s for s in found if found[s] == "held_out"] == [3, 9]
    found = parts(KFoldSplit(5, 1), everyone)
    assert [s for s in found if found[s] == "tuning"] == [4, 9]


@given(ID_SETS, st.randoms(use_true_random=False))
def test_only_the_seed_and_the_set_of_ids_matter(ids, random):
    shuffled = subjects(random.sample(ids, len(ids)), ["held_out"] * len(ids), [3] * len(ids))
    assert dict(PatientSplit().assign(shuffled).rows()) == parts(PatientSplit(), subjects(ids))


def test_seeds_give_unrelated_splits():
    everyone = subjects(range(1000))
    first, second = (parts(PatientSplit((0.5, 0.5), seed), everyone) for seed in (0, 1))
    assert 400 < sum(first[subject] == second[subject] for subject in first) < 600


def test_ids_may_be_text():
    found = parts(PatientSplit((0.5, 0.5)), subjects(["a", "b", "c", "d"]))
    assert Counter(found.values()) == {"train": 2, "held_out": 2}


@given(ID_SETS, st.integers(2, 5))
def test_each_pooled_subject_tunes_in_exactly_one_fold(ids, n_folds):
    names = ["train", "tuning", "train", "held_out", "calibration", None]
    own = {subject: names[number % 6] for number, subject in enumerate(ids)}
    frame = subjects(own, own.values())
    folds = [parts(KFoldSplit(n_folds, fold), frame) for fold in range(n_folds)]
    for subject, name in own.items():
        pooled = {"tuning": 1, "train": n_folds - 1}
        expected = pooled if name in pooled else {name: n_folds}
        assert Counter(fold[subject] for fold in folds) == expected
    sizes = [list(fold.values()).count("tuning") for fold in folds]
    assert max(sizes) - min(sizes) <= 1


def test_without_a_split_of_its_own_the_folds_are_of_everyone():
    found = KFoldSplit(3, 2).assign(subjects(range(9)))
    assert found.filter(pl.col("split") == "tuning").height == 3
    assert found.filter(pl.col("split") == "train").height == 6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PatientSplit((80, 10, 10)), "ratios=80"),
        (lambda: PatientSplit((0.5, 0.1, 0.1)), "add up to 1"),
        (lambda: PatientSplit((1.2, -0.2)), "ratios=1.2"),
        (lambda: PatientSplit((0.25,) * 4), "two or three"),
        (lambda: PatientSplit(0.8), "two or three"),
        (lambda: PatientSplit(seed=1.5), "seed=1.5"),
        (lambda: KFoldSplit(1, 0), "n_folds=1"),
        (lambda: KFoldSplit(5, 5), "fold=5 .* 0 to 4"),
        (lambda: KFoldSplit(5, -1), "fold=-1"),
    ],
)
def test_wrong_settings_are_refused(make, message):
    with pytest.raises(SettingError, match=message):
        make()
