"""Stand-ins for sbatch, srun and scontrol, which run jobs at once, on this machine.

They know the options that examples/slurm.sh uses, and fail on any other.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

JOBS, REQUEUED = Path("jobs.txt"), Path("requeued")


def sbatch(parser):
    for name in ("job-name", "output", "open-mode", "dependency", "kill-on-invalid-dep", "signal"):
        parser.add_argument(f"--{name}")
    for name in ("nodes", "ntasks-per-node", "gpus-per-node", "cpus-per-task", "mem", "time"):
        parser.add_argument(f"--{name}", default="1")
    for name in ("parsable", "requeue"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("script", nargs=argparse.REMAINDER)
    job = parser.parse_args()
    JOBS.touch()
    number = len(JOBS.read_text().splitlines()) + 1
    assert job.dependency in (None, f"afterok:{number - 1}")
    environment = os.environ | {
        "SLURM_JOB_ID": str(number),
        "SLURM_JOB_NAME": job.job_name,
        "SLURM_NNODES": job.nodes,
        "SLURM_NTASKS_PER_NODE": job.ntasks_per_node,
        "SLURM_NODELIST": "127.0.0.1",
    }
    while True:
        with Path(job.output).open("a") as log, JOBS.open("a") as jobs:
            print(job.job_name, file=jobs)
            batch = subprocess.Popen(
                job.script, env=environment, stdout=log, stderr=log, process_group=0
            )
        code = batch.wait()
        if not (job.requeue and REQUEUED.exists()):
            break
        os.killpg(batch.pid, signal.SIGKILL)
        REQUEUED.unlink()
    print(number)
    sys.exit(code and Path(job.output).read_text())


def srun(parser):
    parser.add_argument("--kill-on-bad-exit", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    per_node = int(os.environ["SLURM_NTASKS_PER_NODE"])
    n_tasks, tasks = per_node * int(os.environ["SLURM_NNODES"]), []
    for rank in range(n_tasks):
        place = {"PROCID": rank, "NODEID": rank // per_node, "LOCALID": rank % per_node}
        named = {f"SLURM_{name}": str(n) for name, n in (place | {"NTASKS": n_tasks}).items()}
        tasks.append(subprocess.Popen(parser.parse_args().command, env=os.environ | named))
    sys.exit(max(abs(task.wait()) for task in tasks))


def scontrol(parser):
    parser.add_argument("action", choices=["requeue"])
    parser.add_argument("job", choices=[os.environ["SLURM_JOB_ID"]])
    parser.parse_args()
    REQUEUED.touch()


def install(folder):
    folder.mkdir()
    for name in ("sbatch", "srun", "scontrol"):
        (folder / name).write_text(f"#!{sys.executable}\n{Path(__file__).read_text()}")
        (folder / name).chmod(0o755)


if __name__ == "__main__":
    globals()[Path(sys.argv[0]).name](argparse.ArgumentParser(allow_abbrev=False))
