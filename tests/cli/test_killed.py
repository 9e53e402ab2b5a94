"""What `reshard` and the writer of predictions leave when a signal ends them as they write."""

import signal
import subprocess
import sys

import polars as pl
import pyarrow as pa
import pytest

from meds_lightning.cache import OWNER
from meds_lightning.cli import reshard
from meds_lightning.trainer.predictions.output import write_tables
from tests.cohorts import rows, write

ROWS = rows((1, 0, "A"), (2, 0, "B"))

RESHARD = """
import os, sys
from meds_lightning.cli import reshard
from meds_lightning.source import resharding

write_shard = resharding.write_shard

def write_and_signal(*args, **kwargs):
    write_shard(*args, **kwargs)
    os.kill(os.getpid(), int(sys.argv[1]))

resharding.write_shard = write_and_signal
reshard.run("reshard", sys.argv[2:])
"""
PREDICT = """
import os, pathlib, sys
import pyarrow as pa
from meds_lightning.cache import OWNER
from meds_lightning.trainer.predictions.output import write_tables

def tables():
    yield pa.table({"subject_id": [1]})
    os.kill(os.getpid(), int(sys.argv[1]))

write_tables(pathlib.Path(sys.argv[2]), tables(), OWNER)
"""


def exit_status(program, number, *paths):
    command = [sys.executable, "-c", program, str(int(number)), *map(str, paths)]
    return subprocess.run(command, timeout=300, check=False).returncode


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def folders(tmp_path):
    return write(ROWS, tmp_path / "source" / "a.parquet").parent, tmp_path / "out"


def test_a_terminated_reshard_leaves_nothing(tmp_path, folders):
    assert exit_status(RESHARD, signal.SIGTERM, *folders) == 128 + signal.SIGTERM
    assert names(tmp_path) == ["source"]


def test_a_killed_reshard_leaves_a_private_folder_in_sight_until_the_next_run(tmp_path, folders):
    assert exit_status(RESHARD, signal.SIGKILL, *folders) == -signal.SIGKILL
    assert names(tmp_path) == ["out.unfinished", "source"]
    assert (tmp_path / "out.unfinished").stat().st_mode & 0o077 == 0

    reshard.run("reshard", list(map(str, folders)))
    assert names(tmp_path) == ["out", "source"]
    assert pl.read_parquet(tmp_path / "out" / "data").equals(ROWS)


def test_killed_predictions_stay_in_sight_until_the_next_run(tmp_path):
    path = tmp_path / "fold [1].parquet"
    assert exit_status(PREDICT, signal.SIGKILL, path) == -signal.SIGKILL
    [left] = tmp_path.iterdir()
    assert left.name.startswith(path.name)
    assert left.suffix == ".unfinished"
    assert left.stat().st_mode & 0o077 == 0

    (tmp_path / "fold [1].parquet.notes.unfinished").touch()
    write_tables(path, iter([pa.table({"subject_id": [2]})]), OWNER)
    assert names(tmp_path) == [path.name, "fold [1].parquet.notes.unfinished"]
    assert pl.read_parquet(path, glob=False)["subject_id"].to_list() == [2]
