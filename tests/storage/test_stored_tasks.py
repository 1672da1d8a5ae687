"""Compatibility with format 2's 3-D patch and survival models, trained on synthetic data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import heedmap

STORED_DIRECTORY = Path(__file__).parent / "stored"


def test_annotation_trained_patch_model_reproduces_stored_heatmap():
    directory = STORED_DIRECTORY / "v2-patches"
    expected = heedmap.Results(directory / "results")["scan"]
    actual = heedmap.predict(directory / "model", STORED_DIRECTORY / "v2" / "scan.nii.gz")["scan"]
    # The tolerances cover CPUs with and without bfloat16 support.
    assert actual.probability == pytest.approx(expected.probability, abs=0.03)
    assert actual.where.map == pytest.approx(expected.where.map, abs=0.2)
    assert np.ptp(expected.where.map) > 1


def test_survival_model_with_covariates_reproduces_stored_predictions():
    directory = STORED_DIRECTORY / "v2-survival"
    covariates = pd.DataFrame({"id": ["a"], "age": 70, "sex": "F"})
    features = heedmap.Features(np.sin(np.arange(40.0) ** 2).reshape(10, 4))
    actual = heedmap.predict(directory / "model", {"a": features}, table=covariates)
    expected = heedmap.Results(directory / "results")
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, atol=1e-3)
    assert list(expected["a"].where.terms) == ["age", "sex"]
