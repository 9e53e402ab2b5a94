"""Windows over dense recordings, such as fMRI runs, on the same splits, cache and loaders.

The names are imported on first use, so that the workers of a preparation load no Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meds_lightning.models.signal_encoder import SignalEncoder
    from meds_lightning.signals.batch import SignalBatch
    from meds_lightning.signals.datamodule import SignalDataModule
    from meds_lightning.signals.dataset import SignalDataset
    from meds_lightning.signals.mesh import MeshPatches

__all__ = ["MeshPatches", "SignalBatch", "SignalDataModule", "SignalDataset", "SignalEncoder"]

_LAZY = {
    "MeshPatches": "signals.mesh",
    "SignalBatch": "signals.batch",
    "SignalDataModule": "signals.datamodule",
    "SignalDataset": "signals.dataset",
    "SignalEncoder": "models.signal_encoder",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"meds_lightning.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
