"""The reference of the Python API, as `make docs` builds it."""

import inspect
import re
import subprocess
import sys
from importlib import import_module

import pytest

from meds_lightning import errors
from tests.conftest import REPOSITORY

PACKAGES = ["", ".models", ".evaluation", ".generation", ".trajectories", ".signals"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    for module in ("mkdocs", "material", "mkdocstrings"):
        pytest.importorskip(module, reason="The manual needs the `docs` extra.")
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    return folder


def headings(site, level):
    """The dotted paths that head the reference's entries, in the order of the site's menu."""
    pages = re.findall(r'href="(api/\w+\.html)"', (site / "index.html").read_text())
    text = "".join((site / page).read_text() for page in dict.fromkeys(pages))
    return re.findall(rf'<h{level} id="(meds_lightning\.[\w.]+)"', text)


def test_the_data_module_comes_first_with_its_arguments(site):
    assert headings(site, 2)[0] == "meds_lightning.MEDSDataModule"
    page = (site / "api/data.html").read_text()
    for argument in ("data_dir", "max_seq_len", "batch_size"):
        assert f"<code>{argument}</code>" in page


def test_each_exported_name_stands_once_under_a_topic(site):
    exported = {name for name, _ in inspect.getmembers(errors, inspect.isclass)}
    for package in PACKAGES:
        exported.update(import_module(f"meds_lightning{package}").__all__)
    listed = [path.rpartition(".")[2] for path in headings(site, 2)]
    assert sorted(listed) == sorted(exported), "Correct TOPICS in docs/tools/pages.py."


def test_only_members_that_users_call_are_listed(site):
    members = {tuple(path.split(".")[-2:]) for path in headings(site, 3)}
    assert {("MEDSDataModule", "vocab_size"), ("MEDSBatch", "to"), ("Transform", "apply")} < members
    owners, names = map(set, zip(*members, strict=True))
    assert not owners & {"FilterRareCodes", "PatientSplit", "Grid", "MEDSCLI", "DataError"}
    assert not names & {"files_by_folder", "pipeline_traits", "front_end", "task_tensors"}
    assert [name for name in names if name.startswith("_")] == []
