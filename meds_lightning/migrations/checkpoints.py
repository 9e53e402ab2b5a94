"""Checkpoints of releases 0.1.0 and 0.2.0, whose DataModule state has version 1."""

import base64
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from meds_lightning.arrays import Array
from meds_lightning.cache.files import read_archive
from meds_lightning.loading.identity import Signature
from meds_lightning.loading.inputs import recorded_inputs
from meds_lightning.loading.stamp import FORMAT, VERSION, Stamp
from meds_lightning.loading.subjects import Training, as_records, in_order
from meds_lightning.settings.versions import check_format

_BY_TIME, _FOLDS = "meds_lightning.TemporalSplit", "meds_lightning.KFoldSplit"


def upgrade_state(state: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A DataModule's state in today's version. `arguments` are its saved hyperparameters."""
    check_format(state, FORMAT, VERSION)
    if state["version"] == VERSION:
        return dict(state)

    stamp = _stamp_of_fit(state)
    if not stamp.trainings or arguments.get("fitted_from"):
        source = state.get("data", {}).get("source files")
        run = Training(source=source, split=_split_in_use(state, arguments) or {})
        stamp = replace(stamp, trainings=(*stamp.trainings, run))

    inputs = state.get("inputs")
    release = "0.1.0" if inputs is None else "0.2.0"
    if inputs is None:
        inputs = recorded_inputs({**state.get("run", {}), **arguments})
    upgraded = replace(stamp, inputs=inputs).to_state(fit_in_checkpoint=True)
    moved = ("saved_fit", "trajectory_fit", "training_runs")
    kept = {name: value for name, value in state.items() if name not in moved}
    return kept | upgraded | {"release": release}


def upgrade_arguments(state: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Saved hyperparameters that serve today what they served then."""
    upgraded = dict(arguments)
    if "release" not in state:
        return upgraded
    if "split" in arguments:
        upgraded["split"] = _split_in_use(state, arguments)
    if arguments.get("fitted_from"):  # None was a value then, and now means "not given".
        for name, nothing in {"fields": {}, "max_history": "all"}.items():
            if name in arguments and arguments[name] is None:
                upgraded[name] = nothing
    return upgraded


def explain_other_fit(
    remedy: str, found: Mapping[str, Any], split_file: Path | None, stamp: Stamp
) -> str:
    """The remedy for a model with another fit, and what has changed since its release.

    `found` is the result of the data's cache entry.
    """
    release = stamp.facts.get("release")
    reasons = [remedy]
    if release == "0.1.0" and found.get("has_suffixed_life_codes"):
        reasons.append(
            "Release 0.1.0 made the checkpoint, and this may be why: the source has codes that "
            "start with MEDS_BIRTH// or MEDS_DEATH//. They now count as birth and death, as the "
            "bare codes do, which changes ages and a TemporalSplit."
        )
    if release == "0.1.0" and split_file and split_file.suffix in (".tsv", ".gz"):
        reasons.append(
            f"Release 0.1.0 made the checkpoint, and this may be why: it overlooked {split_file}, "
            "which now decides the split."
        )
    shortened = explain_shorter_episodes(stamp.facts, found)
    if shortened:
        reasons.append(shortened)
    return " ".join(reasons)


def explain_shorter_episodes(facts: Mapping[str, Any], found: Mapping[str, Any]) -> str | None:
    if facts.get("release") != "0.1.0" or not found.get("n_shortened"):
        return None
    return (
        f"Release 0.1.0 made the checkpoint, and it let {found['n_shortened']:,} of these episodes "
        "run past a death or into the next stay. They now end sooner, so train a new model."
    )


def _stamp_of_fit(state: Mapping[str, Any]) -> Stamp:
    """Each front end kept its fit and who trained it under a name of its own."""
    signature = Signature(*state["fit"])
    if "saved_fit" in state:
        content = base64.b64decode(state["saved_fit"])
        files = read_archive(content)
        training = Training.of_origin(json.loads(files["fit.json"])["origin"])
        roster = None  # Release 0.1.0 kept none.
        table = files.get("trainers_v1.parquet")
        if table:
            roster = _roster(pq.ParquetFile(pa.BufferReader(table)).read(use_threads=False))
        return Stamp.of_fit(signature, content, training, roster)
    if "trajectory_fit" in state:
        table = base64.b64decode(json.loads(state["trajectory_fit"])["trainers"])
        roster = _roster(pa.ipc.open_file(table).read_all())
        return Stamp.of_fit(signature, state["trajectory_fit"].encode(), Training(), roster)
    if "training_runs" in state:
        runs = np.array([int(run, 16) for run in state["training_runs"]], np.uint64)
        return Stamp.of_fit(signature, b"", Training(), in_order(as_records({"subject": runs})))
    return Stamp(signature)


def _roster(table: pa.Table) -> Array:
    return as_records({name: table[name] for name in table.column_names})


def _split_in_use(state: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
    """The recipe that makes today the split that the checkpoint was trained on."""
    split: Any = arguments.get("split")
    kind = split.get("class_path") if isinstance(split, Mapping) else None
    if kind == _BY_TIME:
        settings = split["init_args"]
        split = split | {"init_args": settings | {"gap": settings.get("gap") or "0d"}}

    was_made_before_map = kind == _BY_TIME and arguments.get("code_map")
    overlooked_studys_own = "channels" in state and (split is None or kind == _FOLDS)
    if was_made_before_map or overlooked_studys_own:
        return {"class_path": "meds_lightning.RawSplit", "init_args": {"split": split}}
    return split
