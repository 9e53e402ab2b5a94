import json
import os
import re
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from html import unescape

import numpy as np
import polars as pl
import pytest

from meds_lightning.cli.main import main
from meds_lightning.errors import MEDSWarning
from tests.cohorts import Cohort, labels, rows, write
from tests.inspection.summary.wards import FIRST_ID, ward

ODD = '<script>document.title="ran"</script><img src="x.png"> $\\frac{$ & {{ 7*7 }} 脈'
STEERING = "\x1b[2J\u202eA\nB"


@pytest.fixture
def inspect(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["meds-lightning", "inspect", *map(str, args)])
        monkeypatch.setattr(sys, "path", [*sys.path])
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        main()
        return capsys.readouterr()

    return run


def arguments(cohort):
    return "--data.data_dir", cohort.root, "--data.task_labels_dir", cohort.root / "labels"


@pytest.fixture
def odd(tmp_path):
    """A code, a description, a class and a split that look like markup. The code is a leak."""

    def plant(number, outcome):
        return [(1, ODD, number)] * (outcome == ODD) + [(2, STEERING, number)] * 2

    splits = ["train"] * 90 + ["_<b>$x^$</b>"] * 30
    cohort = ward([ODD, "plain", "plain"] * 40, plant, "categorical_value", splits)
    described = pl.DataFrame({"code": [ODD, STEERING], "description": [f"</td>{ODD}", STEERING]})
    write(described, tmp_path / "odd" / "metadata" / "codes.parquet")
    return cohort.write(tmp_path / "odd")


def test_a_first_run_prints_no_id_and_no_small_count(inspect, tmp_path, recwarn):
    pytest.importorskip("matplotlib")
    cohort = ward([True, False] * 22, lambda n, _: [(1, "HR", float("inf"))] * (n < 7))
    splits = dict.fromkeys(range(FIRST_ID, FIRST_ID + 37), "train")
    out, err = inspect(
        *arguments(replace(cohort, splits=splits).write(tmp_path / "x")), "--html=r.html"
    )
    assert re.search(r"train +37 +37 +0.0%", out)
    assert re.search("all +hidden +subjects in no split", out)
    assert [str(each.message) for each in recwarn if issubclass(each.category, MEDSWarning)] == []
    page = re.sub(r'src="[^"]*"', "", (tmp_path / "r.html").read_text())
    for text in out, err, page:
        assert str(FIRST_ID)[:5] not in text
        assert not re.search(r"(?<![\d.,/])\b(7|44)\s+(sub|lab|val)", text)


def test_reads_the_yaml_of_fit(inspect, odd, tmp_path):
    data = {"class_path": "MEDSDataModule", "init_args": {"data_dir": str(odd.root)}}
    (tmp_path / "fit.yaml").write_text(json.dumps({"model": "NextCodeModel", "data": data}))
    out, _ = inspect("--config", "fit.yaml", "--data.max_seq_len=3", "--min_count=31")
    assert "random, up to 3 measurements" in out
    assert re.search(r"</b> +hidden +hidden", out)


def test_codes_stay_text_on_the_terminal(inspect, odd):
    for extra in [], ["--subject", FIRST_ID]:
        out, _ = inspect(*arguments(odd), *extra)
        assert ODD in out
        assert r"\x1b[2J\u202eA\nB" in out
        assert all(line.isprintable() for line in out.split("\n"))


