"""Reading a checkpoint: one file, or a folder of FSDP or DeepSpeed."""

import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from meds_lightning.errors import DataError
from meds_lightning.loading.stamp import FORMAT, Stamp
from meds_lightning.migrations.checkpoints import upgrade_state

ARGUMENTS = "datamodule_hyper_parameters"
FSDP_HEAD = "meta.pt"


def read_checkpoint(path: Path, what: str = "not") -> dict[str, Any]:
    """No code in it is run, and its tensors are mapped, not read.

    `what` completes the error for any other file: "{path} is {what} a checkpoint".
    """
    if path.is_dir():
        path = _head_of(path)
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        raise DataError(
            f"{path} is {what} a checkpoint that loads with weights_only. It is another kind of "
            "file, or damaged, or a model saved objects in it: see "
            "torch.serialization.add_safe_globals."
        ) from error
    return checkpoint if isinstance(checkpoint, dict) else {}


def read_stamp(path: Path) -> Stamp | None:
    return stamp_in(read_checkpoint(path, "neither a saved fit nor"), path)


def stamp_in(checkpoint: Mapping[str, Any], path: Path | None) -> Stamp | None:
    state = state_in(checkpoint)
    return None if state is None else Stamp.from_state(state, path)


def state_in(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Our state in a checkpoint, in today's version, under whichever class name it was saved."""
    for state in checkpoint.values():
        if isinstance(state, dict) and state.get("format") == FORMAT:
            return upgrade_state(state, checkpoint.get(ARGUMENTS, {}))
    return None


def _head_of(folder: Path) -> Path:
    """The file of a sharded checkpoint that holds all but the shards."""
    found = [*folder.glob(FSDP_HEAD), *sorted(folder.glob("checkpoint/*model_states.pt"))]
    if not found:
        newest = max(folder.rglob("*.ckpt"), key=os.path.getmtime, default=None)
        example = f", such as {newest}" if newest else ""
        raise DataError(
            f"{folder} is a folder, and no checkpoint of FSDP or DeepSpeed. Name a file in "
            f"it{example}."
        )
    return found[0]
