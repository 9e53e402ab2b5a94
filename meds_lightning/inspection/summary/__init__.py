"""The figures behind `MEDSDataModule.summary` and `meds-lightning inspect`."""
