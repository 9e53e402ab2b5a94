import warnings

import polars as pl
import pytest

from meds_lightning import QuantileBins
from meds_lightning.errors import SettingError
from meds_lightning.generation.patterns import matching_tokens
from tests.cohorts import Cohort, labels, rows
from tests.generation.chains import DAY, TOKENS, Chain, generate, risks

VOCABULARY = pl.DataFrame(
    {
        "code": ["<pad>", "BIN_0", "DEATH", "MAP//BIN_0", "MAP//BIN_1", "A|B"],
        "source_code": [None, None, "DEATH", "MAP", "MAP", "A|B"],
    }
)


@pytest.mark.parametrize(
    ("pattern", "ids", "unmatched"),
    [
        ("^MAP$", [3, 4], []),
        ("BIN_0", [3], []),
        ("^MAP//BIN_1|^DEATH$", [2, 4], []),
        ("DEATH|1", [2], ["1"]),
        ("^(DEATH|DIED)|^MAP//BIN_(?:0|7)", [2, 3], ["DIED", "7"]),
        ("(?i)dead|map", [3, 4], ["dead"]),
        ("^MAP(//|$)|DEA|DEATH", [2, 3, 4], []),
        (r"A\|B|A[|(]B", [5], []),
    ],
)
def test_patterns_name_codes_and_bins(pattern, ids, unmatched):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert matching_tokens("outcome", pattern, VOCABULARY).nonzero()[0].tolist() == ids
    assert len(caught) == len(unmatched)
    for warning, alternative in zip(caught, unmatched, strict=True):
        assert f", {alternative!r} matches no token" in str(warning.message)


def test_a_shared_bin_stands_for_no_code():
    with pytest.raises(SettingError, match="matches no token"):
        matching_tokens("outcome", "^BIN_0", VOCABULARY)


def test_the_risk_of_one_bin(tmp_path):
    entries = [(subject, time, "MAP", 60.0 + time) for subject in (0, 1) for time in range(4)]
    cohort = Cohort(rows(*entries), {0: "train", 1: "held_out"}, labels((1, 2, True)))
    data = cohort.write(tmp_path / "meds").data(True, transforms=[QuantileBins(2), *TOKENS])
    low, high = "MAP//BIN_0", "MAP//BIN_1"
    model = Chain(data.vocabulary, {DAY: {low: 0.25, high: 0.75}, low: {DAY: 1}, high: {DAY: 1}})
    out = generate(model, data, outcome=f"^{low}", horizon="36h", estimator="reach")
    assert risks(out).tolist() == pytest.approx([0.25])
