"""A file as people save it gives the clean file's values, or a refusal that names the cause."""

import errno
import json
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from meds_lightning.errors import DataError
from meds_lightning.signals.recordings import open_recording
from meds_lightning.signals.tables import TableReader
from meds_lightning.signals.tokens import tokenize
from tests.signals.studies import recording, write_cifti

VALUES = np.array([[1.5, -2.25, 30.5], [0.25, 4.5, -6.75], [7.5, 0.125, 9.25], [-1.5, 3.5, 2.75]])
ROWS = [[str(value) for value in row] for row in VALUES]
NAMES = ["Fp1", "left insula", "7Networks_LH_Vis_1"]
COLUMNS = dict(zip(NAMES, VALUES.T, strict=True))


def read(path, time_axis=0, header=None, index_column=None):
    """[time, channels], after the checks that preparing makes."""
    found = open_recording(path, TableReader(time_axis, header, index_column))
    tokenize(found, None, np.empty((found.n_times, found.n_channels)), path)
    return np.concatenate(list(found.blocks())).T


def text(rows=ROWS, separator=",", header=None, index=None):
    if index is not None:
        rows = [[str(label), *row] for label, row in zip(index, rows, strict=True)]
    return "".join(separator.join(row) + "\n" for row in ([header, *rows] if header else rows))


def saved(tmp_path, content):
    path = tmp_path / "run.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAME = {
    "commas": text(),
    "tabs": text(separator="\t"),
    "semicolons": text(separator=";"),
    "commas and spaces": text(separator=" , "),
    "aligned": text(separator="   ", index=[""] * 4),
    "BOM and CRLF": "\ufeff" + text().replace("\n", "\r\n"),
    "BOM before a header": "\ufeff" + text(header=["time", *NAMES], index=range(4)),
    "CR": text().replace("\n", "\r"),
    "no last newline": text().rstrip(),
    "empty lines": "\n" + text().replace("\n", "\n\n"),
    "a separator after each row": text().replace("\n", ",\n"),
    "a tab after each row": text(separator="\t").replace("\n", "\t\n"),
    "empty rows at the end": text() + ",,\n,,\n",
    "comments": "# made by 3dNetCorr, v2\n#a b c\n" + text(),
    "decimal commas": text(separator=";").replace(".", ","),
    "quoted": text([[f'"{cell}"' for cell in row] for row in ROWS]),
    "header": text(header=NAMES),
    "header with a missing word": text(header=["Na", "K", "Cl"]),
    "pandas": text(header=["", "0", "1", "2"], index=range(4)),
    "pandas with names": text(header=["", *NAMES], index=range(4)),
    "R": text(separator=" ", header=[f'"{n}"' for n in NAMES], index=['"1"', '"2"', '"3"', '"4"']),
    "seconds": text(header=["Time (s)", *NAMES], index=[0, 0.72, 1.44, 2.16]),
    "atlas ids": text(header=["time", "1001", "1002", "2035"], index=range(4)),
    "clock times": text(index=[f"2020-01-01 10:00:0{i}" for i in range(4)]),
}
REFUSED = {
    "numbered header": (text(header=["0", "1", "2"]), "header=True"),
    "atlas ids alone": (text(header=["1002", "17", "2035"]), "header=True"),
    "bare index": (text(index=range(4)), "index_column=True"),
    "bare seconds": (text(index=[0, 0.72, 1.44, 2.16]), "index_column=True"),
    "index of another name": (text(header=["n", *NAMES], index=range(1, 5)), "index_column=True"),
    "units in the first column": (text(index=["3 mV", "1 mV", "4 mV", "1 mV"]), "index_column"),
    "time last": (
        text([[*row, str(i)] for i, row in enumerate(ROWS)], header=[*NAMES, "time"]),
        "'time'",
    ),
    "regions down the time axis": (text(index=["Fp1", "Cz", "O2", "T3"]), "time_axis"),
    "title": ("My run\n" + text(), "Line 2"),
    "units below the header": (text([["mV"] * 3, *ROWS], header=NAMES), "Line 2 .* 'mV'"),
    "total": (text(header=["t", *NAMES], index=[0, 1, 2, "Total"]), "'Total'"),
    "short row": (text().replace(",9.25", ""), "Line 3"),
    "a typo in the first row": (text().replace("-2.25", "-2.2S"), "Line 1 .* '-2.2S'"),
    "a comma for thousands or decimals": ("1,234\t2,500\n3,100\t7\n", "decimals or thousands"),
    "a point for thousands or decimals": ("1.234;2.500\n3.100;7\n", "decimals or thousands"),
    "a first row of n/a": (text([["n/a"] * 3, *ROWS]), "non-finite"),
    "a spreadsheet's error first": (text([["#N/A", "1.5", "2.5"], *ROWS]), "non-finite"),
    "a row of empty cells": (text([*ROWS[:2], [""] * 3, *ROWS[2:]]), "time point 2"),
    "an empty cell between tabs": (text(separator="\t").replace("4.5", ""), "channel 1"),
    "a gap in one column": ("1.5\n2.5\n\n0.5\n", "time point 2"),
    "infinity": (text().replace("9.25", "inf"), r"\(inf\) in channel 2 at time point 2"),
    "UTF-16": (text().encode("utf-16"), "UTF-8"),
    "empty": ("\n", "no values"),
    "a header alone": (text([], header=NAMES), "no values"),
}


