"""`MEDSBatch`, and the gather that fills a whole batch at once."""

from meds_lightning.batches.batch import MEDSBatch
from meds_lightning.batches.gather import Gather
from meds_lightning.batches.layout import BatchMode, Layout, PaddingSide, StaticMode

__all__ = ["BatchMode", "Gather", "Layout", "MEDSBatch", "PaddingSide", "StaticMode"]
