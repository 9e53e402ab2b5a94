"""The epoch plan, sharding by rank, and resume, for every front end. Knows nothing of MEDS.

Import from the modules: only `datamodule` and `progress` need Lightning, which is slow to load.
"""
