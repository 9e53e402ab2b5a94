"""The cache: one file for each run, and never a stale one."""

import hashlib
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import safetensors

from meds_lightning import PatientSplit
from meds_lightning.errors import DataError, MismatchError
from meds_lightning.signals import runs, tokens
from tests.signals.studies import assert_serves, module, recording, write_study

PATCHES = [0, 1, 1, 2, 0, 1]


def cached(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*.safetensors")}


def test_each_run_has_one_file_that_says_what_it_is(tmp_path):
    study = write_study(tmp_path)
    module(tmp_path, patches=PATCHES).prepare_data()
    assert len(cached(tmp_path)) == len(study)
    for path in cached(tmp_path):
        with safetensors.safe_open(path, "np") as file:
            about, shape = file.metadata(), file.get_tensor("tokens").shape
        source = tmp_path / f"sub-{about['subject']}/run-{about['run']}.npy"
        assert about["source_sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
        assert about["assignment_sha256"] == hashlib.sha256(np.array(PATCHES, "<i8")).hexdigest()
        assert (about["n_patches"], about["version"]) == ("3", "1")
        assert "deviation" in about["method"]
        assert shape == (len(np.load(source)), 3)


def test_a_run_edited_in_place_is_rebuilt_alone_with_a_log_line(tmp_path, caplog):
    study, path = write_study(tmp_path), tmp_path / "sub-002/run-b.npy"
    caplog.set_level("INFO", "meds_lightning.signals")
    data = module(tmp_path)
    data.setup()
    before, stat = cached(tmp_path), path.stat()
    assert not caplog.messages
    study["002", "b"] = study["002", "b"][::-1]
    np.save(path, study["002", "b"])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    data.setup()
    assert len(cached(tmp_path).items() - before.items()) == 1
    named = [(each.levelname, str(path) in each.message) for each in caplog.records]
    assert named == [("WARNING", False), ("INFO", True)]
    assert_serves(data, study)


def test_a_first_release_run_resumes_unless_its_channels_were_amplified(tmp_path, monkeypatch):
    def loader(name):
        return module(tmp_path / name, split=PatientSplit((1, 0))).train_dataloader()

    write_study(tmp_path / "clean")
    study = write_study(tmp_path / "flat")
    study["9", "a"][:, 0] = 1000 + 1e-5 * np.random.default_rng(0).normal(size=len(study["9", "a"]))
    np.save(tmp_path / "flat/sub-9/run-a.npy", study["9", "a"])
    with monkeypatch.context() as first_release:
        first_release.setattr(tokens, "_RESOLUTION", 0)
        first_release.setattr(runs, "_VERSION", 1)
        states = {name: loader(name).state_dict() for name in ("clean", "flat")}
        assert_serves(module(tmp_path / "flat"), study)
    loader("clean").load_state_dict(states["clean"])
    with pytest.raises(MismatchError, match="1 nearly constant channel"):
        loader("flat").load_state_dict(states["flat"])
    monkeypatch.delattr(runs, "open_recording")
    study["9", "a"][:, 0] = 0
    assert_serves(data := module(tmp_path / "flat"), study)
    assert "1 constant channel(s)" in data.front_end.report()


def test_other_windows_splits_and_places_reuse_the_cache(tmp_path):
    write_study(tmp_path / "here")
    module(tmp_path / "here").prepare_data()
    moved = (tmp_path / "here").rename(tmp_path / "there")
    before = cached(moved)
    module(moved, window=3, stride=1, split=PatientSplit(seed=3), batch_size=5).setup()
    assert cached(moved) == before


def test_other_patches_never_get_the_old_tokens(tmp_path):
    study = write_study(tmp_path)
    for patches in (PATCHES, PATCHES[::-1]):
        np.save(tmp_path / "patches.npy", patches)
        assert_serves(module(tmp_path, patches=tmp_path / "patches.npy"), study, patches)


@pytest.mark.parametrize("damage", ["swap", "truncate", "flip", "remove"])
def test_a_damaged_file_is_rebuilt(tmp_path, damage):
    study = write_study(tmp_path, runs="a")
    module(tmp_path).prepare_data()
    victim, other, *_ = cached(tmp_path)
    content = victim.read_bytes()
    spoiled = {"swap": other.read_bytes(), "truncate": content[:-8], "flip": content[:-1] + b"\x01"}
    victim.write_bytes(spoiled[damage]) if damage in spoiled else victim.unlink()
    with pytest.warns(UserWarning, match="damaged"):
        assert_serves(module(tmp_path), study)
    assert victim.read_bytes() == content


def test_a_refused_run_leaves_no_file_and_the_rest_is_kept(tmp_path):
    study = write_study(tmp_path)
    np.save(tmp_path / "sub-9/run-b.npy", study["9", "b"] * np.nan)
    with ThreadPoolExecutor(1) as pool, pytest.raises(DataError, match=r"sub-9/run-b\.npy"):
        module(tmp_path, executor=pool).prepare_data()
    kept = cached(tmp_path)
    assert len(kept) == len(study) - 1
    np.save(tmp_path / "sub-9/run-b.npy", study["9", "b"])
    assert_serves(module(tmp_path), study)
    assert kept.items() < cached(tmp_path).items()


def test_processes_make_the_same_bytes_as_threads_and_a_hit_needs_neither(tmp_path):
    write_study(tmp_path / "runs")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        data = module(tmp_path / "runs", patches=PATCHES, cache_dir=tmp_path / "a", executor=pool)
        data.prepare_data()
        assert not pool.submit(eval, "'torch' in __import__('sys').modules").result()
    data.setup()
    module(tmp_path / "runs", patches=PATCHES, cache_dir=tmp_path / "b").prepare_data()
    a, b = ({p.parent.name: p.read_bytes() for p in cached(tmp_path / name)} for name in "ab")
    assert a == b != {}


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_mapped_runs_hold_no_descriptors_and_outlive_the_cache(tmp_path):
    study = write_study(tmp_path, subjects=[f"{n:02}" for n in range(20)])
    data = module(tmp_path)
    data.prepare_data()
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    data.dataset("all")
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
    shutil.rmtree(tmp_path / ".meds_lightning")
    assert_serves(data, study)


def test_the_cache_command_lists_runs(tmp_path):
    np.save(tmp_path / "only.npy", recording())
    module(tmp_path, pattern="{subject}.npy").prepare_data()
    command = [sys.executable, "-m", "meds_lightning", "cache", "list", ".meds_lightning"]
    assert "signal" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
