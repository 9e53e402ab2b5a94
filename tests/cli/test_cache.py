import re
import shutil

import pytest

from meds_lightning import FilterRareCodes
from meds_lightning.cache import Cache
from meds_lightning.cli import cache
from meds_lightning.errors import MissingPathError, SettingError
from tests.cache.jobs import prepare, toy
from tests.cohorts import random_cohort


@pytest.fixture
def run(capsys):
    def run(*args):
        cache.run("cache", list(map(str, args)))
        return capsys.readouterr().out

    return run


def unfinished(folder):
    with pytest.raises(ZeroDivisionError):
        Cache(folder).entry("half", settings={}, sources={}, origin=folder, build=lambda _: 1 / 0)


def test_list_shows_settings_size_and_date_however_the_folder_is_named(tmp_path, run):
    root = random_cohort(seed=0).write(tmp_path / "meds").root
    entry = prepare(root, root / ".meds_lightning", FilterRareCodes(7)).entry
    shown = run("list", root / ".meds_lightning")
    size = re.search(rf"{entry.key}  ([\d.]+)kB  20\d\d-\d\d-\d\d \d\d:\d\d  complete", shown)[1]
    n_bytes = sum(path.stat().st_size for path in entry.path.iterdir())
    assert float(size) * 1_000 == pytest.approx(n_bytes, rel=0.01)
    assert f"source: {root}\n" in shown
    assert "transforms: [FilterRareCodes(min_subjects=7, " in shown
    assert run("list", root) == run("list", "--data.data_dir", root) == shown
    assert run("list", "--cache_dir", entry.path.parent) == shown
    assert run(f"--data.cache_dir={entry.path.parent}", "list") == shown


def test_list_tells_states_apart_and_sums_up_many_of_a_kind(tmp_path, run):
    for number in range(9):
        toy(tmp_path, str(number), "signal", f"/runs/{number}.txt")
    (toy(tmp_path).path / "first").unlink()
    unfinished(tmp_path)
    shown = run("list", tmp_path)
    assert re.findall(r"^([a-z]+)-.* (\w+)$", shown, re.MULTILINE) == [
        ("half", "unfinished"),
        ("signal", "complete"),
        ("toy", "damaged"),
    ]
    assert re.search(r"signal-\* \(9 entries\).*\n  source: /runs\n", shown)
    assert shown.splitlines()[-1].startswith("11 entries, ")


def test_remove_takes_names_or_their_starts(tmp_path, run):
    first, second, third = toy(tmp_path, "a"), toy(tmp_path, "b"), toy(tmp_path, kind="other")
    assert run("remove", tmp_path, first.key).startswith("Removed 1 entry, ")
    assert run("remove", "--cache_dir", tmp_path, "other").startswith("Removed 1 entry, ")
    assert [entry.path.exists() for entry in (first, second, third)] == [False, True, False]


@pytest.mark.parametrize("name", ["typo", "", "..", "*"])
def test_a_name_that_matches_nothing_removes_nothing(tmp_path, run, name):
    entry = toy(tmp_path)
    with pytest.raises(SettingError, match="No entry"):
        run("remove", tmp_path, entry.key, name)
    assert entry.path.exists()


def test_remove_deletes_all_of_ours_and_nothing_else(tmp_path, run):
    folder, elsewhere = tmp_path / "cache", toy(tmp_path / "elsewhere")
    shutil.copytree(elsewhere.path, folder / "my backup")
    (folder / elsewhere.key).symlink_to(elsewhere.path)
    for name in ("notes.txt", "poetry.lock", f"events-{'0' * 24}/manifest.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    theirs = set(tmp_path.rglob("*"))

    (toy(folder, "b").path / "link").symlink_to(folder / "my backup")
    unfinished(folder)
    Cache(folder).fingerprint([folder / "notes.txt"])
    (folder / f"gone-{'0' * 24}.lock").touch()
    assert run("remove", folder).startswith("Removed 2 entries, ")
    assert set(tmp_path.rglob("*")) == theirs


def test_a_folder_without_a_cache(tmp_path, run):
    assert run("list", tmp_path).startswith("0 entries")
    with pytest.raises(MissingPathError, match="typo does not exist"):
        run("remove", tmp_path / "typo")
    assert not list(tmp_path.iterdir())
