"""Deletion, insertion and weight randomization tests of heedmap's methods and pytorch-grad-cam.

    python benchmarks/faithfulness.py IMAGE... [--model NAME]

The curves are computed in bfloat16 if the CPU supports it.
"""

import argparse
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import print_row
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

from heedmap.attribution.classifiers import load_classifier
from heedmap.attribution.faithfulness import (
    compute_deletion_insertion_curves,
    compute_rank_correlations,
    shuffle_weights_temporarily,
)
from heedmap.attribution.methods import ATTRIBUTION_METHODS, attribute
from heedmap.encoders.blocks import find_block_stacks
from heedmap.encoders.model_calls import extract_logits
from heedmap.utils.devices import select_fast_dtype


class LogitsWrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return extract_logits(self.model(pixels))


def read_image(path):
    """Return the image as RGB, composited onto a white background."""
    image = Image.open(path).convert("RGBA")
    background = Image.new("RGBA", image.size, "white")
    return np.array(Image.alpha_composite(background, image).convert("RGB"))


def compute_heedmap_heatmaps(method, model, pixels, targets):
    return attribute(model, pixels, method, targets)[:, 0]


def compute_grad_cam_heatmaps(grid_shape, model, pixels, targets):
    """Target the first LayerNorm of the last block, as pytorch-grad-cam recommends for ViTs."""
    last_block = list(find_block_stacks(model)[0].values())[-1]
    norm = next(module for module in last_block.modules() if isinstance(module, torch.nn.LayerNorm))

    def reshape_to_grid(tokens):
        patch_count = grid_shape[0] * grid_shape[1]
        return tokens[:, -patch_count:].unflatten(1, grid_shape).permute(0, 3, 1, 2)

    with GradCAM(model, [norm], reshape_to_grid) as cam:
        heatmaps = cam(pixels, [ClassifierOutputTarget(int(target)) for target in targets])
    return torch.nn.functional.adaptive_avg_pool2d(torch.tensor(heatmaps), grid_shape).numpy()


def compute_in_batches(compute_heatmaps, model, pixels, targets):
    batches = zip(pixels.split(8), targets.split(8), strict=True)
    return np.concatenate([compute_heatmaps(model, *batch) for batch in batches])


def format_cells(areas, reference_areas):
    """Format the mean areas, their gap, and its paired difference from the reference ± SE.

    Both arguments are (2, images): the deletion and the insertion area.
    """
    gaps = areas[1] - areas[0]
    differences = gaps - (reference_areas[1] - reference_areas[0])
    standard_error = differences.std(ddof=1) / len(differences) ** 0.5
    means = [f"{values.mean():.3f}" for values in (*areas, gaps)]
    return *means, f"{differences.mean():+.3f} ± {standard_error:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--model", default="vit_small_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    classifier = load_classifier(arguments.model)
    pixels = torch.cat(
        [classifier.preprocess_image(read_image(path))[0] for path in arguments.images]
    )
    model = LogitsWrapper(classifier.module).eval()
    with torch.no_grad():
        targets = model(pixels).argmax(1, keepdim=True)
    grid_shape = attribute(model, pixels[:1]).shape[1:]
    reference_name = "pytorch-grad-cam Grad-CAM"
    methods = {reference_name: partial(compute_grad_cam_heatmaps, grid_shape)}
    for name in ATTRIBUTION_METHODS:
        methods[f"heedmap {name}"] = partial(compute_heedmap_heatmaps, name)
    scoring_model = deepcopy(model).to(select_fast_dtype(pixels.device))

    def compute_curve_areas(heatmaps):
        curves = compute_deletion_insertion_curves(
            scoring_model,
            pixels,
            heatmaps,
            activation="softmax",
            target=targets,
            step_count=arguments.steps,
        )
        return np.trapezoid(curves, np.linspace(0, 1, curves[0].shape[1]))

    print(f"{arguments.model}: {len(pixels)} images, top-1 class\n")
    print_row("method", "deletion ↓", "insertion ↑", "gap ↑", "vs Grad-CAM", "ρ, shuffled weights")
    areas_by_method = {}
    for name, compute_heatmaps in methods.items():
        heatmaps = compute_in_batches(compute_heatmaps, model, pixels, targets)
        with shuffle_weights_temporarily(model, seed=0):
            shuffled_heatmaps = compute_in_batches(
                compute_heatmaps, model, pixels[::6], targets[::6]
            )
        areas_by_method[name] = compute_curve_areas(heatmaps)
        correlation = compute_rank_correlations(heatmaps[::6], shuffled_heatmaps).mean()
        cells = format_cells(areas_by_method[name], areas_by_method[reference_name])
        print_row(name, *cells, f"{correlation:.2f}")
    random_areas = compute_curve_areas(np.zeros_like(heatmaps))
    print_row("random order", *format_cells(random_areas, areas_by_method[reference_name]), "")


if __name__ == "__main__":
    main()
