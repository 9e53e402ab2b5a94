from collections import Counter

import numpy as np
import pytest

from meds_lightning.inspection.summary import views
from tests.inspection.summary.wards import data_of


@pytest.mark.parametrize("view_rows", [40, 1 << 19])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_seq_len": 5, "max_history": "60d"},
        {"max_seq_len": 6, "static_inclusion_mode": "prepend"},
        {"max_seq_len": 3, "batch_mode": "SEM", "static_inclusion_mode": "prepend"},
        {"max_seq_len": 2, "batch_mode": "SEM", "static_inclusion_mode": "omit"},
        {"max_seq_len": 4, "include_numeric_value": False},
        {"max_seq_len": 7, "task_labels_dir": None, "seq_sampling_strategy": "from_start"},
        {
            "max_seq_len": 5,
            "task_labels_dir": None,
            "seq_sampling_strategy": "step_through",
            "step_through_stride": 2,
        },
    ],
    ids=str,
)
def test_sightings_are_what_the_batches_hold(cohort, settings, view_rows, monkeypatch):
    monkeypatch.setattr(views, "_VIEW_ROWS", view_rows)
    dataset = data_of(cohort, **settings).dataset("all")
    chosen = np.arange(len(dataset)) % 3 > 0
    expected, expected_values = Counter(), set()
    for index in range(len(dataset)):
        batch = dataset.collate([dataset[index]])
        shown = set()
        for prefix in ("", "static_"):
            if (code := batch[f"{prefix}code"]) is not None:
                shown |= set(code[code > 0].tolist())
            if (value := batch[f"{prefix}numeric_value"]) is not None:
                expected_values |= set(value[batch[f"{prefix}numeric_value_mask"]].tolist())
        for code in shown:
            expected[code, batch.subject_id.item()] += int(chosen[index])

    found, values = {}, set()
    for view in views.views(dataset.reader):
        seen = view.sightings(view.code, np.arange(len(view.code)))
        pairs = zip(seen.token, dataset.reader.records.subject_id[seen.record], strict=True)
        found |= zip(pairs, seen.count(chosen[view.samples]), strict=True)
        values |= set(view.value[~np.isnan(view.value)].tolist())
    assert found == dict(expected)
    assert values == expected_values
