"""Episodes from a table, in place of a code."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from meds_lightning import TemporalSplit
from meds_lightning.errors import DataError, MissingPathError
from meds_lightning.trajectories import MortalityReward
from tests.checks import assert_every_sample_once, assert_resumes_exactly, assert_same_batches
from tests.trajectories.stays import ADMIT, DAYS, DIED, episodes_of, hospital, hour, record, stay
from tests.trajectories.test_episodes import outline
from tests.trajectories.test_properties import build, cohort, slow_action, slow_state


def table(*entries):
    """From (subject, start, end) in hours."""
    times = [(s, hour(start), end if end is None else hour(end)) for s, start, end in entries]
    schema = {"subject_id": pl.Int64, "start_time": pl.Datetime, "end_time": pl.Datetime}
    return pl.DataFrame(times, schema, orient="row")


def saved(frame, name="cohort.parquet"):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    frame.write_parquet(path)
    return path


def test_each_row_is_an_episode():
    listed = table((1, 100, None), (1, 2, 10), (1, 200, 272))
    entries = *stay(0, 30), *stay(99, 113), *stay(200, 205, DIED), (3, "HR", 70), (11, "HR", 90)
    episodes, warned = episodes_of(*entries, cohort=saved(listed), features={"hr": "HR"})
    assert outline(episodes) == [(2, False, False, 1), (4, False, False, 1), (2, False, True, -1)]
    assert (episodes[0].timestamps[0], episodes[0].final_state[0]) == (1_577_844_000, 70)
    assert (episodes[0].metadata["days_to_readmission"], warned) == (90 / 24, "")


def test_every_form_of_a_table_gives_the_same_batches():
    records = [
        record(s, *stay(0, 20), (1, "HR", s), (5, "MEDS_DEATH" * (s == 2) or "X"))
        for s in (1, 2, 3)
    ]
    listed = table((1, 0, 20), (2, 0, 20), (3, 0, 20)).with_columns(hadm_id=pl.Series([7, 8, 9]))
    labels = listed.select(
        "subject_id", "hadm_id", prediction_time="start_time", boolean_value=True
    )
    saved(labels[:1], "labels/train.parquet"), saved(labels[1:], "labels/held_out.parquet")
    text = listed.reverse().write_csv(line_terminator="\r\n").replace("subject_id", " Subject_ID")
    Path("cohort.csv").write_text(f"\ufeff{text}\r\n", "utf-8")
    listed.write_csv("cohort.tsv", separator="\t", datetime_format="%Y-%m-%d %H:%M")
    coded = hospital(*records, features={"hr": "HR"})
    for path in (saved(listed), "labels", "cohort.csv", "cohort.tsv"):
        data = hospital(*records, features={"hr": "HR"}, cohort=path, n_shards=2)
        assert_same_batches(data.train_dataloader(), coded.train_dataloader())
        assert [t.admission_id for t in data.episodes("all")] == [7, 8, 9]


def test_data_needs_no_start_or_end_codes_and_an_edit_is_noticed():
    settings = {"features": {"hr": "HR"}, "actions": {"hr": "HR"}, "n_shards": 2}
    path = saved(table((1, 0, 4)))
    data = hospital(record(1, (1, "HR", 60)), record(2, (1, "HR", 70)), cohort=path, **settings)
    before = data.front_end.prepared.source_digest
    assert outline(data.episodes("all")) == [(1, False, False, 1)]
    saved(table((1, 0, 8)))
    data.setup()
    assert outline(data.episodes("all")) == [(2, False, False, 1)]
    assert data.front_end.prepared.source_digest != before


@pytest.mark.parametrize(
    ("rows", "expected", "warning"),
    [
        ([(1, 0, 4), (1, 0, 4)], [1], "cohort: 1 row(s) that repeat another"),
        ([(1, 0, 4), (5, 0, 4)], [1], "cohort: 1 row(s) for subjects without data"),
        ([(1, 0, 4), (1, 9, 9)], [1], "1 start(s) left out"),
        ([(1, 0, 12), (1, 4, 8)], [3, 1], "1 episode(s) that overlap the next"),
        ([(1, 900, 904)], [1], "1 episode(s) with no row at all"),
        ([(1, 100, 132)], [8], "1 episode(s) whose end_time is over a day after the last row"),
        ([(1, 0, None), (1, 100, None)], [2, 1], "truncated before the next start"),
        ([(1, 0, None)], [26], "1 episode(s) with no end_time that run into a later stay"),
    ],
)
def test_irregular_rows_are_counted(rows, expected, warning):
    episodes, warned = episodes_of(
        (0, ADMIT), (5, "HR"), *stay(100, 104), cohort=saved(table(*rows))
    )
    assert list(map(len, episodes)) == expected
    assert warning in warned


@pytest.mark.parametrize("end", [10, 50])
def test_an_episode_that_reaches_its_splits_cut_is_truncated_there(end):
    def served(*later):
        episodes, warned = episodes_of(
            *((0, ADMIT), (1, "HR", 80), *later),
            cohort=saved(table((1, -8, -4), (1, 0, end), (1, 10, 14))),
            split=TemporalSplit(hour(10), hour(10)),
            features={"hr": "HR"},
            reward=MortalityReward("90d", assume_follow_up=True),
        )
        assert "1 row(s) past their split's period" in warned
        return outline(episodes), episodes[1].final_state.tolist()

    expected = [(1, False, False, 0), (3, True, None, 0)], [80]
    assert served() == served((10, "HR", 200), (10, DIED), (200 * DAYS, "HR", 1)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop("start_time"), "no 'start_time' column"),
        (lambda t: t.rename({"end_time": "end_tme"}), "'end_tme', which would be ignored"),
        (lambda t: t.with_columns(start_time=None), "rows with no start_time"),
        (lambda t: t.with_columns(start_time=pl.lit("2020")), "holds text"),
        (lambda t: t.with_columns(end_time=hour(-1)), "subject 1 has an end_time before"),
        (lambda t: pl.concat([t, table((1, 0, 5))]), "one start and different ends"),
        (lambda t: t.with_columns(pl.col("end_time").dt.replace_time_zone("UTC")), "have a zone"),
        (lambda t: t.with_columns(subject_id=2), "matches any subject"),
        (lambda t: t.clear(), "no rows"),
        (lambda t: table((1, 50, None)), "has no episodes: every row of the cohort"),
    ],
)
def test_a_faulty_table_is_refused(change, message, tmp_path):
    with pytest.raises(DataError, match=message):
        episodes_of(*stay(0, 8), cohort=saved(change(table((1, 0, 4)))))
    assert not list(tmp_path.rglob("manifest.json"))


def test_an_end_time_proves_no_follow_up():
    settings = {"cohort": saved(table((1, 0, 48))), "reward": MortalityReward("2d")}
    rewards = [episodes_of(*stay(0, last), **settings)[0][0].rewards[-1] for last in (47, 48)]
    assert rewards == [0, 1]


def test_a_folder_of_two_cohorts_is_refused():
    Path("both").mkdir()
    (
        saved(table((1, 0, 4)), "both/sepsis/0.parquet"),
        saved(table((1, 4, 8)), "both/shock/0.parquet"),
    )
    with pytest.raises(DataError, match="Point cohort at one"):
        episodes_of(*stay(0, 8), cohort="both")


def test_a_missing_table_is_named():
    with pytest.raises(MissingPathError, match=r"cohort is .*absent\.csv"):
        episodes_of(*stay(0, 8), cohort="absent.csv")


def test_episodes_within_each_other_against_the_slow_reference():
    rng = np.random.default_rng(0)
    records = {s: [e for e in rows if e[1] != "MEDS_DEATH"] for s, rows in cohort(3, 25).items()}
    starts = ((s, int(t)) for s in records for t in sorted(rng.choice(60, 4, replace=False)))
    listed = [(subject, start, start + int(rng.integers(1, 40))) for subject, start in starts]
    data = build(records, cohort=saved(table(*listed)), n_shards=3, window=4)
    for episode, (subject, start, end) in zip(data.episodes("all"), listed, strict=True):
        timed = ((*e, None, None)[:4] for e in records[subject] if e[0] is not None)
        rows, times = sorted(timed, key=lambda row: row[0]), [*range(start, end, 4), end]
        states = [slow_state(rows, start, times[: k + 1]) for k in range(len(times))]
        actions = [slow_action(rows, *times[k : k + 2]) for k in range(len(times) - 1)]
        np.testing.assert_allclose(episode.metadata["raw_states"][:, :-2], states, rtol=1e-6)
        np.testing.assert_allclose(episode.actions, actions, rtol=1e-6)
    assert_every_sample_once(list(data.train_dataloader()), len(data.train_dataset))
    assert_resumes_exactly(data.train_dataloader)
