"""Color scales, rasters, and ROC, precision-recall and calibration curves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from heedmap.evaluation.curves import compute_curves
from heedmap.layouts.raster import build_raster
from heedmap.report.color_scales import EVIDENCE_SCALE

SEEDS = st.integers(0, 1000)


@given(st.floats(-300, 300))
def test_color_code_round_trips_value(expected):
    actual = EVIDENCE_SCALE.values[EVIDENCE_SCALE.to_codes(expected)]
    assert actual == pytest.approx(expected, rel=0.035, abs=0.07)


def test_evidence_scale_is_transparent_at_zero_and_clips_extremes():
    assert EVIDENCE_SCALE.colors[EVIDENCE_SCALE.to_codes(0), 3] == 0
    assert EVIDENCE_SCALE.to_codes([-300, 300]).tolist() == [0, 254]
    assert EVIDENCE_SCALE.to_codes([-1e9, 1e9]).tolist() == [0, 254]


def test_evidence_scale_lightness_decreases_with_magnitude():
    """Magnitude must be readable without color vision."""
    lightness = EVIDENCE_SCALE.colors[:, :3] @ (0.2126, 0.7152, 0.0722)
    zero_code = int(EVIDENCE_SCALE.to_codes(0))
    assert (np.diff(lightness[: zero_code + 1]) >= 0).all()
    assert (np.diff(lightness[zero_code:]) <= 0).all()


@given(SEEDS, st.integers(1, 50), st.sampled_from([3, 700, 100_000]), st.booleans())
def test_build_raster_preserves_instance_positions(seed, instance_count, max_steps, is_on_grid):
    step = np.array([224.0, 100.0])
    offsets = np.random.default_rng(seed).uniform(0, max_steps, (instance_count, 2))
    expected_centers = (np.rint(offsets) if is_on_grid else offsets) * step + 17
    raster = build_raster(expected_centers, step.tolist())
    top_left, bottom_right = np.reshape(raster.box, (2, 2))
    cell_size = (bottom_right - top_left) / raster.shape[::-1]
    actual_centers = top_left + (raster.cells + raster.span / 2) * cell_size
    tolerance = 1e-6 if is_on_grid and max_steps < 4096 else cell_size / 2 + 1e-6
    assert (np.abs(actual_centers - expected_centers) <= tolerance).all()
    assert max(raster.shape) <= 4097
    if max_steps < 4096:
        assert raster.span * cell_size == pytest.approx(step)


@given(SEEDS, st.sampled_from([20, 5000]), st.sampled_from([1, 6]))
def test_curve_areas_match_scikit_learn(seed, case_count, decimals):
    rng = np.random.default_rng(seed)
    probabilities = rng.uniform(size=case_count).round(decimals)
    labels = (rng.uniform(size=case_count) < probabilities**3).astype(float)
    labels[:2] = 0, 1
    curves = compute_curves(np.append(probabilities, 0.99), np.append(labels, np.nan))
    for key, compute_metric in [("roc", roc_auc_score), ("precision", average_precision_score)]:
        x, y = np.transpose(curves[key])
        expected = compute_metric(labels, probabilities)
        assert abs(np.trapezoid(y, x)) == pytest.approx(expected, abs=0.005)
    _, positive_fractions, bin_counts = np.transpose(curves["calibration"])
    assert positive_fractions @ bin_counts / case_count == pytest.approx(labels.mean(), abs=0.001)


def test_compute_curves_returns_none_for_single_class():
    assert compute_curves(np.array([0.1, 0.2]), np.array([1, np.nan])) is None
