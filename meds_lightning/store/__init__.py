"""The encoded shards: written once, then memory-mapped as flat arrays and offsets.

A shard is a `.nrt` file of subjects (dim0), their events (dim1) and their measurements (dim2).
Each subject's first event holds its statics, and may be empty, so that statics and history are
slices of the same arrays.
"""

from meds_lightning.store.reading import Spans, Store
from meds_lightning.store.writing import encode_shard, read_shard_index, shard_name

__all__ = ["Spans", "Store", "encode_shard", "read_shard_index", "shard_name"]
