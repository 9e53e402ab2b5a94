"""`meds-lightning evaluate PREDICTIONS`."""

import sys
from argparse import ArgumentParser

import polars as pl

from meds_lightning.evaluation import page
from meds_lightning.evaluation.intervals import find_groups, score
from meds_lightning.inspection.wording import escaped
from meds_lightning.settings import arguments


def run(command: str, args: list[str]) -> None:
    given = _parser(command).parse_args(args)
    predictions = arguments.path("predictions", given.predictions)
    by = arguments.optional_path("--by", given.by)
    against = arguments.optional_path("--against", given.against)
    target = arguments.optional_path("--html", given.html)
    if target:
        page.PAGE.check_target(target)

    classes = {task: names for task, *names in given.classes}
    groups = find_groups(predictions, by, against, classes)
    scores = score(groups, given.n_resamples, given.seed)
    _print(scores)
    if target:
        page.write_page(groups, scores, target, [*filter(None, (predictions, by, against))])
        print(f"Wrote {target}", file=sys.stderr)


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        f"meds-lightning {command}",
        description="Score predictions, with intervals from resampling subjects.",
    )
    parser.add_argument("predictions", help="A parquet file that MEDSPredictionWriter wrote.")
    parser.add_argument("--by", help="A table of subject_id and each subject's group.")
    parser.add_argument("--against", help="Another model's predictions, for paired differences.")
    parser.add_argument("--n_resamples", type=int, default=1000, help="Default: 1000.")
    parser.add_argument("--seed", type=int, default=0, help="Decides the resamples.")
    parser.add_argument(
        "--classes",
        nargs="+",
        action="append",
        default=[],
        metavar=("TASK", "CLASS"),
        help="A task, and then the model's classes in order.",
    )
    parser.add_argument("--html", help="Also write a page with plots to this .html file.")
    return parser


def _print(scores: pl.DataFrame) -> None:
    texts = pl.col("task", "group").map_elements(escaped, pl.String)
    with pl.Config(
        tbl_formatting="NOTHING",
        tbl_rows=-1,
        tbl_width_chars=1000,
        fmt_str_lengths=200,
        float_precision=4,
        tbl_hide_dataframe_shape=True,
        tbl_hide_column_data_types=True,
    ):
        print(scores.with_columns(texts))
