"""Print the performance table, with meds-torch-data measured in the same run."""

import argparse
import compileall
import importlib.metadata
import os
import platform
from pathlib import Path

from benchmarks.harness import ensure_cohort, in_new_process, measure

SECTIONS = (
    "preparation",
    "scale",
    "loading",
    "study",
    "serving",
    "padding",
    "targets",
    "encoder",
    "generation",
    "estimators",
    "inspection",
    "trajectories",
    "signals",
)
PACKAGES = ("torch", "lightning", "polars", "pyarrow", "numpy", "meds-torch-data")


def main() -> None:
    parser = argparse.ArgumentParser("make bench ARGS=...", description=__doc__)
    parser.add_argument("--large", action="store_true", help="Add the 200,000-subject cohort.")
    parser.add_argument("--only", nargs="+", choices=(*SECTIONS, "large"), default=SECTIONS)
    parser.add_argument("--workdir", type=Path, default=Path(".cache/bench"))
    given = parser.parse_args()
    sections, workdir = [*given.only, *["large"] * given.large], given.workdir.absolute()
    for n_subjects in (20_000, *[200_000] * ("large" in sections)):
        ensure_cohort(workdir, n_subjects)

    # As an installation does for the peers. An editable one leaves it to each process.
    compileall.compile_dir(Path(__file__).parent.parent / "meds_lightning", quiet=1)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}\n")
    print("| Measure | Result |\n|---|---|")
    for section in dict.fromkeys(sections):
        for what, figure in in_new_process(measure, section, workdir):
            print(f"| {what} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
