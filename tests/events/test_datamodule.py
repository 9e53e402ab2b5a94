import subprocess
import sys

import numpy as np
import pytest
import torch

from meds_lightning import MEDSDataModule
from tests.checks import assert_every_sample_once, assert_same_batches
from tests.cohorts import Cohort, labels, rows, write

STEP = {"seq_sampling_strategy": "step_through"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_mode": "sm"}, "batch_mode='sm' is not valid: use 'SM', 'SEM', 'packed'"),
        ({"padding_side": "top"}, "padding_side='top'.*'right', 'left'"),
        ({"static_inclusion_mode": False}, "static_inclusion_mode=False.*'omit'"),
        ({"seq_sampling_strategy": "end"}, "seq_sampling_strategy='end'.*'to_end'"),
        ({"eval_seq_sampling_strategy": ""}, "eval_seq_sampling_strategy=''"),
        ({"normalization": "minmax"}, "normalization='minmax'.*'robust'"),
        ({"unknown_codes": "keep"}, "unknown_codes='keep'.*'drop'"),
        ({"max_seq_len": 0}, "max_seq_len=0"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"batch_size": True}, "batch_size=True"),
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of=0"),
        ({"num_workers": -1}, "num_workers=-1"),
        ({"persistent_workers": True}, "persistent_workers=True needs workers"),
        ({"train_fraction": 0}, "train_fraction=0"),
        ({"include_time": "no"}, "include_time='no'"),
        ({"seed": "1"}, "seed='1'"),
        ({"test_split": None}, "test_split=None"),
        ({"split": "random"}, "split='random'.*Split"),
        ({"transforms": ["bins"]}, "transforms='bins'.*Transform"),
        ({"executor": 4}, "executor=4"),
        ({"batch_transform": {"ids": "codes"}}, "batch_transform='codes'.*'code'"),
        ({"batch_transform": "code"}, "batch_transform='code'"),
        ({"max_history": "365d"}, "max_history='365d'.*task_labels_dir"),
        ({"max_history": 365, "task_labels_dir": "x"}, "max_history=365.*'365d'"),
        ({"seq_sampling_strategy": "random", "task_labels_dir": "x"}, "'random'.*'to_end'"),
        ({"group_by_length": True, "batch_mode": "packed"}, "group_by_length=True.*packed"),
        (STEP, "exactly one"),
        ({**STEP, "step_through_stride": 1, "step_through_overlap": 1}, "exactly one"),
        ({"step_through_stride": 4}, "step_through_stride=4"),
        ({**STEP, "step_through_stride": 513}, "step_through_stride=513.*512"),
        ({**STEP, "step_through_overlap": 512}, "step_through_overlap=512"),
    ],
)
def test_a_wrong_setting_is_refused_at_construction(settings, message):
    with pytest.raises(ValueError, match=message):
        MEDSDataModule("nowhere", **settings)


def test_a_stride_must_also_suit_the_room_that_statics_leave(cohort):
    data = cohort.data(
        max_seq_len=5, step_through_stride=5, static_inclusion_mode="prepend", **STEP
    )
    with pytest.raises(ValueError, match=r"step_through_stride=5.*window of 2"):
        data.setup()


def test_the_split_file_decides_who_trains(tmp_path):
    cohort = Cohort(
        rows((1, 0, "A", 1), (2, 0, "B", 5), (2, 1, "A", 9)), {1: "train", 2: "held_out"}
    )
    cohort.write(tmp_path, n_shards=0)
    write(cohort.rows[:1], tmp_path / "data" / "held_out" / "0.parquet")
    write(cohort.rows[1:], tmp_path / "data" / "train" / "0.parquet")
    data = MEDSDataModule(tmp_path)
    [batch] = data.test_dataloader()
    assert list(data.vocabulary) == ["A"]
    assert (batch.code.tolist(), batch.numeric_value.tolist()) == ([[2, 1]], [[0, 8]])


