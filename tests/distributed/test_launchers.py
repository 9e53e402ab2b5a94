"""Jobs as users start them. Each process imports Lightning anew, so there are few of them."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import polars as pl
import torch
import yaml
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from meds_lightning import MEDSPredictionWriter
from tests.conftest import REPOSITORY
from tests.distributed import slurm
from tests.distributed.jobs import Recorder, recorded
from tests.distributed.ranks import BIN, free_port, joined, launch, run_together
from tests.loading.probes import QUIET, Probe, fit, numbers, trainer

EXAMPLES = REPOSITORY / "examples"
SETTINGS = {"max_seq_len": 6, "batch_size": 3}

# A stock LightningCLI, which each node imports in another order.
NODE = """
import os
if os.environ["GROUP_RANK"] == "0":
    import meds_lightning
    from lightning.pytorch.cli import LightningCLI
else:
    from lightning.pytorch.cli import LightningCLI
    import meds_lightning
cli = LightningCLI(run=False, seed_everything_default=0, save_config_callback=None)
cli.trainer.fit(cli.model, cli.datamodule)
cli.trainer.test(cli.model, cli.datamodule)
"""


def write_config(model, **data):
    config = {
        "model": f"tests.distributed.jobs.{model}",
        "data": {"class_path": "MEDSDataModule", "init_args": SETTINGS | data},
        "trainer": QUIET | {"max_epochs": 3},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))


def on_one_rank(cohort):
    return fit(cohort.data(**SETTINGS | {"batch_size": 6}), max_epochs=3).trained


def torchrun(n_nodes, per_node, port, *words):
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [
        BIN / "torchrun",
        f"--nnodes={n_nodes}",
        f"--nproc-per-node={per_node}",
        *address,
        *words,
    ]


def test_two_nodes_with_their_own_data_and_caches(cohort):
    write_config("Recorder")
    Path("node.py").write_text(NODE)
    commands, port = [], free_port()
    for node in range(2):
        shutil.copytree(cohort.root, f"meds{node}", ignore=shutil.ignore_patterns(".*"))
        own = [f"--data.data_dir=meds{node}", f"--data.cache_dir=cache{node}"]
        words = [f"--node-rank={node}", "node.py", "-c", "config.yaml", "--trainer.num_nodes=2"]
        commands.append(torchrun(2, 1, port, *words, *own))
    run_together(*commands)
    assert joined(recorded("trained")) == on_one_rank(cohort)
    assert numbers(joined(recorded("tested"))) == list(range(7))
    entries = [[p.parent.name for p in Path(f"cache{n}").glob("*/manifest.json")] for n in (0, 1)]
    assert entries[0] == entries[1] != []


def test_ddp_spawn_and_its_kin_pickle_the_data_and_the_writer(cohort):
    data, writer = cohort.data(**SETTINGS), MEDSPredictionWriter("out.parquet")
    data.setup()
    fit(data, Recorder(), strategy="ddp_spawn", devices=2, max_epochs=3, callbacks=writer)
    assert joined(recorded("trained")) == on_one_rank(cohort)
    # The same launcher, with quicker processes. They do not inherit the environment.
    strategy = DDPStrategy(start_method="forkserver", cluster_environment=FixedPort(free_port()))
    trainer(strategy=strategy, devices=2, callbacks=writer).predict(Probe(), data)
    assert pl.read_parquet("out.parquet")["number"].to_list() == list(range(7))


class FixedPort(LightningEnvironment):
    def __init__(self, port):
        super().__init__()
        self._main_port = port


def run_example(*words):
    sys.argv = ["torchrun_loop.py", *map(str, words)]
    runpy.run_path(str(EXAMPLES / "torchrun_loop.py"))


def test_the_plain_loop_example_continues_on_another_number_of_ranks(cohort):
    launch(1, run_example, cohort.root, "whole.pt", "--steps=7")
    launch(3, run_example, cohort.root, "resumed.pt", "--steps=3")
    words = [EXAMPLES / "torchrun_loop.py", cohort.root, "resumed.pt", "--steps=7"]
    assert "Saved step 7, in epoch 3." in run_together(torchrun(1, 2, free_port(), *words))
    torch.testing.assert_close(torch.load("resumed.pt")["model"], torch.load("whole.pt")["model"])


def test_the_slurm_example_prepares_trains_and_resumes(cohort):
    slurm.install(Path("bin"))
    write_config("OutOfTime", data_dir=str(cohort.root), cache_dir="my cache")
    run_together(
        [EXAMPLES / "slurm.sh", "config.yaml", "my run", "--trainer.enable_checkpointing=true"],
        PATH=os.pathsep.join([str(Path("bin").absolute()), str(BIN), os.environ["PATH"]]),
        MASTER_PORT=str(free_port()),
        NODES="2",
        GPUS_PER_NODE="1",
        SAVE_EVERY="3",
    )
    assert slurm.JOBS.read_text().split() == ["prepare", "train", "train"]
    assert "Kept" in Path("my run/prepare.log").read_text()
    assert joined(recorded("trained")) == on_one_rank(cohort)[6:]
