import numpy as np
import pytest
from numpy import nan

from meds_lightning.errors import SettingError
from meds_lightning.trajectories import Age, Feature, Indicator
from tests.trajectories.stays import DAYS, episodes_of, hospital, record, stay


def test_each_kind_of_feature():
    """The states are at hours 0, 4, 8, 12 and 16, and the final one at 18."""
    expected = {
        "last": ("^HR", [nan, 70, 70, 100, 100, 110]),
        "mean": (Feature("^HR", "mean"), [nan, 80, 80, 100, 100, 110]),
        "min": (Feature("^HR", "min"), [nan, 70, 70, 100, 100, 110]),
        "max": (Feature("^HR", "max"), [nan, 90, 90, 100, 100, 110]),
        "sum": (Feature("^HR", "sum"), [0, 160, 0, 100, 0, 110]),
        "count": (Feature("^HR", "count"), [0, 2, 1, 1, 0, 1]),
        "fresh": (Feature("^HR", carry_forward=False), [nan, 70, nan, 100, nan, 110]),
        "limited": (Feature("^HR", carry_forward="4h"), [nan, 70, 70, 100, nan, 110]),
        "earlier": (Feature("^HR", lookback="2h"), [60, 70, 70, 100, 100, 110]),
        "height": ("^HEIGHT", [170] * 6),
        "female": (Indicator("^SEX//F"), [1] * 6),
        "septic": (Indicator("^SEPSIS"), [0, 0, 1, 1, 1, 1]),
        "age": (Age(), 40 + np.array([0, 4, 8, 12, 16, 18]) / 8766),
        "masked": (Feature("^HR", mask=True), [nan, 70, 70, 100, 100, 110]),
        "masked_observed": (None, [0, 1, 0, 1, 0, 1]),
    }
    rates = {-2: 60, 1: 90, 4: 70, 7: np.inf, 9: 100, 18: 110, 19: 120}
    [episode], _ = episodes_of(
        (None, "HEIGHT", 170),
        (None, "SEX//F"),
        (-40 * 365.25 * DAYS, "MEDS_BIRTH"),
        (8, "SEPSIS"),
        *stay(0, 18),
        *((time, "HR", value) for time, value in rates.items()),
        features={name: feature for name, (feature, _) in expected.items() if feature},
    )
    assert episode.metadata["feature_names"] == list(expected)
    columns = np.vstack([episode.states, episode.final_state]).T
    for (name, (_, values)), column in zip(expected.items(), columns, strict=True):
        np.testing.assert_allclose(column, values, rtol=1e-6, err_msg=name)


def test_imputation_and_scaling_come_from_training_states():
    data = hospital(
        record(1, *stay(0, 12), (4, "HR", 10_000), (8, "HR", 10_002), (12, "HR", 0), (0, "K", 4)),
        record(2, *stay(0, 8), (4, "HR", 10_006), (0, "RARE", 3), (0, "K", 6)),
        splits={1: "train", 2: "held_out"},
        features={"hr": Feature("^HR", mask=True), "constant": "^K", "rare": "^RARE"},
        normalize=True,
    )
    with pytest.warns(UserWarning, match=r"training never has them: \['rare'\]"):
        [trained], [held_out] = data.episodes("train"), data.episodes("held_out")
    assert trained.states.tolist() == [[0, 0, 0, 0], [-1, 1, 0, 0], [1, 1, 0, 0]]
    assert held_out.states.tolist() == [[0, 0, 2, 0], [5, 1, 2, 0]]
    assert held_out.metadata["raw_states"][1].tolist() == [10_006, 1, 6, 3]


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("^LAB//220046//", r"features\['x'\]: .* nearest codes are 'LAB//220045//bpm', 'LAB//5"),
        ("lactate", "nearest codes are 'LAB//50813//LACTATE'"),
        ("^SEX", "Use an Indicator"),
        (Age(), "MEDS_BIRTH.* matches no code"),
    ],
)
def test_a_feature_that_finds_nothing_is_an_error(feature, message):
    entries = (1, "LAB//220045//bpm", 80), (1, "LAB//50813//LACTATE", 2), (None, "SEX")
    with pytest.raises(SettingError, match=message):
        episodes_of(*stay(0, 8), *entries, features={"x": feature})
