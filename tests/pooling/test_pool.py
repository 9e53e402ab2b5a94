"""`meds-lightning pool`, and `ByGroup` on what it writes."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest

from meds_lightning import ByGroup, MEDSDataModule, PatientSplit
from meds_lightning.cli import pool as command
from meds_lightning.errors import DataError, DataWarning, MismatchError, SettingError, ShiftWarning
from tests.cohorts import labels, write
from tests.events.test_extension import site, train

pytestmark = pytest.mark.filterwarnings("error::meds_lightning.errors.MEDSWarning")


def pool(words="out a=a b=b"):
    command.run("pool", words.split())


def edited(cohort, *columns):
    return replace(cohort, rows=cohort.rows.with_columns(*columns)).write(cohort.root)


@pytest.fixture
def sites(tmp_path):
    """Their ids collide."""
    made = {"a": site(tmp_path / "a", 0, {"NA": 1}), "b": site(tmp_path / "b", 1, {"NA": 1}, 50)}
    for name, cohort in made.items():
        marks = [
            (n, day, (n % 2 == 0) ^ (name == "a")) for n in cohort.splits for day in (2e3, 3e3)
        ]
        write(labels(*marks), cohort.root / "labels/death/0.parquet")
    return made


def test_each_subject_keeps_their_rows_split_and_labels(sites):
    before = {path: path.read_bytes() for path in Path().rglob("*.parquet")}
    pool()
    assert {path: path.read_bytes() for path in Path().glob("[ab]/**/*.*")} == before
    ids = pl.read_parquet("out/metadata/original_ids.parquet")
    assert ids["subject_id"].n_unique() == 150
    assert not set(ids["subject_id"]) & set(ids["original_id"])
    assert pl.read_parquet("out/metadata/sites.parquet").equals(ids.drop("original_id"))
    for name in sites:
        for part in ("data", "labels/death", "metadata/subject_splits.parquet"):
            found = pl.read_parquet(f"out/{part}").join(ids.filter(site=name), on="subject_id")
            expected = pl.read_parquet(f"{name}/{part}").sort(pl.all())
            found = found.with_columns(subject_id="original_id").select(expected.columns)
            assert found.sort(pl.all()).equals(expected)
    meds.DataSchema.validate(pq.read_table("out/data/00000.parquet"))
    meds.LabelSchema.validate(pq.read_table("out/labels/death/0.parquet"))
    meds.CodeMetadataSchema.validate(pq.read_table("out/metadata/codes.parquet"))


def test_ids_stay_unless_they_collide_and_a_label_never_changes_hands(sites):
    splits = {n + 500: split for n, split in sites["b"].splits.items()}
    edited(replace(sites["b"], splits=splits), pl.col("subject_id") + 500)
    Path("b/labels/death/0.parquet").unlink()
    labels((500, 1, True), (3, 1, True)).write_csv("b/labels/death/0.csv")
    with pytest.warns(DataWarning, match="1 label.* of 'b' are left out"):
        pool()
    ids = pl.read_parquet("out/metadata/original_ids.parquet")
    assert ids["subject_id"].equals(ids["original_id"])
    assert len(pl.read_parquet("out/labels/death")) == 201


@pytest.mark.parametrize("through", ["pooled.ckpt", "pooled.zip", "borrowed.ckpt"])
def test_a_sites_own_subjects_are_recognised_after_renumbering(sites, tmp_path, through):
    pool()
    if through == "borrowed.ckpt":
        site(tmp_path / "c", 2, {"NA": 1}).data().save_fit("c.zip")
        train(MEDSDataModule("out", fitted_from="c.zip"), through)
    else:
        train(data := MEDSDataModule("out"), "pooled.ckpt")
        data.save_fit("pooled.zip")
    for name, n_trainers in (("a", 60), ("b", 30)):
        assert len(sites[name].data(fitted_from=through).test_dataloader())
        with pytest.raises(MismatchError, match=f"has {n_trainers} subject"):
            sites[name].data(fitted_from=through, test_split="all").test_dataloader()


def test_a_sites_model_is_recognised_in_the_pool(sites):
    pool()
    train(sites["b"].data(), "b.ckpt")
    assert len(MEDSDataModule("out", fitted_from="b.ckpt").test_dataloader())
    with pytest.raises(MismatchError, match="has 30 subject"):
        MEDSDataModule("out", fitted_from="b.ckpt", test_split="all").test_dataloader()
    grouped = MEDSDataModule(
        "out", split=PatientSplit((0.5, 0.0, 0.5), groups="out/metadata/sites.parquet")
    )
    assert len(grouped.dataset("train")) in (50, 100)


def test_other_units_are_refused_until_mapped_or_accepted(sites):
    edited(sites["b"], pl.col("numeric_value") * 10)
    with pytest.raises(MismatchError, match=r"(?s)At 'b':.*NA: its median is 4.*--accept shift"):
        pool()
    with pytest.warns(ShiftWarning):
        pool("regardless a=a b=b --accept shift")
    Path("map.csv").write_text("code,to,factor\nNA,NA,0.1\nHR,HR,0.1\n")
    pool("out a=a b=b --code_map b=map.csv")
    assert pl.read_parquet("out/data")["numeric_value"].max() < 120


def test_code_modifiers_are_kept(sites):
    for name in sites:
        Path(name, "metadata/dataset.json").write_text('{"code_modifier_columns": ["ward"]}')
    pool()
    MEDSDataModule("out").save_fit("fit.zip")
    at_site = sites["a"].data(fitted_from="fit.zip")
    assert list(at_site.vocabulary) == ["HR//ICU", "NA//ICU"]
    assert at_site.shift("all")["share"].to_list() == [1, 1]


def test_bad_input_leaves_nothing_behind(sites, tmp_path):
    replace(sites["a"], rows=sites["a"].rows.reverse()).write(tmp_path / "c")
    with pytest.raises(DataError, match="same id and the same rows in 'a' and 'c'"):
        pool("out a=a b=b c=c")
    with pytest.raises(DataError, match="same id and the same rows"):
        pool("out a=a again=a")
    write(labels((1, 1, 2.5), kind="float_value"), tmp_path / "b/labels/death/0.parquet")
    with pytest.raises(DataError, match="labels/death holds other kinds of label"):
        pool()
    Path("b/metadata/subject_splits.parquet").unlink()
    with pytest.raises(DataError, match="'b' has no subject in a split"):
        pool()
    for words in ("out a=a", "out a=a a=b", "out a b", "a/out a=a b=b", "c a=a b=b"):
        with pytest.raises(SettingError):
            pool(words)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


@pytest.mark.parametrize("strategy", ["to_end", "shared"])
def test_by_group_repeats_the_smaller_site(sites, strategy):
    pool()
    table = "out/metadata/sites.parquet"
    data = MEDSDataModule(
        "out",
        task_labels_dir="out/labels/death",
        draws=ByGroup(table),
        seq_sampling_strategy=strategy,
    )
    site_of, windows, n_labels = dict(pl.read_parquet(table).rows()), Counter(), 0
    for batch in data.train_dataloader():
        windows.update(batch.subject_id.tolist())
        n_labels += len(batch.boolean_value)
    each = 1 if strategy == "shared" else 2
    assert {(site_of[subject], n) for subject, n in windows.items()} == {
        ("a", each),
        ("b", 2 * each),
    }
    assert n_labels == 240
    assert len(data.dataset("held_out").labels_df) == 60
