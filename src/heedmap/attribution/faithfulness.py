"""Tests of whether a heatmap reflects the input regions that a model depends on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import spearmanr
from torch import Tensor, nn

from heedmap.attribution.methods import attribute, resolve_target_indices
from heedmap.encoders.model_calls import call_model, extract_logits, to_model_input, use_eval_mode
from heedmap.utils.errors import HeedmapError

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Faithfulness:
    """The target's probability as patches are deleted or inserted.

    For a faithful heatmap, `deletion` falls and `insertion` rises earlier than in a random order.

    Attributes:
        fractions: (steps + 1,), the fraction of patches changed at each step, from 0 to 1.
        deletion: (images, steps + 1), as the baseline replaces the highest-scoring patches first.
        insertion: (images, steps + 1), as the highest-scoring patches replace the baseline first.
        random_deletion: (images, steps + 1), `deletion` in a random order.
        random_insertion: (images, steps + 1), `insertion` in a random order.
    """

    fractions: NDArray[np.float64]
    deletion: NDArray[np.float32]
    insertion: NDArray[np.float32]
    random_deletion: NDArray[np.float32]
    random_insertion: NDArray[np.float32]

    def areas(self) -> dict[str, float]:
        """Compute the area under each curve, averaged over the images.

        Returns:
            A value in [0, 1] for each of the keys "deletion", "insertion", "random_deletion" and
            "random_insertion".
        """
        return {
            name: float(np.trapezoid(curve, self.fractions).mean())
            for name, curve in vars(self).items()
            if name != "fractions"
        }


def faithfulness(
    model: nn.Module,
    pixels: Tensor,
    maps: Any,
    *,
    activation: Literal["softmax", "sigmoid"],
    target: Any = None,
    steps: int = 10,
    baseline: float | Tensor = 0.0,
    seed: int = 0,
) -> Faithfulness:
    """Compute deletion and insertion curves (Petsiuk et al. 2018), with a random-order control.

    Args:
        model: any classifier from `pixels` to (images, classes) logits.
        pixels: (images, channels, height, width), preprocessed as the model expects.
        maps: (images, rows, columns) heatmaps, from `attribute` or any other method. Patches are
            deleted and inserted in descending order of their values.
        activation: "softmax" for mutually exclusive classes, "sigmoid" for multi-label findings.
        target: the index of the class that `maps` explain, or (images, 1) for one index per image.
            By default, each image's top class.
        steps: the number of equal steps from none to all of the patches, at least 1.
        baseline: the replacement for a deleted patch: a scalar, or a tensor that broadcasts to
            `pixels`, such as blurred images. After normalization, 0 is the mean color.
        seed: the seed for the random order, and for breaking ties in `maps`.

    Returns:
        The four (images, steps + 1) probability curves. Their `areas()` summarize them.

    Raises:
        HeedmapError: if an argument is invalid, or `activation` is "softmax" for a single logit.
    """
    compute_curves = partial(
        compute_deletion_insertion_curves,
        model,
        pixels,
        activation=activation,
        target=target,
        step_count=steps,
        baseline=baseline,
        seed=seed,
    )
    heatmap_curves = compute_curves(maps)
    # In a constant heatmap all patches are tied, so their order is random.
    random_curves = compute_curves(np.zeros(np.shape(maps)))
    return Faithfulness(np.linspace(0, 1, steps + 1), *heatmap_curves, *random_curves)


def compute_deletion_insertion_curves(
    model: nn.Module,
    pixels: Tensor,
    heatmaps: Any,
    *,
    activation: str,
    target: Any = None,
    step_count: int = 10,
    baseline: float | Tensor = 0.0,
    seed: int = 0,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the (images, step_count + 1) deletion and insertion curves. See `faithfulness`."""
    if activation not in ("softmax", "sigmoid"):
        raise HeedmapError(f'activation: expected "softmax" or "sigmoid", got {activation!r}.')
    if step_count < 1:
        raise HeedmapError(f"steps: expected at least 1, got {step_count}.")
    with use_eval_mode(model):
        pixels = to_model_input(model, pixels)
        ranks = _rank_pixels(np.asarray(heatmaps, dtype=np.float64), pixels, seed)
        baseline_pixels = torch.as_tensor(baseline).to(pixels).expand_as(pixels)
        logits = _compute_logits(model, pixels)
        targets = _resolve_single_target(target, logits)
        baseline_logits = _compute_logits(model, baseline_pixels)
        deletion_logits = [logits]
        insertion_logits = [baseline_logits]
        for step in range(1, step_count):
            mask = ranks < step / step_count
            deletion_logits.append(
                _compute_logits(model, torch.where(mask, baseline_pixels, pixels))
            )
            insertion_logits.append(
                _compute_logits(model, torch.where(mask, pixels, baseline_pixels))
            )
        return (
            _to_probability_curve([*deletion_logits, baseline_logits], targets, activation),
            _to_probability_curve([*insertion_logits, logits], targets, activation),
        )


