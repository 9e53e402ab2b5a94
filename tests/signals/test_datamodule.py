import io
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from meds_lightning import PatientSplit
from meds_lightning.errors import CacheError, DataError, MismatchError, SettingError
from meds_lightning.signals import SignalDataModule, SignalDataset, SignalEncoder
from tests.checks import (
    assert_every_sample_once,
    assert_resumes_exactly,
    assert_same_batch,
    assert_same_batches,
)
from tests.signals.studies import assert_serves, everything, module, recording, write_study

PATCHES = [0, 1, 1, 2, 0, 1]


@pytest.fixture
def study(tmp_path):
    return write_study(tmp_path)


@pytest.mark.parametrize(("window", "stride"), [(8, 4), (20, 1), (1, None), (5, 9)])
def test_every_window_of_every_run(tmp_path, study, window, stride):
    assert_serves(module(tmp_path, window=window, stride=stride), study)


def test_the_real_runs_equal_plain_numpy(real_data, tmp_path):
    study = {
        (path.name[7:10], path.parent.name[4:]): np.loadtxt(path).T
        for path in (real_data / "fmri").glob("ses-*/*.txt")
    }
    assert len(study) == 13
    for patches in (None, np.arange(332) % 40):
        settings = {"pattern": "ses-{run}/ts_sub-{subject}_ses-{run}.txt", "time_axis": 1}
        settings |= {"window": 64, "stride": 34, "patches": patches, "cache_dir": tmp_path}
        assert_serves(module(real_data / "fmri", **settings), study, patches)


@pytest.mark.parametrize(
    "content",
    [
        "0\n1\n1\n2\n0\n1\n",
        "0 1 1 2 0 1",
        "0.0,1.0,1.0,2.0,0.0,1.0",
        "patch\r\n0\r\n1\r\n1\r\n2\r\n0\r\n1\r\n",
        ",0\n0,0\n1,1\n2,1\n3,2\n4,0\n5,1\n",
    ],
)
def test_patches_from_a_text_file(tmp_path, study, content):
    (tmp_path / "patches.csv").write_text(content)
    assert_serves(module(tmp_path, patches="patches.csv"), study, PATCHES)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_patches_from_an_array_and_in_a_checkpoint(tmp_path, study, kind):
    data = module(tmp_path, patches=kind(PATCHES))
    torch.save([dict(data.hparams), data.state_dict()], saved := io.BytesIO())
    hparams, state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    again = SignalDataModule(**hparams)
    again.load_state_dict(state)
    assert_serves(again, study, PATCHES)


def test_no_subject_number_is_in_two_splits(tmp_path, study):
    data = module(tmp_path, split=PatientSplit((0.5, 0.25, 0.25)))
    numbers = [set(data.dataset(split).subject_index) for split in ("train", "tuning", "held_out")]
    assert numbers == [{0, 1}, {2}, {3}]


def test_held_out_runs_have_no_effect_on_training_batches(tmp_path, study):
    data = module(tmp_path, patches=PATCHES)
    before = list(data.train_dataloader())
    for n, subject in enumerate(data.subjects.filter(split="held_out")["subject_id"]):
        np.save(tmp_path / f"sub-{subject}/run-a.npy", recording(40, seed=99 + n))
    assert_same_batches(before, module(tmp_path, patches=PATCHES).train_dataloader())


def test_the_folders_split_file_is_the_default_and_else_a_random_split(tmp_path, study):
    with pytest.warns(UserWarning, match="no split file"):
        assert len(module(tmp_path, split=None).subjects.filter(split="train")) == 3
    (tmp_path / "subject_splits.csv").write_text("subject_id,split\n10,train\n1,test\n9,train\n")
    with pytest.warns(UserWarning, match=r"1 subject\(s\) in no split"):
        assert module(tmp_path, split=None).subjects["subject_id"][:3].to_list() == [
            "010",
            "9",
            "001",
        ]


