"""Print the performance table, with meds-torch-data measured in the same run."""

import argparse
import compileall
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from benchmarks import against
from benchmarks.harness import Cohort, cpu_name, ensure_cohort, in_new_process, measure

SECTIONS = (
    "preparation",
    "scale",
    "loading",
    "reader_peer",
    "study",
    "serving",
    "padding",
    "targets",
    "encoder",
    "generation",
    "estimators",
    "inspection",
    "hospitals",
    "trajectories",
    "signals",
)
PACKAGES = ("torch", "lightning", "polars", "pyarrow", "numpy", "meds-torch-data")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=...", description=__doc__)
    parser.add_argument("--large", action="store_true", help="Add the 200,000-subject cohort.")
    parser.add_argument("--only", nargs="+", choices=(*SECTIONS, "large"))
    parser.add_argument("--workdir", type=Path, default=Path(".cache/bench"))
    parser.add_argument(
        "--against", metavar="COMMIT", help="Only loading and preparation, beside this commit's."
    )
    parser.add_argument(
        "--subjects", type=int, metavar="N", help="With --against: the cohort's size, or 20,000."
    )
    given = parser.parse_args()
    if given.against is None and given.subjects is not None:
        parser.error("--subjects needs --against. For 200,000 subjects without it, use --large.")
    if given.against is not None:
        if given.large or not set(given.only or ()) <= set(against.SECTIONS):
            parser.error("--against has the sections preparation and loading, at any --subjects.")
        if given.subjects is not None and given.subjects < 100:
            parser.error("--subjects must be 100 or more, to fill a batch.")
    return given


def table_rows(given: argparse.Namespace) -> Iterator[tuple[str, str]]:
    workdir = given.workdir.absolute()
    if given.against is not None:
        cohort = Cohort(workdir, given.subjects or 20_000)
        ensure_cohort(workdir, cohort.n_subjects)
        yield from against.measure(given.against, cohort, given.only or against.SECTIONS)
        return
    sections = [*(given.only or SECTIONS), *["large"] * given.large]
    for n_subjects in (20_000, *[200_000] * ("large" in sections)):
        ensure_cohort(workdir, n_subjects)
    for section in dict.fromkeys(sections):
        yield from in_new_process(measure, section, workdir)


def main() -> None:
    given = parse_arguments()
    # As an installation does for the peers. An editable one leaves it to each process.
    compileall.compile_dir(Path(__file__).parent.parent / "meds_lightning", quiet=1)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    machine = f"{os.cpu_count()} cores of {cpu_name()}"
    print(f"{machine}, Python {platform.python_version()}, {versions}\n")
    print("| Measure | Result |\n|---|---|")
    for what, figure in table_rows(given):
        print(f"| {what} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
