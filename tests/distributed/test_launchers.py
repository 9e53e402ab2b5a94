"""Jobs as users start them. Each process imports Lightning anew, so there are few of them."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from lightning.pytorch.strategies import DDPStrategy

from meds_lightning import MEDSPredictionWriter
from tests.distributed.jobs import SETTINGS, Recorder, on_one_rank, recorded, write_config
from tests.distributed.ranks import FixedPort, free_port, joined, run_together, torchrun
from tests.trainer.probes import Probe, fit, numbers, trainer

pytestmark = pytest.mark.slow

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
