"""Train any Lightning model on a MEDS dataset.

Names that need torch or Lightning are imported on first use. Lightning takes seconds to load, and
neither `meds-lightning prepare` nor the workers of a preparation have any use for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import wrapt

from meds_lightning.splits import KFoldSplit, PatientSplit, PredefinedSplit, Split, TemporalSplit
from meds_lightning.transforms import (
    AgeTokens,
    ClipOutliers,
    FilterRareCodes,
    QuantileBins,
    TimeGapTokens,
    TimelineTokens,
    Transform,
    Vocabulary,
)

if TYPE_CHECKING:
    from meds_lightning.batches import MEDSBatch
    from meds_lightning.cli.training import MEDSCLI
    from meds_lightning.datamodule import MEDSDataModule
    from meds_lightning.dataset import MEDSDataset
    from meds_lightning.models import MEDSClassifier, NextCodeModel
    from meds_lightning.predictions import MEDSPredictionWriter

__all__ = [
    "MEDSCLI",
    "AgeTokens",
    "ClipOutliers",
    "FilterRareCodes",
    "KFoldSplit",
    "MEDSBatch",
    "MEDSClassifier",
    "MEDSDataModule",
    "MEDSDataset",
    "MEDSPredictionWriter",
    "NextCodeModel",
    "PatientSplit",
    "PredefinedSplit",
    "QuantileBins",
    "Split",
    "TemporalSplit",
    "TimeGapTokens",
    "TimelineTokens",
    "Transform",
    "Vocabulary",
]

_LAZY = {
    "MEDSBatch": "batches",
    "MEDSCLI": "cli.training",
    "MEDSClassifier": "models",
    "MEDSDataModule": "datamodule",
    "MEDSDataset": "dataset",
    "MEDSPredictionWriter": "predictions",
    "NextCodeModel": "models",
}
_NAMED_IN_YAML = ("datamodule", "models", "predictions", "signals", "trajectories")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    if name in _NAMED_IN_YAML:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _register(*_: object) -> None:
    """A LightningCLI finds a class by its short name only once that class has been imported."""
    for module in _NAMED_IN_YAML:
        imported = import_module(f"{__name__}.{module}")
        for name in getattr(imported, "__all__", ()):
            getattr(imported, name)  # Its names may be lazy too.


for _cli in ("lightning.pytorch.cli", "pytorch_lightning.cli"):
    wrapt.register_post_import_hook(_register, _cli)