def test_short_runs_are_counted_and_numbers_stay(tmp_path, study, capsys):
    data = module(tmp_path, window=23)
    with pytest.warns(UserWarning, match=r"3 run\(s\) shorter than the window of 23"):
        assert_serves(data, study)
    assert data.subjects.equals(module(tmp_path).subjects)
    assert "3 run(s) left out" in capsys.readouterr().err


def test_a_split_without_windows_has_an_empty_dataset_and_no_loader(tmp_path, study):
    data = module(tmp_path, window=99)
    with pytest.warns(UserWarning, match="shorter"):
        assert len(data.train_dataset) == 0
    with pytest.raises(SettingError, match="no samples"):
        data.train_dataloader()


@pytest.mark.parametrize(
    ("patches", "content"), [([0, -1, 1, 0, -1, 1], None), ("p.txt", "0\n-1\n1\n0\n-1\n1\n")]
)
def test_a_channel_of_patch_minus_one_is_left_out_whatever_it_holds(
    tmp_path, study, capsys, patches, content
):
    (tmp_path / "p.txt").write_text(content or "")
    spoiled = study["9", "a"] * [1, np.nan, 1, 1, 0, 1]
    np.save(tmp_path / "sub-9/run-a.npy", spoiled)
    data = module(tmp_path, patches=patches)
    assert_serves(data, {k: v[:, [0, 2, 3, 5]] for k, v in study.items()}, [0, 1, 0, 1])
    assert (data.n_patches, data.patches.tolist()) == (2, [0, -1, 1, 0, -1, 1])
    assert "2 channel(s) of each run left out" in (report := capsys.readouterr().err)
    assert "constant" not in report
    with pytest.raises(DataError, match="in channel 1 at time point 0"):
        module(tmp_path, patches=[-1, 0, 0, 0, 0, 0]).prepare_data()


def test_the_run_with_another_channel_count_is_named_even_if_it_is_first(tmp_path, study):
    np.save(tmp_path / "sub-001/run-a.npy", recording(n_channels=7))
    for patches in (None, PATCHES):
        with pytest.raises(DataError, match=r"^\S*sub-001/run-a\.npy has 7 channels"):
            module(tmp_path, patches=patches).prepare_data()


def test_runs_whose_channels_are_in_another_order_are_refused(tmp_path):
    for subject, names in {"a": "Cz,Oz", "b": "Oz,Cz", "c": "CZ, OZ"}.items():
        np.savetxt(f"{subject}.csv", recording(n_channels=2), "%f", ",", header=names, comments="")
    with pytest.raises(DataError, match=r"b\.csv and .*a\.csv differ"):
        module(tmp_path, pattern="{subject}.csv").prepare_data()
    (tmp_path / "b.csv").rename("b.txt")
    state = module(tmp_path, pattern="{subject}.csv").state_dict()
    with pytest.warns(UserWarning, match="another order"):
        module(tmp_path, pattern="{subject}.txt").load_state_dict(state)


def test_a_wrong_assignment_file_is_named(tmp_path, study):
    for patches, cause in ((PATCHES[1:], "gives a patch to 5"), ([1] * 6, "leaves patch 0 empty")):
        np.save(tmp_path / "atlas.npy", patches)
        with pytest.raises(DataError, match=rf"atlas\.npy {cause}"):
            module(tmp_path, patches=tmp_path / "atlas.npy").prepare_data()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("window", 0),
        ("stride", 1.5),
        ("time_axis", 2),
        ("header", "yes"),
        ("pattern", "{subject}.mat"),
        ("pattern", "{split}/{subject}.npy"),
        ("split", "train"),
        ("executor", 4),
        *[
            ("patches", v)
            for v in (3, [], [0, 2], [-2, 0], [-1], [0.5], [[0]], [np.nan], "atlas.mat")
        ],
    ],
)
def test_wrong_settings_are_refused_at_once(name, value):
    with pytest.raises(SettingError, match=name):
        module("nowhere", **{name: value})


