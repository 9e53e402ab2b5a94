"""What `meds-lightning inspect` and `MEDSDataModule.summary` report."""

from meds_lightning.inspection.summary import summarize

__all__ = ["summarize"]
