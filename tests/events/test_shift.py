"""A fit at another hospital: other units and codes are named, and other patients are not."""

import warnings
import zipfile
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pytest

from meds_lightning import (
    ClipOutliers,
    MEDSDataModule,
    QuantileBins,
    TimeGapTokens,
    Transform,
)
from meds_lightning.errors import CacheError, MEDSWarning, ShiftWarning
from meds_lightning.events import shift as profile
from meds_lightning.events.shift import Profiler
from meds_lightning.loading.front_end import NoConsole
from tests.cohorts import Cohort, rows, write
from tests.inspection.summary.wards import messages

CODE, VALUE = pl.col("code"), pl.col("numeric_value")


def hospital(seed, n_subjects=120):
    """Every hospital numbers its patients from 0. The last sixth are held out."""
    rng, entries = np.random.default_rng(seed), []
    for subject in range(n_subjects):
        entries.append((subject, None, "HEIGHT", rng.normal(170, 9)))
        for time in rng.uniform(0, 900) + np.arange(rng.integers(3, 9)):
            entries += [
                (subject, float(time), "TEMP", rng.normal(37, 0.7)),
                (subject, float(time), "GLUCOSE", rng.lognormal(4.85, 0.45)),
                (subject, float(time), "VISIT"),
            ]
    splits = {s: "train" if 6 * s < 5 * n_subjects else "held_out" for s in range(n_subjects)}
    return Cohort(rows(*entries), splits)


def converted(code, change, where=True):
    value = pl.when(CODE.is_in(code.split()) & where).then(change).otherwise(VALUE)
    return lambda frame: frame.with_columns(numeric_value=value.cast(pl.Float32))


def without(*codes):
    return lambda frame: frame.filter(~CODE.is_in(codes))


def renamed(code):
    return lambda frame: frame.with_columns(CODE.replace(code, "LOCAL"))


ACCEPTED = {"accept": ["leakage", "shift"]}
"""These tests are of what is found. That it is refused is for those of the guard."""


def released(fit):
    """The fit as the first release wrote it."""
    with zipfile.ZipFile(fit) as new, zipfile.ZipFile(fit.with_suffix(".old"), "w") as old:
        for name in sorted(set(new.namelist()) - {"trainers_v1.parquet"}):
            old.writestr(name, new.read(name))
    return fit.with_suffix(".old")


def caught(action):
    with warnings.catch_warnings(record=True, action="always") as found:
        action()
    return [each.message for each in found if issubclass(each.category, MEDSWarning)]


def site(frame, root, fit, **settings):
    path = write(frame, root / "site.parquet")
    return MEDSDataModule(path, fitted_from=fit, test_split="all", **ACCEPTED | settings)


def flags(data, split="all"):
    return dict(data.shift(split).filter("flagged")["code", "reason"].rows())


RECIPES = {
    "plain": [],
    "clipped": [ClipOutliers(0.01, 0.99)],
    "fused": [QuantileBins(), TimeGapTokens()],
    "shared": [QuantileBins(style="shared")],
}
HOME, ABROAD = hospital(0, 360), hospital(1).rows


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    home = HOME.write(tmp_path_factory.mktemp("home"), n_shards=2)
    for name, transforms in RECIPES.items():
        home.data(transforms=transforms).save_fit(home.root / f"{name}.fit")
    return {name: home.root / f"{name}.fit" for name in RECIPES}


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_warning_names_each_code_and_its_evidence(fits, tmp_path, recipe):
    assert caught(lambda: site(ABROAD, tmp_path, fits[recipe]).setup("test")) == []
    frame = ABROAD.pipe(converted("TEMP", VALUE * 1.8 + 32)).pipe(converted("GLUCOSE", VALUE / 18))
    data = site(frame.pipe(renamed("HEIGHT")), tmp_path, released(fits[recipe]))
    warning, no_trainers = caught(lambda: data.setup("test"))
    assert "there is no list of who did" in str(no_trainers)
    assert isinstance(warning, ShiftWarning)
    for words in (
        "TEMP: its median is 98.",
        "GLUCOSE: its median is 7.",
        "HEIGHT: 0% of the subjects here have it, and 100% in the fit",
        "perhaps renamed: LOCAL.",
        "code_map",
    ):
        assert words in str(warning)
    assert flags(data).keys() == {"TEMP", "GLUCOSE", "HEIGHT"}


def test_the_table_is_what_polars_computes(tmp_path):
    home = HOME.write(tmp_path)
    is_trainer = pl.col("subject_id") < 300
    then = HOME.rows.filter(is_trainer).group_by("code").agg(VALUE.mean(), std=VALUE.std(ddof=0))
    now = HOME.rows.filter(~is_trainer).group_by("code").agg(median=VALUE.median())
    expected = then.join(now, on="code").drop_nulls().sort("code")
    table = home.data().shift("test")
    assert table["fit_share", "share", "flagged"].unique().rows() == [(1, 1, False)]
    distances = expected.select((pl.col("median") - VALUE) / pl.col("std")).to_series().to_list()
    assert table.drop_nulls("median")["distance"].to_list() == pytest.approx(distances, abs=1e-4)


