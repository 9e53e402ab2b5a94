"""Labels for subjects, sessions and single runs."""

import warnings
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
import torch
import yaml
from lightning.pytorch import LightningModule

from meds_lightning import MEDSCLI, Labels, PatientSplit, PredefinedSplit, Survival
from meds_lightning.errors import DataError, DataWarning, MEDSWarning, MismatchError, SettingError
from meds_lightning.signals import SignalDataModule
from tests.checks import assert_every_sample_once, assert_resumes_exactly, assert_same_batches
from tests.signals.studies import BIDS, everything, module, write_bids

PARTICIPANTS = """participant_id\tsplit\tage\tgroup\till
sub-01\ttrain\t30.5\tpatient\tTrue
sub-02\ttrain\t41\tcontrol\tFalse
sub-03\ttest\tn/a\tsibling\tFalse
sub-04\ttest\t25\tpatient\tTrue
"""

pytestmark = pytest.mark.filterwarnings("ignore:Among the labels")


@pytest.fixture(autouse=True)
def _study(tmp_path):
    """Four subjects, of two sessions of two runs of two windows."""
    write_bids(tmp_path)
    (tmp_path / "participants.tsv").write_text(PARTICIPANTS)


def labelled(columns="group", **settings):
    tasks = {column: Labels("participants.tsv", column) for column in columns.split()}
    split = PredefinedSplit("participants.tsv")
    return module(".", **{"pattern": BIDS, "split": split, "tasks": tasks} | settings)


def with_table(text, **settings):
    Path("y.csv").write_text(text)
    return labelled(tasks={"y": Labels("y.csv", "y")}, **settings)


def test_each_window_has_its_subjects_labels_and_classes_come_from_training():
    data = labelled("age group ill")
    assert data.task_info == {
        "age": {"kind": "float", "classes": None},
        "group": {"kind": "categorical", "classes": ["control", "patient"]},
        "ill": {"kind": "boolean", "classes": None},
    }
    with pytest.warns(DataWarning, match="4 of 'age' are masked.*4 of 'group' are masked"):
        batch = everything(data.dataset("all"))
    expected = {
        "age": [30.5, 41, 0, 25],
        "age_mask": [True, True, False, True],
        "group": [1, 0, 0, 1],
        "group_mask": [True, True, False, True],
        "ill": [True, False, False, True],
    }
    for name, values in expected.items():
        torch.testing.assert_close(batch[name], torch.tensor(values).repeat_interleave(8))
    assert (batch.label, data.num_classes) == (None, None)
    assert data.test_dataset.labels_df.row(0) == ("03", "01", "1", 0, None, "sibling", False)
    assert data.test_dataset[-1]["age"] == 25


def test_a_lone_task_is_the_label_too_and_clean_tables_are_quiet():
    with warnings.catch_warnings(action="error", category=MEDSWarning):
        (data := labelled("ill", batch_transform=["label", "ill"])).setup()
    label, ill = next(iter(data.test_dataloader()))
    assert label.tolist() == ill.tolist() == [False] * 8 + [True] * 8
    assert (data.num_classes, labelled().classes) == (2, ["control", "patient"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("subject_id,session,y\n01,01,7\n01,02,8", [7, 7, 8, 8]),
        ("Participant_ID,session_id,y\r\nsub-01,ses-02,8\r\n\r\n", [None, None, 8, 8]),
        ("y,Run,subject_id\n7,2,1\n7,2,1", [None, 7, None, 7]),
        ("subject_id,session,run,y\n1,2,run-01,7", [None, None, 7, None]),
        ("subject_id,ses,y\n01,4,7", [7, 7, 7, 7]),  # Socioeconomic status, in many studies.
    ],
)
def test_a_row_labels_the_runs_that_its_columns_match(text, expected):
    found = with_table(text, window=12).dataset("all").labels_df["y"]
    assert found.to_list() == expected + [None] * 12


