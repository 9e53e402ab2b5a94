"""What a job tells its user."""

import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from tqdm import tqdm

from meds_lightning.errors import DataWarning, SettingError, SettingWarning, warn_user
from meds_lightning.generation.folder import PREDICTIONS, UNRESOLVED, Folder
from meds_lightning.generation.prompts import Prompts
from meds_lightning.generation.rules import Rules


def report_finished(
    path: Path, counts: dict[str, Any], rules: Rules, prompts: Prompts, went_uncached: bool
) -> None:
    total = len(prompts) * rules.n_futures
    sizes = f"{total:,} futures of {len(prompts):,} samples, with {counts['n_tokens']:,} tokens"
    reasons = ", ".join(f"{n:,} {reason}" for reason, n in counts["reasons"].items())
    lines = [f"{sizes}, are in {path}", f"Ended by: {reasons}"]
    if prompts.n_empty:
        lines.append(f"{prompts.n_empty:,} samples have no event to continue from.")
    if all(len(lengths) == 1 for lengths in prompts.gap_lengths.values()):
        lines.append("The fit has no quantiles of gaps, so each gap took its bin's mean.")
    if went_uncached:
        lines.append("The model kept no cache, so it read a whole context for each token.")
    print(*lines, sep="\n  ", file=sys.stderr)


def unresolved_share(counts: dict[str, Any]) -> float:
    return counts["reasons"]["budget"] / sum(counts["reasons"].values())


def judge_unresolved(path: Path, counts: dict[str, Any], rules: Rules, limit: float) -> None:
    """Refuse or warn of the futures that ran out of tokens."""
    n_cut = counts["reasons"]["budget"]
    total = sum(counts["reasons"].values())
    found = f"{n_cut:,} of {total:,} futures ran out of max_new_tokens={rules.max_new_tokens}"
    remedy = "raise max_new_tokens or shorten the horizon"
    is_over_limit = unresolved_share(counts) > limit
    has_outcome = rules.outcome is not None
    if is_over_limit and has_outcome:
        raise SettingError(
            f"{found}, which is over max_unresolved={limit:g}. The probabilities would be too low, "
            f"so this run has written no {PREDICTIONS}. {path / UNRESOLVED} has upper bounds. In a "
            f"new output_dir, {remedy}. For lower bounds, run again with a higher max_unresolved."
        )
    if n_cut and has_outcome:
        text = (
            f"{found}, so the probabilities are lower bounds. {UNRESOLVED} has the upper ones. To "
            f"close the gap, {remedy}."
        )
        warn_user(text, DataWarning)
    elif is_over_limit:
        text = f"{found}, so a rate that is taken from them is too low. To mend that, {remedy}."
        warn_user(text, DataWarning)


def warn_of_unknown_model(path: Path, n_kept: int, model: str) -> None:
    warn_user(
        f"{n_kept:,} futures in {path} are kept from an earlier run. {model} has no state_dict "
        "of weights, so nothing checks that the same model drew them. If another did, choose a new "
        "output_dir. To have it checked, make the model a torch Module that holds its weights.",
        SettingWarning,
    )


def warn_of_unfinished(folder: Folder, n_missing: int) -> None:
    warn_user(
        f"{n_missing:,} of {folder.parts.n_futures:,} futures are missing, since the Trainer "
        f"limits the batches, so {folder.path} has no tables yet. Run again without the limit.",
        SettingWarning,
    )


_INTERVAL = 30
"""Seconds between two lines."""


class Progress:
    """Whole lines, since a second bar would garble Lightning's, and a log file shows neither."""

    def __init__(self, total: int, show: Callable[[str], object]) -> None:
        self._total, self._show, self._done = total, show, 0
        self._started = self._shown = monotonic()

    def add(self, n_futures: int) -> None:
        self._done += n_futures
        now = monotonic()
        if now - self._shown >= _INTERVAL:
            self._shown, total = now, max(self._total, self._done)
            meter = tqdm.format_meter(self._done, total, now - self._started, 0, unit=" futures")
            self._show(f"Futures on this rank: {meter}")
