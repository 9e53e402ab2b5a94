import pickle
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from lightning.pytorch import Trainer

from meds_lightning.errors import DataWarning, MismatchError, SettingError
from meds_lightning.loading.plan import Ranks
from meds_lightning.trajectories import (
    Action,
    BehaviorCloning,
    CompositeReward,
    Feature,
    Infusion,
    MortalityReward,
    ReadmissionReward,
    SofaReward,
    TrajectoryDataModule,
)
from tests.checks import (
    as_version_1,
    assert_every_sample_once,
    assert_resumes_exactly,
    assert_same_batches,
)
from tests.cohorts import Cohort
from tests.trajectories.stays import ADMIT, DIED, hospital, random_entries, record, stay

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    rng = np.random.default_rng(0)
    rows = pl.concat(record(subject, *random_entries(rng)) for subject in range(30))
    splits = {n: ["train", "train", "tuning", "train", "held_out"][n % 5] for n in range(30)}
    cohort = Cohort(rows, splits)
    return partial(
        TrajectoryDataModule,
        cohort.write(tmp_path_factory.mktemp("hospital")).root,
        features={"hr": Feature("^HR", mask=True), "height": "^HEIGHT"},
        actions={"fluid": Action("^FLUID", bins=3), "a": Infusion("//A$")},
        reward=CompositeReward([(MortalityReward(), 1), (SofaReward("hr"), 0.1)]),
        normalize=True,
        window=4,
        batch_size=6,
    )


def test_a_batch_worked_out_by_hand():
    data = hospital(
        record(7, *stay(0, 12, DIED), (4, "HR", 80), (8, "HR", 90), (12, "HR", 30), (9, "IV", 5)),
        record(8, (0, ADMIT), (0, "HR", 60), (3, "HR", 65), (2, "IV", 2)),
        features={"hr": "^HR"},
        actions={"iv": "^IV"},
        window=2,
        discount=0.5,
        test_split="train",
    )
    [batch] = data.test_dataloader()
    assert {name: value.squeeze(-1).tolist() for name, value in batch.items()} == {
        "states": [[0, 80], [90, 0], [60, 0]],
        "actions": [[0, 0], [5, 0], [2, 0]],
        "rewards": [[0, 0], [-1, 0], [0, 0]],
        "next_states": [[80, 90], [30, 0], [65, 0]],
        "terminals": [[0, 0], [1, 0], [0, 0]],
        "truncations": [[0, 0], [0, 0], [1, 0]],
        "returns_to_go": [[-0.25, -0.5], [-1, 0], [0, 0]],
        "mask": [[1, 1], [1, 0], [1, 0]],
        "state_known": [[0, 1], [1, 0], [1, 0]],
        "next_state_known": [[1, 1], [1, 0], [1, 0]],
        "timesteps": [[0, 1], [2, 0], [0, 0]],
        "subject_id": [7, 7, 8],
        "episode_index": [0, 0, 1],
        "window_start": [0, 2, 0],
        "sample_index": [0, 1, 2],
        "is_filler": [0, 0, 0],
    }
    assert {batch[name].dtype for name in ("states", "actions", "rewards")} == {torch.float32}


@pytest.mark.parametrize(("window", "stride"), [(1, None), (4, None), (5, 2), (64, None)])
def test_windows_hold_the_steps_of_the_episodes(make, window, stride):
    data = make(window=window, stride=stride)
    episodes, seen = data.episodes("train"), []
    for batch in data.train_dataloader():
        for row, at in batch.mask.nonzero().tolist():
            index, k = int(batch.episode_index[row]), int(batch.timesteps[row, at])
            t = episodes[index]
            following = t.states[k + 1] if k + 1 < len(t) else t.final_state
            expected = t.states[k], t.actions[k], following, t.rewards[k], t.rewards[k:].sum()
            names = "states", "actions", "next_states", "rewards", "returns_to_go"
            found = [batch[name][row, at].numpy() for name in names]
            assert np.allclose(np.hstack(found), np.hstack(expected), atol=1e-6)
            seen.append((index, k))
    steps = [(index, k) for index, t in enumerate(episodes) for k in range(len(t))]
    assert sorted(set(seen) if stride else seen) == steps


