"""Two small reference models, to train at once and to copy from."""

from meds_lightning.models.classifier import MEDSClassifier
from meds_lightning.models.next_code import NextCodeModel

__all__ = ["MEDSClassifier", "NextCodeModel"]
