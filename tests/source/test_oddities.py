"""Sources that are probably wrong, each beside a clean twin, and limits."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from meds_lightning import Labels, MEDSDataModule, QuantileBins
from meds_lightning.cache import ArrayFile, map_frame
from meds_lightning.cohort import oddities
from meds_lightning.errors import CacheError, DataError, DataWarning, SettingError
from meds_lightning.generation.parts import Part, Parts
from meds_lightning.trajectories import Feature, Infusion, TrajectoryDataModule
from tests.cohorts import Cohort, day, labels, rows, write

RNG = np.random.default_rng(0)
CLEAN = [(s, -9_000, "MEDS_BIRTH") for s in range(20)]
CLEAN += [(s, t + 0.3, "CA", RNG.normal(9, 0.8)) for s in range(20) for t in range(20)]


def doubts(root, more=(), **settings):
    data = Cohort(rows(*CLEAN, *more)).write(root).data(**settings)
    return [str(found) for found in data.front_end.findings() if found.category]


def test_the_clean_source_is_quiet(tmp_path):
    skewed = [(n % 20, 0.5, "ALT", RNG.lognormal(3, 1.3)) for n in range(500)]
    settings = [(n % 20, 0.5, "MODE", (10, 11, 40, 49)[n % 4]) for n in range(400)]
    assert doubts(tmp_path, [*skewed, *settings, (1, None, "SEX")]) == []


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([(1, None, "CA", 9)], r"^1 row\(s\) have no time.* as in 'CA'"),
        ([(1, 100_000, "LATE")], r"^1 subject\(s\) have an event at an age over 130"),
        ([(1, -10_000, "EARLY")], r"^1 subject\(s\) have an event over a year before their birth"),
        ([(1, -8_000, "MEDS_BIRTH")], r"^1 subject\(s\) have births at two times"),
        ([(1, 0.5, "CA", 4_000), (2, 0.5, "CA", -9_999)], r"^2 far outlier.* as in 'CA'"),
        ([(n % 20, 0.5, "CA", RNG.normal(1.2, 0.1)) for n in range(99)], r"^99 .* another scale"),
    ],
)
def test_an_oddity_is_counted(tmp_path, more, expected):
    [found] = doubts(tmp_path, more)
    assert re.search(expected, found)


def test_an_outlier_outside_the_sample_is_found(tmp_path, monkeypatch):
    samples, suspects = [], oddities._suspects

    def watched(sample, fitted):
        samples.append(sample["value"])
        return suspects(sample, fitted)

    monkeypatch.setattr(oddities, "_SAMPLED_ROWS", 40)
    monkeypatch.setattr(oddities, "_suspects", watched)
    [found] = doubts(tmp_path, [(1, 0.5, "CA", 4_000)])
    assert re.search(r"^1 far outlier.* as in 'CA'", found)
    [sample] = samples
    assert sample.max() < 20


@pytest.mark.parametrize(
    ("hospital", "expected"), [("hospital_a", []), ("hospital_b", ["'FiO2'", "'Calcium'"])]
)
def test_the_oddities_of_two_hospitals(real_data, tmp_path, hospital, expected):
    data = MEDSDataModule(real_data / "physionet2019" / hospital, cache_dir=tmp_path)
    found = [str(each) for each in data.front_end.findings() if each.category]
    assert [re.search(r"as in (.*?)\. ", text)[1] for text in found] == expected


def test_an_outlier_that_a_transform_handles_is_quiet(tmp_path):
    assert doubts(tmp_path, [(1, 0.5, "CA", 4_000)], transforms=[QuantileBins()]) == []


def test_a_code_of_few_subjects_is_not_named(tmp_path):
    [found] = doubts(tmp_path, [(1, None, "RARE"), *((1, t, "RARE") for t in range(30))])
    assert "RARE" not in found


def test_dates_among_times_are_found_and_the_manuals_transform_moves_them(tmp_path):
    dated = [(s, t, f"PROCEDURE//ICD//{s}") for s in range(20) for t in (2, 3)]
    marks = labels(*((s, 3.5 + (s >= 12), s % 2 == 0) for s in range(20)))
    cohort = Cohort(rows(*CLEAN, *dated), labels=marks).write(tmp_path)

    def found(**settings):
        summary = cohort.data(labelled=True, **settings).summary()
        return summary["warnings"].filter(kind="midnight")["message"].to_list()

    [message] = found()
    assert re.search("^12 labels see .* such as PROCEDURE\\.", message)
    manual = (Path(__file__).parents[2] / "docs" / "inputs.md").read_text(encoding="utf-8")
    [block] = [text for text in manual.split("```") if "class ToEndOfDay" in text]
    exec(block.removeprefix("python"), names := {"__name__": __name__})
    assert found(transforms=[names["ToEndOfDay"]("^PROCEDURE//ICD")]) == []


def test_a_dated_code_that_training_lacks_counts_too(tmp_path):
    dated = [(s, t, f"PROCEDURE//ICD//{s}") for s in range(20) for t in (2, 3)]
    marks = labels(*((s, 3.5, s % 2 == 0) for s in range(20)))
    splits = {s: "train" if s < 15 else "tuning" for s in range(20)}
    cohort = Cohort(rows(*CLEAN, *dated), splits, labels=marks).write(tmp_path)
    found = cohort.data(labelled=True).summary()["warnings"].filter(kind="midnight")
    assert re.search("^20 labels see .* such as PROCEDURE\\.", found["message"].item())


def test_the_demos_procedures_are_dates(real_data, tmp_path):
    root = real_data / "mimic_iv_demo"
    data = MEDSDataModule(root, cache_dir=tmp_path, task_labels_dir=root / "labels/icu_mortality")
    found = data.summary()["warnings"].filter(kind="midnight")
    assert re.search("^29 labels see .* such as PROCEDURE//ICD\\.", found["message"].item())


def test_a_wide_table_is_told_to_unpivot(tmp_path):
    write(pl.DataFrame({"subject_id": 1, "time": day(0), "hr": 80}), tmp_path / "0.parquet")
    with pytest.raises(DataError, match="unpivot"):
        Cohort(None, root=tmp_path).data().setup()


def infused(root, **settings):
    doses = [(1, 0.1, "INFUSION_START//X", None), (1, 0.2, "INFUSION_END//X", 5)]
    doses += [(1, 0.3, "INFUSION_START//X", None), (1, 0.4, "INFUSION_END//X", -5)]
    Cohort(rows((1, 0, "IN"), (1, 0, "HR", 70), *doses, (1, 1, "OUT"))).write(root)
    columns = {"features": {"hr": Feature("HR")}, "actions": {"x": Infusion("//X", link=None)}}
    return TrajectoryDataModule(
        root, episode_start="^IN$", episode_end="^OUT", step="1d", **columns, **settings
    )


def test_a_negative_amount_cancels_no_dose(tmp_path):
    data = infused(tmp_path, normalize=False)
    with pytest.warns(DataWarning, match=r"1 negative amount\(s\), left out"):
        data.setup()
    [batch] = data.dataset("train").get_dataloader()
    assert batch.actions.sum() == 5


def test_an_episode_without_end_is_refused(tmp_path):
    (path := tmp_path / "cohort.csv").write_text(
        "subject_id,start_time,end_time\n1,2020-01-01,9999-12-31"
    )
    with pytest.raises(SettingError, match=r"ends on 9999-12-31.* the limit is 100,000"):
        infused(tmp_path / "meds", cohort=path).setup()


def test_mapped_labels_may_all_be_empty_lists(tmp_path, monkeypatch):
    monkeypatch.setattr("meds_lightning.events.tables.MAPPED_FROM", 0)
    cohort = Cohort(rows((1, 0, "A"), (2, 0, "A")), {1: "train", 2: "tuning"}).write(tmp_path)
    table = labels((1, 1), (2, 1)).with_columns(y=pl.Series([["a"], []]))
    data = cohort.data(tasks={"y": Labels(write(table, tmp_path / "y.parquet"), "y")})
    [batch] = data.dataset("tuning").get_dataloader()
    assert batch["y"].tolist() == [[False]]


def test_a_part_of_futures_with_a_flipped_bit_is_drawn_again(tmp_path):
    parts, part = Parts(tmp_path, 2), Part(*(np.arange(2) + n for n in range(7)))
    parts.write(range(2), part)
    [path] = tmp_path.iterdir()
    content = path.read_bytes()
    for at in range(0, len(content), 7):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        parts.discard_damaged()
        assert not parts.done() or np.array_equal(parts.read(range(2)), part)
    assert len(content) > 7 * 16


@pytest.mark.parametrize("read", [ArrayFile.map, map_frame])
def test_a_file_system_that_cannot_map(tmp_path, monkeypatch, read):
    def fail(_):
        raise OSError("Memory mapping file failed: No such device")

    monkeypatch.setattr(pa, "memory_map", fail)
    with pytest.raises(CacheError, match=r"cache_dir.* local") as caught:
        read(tmp_path / "0")
    assert "again" not in str(caught.value)


def test_no_escape_sequence_reaches_the_terminal(tmp_path):
    name = "trian\x1b[2J"
    data = Cohort(rows((1, 0, "A"), (2, 0, "A")), {1: "train", 2: name}).write(tmp_path).data()
    for text in (data.front_end.report(), str(DataError(name)), str(DataWarning(name))):
        assert "trian\\x1b[2" in text
        assert "\x1b" not in text
