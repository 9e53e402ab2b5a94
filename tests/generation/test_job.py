"""The same files however the work is cut, after a crash too, and never another job's."""

import json
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import Callback, callbacks

from meds_lightning import NextCodeModel
from meds_lightning.errors import MismatchError, SettingError, SettingWarning
from meds_lightning.generation import folder, report, tables
from meds_lightning.generation.parts import Parts
from tests.generation.chains import TOKENS, files, generate, trajectories, ward_chain, write_ward
from tests.trainer.probes import fit

TASK = {"n_futures": 5, "outcome": "DEATH", "stop_codes": "DISCHARGE", "horizon": "9d"}


@pytest.fixture
def data(data):
    data.batch_size = 2
    return data


def subjects_seen(model):
    return set(torch.cat([batch.subject_id for batch in model.batches]).tolist())


@pytest.mark.parametrize("estimator", ["count", "reach"])
def test_batches_and_rows_do_not_matter(ward, data, monkeypatch, estimator):
    monkeypatch.setattr(tables, "_GROUP_ROWS", 7)
    task = TASK | {"n_futures": 11, "estimator": estimator}
    expected = files(generate(ward_chain(data), data, **task))
    for number, (max_rows, settings) in enumerate(
        [(1, {"batch_size": 3}), (12, {"group_by_length": True}), (30, {"padding_side": "left"})]
    ):
        other = ward.data(labelled=True, transforms=TOKENS, max_seq_len=16, **settings)
        out = generate(ward_chain(data), other, str(number), max_rows=max_rows, **task)
        assert files(out) == expected
    assert pq.read_metadata(out / "predictions.parquet").num_rows == 7


def test_a_future_depends_on_the_seed_and_not_on_other_samples_or_futures(data, tmp_path):
    expected = trajectories(generate(ward_chain(data), data, **TASK))
    fewer = write_ward(tmp_path / "fewer", 4).data(labelled=True, transforms=TOKENS)
    found = trajectories(generate(ward_chain(data), fewer, "a", **TASK | {"n_futures": 3}))
    assert found.equals(expected.filter(pl.col("subject_id") <= 4, pl.col("future") < 3))
    reseeded = trajectories(generate(ward_chain(data), data, "b", seed=1, **TASK))
    assert not reseeded.equals(expected)


class Killed(Exception):
    pass


def crash(data, **settings):
    """The job dies when it comes to subject 5, after two batches."""
    model = ward_chain(data)
    next_logits = model.next_logits

    def dying(batch):
        if 5 in batch.subject_id:
            raise Killed
        return next_logits(batch)

    model.next_logits = dying
    with pytest.raises(Killed):
        generate(model, data, **TASK | settings)


@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_job_that_is_started_again_does_only_what_is_missing(data, batch_size, capsys):
    expected = files(generate(ward_chain(data), data, "whole", **TASK))
    crash(data)
    assert not list(Path("out").rglob("*.parquet"))
    model, data.batch_size = ward_chain(data), batch_size
    assert files(generate(model, data, **TASK)) == expected
    assert subjects_seen(model) == {5, 6, 7}

    model, _ = ward_chain(data), capsys.readouterr()
    assert files(generate(model, data, **TASK)) == expected
    assert not model.batches
    assert "35 futures of 7 samples" in capsys.readouterr().err


def test_a_crash_while_the_tables_are_written_loses_no_future(data, monkeypatch):
    expected = files(generate(ward_chain(data), data, "whole", **TASK))
    write_tables = folder.write_tables

    def breaking(path, groups, *more):
        def cut_short():
            yield next(groups)
            raise Killed

        write_tables(path, cut_short() if path.stem == "2" else groups, *more)

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(folder, "write_tables", breaking)
        generate(ward_chain(data), data, **TASK)
    assert sorted(p.name for p in Path("out").rglob("*.parquet")) == ["0.parquet", "1.parquet"]
    model = ward_chain(data)
    assert files(generate(model, data, **TASK)) == expected
    assert not model.batches


def test_what_was_damaged_or_deleted_is_drawn_again(data):
    expected = files(generate(ward_chain(data), data, "whole", **TASK))
    crash(data)
    part = Path("out/unfinished/10-20.safetensors")
    part.write_bytes(part.read_bytes()[:-8])
    model = ward_chain(data)
    assert files(generate(model, data, **TASK)) == expected
    assert subjects_seen(model) == {3, 4, 5, 6, 7}
    Path("out/trajectories/held_out/3.parquet").unlink()
    assert files(generate(model, data, **TASK)) == expected


