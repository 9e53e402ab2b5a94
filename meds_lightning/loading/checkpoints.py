"""Finding a DataModule's state in a Lightning checkpoint, without Lightning."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from meds_lightning.errors import DataError
from meds_lightning.loading.identity import check_format

FORMAT, VERSION = "meds_lightning.datamodule", 1


def read_state(path: Path) -> dict[str, Any] | None:
    """Our state in a checkpoint, under whichever class name it was saved. No code in it is run."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        raise DataError(
            f"{path} is neither a saved fit nor a checkpoint that loads with weights_only. It is "
            "damaged, or a model saved objects in it: see torch.serialization.add_safe_globals."
        ) from error
    for state in checkpoint.values() if isinstance(checkpoint, dict) else ():
        if isinstance(state, dict) and state.get("format") == FORMAT:
            check_format(state, FORMAT, VERSION)
            return state
    return None
