"""The synthetic cases from which the stored results in `stored/v2-variants` were predicted.

NumPy's legacy generator gives the same values in every version.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import heedmap

VARIANTS_DIRECTORY = Path(__file__).parent / "stored" / "v2-variants"


class LinearPooling(torch.nn.Module):
    def __init__(self, feature_dim, output_count):
        super().__init__()
        self.linear = torch.nn.Linear(feature_dim, output_count)

    def forward(self, features, mask):
        scores = self.linear(features)
        return scores.masked_fill(~mask[..., None], -1e4).logsumexp(1), scores


def create_pixels(seed, *leading_shape):
    """Return (..., 32, 32) noise. For an odd `seed` it has a bright square at x, y = 8 to 16."""
    pixels = np.random.RandomState(seed).randint(40, 120, (*leading_shape, 32, 32)).astype(np.uint8)
    pixels[..., 8:16, 8:16] += np.uint8(120 * (seed % 2))
    return pixels


def create_features(seed):
    values = np.random.RandomState(seed).standard_normal((6, 8))
    values[2, seed % 3] += 4
    return heedmap.Features(values, coords=np.indices((2, 3)).reshape(2, -1).T)


def create_sequences(seed):
    return {
        "T1": heedmap.Volume(create_pixels(2 * seed, 4)),
        "T2": heedmap.Volume(create_pixels(seed, 4)),
    }


def create_covariates(seeds):
    rows = [(f"c{seed}", 40 + 7 * seed % 31, "FM"[seed // 2 % 2]) for seed in seeds]
    return pd.DataFrame(rows, columns=["id", "age", "sex"])


CASE_FACTORIES = {
    "boxes": create_pixels,
    "calibrated": create_pixels,
    "finetuned": create_pixels,
    "slice-labels": lambda seed: heedmap.Volume(create_pixels(seed, 4)),
    "sequences": create_sequences,
    "multiclass": create_features,
    "abmil": create_features,
    "regression": create_features,
    "survival": create_features,
    "custom-pooling": create_features,
}
VARIANT_NAMES = [*CASE_FACTORIES, "slide"]


def predict_variant(name, **options):
    """Load the stored model `name`, and predict the same cases as in its stored results."""
    pooling = LinearPooling if name == "custom-pooling" else None
    model = heedmap.load(VARIANTS_DIRECTORY / name, pooling=pooling)
    if name == "slide":
        return model.predict(VARIANTS_DIRECTORY / "slide.tif", device="cpu", **options)
    seeds = (100, 101)
    table = create_covariates(seeds) if model.intake.covariates else None
    cases = {f"c{seed}": CASE_FACTORIES[name](seed) for seed in seeds}
    return model.predict(cases, table=table, device="cpu", **options)