def test_parts_that_overlap_count_once(tmp_path):
    for name in ("0-4", "0-6", "4-8", "5-7", "12-13"):
        (tmp_path / f"{name}.safetensors").touch()
    parts = Parts(tmp_path, 20)
    assert parts.missing(5) == [range(8, 10), range(10, 12), range(13, 15), range(15, 20)]
    assert [used for _, used in parts.once_each()][:3] == [range(4), range(4, 6), range(6, 8)]


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_progress_is_shown_within_a_batch(data, monkeypatch, capsys, bar):
    if bar == "RichProgressBar":
        pytest.importorskip("rich")
    monkeypatch.setattr(report, "_INTERVAL", 0)
    options = {"enable_progress_bar": True, "callbacks": getattr(callbacks, bar)()}
    generate(ward_chain(data), data, options=options, **TASK)
    assert "Futures on this rank: 100% 35/35" in capsys.readouterr().out


def test_a_limit_on_batches_leaves_the_job_unfinished(data):
    with pytest.warns(SettingWarning, match="25 of 35 futures are missing"):
        out = generate(ward_chain(data), data, options={"limit_predict_batches": 1}, **TASK)
    assert not list(out.rglob("*.parquet"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("seed", 1), ("temperature", 0.5), ("n_futures", 6), ("max_new_tokens", 9)],
        *[("horizon", "8d"), ("outcome", "DISCH"), ("stop_codes", None), ("estimator", "reach")],
    ],
)
def test_other_settings_are_refused(data, name, value):
    crash(data)
    before = files(Path("out"))
    with pytest.raises(MismatchError, match=f"another job:\n  {name}: "):
        generate(ward_chain(data), data, **TASK | {name: value})
    assert files(Path("out")) == before


def test_other_weights_or_data_are_refused(ward, data, tmp_path):
    generate(ward_chain(data), data, **TASK)
    with pytest.raises(MismatchError, match="weights: "):
        generate(ward_chain(data, 0.11), data, **TASK)
    with pytest.raises(MismatchError, match="precision: "):
        generate(ward_chain(data), data, options={"precision": "64-true"}, **TASK)
    settings = {"labelled": True, "transforms": TOKENS, "max_seq_len": 16}
    for name, other in {
        "max_seq_len": ward.data(**settings | {"max_seq_len": 8}),
        "samples": ward.data(**settings, max_history="3d"),
        "predict_split": ward.data(**settings, predict_split="all"),
        "data": write_ward(tmp_path / "other", 6).data(**settings),
    }.items():
        with pytest.raises(MismatchError, match=f"{name}: "):
            generate(ward_chain(data), other, **TASK)


def test_the_same_weights_in_other_heads_are_refused(data):
    first, second = (NextCodeModel(data.vocab_size, n_heads=n) for n in (1, 2))
    second.load_state_dict(first.state_dict())
    generate(first, data, max_new_tokens=1, n_futures=1)
    with pytest.raises(MismatchError, match="job:\n  hyperparameters: "):
        generate(second, data, max_new_tokens=1, n_futures=1)


def test_a_job_that_did_nothing_gives_way(data):
    class Kill(Callback):
        def on_predict_batch_start(self, *_):
            raise Killed

    with pytest.raises(Killed):
        generate(ward_chain(data), data, options={"callbacks": [Kill()]}, seed=1, **TASK)
    assert Path("out/futures.json").exists()
    assert (generate(ward_chain(data), data, **TASK) / "predictions.parquet").exists()


def test_a_newer_format_is_refused(data):
    manifest = generate(ward_chain(data), data, **TASK) / "futures.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(MismatchError, match="Upgrade"):
        generate(ward_chain(data), data, **TASK)


@pytest.mark.parametrize("name", ["predictions.parquet", "futures.json", "unfinished/notes.txt"])
def test_a_users_files_are_left_alone(data, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    with pytest.raises(SettingError, match="Choose another folder"):
        generate(ward_chain(data), data, **TASK)
    assert files(Path("out")) == {name: b"mine"}


@pytest.mark.filterwarnings("ignore::meds_lightning.errors.SettingWarning")
def test_ckpt_path_is_the_models_own_and_its_fit_is_checked(ward, data):
    pretraining = ward.data(transforms=TOKENS, max_seq_len=16)
    trained = fit(pretraining, NextCodeModel(data.vocab_size), max_epochs=1)
    trained.trainer.save_checkpoint("model.ckpt")
    expected = files(generate(trained, data, "trained", max_new_tokens=5))
    fresh = NextCodeModel(data.vocab_size)
    assert files(generate(fresh, data, ckpt_path="model.ckpt", max_new_tokens=5)) == expected
    other = ward.data(labelled=True, transforms=TOKENS, normalization="none")
    with pytest.raises(MismatchError, match="another fit"):
        generate(fresh, other, "other", ckpt_path="model.ckpt", max_new_tokens=5)


@pytest.mark.filterwarnings("error::meds_lightning.errors.SettingWarning")
def test_futures_that_may_be_another_models_are_not_reused_in_silence(data):
    def plain(death):
        return SimpleNamespace(next_logits=ward_chain(data, death).next_logits)

    generate(plain(0.1), data, **TASK)
    with pytest.warns(SettingWarning, match="35 futures .* SimpleNamespace has no state_dict"):
        generate(plain(0.7), data, **TASK)
    for _ in range(2):
        generate(ward_chain(data), data, "known", **TASK)
