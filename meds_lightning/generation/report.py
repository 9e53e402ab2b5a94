"""What a job tells its user."""

import sys
import warnings
from pathlib import Path
from typing import Any

from meds_lightning.errors import DataWarning, SettingError, SettingWarning
from meds_lightning.generation.folder import PREDICTIONS, UNRESOLVED, Folder
from meds_lightning.generation.prompts import Prompts
from meds_lightning.generation.rules import Rules


def report_finished(
    path: Path, counts: dict[str, Any], rules: Rules, prompts: Prompts, went_uncached: bool
) -> None:
    reasons, total = counts["reasons"], len(prompts) * rules.n_futures
    has_means = all(len(lengths) == 1 for lengths in prompts.gap_lengths.values())
    remarks = {
        "Ended by: " + ", ".join(f"{n:,} {reason}" for reason, n in reasons.items()): True,
        f"{prompts.n_empty:,} samples have no event to continue from.": prompts.n_empty,
        "The fit has no quantiles of gaps, so each gap took its bin's mean.": has_means,
        "The model kept no cache, so it read a whole context for each token.": went_uncached,
    }
    sizes = f"{total:,} futures of {len(prompts):,} samples, with {counts['n_tokens']:,} tokens"
    shown = (remark for remark, applies in remarks.items() if applies)
    print(f"{sizes}, are in {path}", *shown, sep="\n  ", file=sys.stderr)


def unresolved_share(counts: dict[str, Any]) -> float:
    return counts["reasons"]["budget"] / sum(counts["reasons"].values())


def judge_unresolved(path: Path, counts: dict[str, Any], rules: Rules, limit: float) -> None:
    """Refuse or warn of the futures that ran out of tokens."""
    n_cut, total = counts["reasons"]["budget"], sum(counts["reasons"].values())
    found = f"{n_cut:,} of {total:,} futures ran out of max_new_tokens={rules.max_new_tokens}"
    remedy = "raise max_new_tokens or shorten the horizon"
    is_over_limit, has_outcome = unresolved_share(counts) > limit, rules.outcome is not None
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
        warnings.warn(text, DataWarning, stacklevel=2)
    elif is_over_limit:
        text = f"{found}, so a rate that is taken from them is too low. To mend that, {remedy}."
        warnings.warn(text, DataWarning, stacklevel=2)


def warn_of_unknown_model(path: Path, n_kept: int, model: str) -> None:
    warnings.warn(
        f"{n_kept:,} futures in {path} are kept from an earlier run. {model} has no state_dict "
        "of weights, so nothing checks that the same model drew them. If another did, choose a new "
        "output_dir. To have it checked, make the model a torch Module that holds its weights.",
        SettingWarning,
        stacklevel=2,
    )


def warn_of_unfinished(folder: Folder, n_missing: int) -> None:
    warnings.warn(
        f"{n_missing:,} of {folder.parts.n_futures:,} futures are missing, since the Trainer "
        f"limits the batches, so {folder.path} has no tables yet. Run again without the limit.",
        SettingWarning,
        stacklevel=2,
    )