def test_ranks_share_each_global_batch(make, monkeypatch):
    def batches(rank, size):
        data = make(batch_size=6 // size)
        monkeypatch.setattr(data, "_ranks", lambda: partial(Ranks, rank, size))
        return list(data.train_dataloader())

    alone, shared = batches(0, 1), [batches(rank, 3) for rank in range(3)]
    assert_every_sample_once(alone, len(make().train_dataset))
    for whole, *parts in zip(alone, *shared, strict=True):
        assert sorted(torch.cat([p.sample_index for p in parts])) == sorted(whole.sample_index)


def test_resume_workers_and_pickles_give_the_same_batches(make):
    assert_resumes_exactly(lambda: make().train_dataloader())
    data = make()
    assert_same_batches(data.train_dataloader(), make(num_workers=1).train_dataloader())
    assert_same_batches(data.val_dataloader(), pickle.loads(pickle.dumps(data)).val_dataloader())
    copy = pickle.loads(pickle.dumps(data.val_dataset))
    assert_same_batches(*(d.get_dataloader(batch_size=5) for d in (data.val_dataset, copy)))


def test_only_what_shapes_the_episodes_rebuilds_the_cache(make):
    key = make().front_end.prepared.key
    assert (
        make(
            window=2, discount=0.9, reward=ReadmissionReward(), batch_size=1
        ).front_end.prepared.key
        == key
    )
    swapped = make(features=dict(reversed(make.keywords["features"].items())))
    np.testing.assert_array_equal(
        swapped.episodes("train")[0].states, make().episodes("train")[0].states[:, [2, 0, 1]]
    )


@pytest.mark.parametrize(("argument", "base"), [("features", Feature), ("actions", Action)])
def test_a_subclass_is_rebuilt_when_its_version_or_its_file_changes(make, tmp_path, argument, base):
    @dataclass(frozen=True)
    class Own(base):
        table: Path = tmp_path / "table.csv"

    def key():
        return make(**{argument: {"own": Own("HR")}}).front_end.prepared.key

    Own.table.write_text("a")
    keys = [key(), key()]
    Own.version = 2
    keys.append(key())
    Own.table.write_text("b")
    assert keys[0] == keys[1]
    assert len({*keys, key()}) == 3


def test_checkpoints(make, tmp_path):
    def fit(data, epochs, **kwargs):
        trainer = Trainer(max_epochs=epochs, enable_checkpointing=False, **QUIET)
        torch.manual_seed(0)
        trainer.fit(BehaviorCloning(data.state_dim, data.action_sizes), data, **kwargs)
        return trainer

    path = tmp_path / "first.ckpt"
    fit(make(), 1).save_checkpoint(path)
    torch.load(path, weights_only=True)
    revived = TrajectoryDataModule.load_from_checkpoint(path)
    resumed, unbroken = fit(revived, 2, ckpt_path=path), fit(make(), 2)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())
    with pytest.raises(MismatchError, match="another fit"):
        fit(make(max_steps=2), 2, ckpt_path=path)
    with pytest.raises(MismatchError, match="rewards"):
        fit(make(reward=MortalityReward()), 2, ckpt_path=path)


def test_rewards_and_returns_keep_their_precision_under_true_half_precision(make):
    class Keeping(BehaviorCloning):
        def on_train_batch_start(self, batch, batch_idx):
            self.batch = batch

    make = partial(make, reward=CompositeReward([(SofaReward("hr"), 0.123)]))
    data = make()
    model = Keeping(data.state_dim, data.action_sizes)
    Trainer(max_steps=1, precision="bf16-true", enable_checkpointing=False, **QUIET).fit(
        model, data
    )
    served = next(iter(make().train_dataloader()))
    assert model.batch.states.dtype == torch.bfloat16
    for name in ("rewards", "returns_to_go"):
        assert not torch.equal(served[name].bfloat16().float(), served[name])
        torch.testing.assert_close(model.batch[name], served[name], rtol=0, atol=0)


def test_a_released_checkpoint_with_the_same_fit_but_longer_episodes_is_doubted(make):
    data = make(normalize=False, actions={"fluid": "^FLUID"})
    state = as_version_1(data.state_dict())
    with pytest.warns(DataWarning, match="past a death or into the next stay"):
        data.load_state_dict(state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"features": {}}, "features={}"),
        (lambda: {"features": {"x": "("}}, r"features\['x'\]='\('"),
        (lambda: {"features": {"x": Action("A")}}, "Feature, Indicator, Age"),
        (lambda: {"features": {"x": Feature("A", mask=True), "x_observed": "B"}}, "of a mask"),
        (lambda: Feature("A", "median"), "aggregate='median'"),
        (lambda: Feature("A", carry_forward=4), "carry_forward=4"),
        (lambda: Feature("A", "sum", "8h"), "does not go with"),
        (lambda: Feature("A", valid=(5, 1)), "the lowest and the highest"),
        (lambda: Feature("A", valid=(0, float("nan"))), "the lowest and the highest"),
        (lambda: MortalityReward(90), "within=90"),
        (lambda: MortalityReward(assume_follow_up=True), "needs within"),
        (lambda: Action("A", bins=1), "bins=1"),
        (lambda: Action("A", bins=[5, 5]), "rising edges"),
        (lambda: Action({"A": "x"}), "a factor is a number"),
        (lambda: Infusion("A", measure="rate"), "measure='rate'"),
        (lambda: CompositeReward([MortalityReward()]), "pairs of a reward and its weight"),
        (lambda: SofaReward(clip=0), "clip=0"),
        (lambda: ReadmissionReward(30), "window=30"),
        (lambda: {"reward": MortalityReward}, "use a Reward object"),
        (lambda: {"step": 4}, "step=4"),
        (lambda: {"max_steps": 0}, "max_steps=0"),
        (lambda: {"stride": 5}, "steps would be skipped"),
        (lambda: {"discount": 2}, "discount=2"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(make, settings, message):
    with pytest.raises(SettingError, match=message):
        make(**settings())


@pytest.mark.slow
def test_importing_the_package_leaves_d3rlpy_alone():
    script = "import sys, meds_lightning.trajectories; sys.exit('d3rlpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
