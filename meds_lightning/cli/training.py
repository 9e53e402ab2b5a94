"""`fit`, `validate`, `test` and `predict`."""

import logging
import re
import warnings
from typing import Any

from lightning_utilities.core import rank_zero

from meds_lightning.trainer.cli import MEDSCLI

_NOTICES = re.compile(
    "💡 Tip|(TPU|HPU|IPU) available|Using default `ModelCheckpoint`|Restoring states from"
)
_WARNINGS = (
    "Starting from v1.9.0, `tensorboardX`",
    "Checkpoint directory .* exists and is not empty",  # It also says so of this run's own logs.
    r"`isinstance\(treespec, LeafSpec\)`",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
)


def run(command: str, args: list[str]) -> None:
    start(MEDSCLI)


def start(cli: type[MEDSCLI], **parser_kwargs: Any) -> None:
    """Run a command without those of Lightning's notices that say nothing of this run."""
    logger = rank_zero.log  # Lightning puts its logger there.
    logger.addFilter(_matters)
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message)
    try:
        cli(
            parser_kwargs={"prog": "meds-lightning", "exit_on_error": False, **parser_kwargs},
            trainer_defaults={"enable_model_summary": False},
        )
    finally:
        logger.removeFilter(_matters)


def _matters(record: logging.LogRecord) -> bool:
    return not _NOTICES.match(record.getMessage())
