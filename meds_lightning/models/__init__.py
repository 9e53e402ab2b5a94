"""Two small reference models, to train at once and to copy from."""

from meds_lightning.models.classifier import MEDSClassifier
from meds_lightning.models.next_code import NextCodeModel
from meds_lightning.models.pretrained import PretrainedWeights

__all__ = ["MEDSClassifier", "NextCodeModel", "PretrainedWeights"]
