"""A study in the layout of BIDS, with its tables beside its runs."""

import numpy as np
import polars as pl
import pytest

from meds_lightning import KFoldSplit, Labels, PatientSplit, PredefinedSplit
from tests.signals.studies import BIDS, everything, expected_tokens, module, recording, write_bids

PARTICIPANTS = (
    "participant_id\tage\tsplit\nsub-01\tn/a\ttest\nsub-02\t30\ttrain\nsub-03\t41\ttrain\n"
)


def test_every_file_is_a_run(tmp_path):
    study = write_bids(tmp_path)
    data = module(tmp_path, pattern=BIDS, window=12)
    windows = data.dataset("all")
    assert windows.schema_df.columns == ["subject_id", "session", "run", "window_start"]
    assert windows.schema_df.rows() == [(*key, 0) for key in study]
    assert data.run_names == [f"session-{s}/run-{r}" for s in ("01", "02") for r in "12"]
    assert windows.run_index.tolist() == [0, 1, 2, 3] * 4
    expected = [*map(expected_tokens, study.values())]
    np.testing.assert_allclose(everything(windows).tokens, expected, atol=1e-6)
    assert data.test_dataset.schema_df[:, :3].equals(data.runs.filter(split="held_out")[:, :3])


@pytest.mark.filterwarnings("ignore:Left out")
def test_the_participants_table_gives_the_split(tmp_path):
    write_bids(tmp_path)
    (tmp_path / "participants.tsv").write_text(f"{PARTICIPANTS}sub-04\t9\tn/a\n")
    data = module(tmp_path, pattern=BIDS, split=PredefinedSplit("participants.tsv"))
    found = dict(data.subjects[:, 1:].rows())
    assert found == {"01": "held_out", "02": "train", "03": "train", "04": None}


@pytest.mark.parametrize("split", [None, PredefinedSplit(), KFoldSplit(2, 0)], ids=repr)
@pytest.mark.parametrize("given_by", ["participants.tsv", "subject_splits.csv", "folders"])
def test_the_studys_own_split_counts_however_it_is_given(tmp_path, given_by, split):
    names = dict.fromkeys(("01", "02", "03"), "train") | dict.fromkeys(("04", "05"), "test")
    pattern = BIDS
    if given_by == "folders":
        pattern = f"{{part}}/{BIDS}"
        for subject, name in names.items():
            write_bids(tmp_path / name, [subject])
    else:
        write_bids(tmp_path, list(names))
        table = pl.DataFrame(
            {"participant_id": [f"sub-{n}" for n in names], "split": names.values()}
        )
        table.write_csv(tmp_path / given_by, separator="\t" if given_by.endswith("tsv") else ",")
    subjects = module(tmp_path, pattern=pattern, split=split).subjects
    assert subjects.filter(split="held_out")["subject_id"].to_list() == ["04", "05"]


@pytest.mark.parametrize("pattern", ["{subject}.csv", "{subject}{run:1}.csv"])
def test_tables_beside_the_runs_are_no_runs(tmp_path, pattern):
    for seed, subject in enumerate("ab"):
        np.savetxt(pattern.replace(":1", "").format(subject=subject, run=1), recording(seed=seed))
    (tmp_path / "subject_splits.csv").write_text("subject_id,split\na,test\nb,train")
    subjects = module(tmp_path, pattern=pattern, split=None).subjects
    assert subjects.rows() == [(0, "b", "train"), (1, "a", "held_out")]

    (tmp_path / "sites.csv").write_text("subject_id,site\na,x\nb,y")
    (tmp_path / "atlas.csv").write_text("0,0,0,1,1,1")
    split = PatientSplit((0.5, 0.5), groups="sites.csv")
    (tmp_path / "ages.csv").write_text("subject_id,age\na,30\nb,40")
    tables = {"split": split, "patches": "atlas.csv", "tasks": {"age": Labels("ages.csv", "age")}}
    assert len(module(tmp_path, pattern=pattern, **tables).runs) == 2