@pytest.mark.parametrize("split", ["train", "tuning", "held_out", "all"])
def test_any_split_can_be_tested_and_predicted(cohort, split):
    data = cohort.data(
        test_split=split, predict_split=split, max_seq_len=3, batch_size=4, accept=["leakage"]
    )
    subjects = torch.cat([batch.subject_id for batch in data.test_dataloader()])
    assert subjects.tolist() == cohort.members(split)
    assert data.dataset(split).schema_df["subject_id"].to_list() == cohort.members(split)
    assert_same_batches(data.test_dataloader(), data.predict_dataloader())


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_evaluating_on_train_takes_neither_its_subset_nor_its_windows(cohort, stage):
    training = {"train_fraction": 0.5, "min_seq_len": 3, "seq_sampling_strategy": "from_start"}
    settings = {f"{stage}_split": "train", "max_seq_len": 4, "eval_seq_sampling_strategy": "to_end"}
    dataset = getattr(cohort.data(**training, **settings), f"{stage}_dataset")
    assert dataset.schema_df["subject_id"].to_list() == cohort.members("train")
    expected = cohort.data(max_seq_len=4, seq_sampling_strategy="to_end").train_dataset
    assert_same_batches(*(each.get_dataloader(batch_size=8) for each in (dataset, expected)))


def test_evaluation_may_step_through_while_training_samples(cohort):
    data = cohort.data(
        eval_seq_sampling_strategy="step_through", step_through_overlap=0, max_seq_len=4
    )
    assert len(data.train_dataset) == len(cohort.members("train"))
    assert len(data.val_dataset) > len(cohort.members("tuning"))
    assert_every_sample_once(data.val_dataloader(), len(data.val_dataset))


def test_batch_transform_makes_a_dict_a_tuple_or_anything(cohort):
    def first(transform):
        return next(iter(cohort.data(labelled=True, batch_transform=transform).val_dataloader()))

    batch = first(None)
    as_dict = first({"input_ids": "code", "attention_mask": "mask"})
    torch.testing.assert_close(as_dict, {"input_ids": batch.code, "attention_mask": batch.mask})
    torch.testing.assert_close(first(["code", "label"]), (batch.code, batch.boolean_value))
    assert first(lambda batch: batch.batch_size) == batch.batch_size
    with pytest.raises(ValueError, match="'time', which these settings leave out"):
        first(["time"])


def test_assigning_to_an_option_works_or_warns(cohort):
    data = cohort.data()
    data.test_split, data.batch_size = "tuning", np.int64(7)
    [batch] = data.test_dataloader()
    assert batch.subject_id.tolist() == cohort.members("tuning")
    assert (data.hparams.test_split, type(data.hparams.batch_size)) == ("tuning", int)
    with pytest.raises(ValueError, match="batch_size=0"):
        data.batch_size = 0
    with pytest.warns(UserWarning, match="Assigning to max_seq_len changes nothing"):
        data.max_seq_len = 4


def test_a_checkpoints_classes_do_not_outlast_its_evaluation(tmp_path):
    marks = labels((1, 0, "a"), (2, 0, "b"), (3, 0, "c"), kind="categorical_value")
    entries = rows((1, 0, "A"), (2, 0, "A"), (3, 0, "A"))
    data = Cohort(entries, labels=marks).write(tmp_path).data(labelled=True)
    data.load_state_dict(data.state_dict() | {"classes": ["b", "c"]})
    assert data.classes == ["b", "c"]
    data.setup("fit")
    assert (data.classes, data.class_counts) == (["a", "b", "c"], [1, 1, 1])


def test_from_config_reads_the_yaml_of_fit(cohort, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"""
        seed_everything: 5
        model: MEDSClassifier
        trainer: {{max_epochs: 1}}
        data:
          class_path: MEDSDataModule
          init_args:
            data_dir: {cohort.root}
            max_seq_len: 4
            batch_transform: {{input_ids: code}}
        """
    )
    [batch] = MEDSDataModule.from_config(tmp_path / "run.yaml").train_dataloader()
    [expected] = cohort.data(max_seq_len=4, seed=5).train_dataloader()
    torch.testing.assert_close(batch, {"input_ids": expected.code})


def test_prepare_does_not_import_lightning(cohort):
    script = (
        "import sys; from meds_lightning.cli.main import main; main(); "
        "assert 'lightning' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "prepare", "--data.data_dir", cohort.root]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Samples: 7 held_out, 23 train, 7 tuning" in done.stdout
