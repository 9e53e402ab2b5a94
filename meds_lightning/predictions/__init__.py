"""Writing predictions: one file, in sample order, from any number of ranks."""

from meds_lightning.predictions.writer import MEDSPredictionWriter

__all__ = ["MEDSPredictionWriter"]
