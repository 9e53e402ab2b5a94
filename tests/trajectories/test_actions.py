import numpy as np
import pytest

from meds_lightning.errors import SettingError
from meds_lightning.trajectories import Action, Infusion
from tests.trajectories.stays import ADMIT, DIED, episodes_of, hospital, infusion, record, stay

AMOUNT, PEAK = Infusion("//A$"), Infusion("//A$", measure="peak_rate")
START, END = "INFUSION_START//A", "INFUSION_END//A"


def doses(action, *entries):
    """In a stay with the steps (0, 4], (4, 8] and (8, 10]."""
    [episode], warned = episodes_of(*stay(0, 10, DIED), *entries, actions={"x": action})
    return episode.actions[:, 0].tolist(), warned


def float32(*values):
    return np.array(values, np.float32).tolist()


def test_an_action_follows_its_state_and_stops_at_the_end():
    given = {0: 1, 1: 2, 4: 4, 4.001: 8, 10: 16, 10.001: 32}
    assert doses("^FLUID", *((t, "FLUID", n) for t, n in given.items())) == ([6, 8, 16], "")


def test_factors_counts_and_rows_with_no_value():
    entries = (1, "DRUG//A", 2), (2, "DRUG//B", 3), (5, "DRUG//B")
    found, warned = doses(Action({"//A": 10, "^DRUG": 1}), *entries)
    assert (found, "1 row(s) with no value" in warned) == ([23, 0, 0], True)
    assert doses(Action("^DRUG", aggregate="count"), *entries) == ([2, 1, 0], "")


@pytest.mark.parametrize(
    ("times", "rate", "expected"),
    [
        ((1, 3), 200, [400, 0, 0]),
        ((3, 7), 100, [100, 300, 0]),
        ((4, 8), 100, [0, 400, 0]),
        ((-4, 12), 25, [100, 100, 50]),
        ((3.5, 4.5), None, [400, 0, 0]),
        ((0, 0.02), None, [400, 0, 0]),
        ((5, 5), 100, [0, 400, 0]),
    ],
)
def test_400_ml_is_counted_once(times, rate, expected):
    assert doses(AMOUNT, *infusion("A", *times, rate, 400, 1)) == (expected, "")


def test_concurrent_drugs_add_up_before_the_peak():
    action = Infusion({"//NOREPI$": 1, "//EPI$": 1, "//PHENYL$": 0.1}, measure="peak_rate")
    found = doses(
        action,
        *infusion("NOREPI", 1, 4, 0.08, 1, 1),
        *infusion("EPI", 2, 3, 0.08, 1, 2),
        *infusion("NOREPI", 4, 6, 0.1, 1, 3),
        *infusion("PHENYL", 6, 8, 1.25, 1, 4),
    )
    assert found == (float32(0.16, 0.125, 0), "")


def test_drugs_that_share_an_order_pair_with_their_own_ends():
    entries = *infusion("A", 0, 6, 1, 60, 1), *infusion("B", 2, 10, 1, 800, 1)
    assert doses(Infusion("^INFUSION"), *entries) == ([240, 420, 200], "")


@pytest.mark.parametrize(
    ("entries", "amounts", "peaks", "warning"),
    [
        (infusion("A", 5, 7, 2, 40, 9), [0, 40, 0], [0, 2, 0], "2 row(s) that repeat another"),
        ([(5, START, 2, 9)], [0, 40, 0], [0, 2, 0], "1 row(s) that repeat another"),
        ([(1, START, 5, 1)], [0, 40, 0], [0, 2, 0], "1 start row(s) with no end"),
        ([(1, END, 99, 1)], [0, 40, 0], [0, 2, 0], "1 end row(s) with no start"),
        (infusion("A", 3, 1, 5, 99, 1), [0, 40, 0], [0, 2, 0], "1 end row(s) with no start"),
        (infusion("A", 1, 2, 5, None, 1), [0, 40, 0], [5, 2, 0], "1 infusion(s) with no amount"),
        (infusion("A", 1, 2, None, 7, 1), [7, 40, 0], [0, 2, 0], "1 bolus(es), left out"),
    ],
)
def test_faulty_infusions_are_counted(entries, amounts, peaks, warning):
    entries = *stay(0, 10), *infusion("A", 5, 7, 2, 40, 9), *entries
    [episode], warned = episodes_of(*entries, actions={"amount": AMOUNT, "peak": PEAK})
    assert episode.actions.T.tolist() == [amounts, peaks]
    assert warning in warned


