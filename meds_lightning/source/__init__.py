"""Find MEDS shards, labels and split files; return checked frames in one canonical schema."""

from meds_lightning.source.labels import VALUE_COLUMNS, Labels, find_label_files, read_labels
from meds_lightning.source.layout import Layout, find_layout
from meds_lightning.source.metadata import read_descriptions, read_split_file
from meds_lightning.source.rows import ROW_SCHEMA, factorize, in_order, index_in, times_of
from meds_lightning.source.shards import Part, Shard

__all__ = [
    "ROW_SCHEMA",
    "VALUE_COLUMNS",
    "Labels",
    "Layout",
    "Part",
    "Shard",
    "factorize",
    "find_label_files",
    "find_layout",
    "in_order",
    "index_in",
    "read_descriptions",
    "read_labels",
    "read_split_file",
    "times_of",
]
