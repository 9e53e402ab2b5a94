"""Flat arrays that say which slice of which subject each sample may see; and windows over them."""

from meds_lightning.samples.index import Records, Samples
from meds_lightning.samples.selection import Selection
from meds_lightning.samples.tasks import IGNORE_INDEX, Task
from meds_lightning.samples.windows import Strategy, Windows

__all__ = ["IGNORE_INDEX", "Records", "Samples", "Selection", "Strategy", "Task", "Windows"]
