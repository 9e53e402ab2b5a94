"""The same files from any number of real processes, and from a job that was killed."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from meds_lightning import NextCodeModel
from meds_lightning.errors import Refusal
from tests.distributed.ranks import launch
from tests.generation.chains import TOKENS, files, generate

pytestmark = pytest.mark.filterwarnings("ignore::meds_lightning.errors.MEDSWarning")

TASK = {"n_futures": 3, "max_new_tokens": 12, "outcome": "^C1$", "max_rows": 5}


def run(cohort, out, n_ranks, estimator="count", is_killed=False, **options):
    """The samples that this rank's model saw."""
    data = cohort.data(
        labelled=True, transforms=TOKENS, max_seq_len=8, batch_size=4, include_numeric_value=False
    )
    torch.manual_seed(0)
    model, seen = NextCodeModel(data.vocab_size, 16), set()

    def note(_, given):
        seen.update(given[0].sample_index.tolist())
        if is_killed and max(seen) >= 8:
            os.kill(os.getpid(), signal.SIGKILL)

    model.register_forward_pre_hook(note)
    generate(
        model,
        data,
        out,
        {"devices": n_ranks} | options,
        estimator=estimator,
        max_unresolved=1,
        **TASK,
    )
    return seen


def run_both(cohort, root, n_ranks):
    return [run(cohort, root / f"{e}{n_ranks}", n_ranks, e) for e in ("count", "reach")]


@pytest.mark.parametrize("n_ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_write_the_very_bytes_that_one_does(cohort, tmp_path, n_ranks):
    """That holds even for the last bit of a probability, which the shape of a batch would move."""
    launch(1, run_both, cohort, tmp_path, 1)  # In a like process, with as many threads.
    shares = [count for count, _ in launch(n_ranks, run_both, cohort, tmp_path, n_ranks)]
    assert all(shares)
    assert sorted(sample for share in shares for sample in share) == list(range(14))
    for estimator in ("count", "reach"):
        assert files(tmp_path / f"{estimator}{n_ranks}") == files(tmp_path / f"{estimator}1")


@pytest.mark.slow
def test_a_killed_job_goes_on_with_more_ranks(cohort, tmp_path):
    run(cohort, "whole", 1)
    launch(1, run, cohort, tmp_path / "out", 1, "count", True, exit_code=-signal.SIGKILL)
    assert set().union(*launch(2, run, cohort, tmp_path / "out", 2)) == set(range(8, 14))
    assert files(tmp_path / "out") == files(Path("whole"))


def refusals(cohort, root):
    found = []
    for out in (root / f"of rank {os.environ['RANK']}", root / "taken"):
        with pytest.raises(Refusal) as refusal:
            run(cohort, out, 2)
        found.append(str(refusal.value))
    dist.barrier()
    return found


@pytest.mark.slow
def test_a_refusal_stops_every_rank(cohort, tmp_path):
    run(cohort, "taken", 1, "reach")
    for unshared, taken in launch(2, refusals, cohort, tmp_path):
        assert "a folder that all ranks share" in unshared
        assert "holds the futures of another job" in taken


def run_with_a_slow_rank(cohort, out):
    """All samples fit one batch and one part, and rank 1 takes longer than a collective may."""
    data = cohort.data(labelled=True, transforms=TOKENS, batch_size=64, include_numeric_value=False)
    model, seen = NextCodeModel(data.vocab_size, 16), set()

    def note(_, given):
        if dist.get_rank() == 1 and not seen:
            time.sleep(4)
        seen.update(given[0].sample_index.tolist())

    class Hurry(Callback):
        def on_predict_batch_start(self, *_):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))

    model.register_forward_pre_hook(note)
    options = {"devices": 2, "callbacks": [Hurry()]}
    generate(model, data, out, options, max_unresolved=1, **TASK | {"max_rows": 4096})
    return seen


@pytest.mark.slow
def test_all_ranks_work_on_a_small_job_and_one_may_wait_long(cohort, tmp_path):
    first, second = launch(2, run_with_a_slow_rank, cohort, tmp_path / "out")
    assert sorted([*first, *second]) == list(range(14))
    assert min(len(first), len(second)) >= 6
