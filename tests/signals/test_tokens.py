from pathlib import Path

import numpy as np
import pytest

from meds_lightning.signals.recordings import Recording
from meds_lightning.signals.tokens import tokenize
from tests.signals.studies import expected_tokens, recording


def tokens_of(values, patches=None):
    tokens = np.empty(
        (len(values), values.shape[1] if patches is None else patches.max() + 1), "f4"
    )
    tally = tokenize(Recording(values), patches, tokens, Path("run.npy"))
    return tokens, tally


def test_channels_are_standardised_before_they_are_averaged():
    values = np.array([[10000, 30, 1], [10001, 20, 2], [10002, 10, 3]], np.float32)
    tokens, _ = tokens_of(values, np.array([1, 1, 0]))
    np.testing.assert_allclose(tokens, [[-1.2247, 0], [0, 0], [1.2247, 0]], atol=1e-4)


@pytest.mark.parametrize("constant", [0, 0.1, 1e9 + 0.1, -3e17])
def test_a_constant_channel_is_exactly_zero(constant):
    values = recording(n_times=997)
    values[:, 2] = constant
    tokens, tally = tokens_of(values)
    assert not tokens[:, 2].any()
    assert tally.total("constant") == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("level", "noise", "deviation"),
    [(1000, 1e-5, 0), (-1000, 1e-5, 0), (1e-3, 1e-11, 0), (1000, 1e-3, 1), (0, 1e-5, 1)],
)
def test_rounding_noise_is_not_amplified_and_a_small_signal_is(dtype, level, noise, deviation):
    values = level + noise * np.random.default_rng(0).normal(size=(997, 1))
    tokens, tally = tokens_of(values.astype(dtype))
    assert tokens.std() == pytest.approx(deviation, rel=0.01)
    assert (tally.total("constant"), tally.total("faint")) == (1 - deviation, 0)


@pytest.mark.parametrize("patches", [None, np.random.default_rng(0).permutation(700) % 9])
def test_a_run_of_several_blocks_equals_the_reference(patches):
    values = recording(500, 700)
    original = values.copy()
    tokens, _ = tokens_of(values, patches)
    np.testing.assert_allclose(tokens, expected_tokens(original, patches), atol=1e-6)
    np.testing.assert_array_equal(values, original)
