"""Tables as people save them."""

from datetime import datetime

import polars as pl
import pytest

from meds_lightning import Labels
from meds_lightning.errors import DataError
from meds_lightning.labels import files
from meds_lightning.labels.joining import read_labels, read_tasks
from meds_lightning.signals.labelling import TaskTables
from meds_lightning.source import read_split_file
from meds_lightning.source.code_map import CodeMap
from meds_lightning.trajectories.cohort_table import _read_file as read_cohort
from meds_lightning.transforms.hierarchy import read_parents

HEADER = "subject_id,prediction_time,float_value\n"
BODY = "101,2020-01-13 09:00,1.5\n102,2020-02-01 22:30,1234\n"
CLEAN = [(101, datetime(2020, 1, 13, 9), 1.5), (102, datetime(2020, 2, 1, 22, 30), 1234)]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return path

    return save


def with_times(first, second):
    return f'{HEADER}101,"{first}",1.5\n102,"{second}",1234\n'


@pytest.mark.parametrize(
    "text",
    [
        *[(HEADER + BODY).replace(",", separator) for separator in ";\t|"],
        (HEADER + BODY).replace(",", ";").replace(".", ","),
        (HEADER + BODY).replace(",", ";").replace(".", ",").replace("1234", "1.234,0"),
        HEADER + BODY.replace("1234", '"1,234"'),
        HEADER + BODY.replace("1234", "1\xa0234"),
        f'Stays, by "subject_id\n\n,,\n{HEADER}{BODY}',
        f"sep=,\n{HEADER}{BODY}{HEADER}",
        f"Subject ID,PredictionTime,float-value\n{BODY}",
        HEADER.replace("\n", ",note\n") + BODY.replace("\n", ',5" tall\n'),
        with_times("13/01/2020 9:00", "01/02/2020 22:30"),
        with_times("1/13/2020 9:00 AM", "2/1/2020 10:30 PM"),
        with_times("13.01.2020 09:00:00", "01.02.2020 22:30:00"),
        with_times("2020/01/13 09:00", "2020/2/1 22:30"),
        with_times("13-Jan-2020 09:00", "01-Feb-2020 22:30"),
        with_times("January 13, 2020 9:00", "February 1, 2020 22:30"),
        with_times("2020-01-13 09:00:00 UTC", "2020-02-01 23:30:00 +01:00"),
    ],
)
def test_a_form_gives_the_clean_labels(saved, text):
    labels = read_labels([saved(text)])
    assert labels.frame.rows() == CLEAN
    assert labels.zoned == ("UTC" in text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (with_times("03/01/2020", "01/02/2020"), "03 January 2020 or 01 March 2020"),
        (with_times("13/01/2020", "01/14/2020"), "no date in the order"),
        (with_times("13/01/20", "14/01/20"), "no century"),
        (with_times("43843.375", "43844"), "as a spreadsheet keeps a date"),
        (with_times("13/01/2020 9:00 UTC", "14/01/2020 9:00"), "all with a zone"),
        (HEADER + '1,2020-01-01,"1,234"\n', "before decimals or between thousands"),
        (HEADER + "1,2020-01-01,#DIV/0!\n", "a spreadsheet's error"),
        (f"Title\n{HEADER}{BODY}103,2020-01-01,1,5\n", "Line 5 of .* has 4 cells"),
        (f'{HEADER}1,2020-01-01,"1\n{BODY}', "Line 2 of .* double quote"),
        *[(HEADER.replace("float_value", n) + BODY, "lost") for n in ("bool_value", "flaot_value")],
    ],
)
def test_an_unclear_form_is_refused_with_its_cause(saved, text, cause):
    with pytest.raises(DataError, match=cause):
        read_labels([saved(text)])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", ".", "NA", "#N/A", "2"], pl.Series([1.5, None, None, None, 2], dtype=pl.Float32)),
        (["12", "1234.0"], pl.Series([12, 1234])),
        (["Na", "1,5 mg", "K"], pl.Series(["Na", "1,5 mg", "K"])),
    ],
)
def test_the_kind_of_a_task(saved, cells, expected):
    body = "".join(f"{n};2020-01-01;{cell}\n" for n, cell in enumerate(cells))
    path = saved(f"subject_id;prediction_time;My Task\n{body}")
    found = read_tasks({"y": Labels(path, "my_task")}, {"y": [path]}).frame["y"]
    assert found.equals(expected, check_dtypes=True)


def test_many_tasks_read_their_table_once(saved, monkeypatch):
    path, opened, read = (
        saved("subject_id,prediction_time,a,b\n1,2020-01-01,3,x"),
        [],
        files.read_table,
    )
    monkeypatch.setattr(files, "read_table", lambda *args: opened.append(args) or read(*args))
    found = read_tasks({n: Labels(path, n) for n in "ba"}, {n: [path] for n in "ba"})
    assert (found.frame.row(0)[2:], len(opened)) == (("x", 3), 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("code,to\nA,#N/A\nB,#N/A", "'#N/A' in 'to'"),
        ("code,to,factor\nA,B,#N/A", "'#N/A' in 'factor'"),
        ("code,to,factor,offset\nHR,HR,0,055", "factor of 0"),
        ("code,to,unit_factor\nA,B,2", "'unit_factor', which would be ignored"),
    ],
)
def test_a_code_map_that_would_be_misread(saved, text, cause):
    with pytest.raises(DataError, match=cause):
        CodeMap.read(saved(text))


def test_a_code_map_keeps_its_codes_and_ignores_notes(saved):
    path = saved("Code;To;Factor;Offset note\nNA;NA;0,5;3 of them\n1,5;Na;NA;")
    assert CodeMap.read(path).table.rows() == [("1,5", "Na", 1, 0), ("NA", "NA", 0.5, 0)]


def test_a_split_file(saved):
    path = saved("Our split\nPatient ID;Split\n1;Train\n2;NA\n3.0;test\n")
    assert read_split_file(path).rows() == [(1, "train"), (3, "held_out")]


def test_a_cohorts_end_is_never_ignored(saved):
    text = "subject_id,start_time,{},discharge_place\n1,1970-01-01,1970-01-02,home"
    assert read_cohort(saved(text.format("End Time")), None)["end"].item() == 86_400_000_000
    assert read_cohort(saved(text.format("checked_on")), None)["end"].item() is None
    with pytest.raises(DataError, match="'cohort_end_date', which would be ignored"):
        read_cohort(saved(text.format("cohort_end_date")), None)


@pytest.mark.parametrize("column", ["ses", "Session Label", "sesion"])
def test_a_session_is_never_ignored(saved, column):
    runs = pl.DataFrame({"subject_id": ["01", "01"], "session": ["1", "2"]})
    tables = TaskTables.find({"y": Labels(saved(f"participant_id,{column},y\n01,2,7"), "y")})
    with pytest.raises(DataError, match="which would be ignored"):
        tables.read(runs, {"session": "ses"})


def test_the_first_of_the_standards_parents_counts(tmp_path):
    listed = {"code": ["A", "B", "C", "D"], "parent_codes": [["X", "Y"], ["B", "Y"], [], None]}
    pl.DataFrame(listed).write_parquet(path := tmp_path / "codes.parquet")
    assert read_parents(path) == {"A": "X", "B": "Y"}
