"""How bare arrays are interpreted."""

import numpy as np
import pytest
import torch
from PIL import Image

import heedmap
from heedmap.data.specs import Preprocessing
from heedmap.io.readers.arrays import create_array_cases
from heedmap.io.scans import open_scan
from tests.cohorts import create_radiograph

FEATURE_DISTRIBUTIONS = {
    "normal": lambda generator, shape: generator.standard_normal(shape),
    "uniform": lambda generator, shape: generator.random(shape),
    "rectified": lambda generator, shape: generator.standard_normal(shape).clip(0),
    "correlated rows": lambda generator, shape: generator.standard_normal(shape).cumsum(0),
    "column offsets": lambda generator, shape: (
        generator.standard_normal(shape) + 20 * generator.standard_normal(shape[1])
    ),
}


def read_frame(array):
    (case,), _ = create_array_cases({"a": array}, None)
    return open_scan(case.sources[0], Preprocessing()).read_frame(0)


@pytest.mark.parametrize("distribution", FEATURE_DISTRIBUTIONS)
@pytest.mark.parametrize("feature_dim", [2, 8, 32, 64, 512])
@pytest.mark.parametrize("seed", range(3))
def test_bare_features_are_rejected(distribution, feature_dim, seed):
    generator = np.random.default_rng(seed)
    shapes = [(row_count, feature_dim) for row_count in generator.integers(40, 600, 5)]
    bags = [FEATURE_DISTRIBUTIONS[distribution](generator, shape) for shape in shapes]
    for arrays in (bags, [torch.tensor(bag)[None] for bag in bags]):
        with pytest.raises(heedmap.HeedmapError, match=r"heedmap\.Features"):
            create_array_cases(dict(enumerate(arrays)), None)


def test_float_images_are_accepted_if_smooth_square_or_given_a_channel_axis():
    generator = np.random.default_rng(0)
    smooth_image = np.add.outer(np.arange(40.0), np.arange(200.0)) - 100
    for image in (smooth_image, generator.random((64, 64)), generator.normal(size=(50, 32, 1))):
        assert read_frame(image).shape[:2] == image.shape[:2]


@pytest.mark.parametrize("pattern", ["chest-xray/images/*", "ultrasound/images/*"])
def test_each_real_standardized_image_is_accepted(data_directory, pattern):
    for path in sorted(data_directory.glob(pattern))[::40]:
        image = np.asarray(Image.open(path).convert("F"))
        assert read_frame((image - image.mean()) / image.std()).shape == image.shape


def test_channels_first_tensor_equals_channels_last_array():
    gray_image = create_radiograph(np.random.default_rng(0))
    color_image = np.dstack([gray_image, gray_image // 2, 255 - gray_image])
    np.testing.assert_array_equal(read_frame(torch.tensor(gray_image)[None]), gray_image)
    color_tensor = torch.tensor(color_image).permute(2, 0, 1)
    np.testing.assert_array_equal(read_frame(color_tensor), color_image)
    _, (failure,) = create_array_cases({"three slices": color_tensor.numpy()}, None)
    assert "heedmap.Volume" in failure.reason
