"""What `make test-gpu` runs. Each test also runs on the CPU, so that its code cannot rot."""

import re
from contextlib import ExitStack

import polars as pl
import pytest
import torch

from meds_lightning import MEDSClassifier, NextCodeModel, TimeGapTokens
from meds_lightning.generation import Futures
from meds_lightning.models import CausalLM
from tests.checks import assert_same_batch
from tests.distributed.ranks import launch
from tests.models.test_attention import LAYOUTS, assert_as_under_the_dense_mask
from tests.trainer.probes import Probe, fit, trainer

PACKED = {"batch_mode": "packed", "max_seq_len": 48}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_are_pinned_for_a_trainer_on_a_gpu(cohort, device, num_workers):
    data = cohort.data(num_workers=num_workers)
    model = fit(data, Probe(), accelerator=device, devices=1, max_steps=1, limit_val_batches=0)
    batch = next(iter(model.trainer.train_dataloader))
    assert {tensor.is_pinned() for tensor in batch if tensor.numel()} == {device == "cuda"}


def test_the_copy_to_the_device_does_not_block(cohort, device):
    batch = next(iter(cohort.data().train_dataloader()))
    with ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        moved = batch.to(device)
    assert {tensor.device.type for tensor in moved} == {device}
    assert_same_batch(moved.to("cpu"), batch)


def trained_loss(data, kind, compiled_by=None, **settings):
    """After an epoch, from the same weights on any device."""
    torch.manual_seed(0)
    model = {
        "classifier": lambda: MEDSClassifier(data.vocab_size, width=16, dropout=0),
        "next code": lambda: NextCodeModel(data.vocab_size, width=16, n_layers=1),
        "llama": lambda: CausalLM(data.vocab_size, config={"hidden_size": 16}),
    }[kind]()
    model = torch.compile(model, backend=compiled_by) if compiled_by else model
    running = trainer(**{"devices": 1, "max_epochs": 1} | settings)
    running.fit(model, datamodule=data)
    return running.callback_metrics["val/loss"].item()


@pytest.mark.parametrize("kind", ["classifier", "next code", "llama"])
def test_mixed_precision_trains_as_the_cpu_does(cohort, device, kind):
    if kind == "llama":
        pytest.importorskip("transformers")
    data = cohort.data(kind == "classifier", batch_size=4, **PACKED)
    found = trained_loss(data, kind, accelerator=device, precision="bf16-mixed")
    assert found == pytest.approx(trained_loss(data, kind), abs=0.05)


@pytest.mark.slow
def test_a_compiled_language_model_trains_as_the_cpu_does(cohort, device):
    pytest.importorskip("transformers")
    torch.compiler.reset()
    backend = {"cuda": "inductor", "cpu": "aot_eager"}[device]  # The first needs a C compiler.
    data = cohort.data(batch_size=4, **PACKED)
    found = trained_loss(data, "llama", backend, accelerator=device)
    assert found == pytest.approx(trained_loss(data, "llama"), abs=1e-3)