@pytest.mark.parametrize("name", SAME)
def test_text_gives_the_clean_values(tmp_path, name):
    np.testing.assert_array_equal(read(saved(tmp_path, SAME[name])), VALUES)


@pytest.mark.parametrize("name", REFUSED)
def test_text_is_refused_with_the_file_and_the_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(DataError, match=cause) as refusal:
        read(saved(tmp_path, content))
    assert "run.csv" in str(refusal.value)


def test_the_arguments_settle_what_the_file_does_not(tmp_path):
    path = saved(tmp_path, text(header=["9", "0", "1", "2"], index=range(4)))
    np.testing.assert_array_equal(read(path, header=True, index_column=True), VALUES)
    whole = read(path, header=False, index_column=False)
    np.testing.assert_array_equal(whole[1:, 1:], VALUES)


def test_channels_as_rows(tmp_path):
    path = saved(tmp_path, text(header=["", "V1", "V2", "V3"], index=["Fp1", "Cz", "O2", "T3"]))
    np.testing.assert_array_equal(read(path, time_axis=1), VALUES.T)
    with pytest.raises(DataError, match="time_axis"):
        read(saved(tmp_path, text(header=NAMES)), time_axis=1)


def test_whole_numbers_are_values(tmp_path):
    counts = np.random.default_rng(0).integers(0, 500, (30, 5))
    np.savetxt(tmp_path / "run.txt", counts, fmt="%d")
    np.testing.assert_array_equal(read(tmp_path / "run.txt"), counts)


STAMPS = pa.array([datetime(2020, 1, 1) + timedelta(seconds=i) for i in range(4)], "timestamp[ns]")
PANDAS = {"pandas": json.dumps({"index_columns": ["__index_level_0__"]})}


@pytest.mark.parametrize(
    "table",
    [
        pa.table(COLUMNS),
        pa.table({name: column.astype(np.float32) for name, column in COLUMNS.items()}),
        pa.table({"time": [0, 0.72, 1.44, 2.16], **COLUMNS}),
        pa.table({"when": STAMPS, **COLUMNS}),
        pa.table({**COLUMNS, "__index_level_0__": [3, 5, 6, 9]}, metadata=PANDAS),
    ],
)
def test_parquet(tmp_path, table):
    pq.write_table(table, tmp_path / "run.parquet")
    np.testing.assert_array_equal(read(tmp_path / "run.parquet"), VALUES)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({**COLUMNS, "site": list("abcd")}, "'site'"),
        ({"frames": VALUES.tolist(), **COLUMNS}, "'frames'"),
        ({**COLUMNS, "gappy": [1, None, 3, 2]}, "channel 3 at time point 1"),
    ],
)
def test_wrong_parquet(tmp_path, columns, cause):
    pq.write_table(pa.table(columns), tmp_path / "run.parquet")
    with pytest.raises(DataError, match=cause):
        read(tmp_path / "run.parquet")


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "<i2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy(tmp_path, dtype, order):
    np.save(tmp_path / "run.npy", np.array(VALUES * 8, dtype, order=order))
    np.testing.assert_array_equal(read(tmp_path / "run.npy"), VALUES * 8)
    np.testing.assert_array_equal(read(tmp_path / "run.npy", time_axis=1), VALUES.T * 8)


@pytest.mark.parametrize(
    "values", [np.ones((2, 2, 2)), VALUES + 1j, np.array([{}]), np.ones((0, 3)), VALUES * 1e200]
)
def test_wrong_npy(tmp_path, values):
    np.save(tmp_path / "run.npy", values)
    with pytest.raises(DataError, match=r"run\.npy"):
        read(tmp_path / "run.npy")


CORTEX = {"CortexLeft": np.array([0, 2, 3]), "CortexRight": np.array([1, 4])}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.int16, 0.05)])
def test_cifti_gives_the_cortex_whatever_time_axis_says(tmp_path, dtype, tolerance):
    values, path = recording(n_channels=5), tmp_path / "run.dtseries.nii"
    write_cifti(path, values, CORTEX, 5, dtype)
    for time_axis in (0, 1):
        np.testing.assert_allclose(read(path, time_axis), values, atol=tolerance)


@pytest.mark.parametrize("name", ["run.npy", "run.parquet", "run.dtseries.nii"])
@pytest.mark.parametrize("keep", [0, 60, -4])
def test_a_truncated_file_is_refused(tmp_path, name, keep):
    path = tmp_path / name
    if name.endswith("nii"):
        write_cifti(path, recording(n_channels=5), CORTEX, 5)
    else:
        np.save(path, VALUES) if name.endswith("npy") else pq.write_table(pa.table(COLUMNS), path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DataError, match=name):
        read(path)


def test_cifti_without_a_cortex_is_refused(tmp_path):
    write_cifti(tmp_path / "run.dtseries.nii", np.ones((4, 0)), {}, 5)
    with pytest.raises(DataError, match="no left or right cortex"):
        read(tmp_path / "run.dtseries.nii")


def test_an_array_is_read_where_files_cannot_be_mapped(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENODEV, "No such device")

    np.save(path := tmp_path / "run.npy", VALUES)
    monkeypatch.setattr("mmap.mmap", fail)
    assert np.array_equal(read(path), VALUES)