def test_survival_and_several_classes_at_once():
    day = [datetime(2020, 1, n) for n in range(1, 9)]
    table = {"subject_id": [1, 2, 3, 4], "prediction_time": [day[0], day[1], day[2], None]}
    table |= {"seen": [day[7], day[3], day[0], day[5]], "died": [True, False, True, True]}
    pl.DataFrame(table | {"drugs": [["b", "a"], [], ["a", "c"], None]}).write_parquet("y.parquet")
    tasks = {"t": Survival("y.parquet", "seen", "died"), "drugs": Labels("y.parquet", "drugs")}
    batch = everything(labelled(tasks=tasks).dataset("all"))
    found = {name: tensor[::8].int().tolist() for name, tensor in batch.task_tensors.items()}
    assert found == {
        "drugs": [[1, 1], [0, 0], [1, 0], [0, 0]],
        "drugs_mask": [1, 1, 1, 0],
        "t": [7, 2, 0, 0],
        "t_mask": [1, 1, 0, 0],
        "t_event": [1, 0, 0, 0],
    }
    with pytest.raises(DataError, match=r"no prediction_time.* time of each scan"):
        labelled(tasks={"t": Survival("participants.tsv", "age", "ill")}).setup()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subject_id,visit,y\n01,1,7\n01,2,8", "different labels for subject_id 01"),
        ("subject_id,y\nann,7", "No label .* matches a run"),
        ("subject_id,session,y\n01,pre,7", "No label .* matches a run"),
        ("subject_id,session,y\n01,,7", "no session"),
        ("subject_id,session,session_id,y\n01,1,2,7", "both stand for"),
        ("subject_id,y\n", "holds no value"),
        ("subject,y\n01,7", "no 'subject_id' column"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(text, message):
    with pytest.raises(DataError, match=message):
        with_table(text).setup()


def test_labels_without_a_run_and_classes_that_look_alike_are_warned_of():
    with pytest.warns(DataWarning) as caught:
        with_table("subject_id,y\n01,ill\n02,Ill\nann,ill\nbob,").setup()
    messages = " ".join(str(each.message) for each in caught)
    assert "match no run: 1 of 'y'" in messages
    assert "differ only by case" in messages
    assert "ann" not in messages


@pytest.mark.parametrize("name", ["tokens", "session", "label"])
def test_a_name_that_is_taken_is_refused(name):
    with pytest.raises(SettingError, match="another name"):
        labelled(name)


def test_held_out_labels_do_not_reach_training_and_an_edit_is_never_missed(tmp_path):
    data = labelled()
    before, state = list(data.train_dataloader()), data.train_dataloader().state_dict()
    (tmp_path / "participants.tsv").write_text(PARTICIPANTS.replace("sibling", "aunt"))
    data.setup()
    assert_same_batches(data.train_dataloader(), before)
    assert data.test_dataset.labels_df["group"][0] == "aunt"
    (tmp_path / "participants.tsv").write_text(PARTICIPANTS.replace("control", "well"))
    with pytest.raises(MismatchError, match="samples"):
        labelled().train_dataloader().load_state_dict(state)


def test_every_sample_once_in_workers_and_on_resume():
    batches = list(labelled(batch_size=3).train_dataloader())
    assert_every_sample_once(batches, 16)
    assert_same_batches(batches, labelled(batch_size=3, num_workers=1).train_dataloader())
    assert_resumes_exactly(lambda: labelled(batch_size=3).train_dataloader())


@pytest.mark.filterwarnings("ignore::meds_lightning.errors.LeakageWarning")
def test_a_checkpoint_keeps_its_classes():
    state, elsewhere = labelled().state_dict(), labelled(split=PatientSplit((0, 1)))
    assert elsewhere.classes is None
    elsewhere.load_state_dict(state)
    assert everything(elsewhere.test_dataset).label[::8].tolist() == [1, 0, -100, 1]
    with pytest.raises(MismatchError, match="categorical in the checkpoint"):
        labelled(tasks={"group": Labels("participants.tsv", "age")}).load_state_dict(state)


class Sized(LightningModule):
    def __init__(self, num_classes: int | None = 10, task_info: dict | None = None):
        super().__init__()
        self.sizes = num_classes, list(task_info or ())


@pytest.mark.parametrize("has_tasks", [False, True])
def test_yaml_sizes_a_model_from_the_tasks_if_there_are_any(tmp_path, has_tasks):
    task = {"class_path": "Labels", "init_args": {"path": "participants.tsv", "column": "group"}}
    settings = {"data_dir": ".", "pattern": BIDS, "window": 8, "stride": 4}
    settings["split"] = {"class_path": "PredefinedSplit", "init_args": {"path": "participants.tsv"}}
    settings |= {"tasks": {"group": task}} if has_tasks else {}
    config = {"data": {"class_path": "SignalDataModule", "init_args": settings}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    cli = MEDSCLI(args=["--config=run.yaml", "--model=tests.signals.test_tasks.Sized"], run=False)
    assert cli.model.sizes == ((2, ["group"]) if has_tasks else (10, []))
    expected = labelled("group" * has_tasks).test_dataloader()
    assert_same_batches(SignalDataModule.from_config("run.yaml").test_dataloader(), expected)