def test_without_ids_a_missing_row_shifts_no_later_pair():
    spans = (2, 5, 1, 30), (5, 6, 3, 7), (9, 9, None, 100), (9, 9, None, 100)
    entries = [(1, START, 50), *(row for span in spans for row in infusion("A", *span, None))]
    found, warned = doses(Infusion("//A$", link=None), *entries)
    assert (found, "1 start row(s) with no end" in warned) == ([20, 17, 200], True)
    assert "by a guess" not in warned
    overlapping = *infusion("A", 1, 3, 1, 1, None), *infusion("A", 2, 5, 1, 1, None)
    assert "1 infusion(s) paired by a guess" in doses(PEAK, *overlapping)[1]


def test_an_infusion_runs_on_when_the_record_ends():
    entries = (
        *stay(-9, -8),
        *infusion("A", -9, -8, 1, 1, 1),
        (0, ADMIT),
        (5, START, 3, 2),
        (9, "HR"),
    )
    (_, episode), warned = episodes_of(*entries, actions={"x": PEAK})
    assert episode.actions[:, 0].tolist() == [0, 3, 3]
    assert "1 infusion(s) taken to be running" in warned


def test_bins_by_edges_and_by_training_quantiles():
    def doses_of(subject, *values):
        given = ((4 * k + 1, "DRUG", value) for k, value in enumerate(values))
        return record(subject, *stay(0, 4 * len(values)), *given)

    data = hospital(
        doses_of(1, 0, 0, 0, 10, 20, 30, 40, 50),
        doses_of(2, 0, 0.1, 20, 21, 40, 999, 999),
        splits={1: "train", 2: "held_out"},
        actions={"quantiles": Action("DRUG", bins=5), "edges": Action("DRUG", bins=[0, 0.1, 21])},
    )
    assert data.action_edges == {"quantiles": [0, 20, 30, 40], "edges": [0, 0.1, 21]}
    [episode] = data.episodes("held_out")
    assert episode.actions.T.tolist() == [[0, 1, 1, 2, 3, 4, 4], [0, 1, 2, 2, 3, 3, 3]]
    assert (episode.actions.dtype, episode.metadata["action_sizes"]) == (np.int64, [5, 4])


def test_repeated_doses_keep_the_number_of_bins():
    entries = *stay(0, 12), (1, "DRUG", 5), (5, "DRUG", 5)
    [episode], warned = episodes_of(*entries, actions={"x": Action("DRUG", bins=5)})
    assert (episode.actions[:, 0].tolist(), episode.metadata["action_sizes"]) == ([1, 1, 0], [5])
    assert "3 bin(s) that training never uses" in warned


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (Action({"^LATE": 1, "^LAET": 1}), "'\\^LAET' matches no code"),
        (Action("^LATE", bins=3), "never above zero"),
        (Action({"^INFUSION": 1e38}), "more than a 32-bit float"),
        (ADMIT, "aggregate='count'"),
        (Infusion(START), "must match an infusion's start row and its end row"),
        (Infusion("//A$", link="orderid"), "link='orderid', and no shard"),
    ],
)
def test_an_action_that_finds_nothing_is_an_error(action, message):
    with pytest.raises(SettingError, match=message):
        doses(action, (50, "LATE", 1), *infusion("A", 1, 2, 5, 5, 1))
