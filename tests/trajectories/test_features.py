import re

import numpy as np
import pytest
from numpy import nan

from meds_lightning.errors import SettingError
from meds_lightning.trajectories import Age, Feature, Indicator, InfusionRate, Total
from tests.trajectories.stays import DAYS, DIED, episodes_of, hospital, infusion, record, stay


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


def column(episode, number=0):
    return episode.metadata["raw_states"][:, number]


def test_values_outside_valid_are_left_out_and_counted():
    values = {0: 37.1, 3: 36, 4: 370, 7: 0, 12: 36.1, 13: 36.5}
    features = {
        "both": Feature("^T", "max", False, valid=[36.1, 37.1]),
        "high": Feature("^T", "count", valid=(None, 45)),
    }
    data = hospital(
        record(1, *stay(0, 12), *((t, "T", v) for t, v in values.items())), features=features
    )
    [episode] = data.episodes("all")
    np.testing.assert_array_equal(column(episode), np.float32([37.1, nan, nan, 36.1]))
    assert column(episode, 1).tolist() == [1, 1, 1, 1]
    report = data.front_end.prepared.report()
    assert "features['both']: 3 value(s) outside valid=[36.1, 37.1], left out" in report
    assert "imputed:\n  both: 67%\n  high: 0%" in report
    assert "most of them" not in report


def test_a_range_that_leaves_out_most_values_is_doubted():
    _, warned = episodes_of(
        *stay(0, 4), (1, "T", 98.6), features={"t": Feature("^T", valid=(30, 45))}
    )
    assert "features['t']: 1 value(s) outside valid, which is most of them" in warned


@pytest.mark.parametrize(
    ("first", "second", "aggregate", "is_doubted"),
    [
        ([37], [98.6], "last", True),
        ([*[37] * 20, 99], [98.6] * 9, "max", True),
        (range(55, 110, 5), range(121, 242, 11), "mean", True),  # Kilograms and pounds.
        ([75, 100], [0.4], "sum", True),
        ([37], [38.9], "last", False),
        ([37, 37, 37, 9999], [36.5], "last", False),
        ([0.5, 1, 1, 2, 9], [4], "last", False),
        ([75, 100], [600], "sum", False),
        ([37], [98.6], "count", False),
    ],
)
def test_codes_in_two_units_are_doubted(first, second, aggregate, is_doubted):
    records = [
        record(subject, *stay(0, 4, DIED), *((1, code, value) for value in values))
        for subject, code, values in [(1, "TEMP//C", first), (2, "TEMP//F", second)]
    ]
    data = hospital(*records, n_shards=2, features={"temperature": Feature("^TEMP", aggregate)})
    warned = "".join(each.show() for each in data.front_end.findings() if each.category)
    expected = r"(?s).*features\['temperature'\].*TEMP//F.*code_map.*" if is_doubted else ""
    assert re.fullmatch(expected, warned)


def test_a_code_map_brings_two_units_together(tmp_path):
    (path := tmp_path / "map.csv").write_text("code,to,factor\nW//g,W//kg,0.001\n")
    entries = *stay(0, 4, DIED), (0, "W//kg", 70), (4, "W//g", 71_000)
    [episode], warned = episodes_of(*entries, features={"weight": "^W"}, code_map=path)
    assert (column(episode).tolist(), warned) == ([70, 71], "")


def test_the_current_rate_stops_with_its_infusion():
    [episode], warned = episodes_of(
        *stay(0, 24),
        *infusion("A", -3, 4, 1, 9, 1),
        *infusion("A", 4, 9, 2, 9, 2),
        *infusion("B", 7, 8.5, 8, 9, 3),
        *infusion("A", 11, 13, None, 9, 4),
        (15, "INFUSION_START//A", 5, 5),
        features={
            "rate": InfusionRate({"//A$": 1, "//B$": 0.5}, longest="8h"),
            "carried": "^INFUSION_START//A",
        },
    )
    assert column(episode).tolist() == [1, 2, 6, 0, 5, 5, 0]
    assert "features['rate']: 1 start row(s) with no end, taken to run for 8h" in warned
    assert re.search(r"features\['carried'\]: 3 rate.*use InfusionRate", warned)


def test_a_later_end_row_does_not_reveal_that_an_infusion_is_running():
    entries = *stay(0, 24), *infusion("A", -5, -4, 1, 9, 1), *infusion("A", 2, 2, 3, 9, 2)
    features = {"rate": InfusionRate("//A$")}
    [episode], warned = episodes_of(*entries, features=features)
    assert (column(episode).tolist(), "infusion" in warned) == ([0] * 7, False)
    [episode], warned = episodes_of(*entries, (14, "INFUSION_END//A", 7, 2), features=features)
    assert column(episode).tolist() == [0] * 7
    assert "1 infusion(s) taken to last no time" in warned


@pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")
@pytest.mark.parametrize("link", ["order_id", None])
def test_no_later_row_changes_a_rate_however_the_rows_pair(link):
    def entry():
        code = str(rng.choice(["INFUSION_START//A", "INFUSION_END//A"]))
        return 2 * int(rng.integers(8)), code, int(rng.integers(6)) or None, int(rng.integers(2))

    def rates(until):
        records = (
            record(subject, *stay(0, 16), *(each for each in entries if each[0] <= until))
            for subject, entries in enumerate(subjects)
        )
        data = hospital(*records, features={"rate": InfusionRate("//A$", link=link)})
        return [column(episode)[:3].tolist() for episode in data.episodes("all")]

    rng = np.random.default_rng(0)
    subjects = [[entry() for _ in range(12)] for _ in range(200)]
    assert rates(until=8) == rates(until=16)


def test_a_total_is_unknown_until_its_window_is_full_and_when_that_is_empty():
    urine = {-1: 500, 0: 1, 2: 10, 8: 20, 21: 40, 22: 80, 23: 9_999}
    [episode], _ = episodes_of(
        *stay(0, 26),
        *((time, "URINE", value) for time, value in urine.items()),
        features={"urine": Total("URINE", "8h", valid=(0, 2_000))},
    )
    np.testing.assert_array_equal(column(episode), [nan, nan, 30, 20, nan, nan, 120, 120])
