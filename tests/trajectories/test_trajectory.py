import numpy as np
import pytest

from meds_lightning.trajectories import EHRDataset, MortalityReward
from tests.trajectories.stays import own


def test_lists_become_arrays_and_one_action_a_column():
    times = np.array(["1970-01-02", "1970-01-03"], "datetime64[ns]")
    trajectory = own(2, timestamps=times, states=[[1], [2]], actions=[3, 4], rewards=[0, 1])
    assert trajectory.timestamps.tolist() == [86_400, 172_800]
    assert trajectory.actions.tolist() == [[3], [4]]
    assert trajectory.states.dtype == trajectory.rewards.dtype == np.float64
    assert not trajectory.truncated
    assert own(finished=False).truncated


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timestamps": []}, "at least one step"),
        ({"timestamps": 3}, r"timestamps has the shape \(\)"),
        ({"states": [1, 2, 3]}, r"states has the shape \(3,\), and must have \(3, D\)"),
        ({"states": [["a"]] * 3}, "use numbers"),
        ({"actions": [1, 2]}, "actions has the shape"),
        ({"rewards": np.zeros((3, 1))}, "rewards has the shape"),
        ({"terminals": [True]}, "terminals has the shape"),
        ({"terminals": [0, 1, 1]}, "True at step 1 of 3"),
        ({"final_state": [1]}, "final_state has the shape"),
    ],
)
def test_a_wrong_shape_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        own(**changes)


def test_a_dataset_is_a_sequence():
    first, second = own(1), own(2)
    dataset = EHRDataset(iter([first, second]))
    assert (len(dataset), list(dataset), dataset[np.int64(-1)]) == (2, [first, second], second)
    assert list(dataset[1:]) == list(dataset.copy_with([second])) == [second]
    with pytest.raises(ValueError, match="holds a dict"):
        EHRDataset([{}])
    with pytest.raises(ValueError, match="each of the 2"):
        dataset.with_rewards([[1]])


@pytest.mark.parametrize(
    ("make", "rewards"),
    [
        (MortalityReward().shape, [0, 0, -1]),
        (lambda dataset: dataset.with_rewards([[1, 2, 3]]), [1, 2, 3]),
        (lambda dataset: [dataset[0].with_rewards([4, 5, 6])], [4, 5, 6]),
        (EHRDataset.copy_with, [0, 0, 0]),
    ],
)
def test_copies_leave_their_input_alone(make, rewards):
    original = own(metadata={"died": True})
    [copy] = make(EHRDataset([original]))
    assert copy.rewards.tolist() == rewards
    copy.states[:], copy.metadata["died"] = 9, False
    assert (original.rewards.tolist(), original.states[0, 0]) == ([0, 0, 0], 0)
    assert original.metadata == {"died": True}
