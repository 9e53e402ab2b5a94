"""What `NextOccurrence` costs for a batch of 64 windows of 512, with 32 points each."""

import time
from itertools import islice
from pathlib import Path
from statistics import median

import torch

from benchmarks.harness import Cohort, verdict
from benchmarks.loading import forever
from meds_lightning import NextOccurrence

N_BATCHES = 100


def measure(workdir: Path) -> list[tuple[str, str]]:
    torch.set_num_threads(1)
    rows = []
    for max_targets, limit in ((1024, 12), (8192, 20)):
        fields = {"next": NextOccurrence(max_targets=max_targets)}
        data = Cohort(workdir).ours(batch_size=64, max_seq_len=512, fields=fields)
        times, sizes, start = [], [], time.process_time()
        for batch in islice(forever(data.train_dataloader()), N_BATCHES):
            times.append(time.process_time() - start)
            sizes.append(sum(tensor.nbytes for tensor in batch))
            start = time.process_time()
        milliseconds, megabytes = median(times) * 1e3, max(sizes) / 1e6
        rows.append(
            (
                f"A batch with `NextOccurrence` of {data.field_info['next']['size']:,} targets",
                f"{milliseconds:.1f} ms of CPU, {verdict(milliseconds < limit, str(limit))}. "
                f"At most {megabytes:.1f} MB, {verdict(megabytes < 3, '3')}",
            )
        )
    return rows
