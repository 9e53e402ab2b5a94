"""Scores of predictions, with intervals from resampling subjects."""

from meds_lightning.evaluation.intervals import evaluate

__all__ = ["evaluate"]
