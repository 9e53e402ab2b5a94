from pathlib import Path

import polars as pl
import pytest

from meds_lightning import KFoldSplit, PatientSplit, PredefinedSplit, TemporalSplit
from meds_lightning.errors import DataError
from meds_lightning.signals import subjects
from meds_lightning.signals.patterns import Run

IDS = ["000", "001", "002", "010", "100"]
SPLITS = ["test", "calibration", "train", "val", "train"]


def split_subjects(ids, split, own_file):
    root = Path.cwd()
    if own_file:
        (root / "subject_splits.parquet").write_bytes(own_file.read_bytes())
    runs = [Run(subject, "a", root / subject) for subject in ids]
    return subjects.split_subjects(root, runs, split)[0]["subject_index", "subject_id", "split"]


def split_file(tmp_path, ids, splits=SPLITS, name="splits.parquet"):
    frame = pl.DataFrame({"subject_id": ids, "split": splits})
    (frame.write_csv if name.endswith("csv") else frame.write_parquet)(tmp_path / name)
    return tmp_path / name


@pytest.mark.parametrize("name", ["splits.parquet", "splits.csv"])
@pytest.mark.parametrize("listed", [IDS, [*map(int, IDS)], [f"sub-{i}" for i in IDS]])
def test_numbers_go_on_from_the_training_subjects_however_ids_are_written(tmp_path, name, listed):
    split = PredefinedSplit(split_file(tmp_path, listed, name=name))
    assert split_subjects(["0000x", *IDS], split, None).rows() == [
        (0, "002", "train"),
        (1, "100", "train"),
        (2, "010", "tuning"),
        (3, "000", "held_out"),
        (4, "001", "calibration"),
        (5, "0000x", None),
    ]


def test_ids_that_differ_only_in_zeros_must_be_exact(tmp_path):
    exact = split_file(tmp_path, ["01", "001"], ["train", "test"])
    assert split_subjects(["001", "01"], PredefinedSplit(), exact)["subject_id"][0] == "01"
    with pytest.raises(DataError, match="who is who"):
        split_subjects(["001", "01"], PredefinedSplit(), split_file(tmp_path, [1], ["train"]))


def test_folds_leave_the_files_held_out_subjects_alone(tmp_path):
    path = split_file(tmp_path, IDS)
    folds = [split_subjects(IDS, KFoldSplit(3, fold), path) for fold in range(3)]
    tuning = [fold.filter(split="tuning")["subject_id"].item() for fold in folds]
    assert sorted(tuning) == ["002", "010", "100"]
    assert {fold.filter(split="held_out")["subject_id"].item() for fold in folds} == {"000"}


def test_a_random_split_has_exact_sizes():
    found = split_subjects(IDS, PatientSplit((0.6, 0.2, 0.2)), None)
    assert found["split"].to_list() == ["train"] * 3 + ["tuning", "held_out"]


def test_a_split_that_places_nobody_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"'000'.*splits\.parquet"):
        split_subjects(IDS, PredefinedSplit(split_file(tmp_path, list("abcde"))), None)
    with pytest.raises(DataError, match="no dates"):
        split_subjects(IDS, TemporalSplit("2020-01-01", "2021-01-01"), None)
