"""Compatibility with version 0.2's models and results, for every input kind and task."""

import numpy as np
import pandas as pd
import pytest
import torch

import heedmap
from tests.storage.released_inputs import (
    VARIANT_NAMES,
    VARIANTS_DIRECTORY,
    LinearPooling,
    predict_variant,
)

pytestmark = pytest.mark.parametrize("name", VARIANT_NAMES)


def test_stored_model_reproduces_predictions_and_heatmaps(name, cache_directory, monkeypatch):
    # The stored results were computed without bfloat16.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    expected = heedmap.Results(VARIANTS_DIRECTORY / name / "results")
    actual = predict_variant(name)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, rtol=2e-3, atol=2e-3)
    for case_id, expected_case in expected.items():
        actual_evidence, expected_evidence = actual[case_id].where, expected_case.where
        assert actual_evidence.geometry == expected_evidence.geometry
        for array_name in ("score", "evidence", "attention", "map"):
            expected_array = getattr(expected_evidence, array_name)
            if expected_array is not None:
                actual_array = getattr(actual_evidence, array_name)
                np.testing.assert_allclose(actual_array, expected_array, atol=0.02)
    assert max(np.ptp(case.where.score) for case in expected.values()) > 0.2


def test_stored_model_round_trips_through_save(name, tmp_path):
    pooling = LinearPooling if name == "custom-pooling" else None
    expected = heedmap.load(VARIANTS_DIRECTORY / name, pooling=pooling)
    expected.save(tmp_path / "run")
    actual = heedmap.load(tmp_path / "run", pooling=pooling)
    for attribute in ("task", "intake", "config", "card", "history_rows", "thresholds"):
        assert getattr(actual, attribute) == getattr(expected, attribute)
    expected_weights = (VARIANTS_DIRECTORY / name / "model/heads.safetensors").read_bytes()
    assert actual.serialize_weights() == expected_weights
