from bisect import bisect_right
from math import inf
from statistics import median

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meds_lightning import ClipOutliers, QuantileBins
from meds_lightning.errors import DataError, SettingError
from tests.cohorts import Cohort, rows
from tests.transforms.reading import histories, meaning, report, values


@pytest.fixture(scope="module")
def pulses(tmp_path_factory):
    """Training has the pulses 10, 20, ... 90, whose quartiles are 30, 50 and 70."""
    training = [(1 + n % 3, n, "HR", 10 * n) for n in range(1, 10)]
    others = [("HR", -5), ("HR", 30), ("HR", 69.9), ("HR", 500), ("HR",), ("DX", 7), ("NEW", 7)]
    entries = [*training, (1, 20, "DX"), (1, 20, "HR"), *((9, 0, *other) for other in others)]
    splits = {1: "train", 2: "train", 3: "train", 9: "held_out"}
    return Cohort(rows(*entries), splits).write(tmp_path_factory.mktemp("pulses"))


def fitted(transform, frame):
    return transform.merge([transform.summarize(frame)])


def test_values_are_clipped_to_training_quantiles(pulses):
    data = pulses.data(transforms=[ClipOutliers(0.0625, 0.75)], normalization="none")
    assert values(data, "held_out") == pytest.approx([15, 30, 69.9, 70, None, None, None])
    assert meaning(data, "mean")["HR"] == pytest.approx([(15 + 20 + 30 + 40 + 50 + 60 + 210) / 9])
    assert "5 values clipped (ClipOutliers)" in report(data)


def test_fused_bins(pulses):
    data = pulses.data(transforms=[QuantileBins(4)])
    bins = [f"HR//BIN_{n}" for n in range(4)]
    assert histories(data, "held_out") == [[*bins, "HR", "DX", "<unk>"]]
    assert values(data, "held_out") == [None] * 7
    found = meaning(data, "source_code", "bin", "lower", "upper", "typical_value", "count")
    assert [found[name] for name in bins] == [
        ("HR", 0, -inf, 30, 15, 2),
        ("HR", 1, 30, 50, 35, 2),
        ("HR", 2, 50, 70, 55, 2),
        ("HR", 3, 70, inf, 80, 3),
    ]


def test_shared_bins(pulses):
    data = pulses.data(transforms=[QuantileBins(4, "shared")])
    binned = [code for n in range(4) for code in ("HR", f"BIN_{n}")]
    assert histories(data, "held_out") == [[*binned, "HR", "DX", "<unk>"]]
    found = meaning(data, "source_code", "bin", "bin_edges", "bin_values")
    assert found["HR"] == ("HR", None, [30, 50, 70], [15, 35, 55, 80])
    assert found["BIN_2"] == (None, 2, None, None)


def test_all_shared_tokens_get_ids_in_their_order(pulses):
    vocabulary = pulses.data(transforms=[QuantileBins(100, "shared")]).vocabulary
    assert list(vocabulary) == [*(f"BIN_{n:02}" for n in range(100)), "DX", "HR"]


@pytest.mark.parametrize(
    ("numbers", "lower"),
    [
        ([5], [-inf]),
        ([5] * 8, [-inf]),
        ([0] * 4 + [1] * 4, [-inf, 0.5]),
        ([0] * 6 + [1, 2, 3], [-inf, 1]),
        ([1, 2], [-inf, 1.25]),
    ],
)
def test_tied_quantiles_make_fewer_bins(numbers, lower):
    frame = rows(*((1, 0, "A", number) for number in numbers))
    assert fitted(QuantileBins(4), frame)["lower"].to_list() == lower


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from("ABC"), st.integers(-6, 6)), min_size=1, max_size=40),
    st.sampled_from([2, 4, 8]),
)
def test_bins_group_values_as_numpy_quantiles_do(pairs, n_bins):
    frame, transform = rows(*((1, 0, *pair) for pair in pairs)), QuantileBins(n_bins)
    summary = fitted(transform, frame)
    typical = dict(transform.tokens(summary).select("code", "typical_value").rows())
    tokens = transform.apply(frame, summary)["code"]
    assert set(tokens) == set(typical)
    for (code, value), token in zip(pairs, tokens, strict=True):
        peers = [v for c, v in pairs if c == code]
        edges = np.quantile(peers, np.arange(1, n_bins) / n_bins)
        raw = [bisect_right(edges, v) for v in peers]
        mine = bisect_right(edges, value)
        assert token == f"{code}//BIN_{sorted(set(raw)).index(mine)}"
        assert typical[token] == median(v for v, b in zip(peers, raw, strict=True) if b == mine)


def test_a_static_value_is_binned_too(tmp_path):
    cohort = Cohort(rows((1, None, "CM", 160), (1, 0, "A"), (2, None, "CM", 180))).write(tmp_path)
    data = cohort.data(transforms=[QuantileBins(2, "shared")], static_inclusion_mode="prepend")
    assert histories(data) == [["CM", "BIN_0", "A"], ["CM", "BIN_1"]]


@pytest.mark.parametrize(
    ("style", "code"), [("fused", "HR//BIN_0"), ("shared", "BIN_0"), ("shared", "BIN_9")]
)
def test_a_real_code_is_never_read_as_a_bin(tmp_path, style, code):
    cohort = Cohort(rows((1, 0, "HR", 1), (2, 0, code)), {1: "train", 2: "tuning"}).write(tmp_path)
    with pytest.raises(DataError, match=f"QuantileBins makes the token '{code}'"):
        cohort.data(transforms=[QuantileBins(style=style)]).setup()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ClipOutliers(1, 99), "upper=99"),
        (lambda: ClipOutliers(0.9, 0.1), "must be below"),
        (lambda: QuantileBins(1), "n_bins=1"),
        (lambda: QuantileBins(style="joint"), "'fused', 'shared'"),
    ],
)
def test_wrong_settings_are_refused(make, message):
    with pytest.raises(SettingError, match=message):
        make()