def test_values_that_were_lost(fits, tmp_path):
    data = site(ABROAD.pipe(converted("TEMP", None)), tmp_path, fits["plain"])
    with pytest.warns(ShiftWarning, match="TEMP: it has no values here"):
        assert flags(data) == {"TEMP": "no values"}


def test_one_split_in_another_unit(fits, tmp_path):
    frame = ABROAD.pipe(converted("TEMP", VALUE + 273, where=pl.col("subject_id") >= 100))
    data = replace(hospital(1), rows=frame).write(tmp_path).data(fitted_from=fits["clipped"])
    with pytest.warns(ShiftWarning, match=r"TEMP: its median is 309\.9 in held_out"):
        assert (flags(data, "held_out"), flags(data)) == ({"TEMP": "values far off"}, {})


def test_a_few_patients_are_no_evidence(fits, tmp_path):
    frame = ABROAD.filter(pl.col("subject_id") < 4).pipe(converted("TEMP", VALUE + 4))
    assert flags(site(frame, tmp_path, fits["plain"])) == {}


@dataclass(frozen=True)
class ToKelvin(Transform):
    def apply(self, rows, summary):
        return rows.pipe(converted("TEMP", VALUE + 273)).pipe(renamed("TEMP"))


@pytest.mark.parametrize(
    "transforms",
    [[ClipOutliers(0.1, 0.9), ToKelvin(), QuantileBins()], [QuantileBins(), ToKelvin()]],
)
def test_the_users_own_transform_is_no_shift(tmp_path, transforms):
    HOME.write(tmp_path / "home").data(transforms=transforms).save_fit(tmp_path / "fit")
    assert flags(site(ABROAD, tmp_path, tmp_path / "fit", transforms=transforms)) == {}
    frame = ABROAD.pipe(without("GLUCOSE")).pipe(converted("HEIGHT", VALUE * 10))
    data = site(frame, tmp_path, tmp_path / "fit", transforms=transforms)
    with pytest.warns(ShiftWarning):
        assert flags(data) == {"GLUCOSE": "absent", "HEIGHT": "values far off"}


def test_rows_are_profiled_once_and_only_for_a_comparison(fits, tmp_path, monkeypatch):
    frame = ABROAD.pipe(without("VISIT"))
    [cold] = caught(site(frame, tmp_path, fits["plain"]).setup)
    monkeypatch.delattr(profile, "_summarize")
    assert list(map(str, caught(site(frame, tmp_path, fits["plain"]).setup))) == [str(cold)]
    assert caught(hospital(1).write(tmp_path / "own").data().setup) == []


def test_a_cache_that_takes_no_comparison_is_still_served(fits, tmp_path, monkeypatch):
    def refuse(profiler):
        raise CacheError("The cache is read-only.")

    monkeypatch.setattr(Profiler, "entry", refuse)
    data = site(ABROAD, tmp_path, fits["plain"])
    [warning] = caught(data.test_dataloader)
    assert "was not compared with fitted_from" in str(warning)


def test_inspect_has_the_table_with_small_counts_hidden(fits, tmp_path):
    frame = ABROAD.filter((CODE != "HEIGHT") | (pl.col("subject_id") < 3))
    data = site(pl.concat([frame, rows((1, 0, "SECRET"))]), tmp_path, fits["plain"])
    data.front_end.console = NoConsole()
    assert caught(data.setup) == []
    summary = data.summary()
    assert summary["fit_shift"]["code"].to_list() == ["HEIGHT", "GLUCOSE", "TEMP", "VISIT"]
    height = summary["fit_shift"].drop("fit_mean").row(0)
    assert height == ("all", "HEIGHT", 1, None, None, None, "absent")
    assert summary["fit_shift"]["median"].is_nan().to_list() == [None, False, False, True]
    assert "in 1 code: HEIGHT (absent)" in messages(summary, "fit_shift")["all"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["plain", "clipped", "fused"])
def test_on_real_data(real_data, tmp_path, recipe):
    def unseen(name):
        root, fit = real_data / name, tmp_path / f"{name}.fit"
        data = MEDSDataModule(root, cache_dir=tmp_path / "cache", transforms=RECIPES[recipe])
        data.save_fit(fit)
        frame = pl.read_parquet(root / "data" / "**" / "*.parquet")
        return frame.join(data.train_dataset.schema_df, on="subject_id", how="anti"), fit

    frame, fit = unseen("mimic_iv_demo")
    assert caught(lambda: site(frame, tmp_path, fit).setup("test")) == []
    frame, fit = unseen("physionet2012")
    for unit in ("", "//1", "//2", "//3", "//4"):
        own = frame.filter(CODE.str.starts_with(f"ICUType{unit}").any().over("subject_id"))
        assert caught(site(own, tmp_path, fit).test_dataloader) == []
    for change in (
        converted("Creatinine", VALUE * 88.4),
        converted("Temp", VALUE * 1.8 + 32),
        converted("FiO2", VALUE * 100),
        converted("Glucose", VALUE / 18),
        converted("MAP PaO2", VALUE / 7.5),
        without("BUN", "Urine"),
        renamed("GCS"),
    ):
        frame = change(frame)
    with pytest.warns(ShiftWarning):
        found = flags(site(frame, tmp_path, fit))
    assert " ".join(sorted(found)) == "BUN Creatinine FiO2 GCS Glucose MAP PaO2 Temp Urine"
