from dataclasses import replace

import polars as pl
import pytest

from meds_lightning import AgeTokens, DropCodes, QuantileBins, TimeGapTokens
from meds_lightning.errors import DataError, LeakageWarning, MissingPathError, SettingWarning
from meds_lightning.source.code_map import CodeMap
from tests.checks import assert_same_batch
from tests.cohorts import Cohort, rows, write
from tests.source.serving import codes, whole
from tests.transforms.reading import whole_batch

pytestmark = pytest.mark.filterwarnings("error::meds_lightning.errors.MEDSWarning")

CODE, VALUE = pl.col("code"), pl.col("numeric_value")
FOUR = rows((1, 0, "A", 1), (1, 1, "B", 2), (1, 2, "C", 3), (1, 2, "C"), (1, 3, "D.*", 4))


def table(tmp_path, text, name="map.csv"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_a_map_worked_out_by_hand(tmp_path):
    path = table(tmp_path, "code,to,factor,offset\nA,B,10,\nB,,,\nC,D.*,2,0.5\nELSEWHERE,A,,\n")
    with pytest.warns(LeakageWarning):  # It serves the training subjects for prediction.
        data, batch = whole(tmp_path / "meds", FOUR, code_map=path, normalization="none")
    assert codes(data, batch) == [["B", "D.*", "D.*", "D.*"]]
    assert batch.numeric_value.tolist() == [[10, 6.5, 0, 4]]
    assert batch.time_delta_days.tolist() == [[0, 2, 0, 1]]
    for line in ("3 rows renamed", "1 rows removed", "2 values converted"):
        assert f"{line} (code_map)" in data.front_end.prepared.report()


@pytest.mark.parametrize("transforms", [[], [AgeTokens(), QuantileBins(3), TimeGapTokens()]])
def test_a_site_that_is_mapped_back_gives_the_original_batches(cohort, tmp_path, transforms):
    original = cohort.data(labelled=True, transforms=transforms)
    original.save_fit(tmp_path / "fit")
    names = {"C1": "C2", "C2": "C1", "MEDS_BIRTH": "DOB", "HEIGHT": "größe, in m"}
    theirs = cohort.rows.with_columns(
        CODE.replace(names), numeric_value=pl.when(CODE == "C1").then(VALUE / 4).otherwise(VALUE)
    )
    junk = theirs.with_columns(pl.col("time") - pl.duration(hours=1), code=pl.lit("AUDIT"))
    abroad = replace(cohort, rows=pl.concat([theirs, junk])).write(tmp_path / "abroad")
    back = {"code": [*names.values(), "AUDIT"], "to": [*names, ""], "factor": [4, 1, 1, 1, None]}
    path = write(pl.DataFrame(back), tmp_path / "map.parquet")
    for fit in ({"fitted_from": tmp_path / "fit"}, {"transforms": transforms}):
        mapped = abroad.data(labelled=True, code_map=path, **fit)
        assert_same_batch(whole_batch(mapped, "all"), whole_batch(original, "all"))
        assert mapped.state_dict()["fit"] == original.state_dict()["fit"]


def test_the_cache_follows_the_content_of_the_map(tmp_path):
    cohort = Cohort(FOUR).write(tmp_path / "meds")
    for to in "XY":
        assert to in cohort.data(code_map=table(tmp_path, f"code,to\nA,{to}\n")).vocabulary
    assert "A" in cohort.data().vocabulary
    with pytest.raises(MissingPathError, match="typo"):
        cohort.data(code_map=tmp_path / "typo.csv").setup()


def test_a_value_that_overflows_is_masked_and_counted(tmp_path):
    path = table(tmp_path, "code,to,factor\nA,B,1e300\n")
    with pytest.warns(LeakageWarning):  # It serves the training subjects for prediction.
        data, batch = whole(tmp_path / "meds", FOUR, code_map=path)
    assert batch.numeric_value_mask[0, :2].tolist() == [False, True]
    assert "1 values masked, as they are not finite (code_map)" in data.front_end.prepared.report()


@pytest.mark.parametrize(
    "text",
    [
        "code,to,factor\n007,Na,0.1\n",
        "\ufeffCode , To,FACTOR,note\r\n\r\n007, Na ,1e-1,mg to g\r\n,,,\r\n",
        '"","factor","offset","to","code"\n"1",.1,,"Na","007"',
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    assert CodeMap.read(table(tmp_path, text)).table.rows() == [("007", "Na", 0.1, 0)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("code,to\nA,B\nA,B\n", "the code 'A' twice"),
        ("code,to\n,B\n", "rows with no code"),
        ("from,to\nA,B\n", "no 'code' column"),
        ("code to\nA B\n", "has no 'code' or 'to' column"),
        ("code,to,factor,factor\nA,B,1,2\n", "two columns called 'factor'"),
        ("code,to,scale\nA,B,2\n", "'scale', which would be ignored"),
        ("code,to,ofset\nA,B,2\n", "'ofset', which would be ignored"),
        ("code,to,factor\nA,B,1/18\n", "'1/18'"),
        ('code,to,factor\nA,B,"1,500"\n', "before decimals or between thousands"),
        ("code,to,factor\nA,B,inf\n", "not finite"),
        ("code,to,factor\nA,,18\n", "would drop it"),
    ],
)
def test_a_table_that_needs_a_guess_is_refused(tmp_path, text, cause):
    with pytest.raises(DataError, match=r"map\.csv") as caught:
        CodeMap.read(table(tmp_path, text))
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "doubt"), [("X,A", "changes nothing"), ("A,X\nb,X", "has 'b' for 'B'")]
)
def test_a_map_that_misses_its_codes(tmp_path, text, doubt):
    cohort = Cohort(FOUR).write(tmp_path / "meds")
    for _ in ("cold", "warm"):
        with pytest.warns(SettingWarning, match=doubt):
            cohort.data(code_map=table(tmp_path, f"code,to\n{text}\n")).setup()


def test_drop_codes_leaves_no_trace(cohort, tmp_path):
    rest = [QuantileBins(3), TimeGapTokens()]
    kept = replace(cohort, rows=cohort.rows.filter(~CODE.is_in(["C1", "C3"]))).write(tmp_path)
    dropped = cohort.data(labelled=True, transforms=[DropCodes("^C[13]$"), *rest])
    assert_same_batch(
        whole_batch(dropped, "all"), whole_batch(kept.data(labelled=True, transforms=rest), "all")
    )
    dropped.save_fit(tmp_path / "fit")
    reused = kept.data(labelled=True, fitted_from=tmp_path / "fit")
    assert_same_batch(whole_batch(reused, "all"), whole_batch(dropped, "all"))


def test_drop_codes_that_match_nothing(cohort):
    with pytest.warns(SettingWarning, match=r"DropCodes\(codes='c2'\) matches no row"):
        cohort.data(transforms=[DropCodes("C1"), DropCodes("c2")]).setup()
