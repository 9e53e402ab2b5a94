"""`meds-lightning pool OUT NAME=PATH NAME=PATH ...`."""

from argparse import ArgumentParser
from pathlib import Path

from meds_lightning.errors import SettingError
from meds_lightning.findings import report_lines, warn
from meds_lightning.pooling.writing import pool
from meds_lightning.settings import arguments


def run(command: str, args: list[str]) -> None:
    given = _parser(command).parse_intermixed_args(args)
    out = arguments.path("out", given.out)
    roots = _by_name("site", given.sites)
    code_maps = _by_name("--code_map", given.code_map)
    done = pool(roots, out, code_maps, accepts_shift=given.accept == "shift")
    for site in done.sites:
        n_rows = site.subjects["n_rows"].sum()
        print(f"{site.name}: {n_rows:,} rows of {len(site.subjects):,} subjects.")
    for line in report_lines(finding for finding in done.findings if finding.category is None):
        print(line)
    if done.is_renumbered:
        print(
            "The sites share ids, so all subjects have new ones: see metadata/original_ids.parquet."
        )
    print(f"Wrote them to {out}")
    warn(done.findings)


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        f"meds-lightning {command}",
        description="Write one MEDS dataset from those of several sites.",
    )
    parser.add_argument("out", help="A folder that is new or empty.")
    parser.add_argument("sites", nargs="+", metavar="NAME=PATH", help="Each site's MEDS root.")
    parser.add_argument(
        "--code_map",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="Renames that site's codes and converts its units first. Repeat it for more sites.",
    )
    parser.add_argument("--accept", choices=["shift"], help="Pool sites with other units too.")
    return parser


def _by_name(argument: str, words: list[str]) -> dict[str, Path]:
    paths = {}
    for word in words:
        name, _, path = word.partition("=")
        if not (name.strip() and path):
            raise SettingError(
                f"{argument} {word!r} is not valid: write NAME=PATH, as in a=data/a."
            )
        if name in paths:
            raise SettingError(f"{argument} {name!r} is given twice. Give each site its own name.")
        paths[name] = arguments.path(f"{argument} {name}", path)
    return paths
