"""Real processes in a gloo group on this machine, without an import of Lightning for each."""

import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lightning.pytorch.plugins.environments import LightningEnvironment

from tests.conftest import REPOSITORY

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["meds_lightning.cli.training", "lightning.fabric", "torch._dynamo", "pytest", "hypothesis"]
)
BIN = Path(sys.executable).parent
PATIENCE = 240  # Seconds, after which a job counts as hung.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class FixedPort(LightningEnvironment):
    def __init__(self, port):
        super().__init__()
        self._main_port = port


def _run_rank(function, args, environment, result):
    os.setpgid(0, 0)
    os.environ.update(environment)
    from lightning.pytorch.utilities import rank_zero_only

    rank_zero_only.rank = int(environment["RANK"])  # Lightning read this when it was imported.
    result.write_bytes(pickle.dumps(function(*args)))
    os._exit(0)


def launch(n_ranks, function, *args, per_node=None, exit_code=0):
    """What `function` returns on each rank, as under torchrun. All must end with `exit_code`."""
    per_node, port = per_node or n_ranks, free_port()
    with tempfile.TemporaryDirectory() as folder:
        results, processes = [Path(folder, str(rank)) for rank in range(n_ranks)], []
        for rank, result in enumerate(results):
            environment = {
                "TORCHELASTIC_RUN_ID": "test",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "WORLD_SIZE": n_ranks,
                "RANK": rank,
                "LOCAL_WORLD_SIZE": per_node,
                "LOCAL_RANK": rank % per_node,
                "GROUP_RANK": rank // per_node,
            }
            text = {name: str(value) for name, value in environment.items()}
            processes.append(CONTEXT.Process(target=_run_rank, args=(function, args, text, result)))
            processes[-1].start()
        deadline = time.monotonic() + PATIENCE
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in processes]
        for process in processes:
            if process.is_alive():
                os.killpg(process.pid, signal.SIGKILL)
        assert codes == [exit_code] * n_ranks
        return [pickle.loads(path.read_bytes()) for path in results if path.exists()]


def joined(shares):
    """The global batches, from each rank's list of batches."""
    return [[each for batch in step for each in batch] for step in zip(*shares, strict=True)]


def run_together(*commands, **environment):
    """The output of commands that run side by side. All of them must succeed."""
    path = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(REPOSITORY)}
    with tempfile.TemporaryFile("w+") as log:
        processes = [
            subprocess.Popen(
                [str(word) for word in command],
                env=os.environ | path | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for command in commands
        ]
        try:
            codes = [process.wait(PATIENCE) for process in processes]
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
        log.seek(0)
        output = log.read()
    assert not any(codes), output
    return output


def torchrun(n_nodes, per_node, port, *words):
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [
        BIN / "torchrun",
        f"--nnodes={n_nodes}",
        f"--nproc-per-node={per_node}",
        *address,
        *words,
    ]
