import numpy as np
import pytest
import torch
from torch import nn

from heedmap.attribution.faithfulness import (
    compute_rank_correlations,
    faithfulness,
    randomisation_check,
)
from heedmap.attribution.methods import ATTRIBUTION_METHODS, attribute
from heedmap.utils.errors import HeedmapError
from tests.attribution.vit_models import build_vit, create_random_pixels


class CornerPatchClassifier(nn.Module):
    """Depends only on the top right patch of a 2 × 5 grid."""

    def forward(self, pixels):
        return 20 * pixels[..., :4, -4:].mean((1, 2, 3))[:, None] - 10


def test_faithfulness_ranks_correct_heatmap_above_random_and_inverted_below():
    model = CornerPatchClassifier()
    pixels = torch.ones(40, 1, 8, 20)
    heatmaps = np.zeros((40, 2, 5))
    heatmaps[:, 0, 4] = 1
    actual = faithfulness(model, pixels, heatmaps, activation="sigmoid")
    np.testing.assert_allclose(actual.deletion[0], [1] + [0] * 10, atol=1e-4)
    np.testing.assert_allclose(actual.insertion[0], [0] + [1] * 10, atol=1e-4)
    areas = actual.areas()
    assert areas["deletion"] == pytest.approx(0.05, abs=1e-3)
    assert areas["random_deletion"] == pytest.approx(0.5, abs=0.12)
    assert faithfulness(model, pixels, -heatmaps, activation="sigmoid").areas()["deletion"] > 0.9


def test_faithfulness_curves_end_at_image_and_baseline_for_per_image_targets():
    model = build_vit("vit").train()
    pixels = create_random_pixels()
    targets = [[1], [3]]
    heatmaps = attribute(model, pixels, "legrad", targets)[:, 0]
    options = {"activation": "softmax", "target": targets, "steps": 3, "baseline": pixels.flip(0)}
    actual = faithfulness(model, pixels, heatmaps, **options)
    assert model.training
    probabilities = model.eval()(pixels).logits.softmax(1).detach()
    expected = np.stack([probabilities[[0, 1], [1, 3]], probabilities[[1, 0], [1, 3]]], axis=1)
    np.testing.assert_allclose(actual.deletion[:, [0, -1]], expected, atol=1e-5)
    np.testing.assert_allclose(actual.random_insertion[:, [-1, 0]], expected, atol=1e-5)


@pytest.mark.parametrize("method", ATTRIBUTION_METHODS)
def test_randomisation_check_decorrelates_heatmaps_and_restores_weights(method):
    model = build_vit("timm")
    pixels = create_random_pixels(4, 64, 64)
    expected_logits = model(pixels)
    assert abs(randomisation_check(model, pixels, method).mean()) < 0.4
    assert torch.equal(model(pixels), expected_logits)


def test_rank_correlation_is_one_for_identical_heatmaps_including_constant_ones():
    heatmaps = np.stack([np.eye(3), np.zeros((3, 3))])
    np.testing.assert_allclose(compute_rank_correlations(heatmaps, heatmaps), [1, 1])
    np.testing.assert_allclose(compute_rank_correlations(heatmaps, heatmaps[::-1]), [0, 0])


def test_faithfulness_rejects_invalid_arguments():
    model = CornerPatchClassifier()
    pixels = torch.ones(2, 1, 8, 20)
    with pytest.raises(HeedmapError, match="single logit"):
        faithfulness(model, pixels, np.ones((2, 2, 5)), activation="softmax")
    with pytest.raises(HeedmapError, match="rows, columns"):
        faithfulness(model, pixels, np.ones((2, 5)), activation="sigmoid")
    with pytest.raises(HeedmapError, match="one target"):
        faithfulness(model, pixels, np.ones((2, 2, 5)), activation="sigmoid", target=[0, 0])
