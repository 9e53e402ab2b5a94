"""Users' own `Field`s and `Target`s, `shots` and `batch.training`."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
import torch

from meds_lightning import Field, MEDSEncoder, Target, TemporalSplit, TimelineTokens
from meds_lightning.errors import SettingError
from tests.checks import assert_same_batch, assert_same_batches
from tests.cohorts import day
from tests.trainer.probes import Probe, trainer

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")

DAY = 86_400_000_000


@dataclass(frozen=True)
class Echo(Field):
    what: str
    per, causal = "token", True

    def compute(self, window):
        rows = getattr(window, self.what)
        assert len(rows) == window.stop
        assert not rows.flags.writeable
        return rows[window.start :]


@dataclass(frozen=True)
class Extent(Field):
    per = "window"

    def compute(self, window):
        return [len(window.code), window.start, window.stop, window.time.max(initial=0)]


@dataclass(frozen=True)
class WholeExtent(Extent, Target):
    pass


@dataclass(frozen=True)
class Noise(Field):
    per = "window"

    def compute(self, window):
        return window.rng.random()


ECHOES = {f"own_{name}": Echo(name) for name in ("code", "time", "numeric_value")}


@pytest.mark.parametrize("mode", ["SM", "SEM", "packed"])
@pytest.mark.parametrize("statics", ["include", "prepend"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("labelled", [False, True])
def test_tokens_are_laid_out_like_code(cohort, mode, statics, side, labelled):
    layout = {"batch_mode": mode, "static_inclusion_mode": statics, "padding_side": side}
    window = {"max_seq_len": 7, "batch_size": 1 + 4 * labelled, "include_time": True}
    for batch in cohort.data(labelled, fields=ECHOES, **layout, **window).train_dataloader():
        time, timed = batch.time, batch.mask
        static = torch.zeros_like(time).bool() if statics == "include" else batch.static_mask
        if mode == "SEM":
            time, static = time[..., None], static[..., None]
        timed = timed & ~static
        assert batch["own_code"].equal(batch.code * timed)
        assert batch["own_time"].equal(time * timed)
        value = batch.numeric_value.masked_fill(~batch.numeric_value_mask, torch.nan)
        expected = value.masked_fill(~timed, 0)
        torch.testing.assert_close(batch["own_numeric_value"], expected, equal_nan=True)


@pytest.mark.parametrize("mode", ["SM", "SEM", "packed"])
def test_a_field_sees_the_visible_history_and_no_more(cohort, mode):
    settings = {"max_history": "90d", "max_seq_len": 3, "transforms": [TimelineTokens()]}
    data = cohort.data(True, fields={"seen": Extent()}, batch_mode=mode, **settings)
    for batch in data.train_dataloader():
        samples = zip(batch.subject_id, batch.prediction_time, batch["seen"].tolist(), strict=True)
        for subject, now, (n_rows, _, stop, latest) in samples:
            times = cohort.rows.filter(subject_id=subject.item())["time"].drop_nulls().to_physical()
            visible = times.filter((times <= now.item()) & (times > now.item() - 90 * DAY))
            has_start = len(visible) > 0 and visible.min() == times.min()
            assert n_rows == stop == len(visible) + has_start
            assert latest == (visible.max() or 0)


def test_a_target_runs_on_to_the_cut_and_a_field_stops_with_its_window(cohort):
    fields, split = {"past": Extent(), "all": WholeExtent()}, TemporalSplit(day(450), day(700))
    for batch in cohort.data(fields=fields, split=split, max_seq_len=4).train_dataloader():
        for number, subject in enumerate(batch.subject_id.tolist()):
            known = cohort.rows.filter(pl.col("time") < day(450), subject_id=subject)
            start = batch.window_start[number].item()
            stop = start + batch.mask[number].sum().item()
            assert batch["past"][number, :3].tolist() == [stop, start, stop]
            latest = known["time"].to_physical().max()
            assert batch["all"][number].tolist() == [len(known), start, stop, latest]


def test_the_generator_follows_the_seed_the_sample_and_the_training_epoch(cohort):
    def drawn(loader):
        return {
            i.item(): x.item() for b in loader for i, x in zip(b.subject_id, b["x"], strict=True)
        }

    data, other = (cohort.data(fields={"x": Noise()}, batch_size=size) for size in (3, 8))
    loader = data.train_dataloader()
    first, second = drawn(loader), drawn(loader)
    assert first == drawn(other.train_dataloader())
    reseeded = drawn(cohort.data(fields={"x": Noise()}, seed=1).train_dataloader())
    assert len({*first.values(), *second.values(), *reseeded.values()}) == 3 * len(first)
    everyone = other.dataset("all")
    everyone.set_epoch(2)
    assert drawn(data.val_dataloader()).items() <= drawn(everyone.get_dataloader()).items()


def test_a_checkpoint_wants_a_field_again_and_forgets_a_target(cohort):
    fields, running = {"x": Noise(), **ECHOES}, trainer(max_steps=1)
    running.fit(Probe(), cohort.data(fields=fields | {"all": WholeExtent()}))
    running.save_checkpoint("last.ckpt")
    with pytest.raises(SettingError, match="Pass the object itself"):
        cohort.data(fitted_from="last.ckpt").setup()

    dataset = cohort.data(True, fitted_from="last.ckpt", fields=fields).dataset("held_out")
    encoder = MEDSEncoder("last.ckpt", fields=fields | {"all": WholeExtent()})
    index = dataset.labels_df.select("subject_id", "prediction_time")
    [served] = dataset.get_dataloader(batch_size=100)
    encoded = encoder.encode(cohort.rows, index)
    torch.testing.assert_close(encoded.field_tensors, served.field_tensors, equal_nan=True)


def test_shared_windows_take_only_causal_tokens(cohort):
    shared = {"labelled": True, "seq_sampling_strategy": "shared"}
    batch = next(iter(cohort.data(fields=ECHOES, **shared).train_dataloader()))
    assert batch["own_code"].equal(batch.code)

    class Undeclared(Echo):
        causal = False

    class ByWindow(Extent):
        causal = True

    for field in (Undeclared("code"), ByWindow()):
        with pytest.raises(SettingError, match="'x' does not go with 'shared'"):
            cohort.data(fields={"x": field}, **shared)
    with pytest.raises(SettingError, match="'x' is a Target"):
        cohort.data(True, fields={"x": WholeExtent()})


@pytest.mark.parametrize(
    ("kind", "result", "message"),
    [
        ("row", lambda window: window.code, "per = 'token' or per = 'window'"),
        ("token", lambda window: window.code, "an element for each row"),
        ("token", lambda window: 1, r"the shape \(\)"),
        ("window", lambda window: window.code, "one shape"),
        ("window", lambda window: None, "gave object"),
    ],
)
def test_a_wrong_field_is_named(cohort, kind, result, message):
    class Wrong(Field):
        per = kind

        def compute(self, window):
            return result(window)

    with pytest.raises(SettingError, match=f"Wrong.*{message}"):
        list(cohort.data(fields={"x": Wrong()}, max_seq_len=4).train_dataloader())


def test_fewer_shots_are_among_more(cohort):
    def served(**settings):
        return cohort.data(True, **settings).train_dataset.labels_df

    few, more = served(shots=3), served(shots=7)
    assert np.bincount(few["boolean_value"]).tolist() == [3, 3]
    assert cohort.data(True, shots=7, seq_sampling_strategy="shared").class_counts == [7, 7]
    assert set(few.rows()) < set(more.rows())
    assert not few.equals(served(shots=3, subset_seed=1))
    assert served(shots=1000).equals(served())
    assert cohort.data(True, shots=3, min_seq_len=4).class_counts == [3, 3]
    assert_same_batches(*(cohort.data(True, shots=n).val_dataloader() for n in (1, None)))


def test_shots_need_one_task_with_classes(cohort, tmp_path):
    with pytest.raises(SettingError, match="shots=2 counts the samples"):
        cohort.data(shots=2)
    numbers = cohort.labels.select(pl.nth(0, 1), float_value=pl.col("boolean_value") * 1.5)
    numbers.write_parquet(tmp_path / "numbers.parquet")
    for tasks in ({"a": tmp_path / "numbers.parquet"}, dict.fromkeys("ab", cohort.root / "labels")):
        with pytest.raises(SettingError, match="exactly one task"):
            cohort.data(tasks=tasks, shots=2).setup("fit")


def _blank_in_training(batch):
    if batch.training:
        batch.code.zero_()
    return batch


@pytest.mark.parametrize("num_workers", [0, 1])
def test_only_the_training_loader_says_training(cohort, num_workers):
    settings = {"predict_split": "train", "num_workers": num_workers}
    data = cohort.data(batch_transform=_blank_in_training, **settings)
    [batch] = data.train_dataloader()
    assert batch.to("cpu").training
    assert not batch.code.any()
    for name in ("val_dataloader", "test_dataloader", "predict_dataloader"):
        [batch], [plain] = getattr(data, name)(), getattr(cohort.data(**settings), name)()
        assert not batch.training
        assert_same_batch(batch, plain)