def randomisation_check(
    model: nn.Module, pixels: Tensor, method: str = "rollout", *, target: Any = None, seed: int = 0
) -> NDArray[np.float64]:
    """Run the model parameter randomization test (Adebayo et al. 2018).

    Args:
        model: any model that `attribute` accepts. Its weights are shuffled, then restored.
        pixels: (images, channels, height, width), preprocessed as the model expects.
        method: "rollout", "gradient-rollout", "legrad" or "libragrad".
        target: a class index, or (images, 1) for one index per image. By default, each image's
            top class under the original weights.
        seed: the seed for shuffling the weights.

    Returns:
        (images,) Spearman correlations between the heatmaps of the original and the shuffled
        weights. Near 0 is good. Near 1, the heatmap reflects the image and not the trained model.

    Raises:
        HeedmapError: if an argument is invalid, or `attribute` does not support the model.
    """
    with use_eval_mode(model):
        logits = _compute_logits(model, to_model_input(model, pixels))
        targets = _resolve_single_target(target, logits)
    original_heatmaps = attribute(model, pixels, method, targets)
    with shuffle_weights_temporarily(model, seed):
        shuffled_heatmaps = attribute(model, pixels, method, targets)
    return compute_rank_correlations(original_heatmaps, shuffled_heatmaps)


@contextmanager
def shuffle_weights_temporarily(model: nn.Module, seed: int) -> Iterator[None]:
    """Permute the values within each parameter, which preserves only their distribution."""
    generator = torch.Generator().manual_seed(seed)
    original_weights = [(weight, weight.data) for weight in model.parameters()]
    try:
        for weight, values in original_weights:
            permutation = torch.randperm(values.numel(), generator=generator).to(values.device)
            weight.data = values.flatten()[permutation].view(values.shape)
        yield
    finally:
        for weight, values in original_weights:
            weight.data = values


def compute_rank_correlations(
    first_heatmaps: np.ndarray, second_heatmaps: np.ndarray
) -> NDArray[np.float64]:
    """Return Spearman's ρ per pair. With a constant heatmap, it is 1 if both are equal, else 0."""
    correlations = []
    for first, second in zip(first_heatmaps, second_heatmaps, strict=True):
        if np.ptp(first) and np.ptp(second):
            correlations.append(spearmanr(first, second, axis=None).statistic)
        else:
            correlations.append(float((first == second).all()))
    return np.array(correlations)


def _resolve_single_target(target: Any, logits: Tensor) -> Tensor:
    targets = resolve_target_indices(target, logits)
    if targets.shape[1] != 1:
        raise HeedmapError(
            f"target: expected one target per image, got {targets.shape[1]}. "
            "Pass one class index, or indices of shape (images, 1)."
        )
    return targets


def _compute_logits(model: nn.Module, pixels: Tensor) -> Tensor:
    batch_logits = [extract_logits(call_model(model, batch)) for batch in pixels.split(_BATCH_SIZE)]
    return torch.cat(batch_logits).float()


def _to_probability_curve(
    step_logits: list[Tensor], targets: Tensor, activation: str
) -> NDArray[np.float32]:
    logits = torch.stack(step_logits, dim=1)
    if activation == "softmax" and logits.shape[2] == 1:
        raise HeedmapError(
            'activation: expected "sigmoid", got "softmax". '
            "The softmax of a single logit is always 1."
        )
    probabilities = logits.softmax(2) if activation == "softmax" else logits.sigmoid()
    return probabilities.take_along_dim(targets[:, None], dim=2)[..., 0].cpu().numpy()


def _rank_pixels(heatmaps: np.ndarray, pixels: Tensor, seed: int) -> Tensor:
    """Return (images, 1, height, width): the fraction of patches ranked above each pixel's."""
    if heatmaps.ndim != 3 or len(heatmaps) != len(pixels):
        raise HeedmapError(
            f"maps: expected the shape ({len(pixels)}, rows, columns), got {heatmaps.shape}."
        )
    if not np.isfinite(heatmaps).all():
        raise HeedmapError("maps: expected finite values, got NaN or infinity.")
    scores = heatmaps.reshape(len(heatmaps), -1)
    tie_breakers = np.random.default_rng(seed).random(scores.shape)
    order = np.lexsort((tie_breakers, -scores))
    fractional_ranks = (order.argsort(1) + 0.5) / order.shape[1]
    ranks = torch.tensor(fractional_ranks, dtype=torch.float32, device=pixels.device)
    rank_grid = ranks.view(len(heatmaps), 1, *heatmaps.shape[1:])
    return nn.functional.interpolate(rank_grid, pixels.shape[2:], mode="nearest-exact")