def test_subject_prints_its_samples_decoded(inspect, tmp_path):
    entries = [(1, None, "SEX//F"), (1, 0, "HR", 60), (1, 1, "HR", 0), (1, 1, "FLUID")]
    entries += [(1, 2.5, "HR", 120), (1, 4, "LATER"), (2, 0, "OTHER")]
    cohort = Cohort(rows(*entries), None, labels((1, 3, True), (1, -1, False))).write(tmp_path)
    out, _ = inspect(*arguments(cohort), "--subject=1", "--data.max_seq_len=3")
    assert [" ".join(line.split()) for line in out.splitlines() if line] == [
        "Subject 1 is in train, with 2 sample(s).",
        "Sample 0: measurements 2 to 4 of 4",
        "prediction_time: 2020-01-04 00:00:00",
        "boolean_value: True",
        "age_years: -1.0",
        "static_id code value numeric_value description",
        "5 SEX//F",
        "time id code value numeric_value time_delta_days description",
        "2020-01-02 00:00:00 2 HR 0 -1.22474 1",
        "2020-01-02 00:00:00 1 FLUID 0",
        "2020-01-03 12:00:00 2 HR 120 1.22474 1.5",
        "Sample 1: no visible history",
        "prediction_time: 2019-12-31 00:00:00",
        "boolean_value: False",
        "age_years: -1.0",
        "static_id code value numeric_value description",
        "5 SEX//F",
    ]
    for mode, length in [("SEM", 3), ("packed", 4)]:
        settings = f"--data.batch_mode={mode}", f"--data.max_seq_len={length}"
        out, _ = inspect(
            "--data.data_dir",
            tmp_path,
            "--subject=1",
            *settings,
            "--data.static_inclusion_mode=prepend",
            "--data.seq_sampling_strategy=from_start",
        )
        assert re.findall(r"(static|2020\S+) .*?([A-Z/]{2,})", out) == [
            ("static", "SEX//F"),
            ("2020-01-01", "HR"),
            ("2020-01-02", "HR"),
            ("2020-01-02", "FLUID"),
        ]
    assert "no usable label" in inspect(*arguments(cohort), "--subject=2").out
    for absent in 3, 10**30:
        with pytest.raises(SystemExit, match=f"no subject {absent} in"):
            inspect(*arguments(cohort), "--subject", absent)


def test_html_replaces_nothing_but_an_earlier_report(inspect, odd, tmp_path):
    pytest.importorskip("matplotlib")
    shard = odd.root / "data" / "0.parquet"
    content = shard.read_bytes()
    (tmp_path / "link.html").symlink_to(shard)
    (tmp_path / "folder.html").mkdir()
    for target in shard, shard.with_stem("new"), "link.html", "folder.html":
        with pytest.raises(SystemExit, match=r"ends in \.html|is not an earlier report"):
            inspect(*arguments(odd), "--html", target)
    with pytest.raises(SystemExit, match="cannot be written"):
        inspect(*arguments(odd), "--html", shard / "r.html")
    assert shard.read_bytes() == content

    inspect(*arguments(odd), "--html=new/r.html")
    inspect(*arguments(odd), "--html=new/r.html", "--data.max_seq_len=77", "--subject", FIRST_ID)
    page = (tmp_path / "new" / "r.html").read_text("utf-8")
    assert "up to 77 measurements" in page
    assert str(FIRST_ID) not in page


def test_html_without_the_extra_says_how_to_get_it(inspect, odd, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match=r"pip install '\.\[report\]'"):
        inspect(*arguments(odd), "--html=r.html")
    assert "Label balance" in inspect(*arguments(odd)).out


def test_another_front_end_gets_its_short_report(inspect, tmp_path):
    for subject in range(10):
        np.save(tmp_path / f"sub-{subject}.npy", np.random.default_rng(subject).random((8, 3)))
    data = "--data=SignalDataModule", f"--data.data_dir={tmp_path}", "--data.window=4"
    data += ("--data.pattern=sub-{subject}.npy",)
    assert "train" in inspect(*data).out
    with pytest.raises(SystemExit, match="--html and --subject are for MEDSDataModule"):
        inspect(*data, "--html=r.html")


# Looks at the page from outside, since the page's own policy lets no script run.
PROBE = """<iframe src="r.html" width="1200" height="900" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  document.querySelector('pre').textContent = JSON.stringify({
    title: page.title,
    tags: [...new Set(all('*').map(element => element.localName))],
    cells: all('td').map(cell => cell.textContent),
    keys: all('.key').map(key => key.textContent),
    images: all('img').map(image => image.naturalWidth),
    links: all('[src], [href]').map(element => (element.src || element.href).slice(0, 5)),
    overflows: page.documentElement.scrollWidth > 1200,
  })"></iframe><pre></pre>"""


def test_the_page_in_a_browser(inspect, odd, tmp_path):
    pytest.importorskip("matplotlib")
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    inspect(*arguments(odd), "--html=r.html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--allow-file-access-from-files",
        "--dump-dom",
    ] + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    page = json.loads(unescape(re.search("<pre>(.*)</pre>", dom)[1]))

    assert page["title"] == "The data before training"
    assert not {"script", "b"} & set(page["tags"])
    assert {ODD, f"</td>{ODD}", r"\x1b[2J\u202eA\nB"} <= set(page["cells"])
    assert page["keys"] == ["train", "_<b>$x^$</b>"]
    assert len(page["images"]) > 2
    assert all(page["images"])
    assert set(page["links"]) == {"data:"}
    assert not page["overflows"]
