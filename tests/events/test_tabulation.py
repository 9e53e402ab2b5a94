"""`tabulate`, against a table made one cell at a time."""

import statistics
from datetime import timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from meds_lightning import ClipOutliers, DropCodes, QuantileBins, TimeGapTokens, TimelineTokens
from meds_lightning.errors import SettingError
from meds_lightning.events import tabulation
from tests.cohorts import Cohort, labels, random_cohort, rows

HOW = {"last": lambda v: v[-1], "mean": statistics.fmean, "min": min, "max": max}
LOOKBACKS = {"1d": timedelta(1), "30d": timedelta(30), "all": None}


def slow_table(cohort, split, codes, max_history):
    table = []
    for subject, time, _ in cohort.labels.rows():
        if subject not in cohort.members(split):
            continue
        record, cells = cohort.rows.filter(subject_id=subject).rows(), {}
        for code in codes:
            for name, span in LOOKBACKS.items():
                start = time - min(span or max_history, max_history)
                seen = [
                    v
                    for _, t, c, v in record
                    if c == code and (start < t <= time if t else not span)
                ]
                values = [value for value in seen if value is not None]
                cells[f"{code}/{name}/count"] = len(seen)
                cells |= {
                    f"{code}/{name}/{how}": f(values) if values else None for how, f in HOW.items()
                }
        table.append(cells)
    return pl.DataFrame(table, infer_schema_length=None)


@pytest.mark.parametrize(
    ("days", "settings"),
    [
        (None, {"max_seq_len": 2, "seq_sampling_strategy": "shared"}),
        (
            20,
            {
                "batch_mode": "SEM",
                "normalization": "robust",
                "transforms": [TimeGapTokens(), TimelineTokens()],
            },
        ),
    ],
)
def test_the_table_equals_a_slow_one(cohort, monkeypatch, days, settings):
    monkeypatch.setattr(tabulation, "_CHUNK", 100)
    data = cohort.data(labelled=True, max_history=days and f"{days}d", **settings)
    trained = cohort.rows.filter(pl.col("subject_id").is_in(cohort.members("train")))
    ranked = (
        trained.group_by("code")
        .agg(-pl.n_unique("subject_id").cast(int))
        .sort("subject_id", "code")
    )
    codes, reach = sorted(ranked["code"].head(12)), timedelta(days or 10**5)
    kept = [column.name for column in slow_table(cohort, "train", codes, reach) if column.count()]
    assert "HEIGHT/all/last" in kept
    assert "HEIGHT/30d/last" not in kept
    for split in ("train", "held_out"):
        table, expected = (
            data.tabulate(split, max_codes=12),
            slow_table(cohort, split, codes, reach),
        )
        assert_frame_equal(table[:, :3], data.dataset(split).labels_df)
        assert table.columns[3] == "age_years"
        assert_frame_equal(table[:, 4:].cast(pl.Float64), expected[kept].cast(pl.Float64))


def test_values_come_back_as_they_were_written_and_a_lookback_is_open_at_its_start(tmp_path):
    values = [1234.5, 0.0, 37.1, 0.3]
    entries = [(1, time, "X", value) for time, value in enumerate(values)]
    cohort = Cohort(rows(*entries), labels=labels(*((1, time) for time in range(4)))).write(
        tmp_path
    )
    table = cohort.data(labelled=True).tabulate("train", ["1d"], ["max", "count"])
    assert table["X/1d/max"].to_list() == pl.Series(values, dtype=pl.Float32).to_list()
    assert table["X/1d/count"].to_list() == [1] * 4


def test_it_keeps_to_the_transforms_and_another_site_has_every_column(cohort, tmp_path):
    data = cohort.data(labelled=True, transforms=[DropCodes("^C2$"), ClipOutliers(0.2, 0.8)])
    table, unclipped = data.tabulate("train"), cohort.data(labelled=True).tabulate("train")
    assert not any(name.startswith("C2/") for name in table.columns)
    assert table["C1/all/max"].max() < unclipped["C1/all/max"].max()
    data.save_fit(tmp_path / "fit")
    site = (
        random_cohort(seed=5)
        .write(tmp_path / "site")
        .data(labelled=True, fitted_from=tmp_path / "fit")
    )
    assert set(table.columns) <= set(site.tabulate("all").columns)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"labelled": False}, {}, "needs task_labels_dir"),
        ({"transforms": [QuantileBins()]}, {}, "QuantileBins replaces every value"),
        ({}, {"lookbacks": "1d"}, "use a list"),
        ({}, {"lookbacks": ["1d", "1d"]}, "no repeat"),
        ({}, {"lookbacks": [30]}, "positive duration"),
        ({}, {"aggregates": ["median"]}, "use 'count', 'last'"),
        ({}, {}, "Lower max_codes"),
    ],
)
def test_refusals(cohort, monkeypatch, settings, arguments, message):
    monkeypatch.setattr(tabulation, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(SettingError, match=message):
        cohort.data(**{"labelled": True} | settings).tabulate("train", **arguments)


def test_labels_for_evaluation_alone_still_get_their_values(tmp_path):
    entries = rows((1, 0, "X", 1.0), (1, 1, "X", 3.0), (2, 0, "X", 5.0))
    cohort = Cohort(entries, {1: "train", 2: "held_out"}, labels((2, 1))).write(tmp_path)
    table = cohort.data(labelled=True).tabulate("held_out", [None], ["count", "last"])
    assert table[:, 3:].to_dicts() == [{"X/all/count": 1, "X/all/last": 5.0}]


@pytest.mark.parametrize("chunk", [1, 40, 10_000])
def test_the_whole_history_of_many_labels_in_any_order(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(tabulation, "_CHUNK", chunk)
    entries = [
        (s, t, "AB"[t % 5 == 4], (s + 7 * t) % 11 or None) for s in (1, 2) for t in range(30)
    ]
    marks = labels(*((1 + n % 2, (13 * n) % 35 - 2, True) for n in range(80)))
    data = Cohort(rows(*entries), labels=marks).write(tmp_path).data(labelled=True)
    table = data.tabulate("train", lookbacks=[None, "99d"])
    whole, window = (table.select(f"^.*/{name}/.*$") for name in ("all", "99d"))
    assert whole.shape == (80, 10)
    assert whole.rows() == window.rows()