def test_every_sample_once_with_or_without_workers(tmp_path, study):
    data = module(tmp_path, batch_size=3, test_split="all")
    batches = list(data.train_dataloader())
    assert_every_sample_once(batches, len(data.train_dataset))
    assert_every_sample_once(data.test_dataloader(), len(data.dataset("all")))
    assert_same_batches(batches, module(tmp_path, batch_size=3, num_workers=1).train_dataloader())


def test_resume_is_exact_or_refused(tmp_path, study):
    assert_resumes_exactly(lambda: module(tmp_path, batch_size=3).train_dataloader())
    data = module(tmp_path)
    state = data.train_dataloader().state_dict()
    with pytest.raises(MismatchError, match="stride"):
        module(tmp_path, stride=5).train_dataloader().load_state_dict(state)
    subject = data.subjects["subject_id"][0]
    np.save(tmp_path / f"sub-{subject}/run-a.npy", -study[subject, "a"])
    with pytest.raises(MismatchError, match="samples"):
        module(tmp_path).train_dataloader().load_state_dict(state)


def test_the_dataset_serves_alone_and_pickles_as_paths(tmp_path, study):
    served = module(tmp_path).train_dataset
    dataset = SignalDataset([str(file) for file in served.files], [0, 0, 1, 1], [0, 1, 0, 1], 8, 4)
    assert_same_batch(everything(dataset), everything(served))
    assert dataset[-1]["tokens"].shape == (8, 6)
    everything(dataset).tokens.zero_()
    assert everything(dataset).tokens.any()
    assert everything(served).tokens[0].numpy().tobytes() not in pickle.dumps(dataset)
    copy = pickle.loads(pickle.dumps(dataset))
    loader = DataLoader(copy, 3, sampler=DistributedSampler(copy, 1, 0), collate_fn=copy.collate)
    assert_every_sample_once(loader, len(dataset))


def test_the_dataset_refuses_files_that_do_not_belong(tmp_path, study):
    first, second = (module(tmp_path, patches=p).train_dataset.files[0] for p in (None, PATCHES))
    with pytest.raises(SettingError, match="different patches"):
        SignalDataset([first, second], [0, 1], [0, 0], 8)
    with pytest.raises(CacheError, match=r"run-a\.npy"):
        SignalDataset([tmp_path / "sub-9/run-a.npy"], [0], [0], 8)


def test_under_a_trainer(tmp_path, study):
    def fit(**arguments):
        torch.manual_seed(0)
        model = SignalEncoder(3, width=2, dropout=0)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet)
        data = module(tmp_path, patches=PATCHES, batch_size=3, split=split)
        trainer.fit(model, datamodule=data, **arguments)
        return trainer, model

    split, checkpoint = PatientSplit((0.5, 0.25, 0.25)), tmp_path / "step=2.ckpt"
    (trainer, model), (_, resumed) = fit(), fit(ckpt_path=checkpoint)
    torch.testing.assert_close(model.state_dict(), resumed.state_dict(), rtol=0, atol=0)

    data = module(tmp_path, patches=PATCHES, split=split, batch_size=4)
    [scores] = trainer.test(model, datamodule=data, verbose=False)
    tokens = everything(data.test_dataset).tokens
    error = (model.decode(model.encode(tokens)) - tokens).square().mean()
    assert scores["test/loss"] == pytest.approx(error.item())
    with pytest.raises(MismatchError, match="patches"):
        trainer.test(
            model, datamodule=module(tmp_path, patches=PATCHES[::-1]), ckpt_path=checkpoint
        )
    everyone = module(tmp_path, patches=PATCHES, split=PatientSplit((0, 1)))
    with pytest.raises(MismatchError, match=r"'held_out' has 2 subject\(s\) that trained"):
        trainer.test(model, datamodule=everyone, ckpt_path=checkpoint, verbose=False)
