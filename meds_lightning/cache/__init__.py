"""Fingerprint sources, build an entry once, publish it atomically. Knows nothing of MEDS."""

from meds_lightning.cache.access import EVERYONE, OWNER, Access
from meds_lightning.cache.arrays import ArrayFile, advise, array_content
from meds_lightning.cache.building import Cache
from meds_lightning.cache.entries import Entry
from meds_lightning.cache.executors import open_executor
from meds_lightning.cache.files import (
    Content,
    atomic_file,
    check_replaceable,
    frame_bytes,
    map_frame,
    mappable_bytes,
    opens_with,
    read_frame,
    write_atomically,
)
from meds_lightning.cache.fingerprints import Fingerprint
from meds_lightning.cache.storage import Storage
from meds_lightning.cache.workspace import Workspace
