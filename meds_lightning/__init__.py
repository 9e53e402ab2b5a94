"""Train any Lightning model on a MEDS dataset.

Names that need torch or Lightning are imported on first use. Lightning takes seconds to load, and
neither `meds-lightning prepare` nor the workers of a preparation have any use for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import wrapt

from meds_lightning.events.draws import ByClass, ByGroup, ByLength, Draws
from meds_lightning.events.fields.base import Field, Target
from meds_lightning.events.fields.clocks import TokenAge, VisitIndex
from meds_lightning.events.fields.column import Column
from meds_lightning.events.fields.grid import Grid
from meds_lightning.events.fields.next_occurrence import NextOccurrence
from meds_lightning.fit.vocabulary import Vocabulary
from meds_lightning.labels.specs import Labels, Survival
from meds_lightning.splits import KFoldSplit, PatientSplit, PredefinedSplit, Split, TemporalSplit
from meds_lightning.transforms import (
    AgeTokens,
    ClipOutliers,
    DropCodes,
    FilterRareCodes,
    QuantileBins,
    RollUpCodes,
    SortEvents,
    TimeGapTokens,
    TimelineTokens,
    Transform,
)

if TYPE_CHECKING:
    from meds_lightning.events.batch import MEDSBatch
    from meds_lightning.events.datamodule import MEDSDataModule
    from meds_lightning.events.dataset import MEDSDataset
    from meds_lightning.events.encoder import MEDSEncoder
    from meds_lightning.models import (
        CausalClassifier,
        CausalLM,
        CausalLMClassifier,
        Embeddings,
        MEDSClassifier,
        NextCodeModel,
        PretrainedWeights,
        SignalClassifier,
        TimeToEventHead,
        TimeToEventModel,
    )
    from meds_lightning.trainer.cli import MEDSCLI
    from meds_lightning.trainer.means import mean_over_ranks
    from meds_lightning.trainer.predictions.writer import MEDSPredictionWriter

    __version__: str

__all__ = [
    "MEDSCLI",
    "AgeTokens",
    "ByClass",
    "ByGroup",
    "ByLength",
    "CausalClassifier",
    "CausalLM",
    "CausalLMClassifier",
    "ClipOutliers",
    "Column",
    "Draws",
    "DropCodes",
    "Embeddings",
    "Field",
    "FilterRareCodes",
    "Grid",
    "KFoldSplit",
    "Labels",
    "MEDSBatch",
    "MEDSClassifier",
    "MEDSDataModule",
    "MEDSDataset",
    "MEDSEncoder",
    "MEDSPredictionWriter",
    "NextCodeModel",
    "NextOccurrence",
    "PatientSplit",
    "PredefinedSplit",
    "PretrainedWeights",
    "QuantileBins",
    "RollUpCodes",
    "SignalClassifier",
    "SortEvents",
    "Split",
    "Survival",
    "Target",
    "TemporalSplit",
    "TimeGapTokens",
    "TimeToEventHead",
    "TimeToEventModel",
    "TimelineTokens",
    "TokenAge",
    "Transform",
    "VisitIndex",
    "Vocabulary",
    "mean_over_ranks",
]

_LAZY = {
    "MEDSBatch": "events.batch",
    "MEDSCLI": "trainer.cli",
    "MEDSDataModule": "events.datamodule",
    "MEDSDataset": "events.dataset",
    "MEDSEncoder": "events.encoder",
    "MEDSPredictionWriter": "trainer.predictions.writer",
    "mean_over_ranks": "trainer.means",
}
_PUBLIC_PACKAGES = ("evaluation", "generation", "models", "signals", "trajectories")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    if name in __all__:  # The other names that are not imported yet are those of the models.
        return getattr(import_module(f"{__name__}.models"), name)
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in _PUBLIC_PACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _import_classes(_: object) -> None:
    """A LightningCLI finds a class by its short name only once that class has been imported."""
    for name in ("MEDSDataModule", "MEDSPredictionWriter"):
        __getattr__(name)
    for package in map(__getattr__, _PUBLIC_PACKAGES):
        for name in package.__all__:
            getattr(package, name)


def _install_patches(lightning: Any) -> None:
    """A model that is loaded before any DataModule exists must get its stamp too."""
    import_module(f"{__name__}.trainer.patches").install(lightning)


for _package in ("lightning.pytorch", "pytorch_lightning"):
    wrapt.register_post_import_hook(_install_patches, _package)
for _cli in ("lightning.pytorch.cli", "pytorch_lightning.cli"):
    wrapt.register_post_import_hook(_import_classes, _cli)
