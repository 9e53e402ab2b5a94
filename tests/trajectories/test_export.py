import json

import numpy as np
import pytest

from meds_lightning.errors import SettingError
from meds_lightning.trajectories import Action, EHRDataset, SofaReward, to_d3rlpy
from tests.trajectories.stays import DIED, hospital, own, record, stay


@pytest.fixture
def d3rlpy():
    return pytest.importorskip("d3rlpy")


def transitions(exported):
    pick = exported.transition_picker
    found = (pick(e, k) for e in exported.episodes for k in range(e.transition_count))
    return [
        (t.observation[0], t.action[0], t.reward[0], t.next_observation[0], t.terminal)
        for t in found
    ]


def test_every_step_is_a_transition_and_the_sidecar_says_from_where(d3rlpy, tmp_path):
    data = hospital(
        record(1, *stay(0, 4, DIED), (0, "SOFA", 1), (1, "A", 0), (1, "B", 0)),
        record(2, *stay(0, 20), (0, "SOFA", 2), (4, "SOFA", 3), (8, "SOFA", 4), (5, "A", 9)),
        features={"sofa": "SOFA"},
        actions={"a": Action("^A", bins=[0, 5]), "b": Action("^B", bins=[-1, 1, 2, 3])},
        max_steps=2,
    )
    episodes, path = data.episodes("train"), tmp_path / "new" / "provenance.json"
    exported = episodes.to_d3rlpy(path)
    assert transitions(exported) == [(1, 1, -1, 0, 1), (2, 1, 0, 3, 0), (3, 11, 0, 4, 0)]
    info = exported.dataset_info
    assert (info.action_space, info.action_size) == (d3rlpy.ActionSpace.DISCRETE, 15)
    sidecar = json.loads(path.read_text())
    assert sidecar["bins"] == {"a": [0, 5], "b": [-1, 1, 2, 3]}
    assert (sidecar["split"], sidecar["settings"]["max_steps"]) == ("train", 2)
    assert sidecar["source_fingerprint"].startswith("sha256:")
    assert sidecar["versions"]["d3rlpy"] == d3rlpy.__version__
    assert sidecar["reward"]["class_path"] == "meds_lightning.trajectories.MortalityReward"

    to_d3rlpy([*SofaReward().shape(episodes), *data.episodes("all")[:1]], path)
    sidecar = json.loads(path.read_text())
    assert sidecar["split"] == {"mixed": ["train", "all"]}
    assert sidecar["reward"]["mixed"][0]["init_args"] == {"feature": None, "clip": 5}


def test_doses_stay_continuous_when_the_first_episode_has_none(d3rlpy):
    info = to_d3rlpy([own(), own(actions=[0.5, 1, 2])]).dataset_info
    assert (info.action_space, info.action_size) == (d3rlpy.ActionSpace.CONTINUOUS, 1)


def test_what_a_users_own_arrays_leave_open_is_said(d3rlpy):
    with pytest.warns(UserWarning, match=r"with \[4\] choices"):
        assert (
            to_d3rlpy([own(actions=[0, 0, 0]), own(actions=[0, 3, 1])]).dataset_info.action_size
            == 4
        )
    with pytest.warns(UserWarning, match="no final_state"):
        assert to_d3rlpy([own(finished=False)]).transition_count == 2


@pytest.mark.parametrize(
    ("trajectories", "message"),
    [
        ([], "no trajectories"),
        ([own(states=np.full((3, 2), np.nan))], "Pass normalize=True"),
        ([own(finished=False, final_state=[np.nan, 0])], "Pass normalize=True"),
        ([own(rewards=[0, 0, np.nan])], "The rewards of"),
        ([own(), own(states=np.zeros((3, 1)))], "D is 2 in"),
        ([own(actions=np.zeros((3, 2)), metadata={"action_sizes": [2, None]})], "cannot mix"),
        ([own(actions=[0, 2, 1], metadata={"action_sizes": [2]})], r"\[2\] does not fit"),
        ([own(metadata={"action_sizes": 5})], "action_sizes=5"),
    ],
)
def test_what_would_mislead_a_learner_is_refused(trajectories, message):
    with pytest.raises(SettingError, match=message):
        EHRDataset(trajectories).to_d3rlpy()
