"""Decide which subject belongs to which split."""

from meds_lightning.splits.base import Split, assign_checked
from meds_lightning.splits.predefined import PredefinedSplit
from meds_lightning.splits.raw import RawSplit, default_split
from meds_lightning.splits.seeded import KFoldSplit, PatientSplit, seeded_order
from meds_lightning.splits.temporal import TemporalSplit
