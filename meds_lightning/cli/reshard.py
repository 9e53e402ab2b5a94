"""`meds-lightning reshard SOURCE OUT`."""

import signal
import sys
from argparse import ArgumentParser

from meds_lightning.findings import (
    report_lines,
)
from meds_lightning.settings import arguments
from meds_lightning.source.resharding import reshard


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(
        f"meds-lightning {command}",
        description="Write a MEDS dataset from files that spread a subject's rows, such as one "
        "for each table or year.",
    )
    parser.add_argument("source", help="A MEDS root, or a folder of parquet files of MEDS rows.")
    parser.add_argument("out", help="A folder that is new or empty.")
    given = parser.parse_args(args)
    out = arguments.path("out", given.out)
    # A scheduler's SIGTERM then removes the unfinished output, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        done = reshard(arguments.path("source", given.source), out)
    finally:
        signal.signal(signal.SIGTERM, before)
    print(
        f"Read {done.n_rows:,} rows of {done.n_subjects:,} subjects from {done.n_files:,} file(s)."
    )
    for line in report_lines(done.tally.findings()):
        print(line)
    print(f"Wrote them as {done.n_shards:,} shard(s) to {out}")
