"""`meds-lightning inspect`."""

import io
import sys
from collections.abc import Iterable
from contextlib import suppress

from jsonargparse import ArgumentParser

from meds_lightning.cli.prepare import front_end_of
from meds_lightning.errors import SettingError
from meds_lightning.events.front_end import EventFrontEnd
from meds_lightning.findings import MIN_COUNT
from meds_lightning.inspection import page
from meds_lightning.inspection.subject import subject_lines
from meds_lightning.inspection.summary.tables import summarize
from meds_lightning.inspection.terminal import summary_lines
from meds_lightning.inspection.wording import Report
from meds_lightning.loading.front_end import NoConsole
from meds_lightning.settings import arguments


def run(command: str, args: list[str]) -> None:
    front_end, given = front_end_of(_parser(command), args)
    if not isinstance(front_end, EventFrontEnd):
        kind = given.data.class_path.rpartition(".")[2]
        if given.html is not None or given.subject is not None:
            raise SettingError(
                f"--html and --subject are for MEDSDataModule, and the data is a {kind}. "
                "Leave them out to get its short report."
            )
        print(front_end.report())
        return
    min_count = arguments.whole("--min_count", given.min_count, 1)
    target = arguments.optional_path("--html", given.html)
    if target:
        page.PAGE.check_target(target)

    front_end.console = NoConsole()  # The report has the findings, with small counts hidden.
    if given.subject is not None:
        _print(subject_lines(front_end, given.subject))
    if given.subject is None or target:
        report = Report(front_end, summarize(front_end, min_count), min_count)
        if given.subject is None:
            _print(summary_lines(report))
        if target:
            page.write_page(report, target)
            print(f"Wrote {target}", file=sys.stderr)


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"meds-lightning {command}", description="Describe the data before training."
    )
    parser.add_argument("--html", help="Also write a page with plots to this .html file.")
    parser.add_argument(
        "--subject", type=int, help="Print this subject's samples in place of the summary."
    )
    parser.add_argument(
        "--min_count",
        type=int,
        default=MIN_COUNT,
        help="Hide the figures that rest on fewer subjects. 1 hides nothing.",
    )
    return parser


def _print(lines: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Codes come in any alphabet.
    with suppress(BrokenPipeError):  # As when `head` has seen enough.
        for line in lines:
            print(line, flush=True)
