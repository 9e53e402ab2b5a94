"""The MIMIC-IV demo's own futures, replayed through the decoder and read by other tools."""

import re
import subprocess
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from meds_lightning import MEDSDataModule, QuantileBins, TimeGapTokens, TimelineTokens
from tests.conftest import REPOSITORY
from tests.distributed.ranks import BIN
from tests.generation.chains import generate, trajectories
from tests.transforms.reading import whole_batch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

SAMPLE = ["subject_id", "prediction_time"]


class Replay:
    """Is certain of the token that really came next."""

    def __init__(self, records, vocab_size):
        batch, self.vocab_size = whole_batch(records, "train"), vocab_size
        self.subject_id, self.code = batch.subject_id, batch.code

    def next_logits(self, batch):
        record = torch.searchsorted(self.subject_id, batch.subject_id)
        code = self.code[record, batch.window_start + batch.mask.sum(1)]
        return torch.full((len(code), self.vocab_size), -50.0).scatter(1, code[:, None], 0)


@pytest.fixture(scope="module")
def mimic(real_data, tmp_path_factory):
    """The model and the data. Only training subjects have no unknown code."""
    root = real_data / "mimic_iv_demo"
    settings = {
        "cache_dir": tmp_path_factory.mktemp("cache"),
        "transforms": [QuantileBins(10, "shared"), TimeGapTokens(), TimelineTokens()],
    }
    labels = {"task_labels_dir": root / "labels" / "icu_mortality", "predict_split": "train"}
    data = MEDSDataModule(root, max_seq_len=16, batch_size=64, **labels, **settings)
    return Replay(MEDSDataModule(root, max_seq_len=10**6, **settings), data.vocab_size), data


def test_real_futures_come_back_with_their_codes_and_roughly_their_times(mimic, real_data):
    """With `-s`, this prints the drift that the manual gives."""
    model, data = mimic
    found = trajectories(generate(model, data, n_futures=1, max_new_tokens=4096), "train")
    found = found.filter(~pl.col("code").str.starts_with("FUTURE_END//"))
    source = pl.read_parquet(real_data / "mimic_iv_demo" / "data" / "train")
    source = source.select("subject_id", "time", "code", "numeric_value")
    pairs = []
    for (subject, time), rows in found.group_by(SAMPLE, maintain_order=True):
        real = source.filter(pl.col("time") > time, subject_id=subject)
        real = real.sort("time", maintain_order=True).head(len(rows))
        assert rows["code"].equals(real["code"])
        assert rows["time"].rle_id().equals(real["time"].rle_id())  # The events are the same.
        pairs.append(rows.with_columns(real_time=real["time"], real_value=real["numeric_value"]))
    assert len(pairs) == len(data.predict_dataset)
    pairs = pl.concat(pairs)

    cut_off = pl.struct(SAMPLE).is_last_distinct()  # The budget may end before a row's bin.
    values = pairs.filter(~cut_off)
    assert values["numeric_value"].is_null().equals(values["real_value"].is_null())
    rates = values.filter(code="LAB//220045//bpm")
    assert (rates["numeric_value"] - rates["real_value"]).abs().median() < 3

    for hours in (6, 24, 72):
        late = pl.col("real_time") - pl.col("prediction_time") >= timedelta(hours=hours)
        first = pairs.filter(late).unique(SAMPLE, keep="first")
        real, decoded = (first[name] - first["prediction_time"] for name in ("real_time", "time"))
        drift = (decoded / real - 1).to_numpy()
        typical, large = np.quantile(np.abs(drift), [0.5, 0.9])
        print(f"{hours} h, {len(drift)}: {np.median(drift):+.1%}, {typical:.1%}, {large:.1%}")
        assert abs(np.median(drift)) < 0.1
        assert typical < 0.2


def test_zsaces_labels_our_files_with_the_task_of_the_manual(mimic):
    if not (BIN / "ZSACES_label").exists():
        pytest.skip("meds-trajectory-evaluation is not installed")
    settings = {"n_futures": 1, "max_new_tokens": 4_096, "horizon": "30d", "outcome": "^MEDS_DEATH"}
    out = generate(*mimic, **settings, max_unresolved=1)
    ends = trajectories(out, "train").filter(pl.col("code").str.starts_with("FUTURE_END//"))
    reason = ends["code"].str.strip_prefix("FUTURE_END//")
    assert {"outcome", "budget", "horizon"} <= set(reason)

    def label(name, task):
        Path(f"{name}.yaml").write_text(task)
        folders = f"trajectories_dir={out}/trajectories", f"output_dir={name}"
        command = [BIN / "ZSACES_label", f"task.criteria_fp={name}.yaml", *folders]
        subprocess.run(command, check=True)
        labels = pl.read_parquet(f"{name}/train/0.parquet")
        assert labels[SAMPLE].equals(ends[SAMPLE])
        return labels

    blocks = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/generation.md").read_text(), re.S)
    [task] = (block for block in blocks if block.startswith("predicates:"))
    labels = label("careful", task)
    assert labels["valid"].equals(reason != "budget")
    assert labels["label"].to_list() == [None if r == "budget" else r == "outcome" for r in reason]
    careless = label("careless", re.sub(r".*has: .*\n", "", task))
    assert careless["label"].equals(reason == "outcome")  # What was cut short counts as negative.
