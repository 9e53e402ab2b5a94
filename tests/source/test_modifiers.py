"""The standard's `code_modifier_columns`."""

import json

import polars as pl
import pytest

from meds_lightning import MEDSEncoder
from meds_lightning.errors import DataError
from meds_lightning.pooling.writing import pool
from meds_lightning.trajectories import Action, Feature, TrajectoryDataModule
from tests.cohorts import Cohort, rows

ROWS = rows(
    *[(1, 0, "IN"), (1, 1, "GLU", 90), (1, 2, "GLU", 5), (1, 3, "HR//bpm", 70)],
    *[(1, 4, "GLU", 6), (1, 5, "OUT")],
).with_columns(
    unit=pl.Series([None, "mg/dL", "mmol/L", "bpm", None, ""]),
    site=pl.Series([None, None, "arm", None, "arm", None]),
)
FOLDED = ["IN", "GLU//mg/dL", "GLU//mmol/L//arm", "HR//bpm", "GLU//UNK//arm", "OUT"]


def declare(cohort, columns=("unit", "site", "absent")):
    about = json.dumps({"code_modifier_columns": columns})
    (cohort.root / "metadata" / "dataset.json").write_text(about)
    return cohort


def served(data):
    """The first subject's codes."""
    batch = next(iter(data.dataset("all").get_dataloader()))
    return data.vocabulary.decode(batch.code[0])


def test_they_are_folded_into_the_code_wherever_the_fit_goes(tmp_path):
    data = declare(Cohort(ROWS).write(tmp_path / "a")).data()
    assert served(data) == FOLDED
    data.save_fit(fit := tmp_path / "fit.zip")
    assert served(Cohort(ROWS).write(tmp_path / "b").data(fitted_from=fit)) == FOLDED
    encoder = MEDSEncoder(fit)
    assert encoder.vocabulary.decode(encoder.encode(ROWS).code[0]) == FOLDED


def test_a_fit_made_without_them_reads_without_them(tmp_path):
    cohort = Cohort(ROWS).write(tmp_path / "a")
    cohort.data().save_fit(fit := tmp_path / "fit.zip")
    assert served(declare(cohort).data(fitted_from=fit)) == ROWS["code"].to_list()
    assert served(cohort.data()) == FOLDED


def test_so_does_a_fit_of_trajectories(tmp_path):
    def data(**more):
        columns = {"features": {"g": Feature("^GLU$")}, "actions": {"h": Action("^HR")}}
        found = TrajectoryDataModule(
            cohort.root, episode_start="^IN", episode_end="^OUT", step="1d", **columns, **more
        )
        found.setup()
        return found

    cohort = Cohort(ROWS).write(tmp_path / "a")
    data().save_fit(fit := tmp_path / "fit.json")
    declare(cohort)
    data(fitted_from=fit)
    with pytest.raises(ValueError, match="GLU"):
        data()


def test_a_pool_keeps_the_units_apart(tmp_path):
    other = ROWS.with_columns(pl.col("subject_id") + 1)
    sites = {n: declare(Cohort(r).write(tmp_path / n)).root for n, r in (("a", ROWS), ("b", other))}
    pool(sites, tmp_path / "out", {})
    assert pl.read_parquet(tmp_path / "out" / "data")["code"].to_list() == 2 * FOLDED


def test_a_declaration_that_is_no_list(tmp_path):
    with pytest.raises(DataError, match="Write a list"):
        declare(Cohort(ROWS).write(tmp_path), "unit").data().setup()


@pytest.mark.parametrize("second", [("site",), ("site", "unit")])
def test_sites_with_other_modifiers_are_not_pooled(tmp_path, second):
    a = declare(Cohort(ROWS).write(tmp_path / "a"))
    b = declare(Cohort(ROWS.with_columns(pl.col("subject_id") + 1)).write(tmp_path / "b"), second)
    with pytest.raises(DataError, match="different code modifiers"):
        pool({"a": a.root, "b": b.root}, tmp_path / "out", {})


@pytest.mark.parametrize(
    ("second", "lacks"),
    [(("unit", "site"), []), (("absent",), []), ((), []), ((), ["unit"]), ((), ["unit", "site"])],
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_pools_fit_reads_each_site_as_the_pool_has_it(tmp_path, second, lacks, is_mapped):
    other = ROWS.with_columns(pl.col("subject_id") + 1).drop(lacks)
    a = declare(Cohort(ROWS).write(tmp_path / "a"))
    b = declare(Cohort(other).write(tmp_path / "b"), second)
    (table := tmp_path / "map.csv").write_text("code,to\nGLU//mg/dL,SUGAR")
    code_map = table if is_mapped else None
    pool({"a": a.root, "b": b.root}, out := tmp_path / "out", {"a": table} if is_mapped else {})
    written = pl.read_parquet(out / "data")["code"].to_list()
    assert written[:6] == ["IN", "SUGAR" if is_mapped else "GLU//mg/dL", *FOLDED[2:]]

    pooled = Cohort(None, root=out).data()
    pooled.save_fit(fit := tmp_path / "fit.zip")
    assert served(pooled) == written[:6]
    assert served(Cohort(None, root=out).data(fitted_from=fit)) == written[:6]
    assert served(a.data(fitted_from=fit, code_map=code_map)) == written[:6]
    assert served(b.data(fitted_from=fit)) == written[6:]
    encoder = MEDSEncoder(fit, code_map=code_map)
    assert encoder.vocabulary.decode(encoder.encode(ROWS).code[0]) == written[:6]
    filled = other.with_columns(pl.lit(None, pl.String).alias(name) for name in lacks)
    assert encoder.vocabulary.decode(MEDSEncoder(fit).encode(filled).code[0]) == written[6:]