def loss_of_ranks(cohort, device, n_ranks):
    data = cohort.data(batch_size=4 // n_ranks, **PACKED)
    loss = trained_loss(data, "next code", accelerator=device, devices=n_ranks, strategy="ddp")
    return torch.distributed.get_backend(), loss


@pytest.mark.slow
def test_ranks_train_as_one_cpu_does(cohort, device):
    n_ranks = min(torch.cuda.device_count(), 2) if device == "cuda" else 2
    loss = pytest.approx(trained_loss(cohort.data(batch_size=4, **PACKED), "next code"), abs=1e-3)
    backend = {"cuda": "nccl", "cpu": "gloo"}[device]
    assert launch(n_ranks, loss_of_ranks, cohort, device, n_ranks) == [(backend, loss)] * n_ranks


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_attention_within_windows_is_that_of_the_dense_mask(cohort, device, layout):
    batch = next(iter(cohort.data(max_seq_len=48, **layout).train_dataloader())).to(device)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        tolerance = max(8 * torch.finfo(dtype).eps, 1e-4)
        for reach in (None, 5):
            assert_as_under_the_dense_mask(batch, reach, dtype, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("attention", [None, "sdpa", "flex_attention", "flash_attention_2"])
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_a_causal_lm_keeps_packed_windows_apart(cohort, device, architecture, attention):
    pytest.importorskip("transformers")
    if device == "cpu" and attention not in (None, "sdpa"):
        pytest.skip("its kernel needs a GPU or a compiler")
    if attention == "flash_attention_2":
        pytest.importorskip("flash_attn")
    data = cohort.data(max_seq_len=100, batch_mode="packed")
    model = CausalLM(data.vocab_size, architecture, attn_implementation=attention)
    model = model.to(device, torch.bfloat16).eval()
    batch = next(iter(data.train_dataloader())).to(device)
    before, end = model(batch), batch.cu_seqlens[batch.cu_seqlens > 0][0]
    batch.code[0, :end] = batch.code[0, :end] % 5 + 1
    changed = (model(batch) != before).any(-1)
    assert changed[0, :end].any()
    assert not changed[batch.mask][end:].any()


@pytest.mark.filterwarnings("ignore::meds_lightning.errors.DataWarning")
def test_futures_are_those_that_the_cpu_draws(cohort, device):
    pytest.importorskip("transformers")
    data = cohort.data(True, transforms=[TimeGapTokens()], max_seq_len=16)
    torch.manual_seed(0)
    model = CausalLM(data.vocab_size, config={"hidden_size": 16})

    def futures(out, **settings):
        trainer(devices=1, **settings).predict(
            Futures(model, out, max_new_tokens=6, n_futures=2), data
        )
        rows = pl.read_parquet(f"{out}/trajectories/*/*.parquet", include_file_paths="future")
        rows = rows.with_columns(pl.col("future").str.strip_prefix(out))
        return set(rows.select("future", "subject_id", "prediction_time", "code").rows())

    expected = futures("plain")
    for precision in ("32-true", "bf16-mixed"):  # Rounding may tip a few draws.
        found = futures(precision, accelerator=device, precision=precision)
        assert len(found & expected) > 0.8 * len(found | expected)


def test_the_benchmark_reports_a_share_of_each_step(tmp_path, device):
    pytest.importorskip("transformers")
    from benchmarks.gpu import Size, measure

    tiny = Size(20, 16, 1, max_seq_len=32, batch_size=2, n_warmup_steps=1, n_steps=3)
    figures = [figure for _, figure in measure(tmp_path, device, tiny)]
    shares = [float(re.search(r"([\d.]+)% of a step waits", each)[1]) for each in figures]
    assert len(shares) == 2
    assert int(figures[0].split()[0]) == tiny.max_seq_len
    assert int(figures[1].split()[0]) > 0.75 * tiny.max_seq_len
    assert all(0 <= share <= 100 for share in shares)


@pytest.mark.parametrize("is_running", [False, True])
def test_a_loader_without_a_trainer_pins_only_once_the_gpu_is_in_use(
    cohort, monkeypatch, is_running
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_running)
    assert cohort.data().train_dataloader().pin_memory is is_running


@pytest.mark.filterwarnings("ignore::meds_lightning.errors.MEDSWarning")
def test_attention_of_changing_shapes_is_kept_from_cudnn(cohort, monkeypatch):
    attention, may_use_cudnn = torch.nn.functional.scaled_dot_product_attention, set()

    def noting(*args, **kwargs):
        may_use_cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    data = cohort.data(True, transforms=[TimeGapTokens()], include_numeric_value=False)
    model = NextCodeModel(data.vocab_size, 16, n_layers=1)
    trainer().validate(model, data, verbose=False)
    trainer().predict(Futures(model, "out", max_new_tokens=3, n_futures=1), data)
    assert may_use_cudnn == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
