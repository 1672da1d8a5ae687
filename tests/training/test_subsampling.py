"""Subsampling in training: merging pairs of patches, or selecting one patch per block."""

import numpy as np
import pandas as pd
import pytest
import torch

import heedmap
from heedmap.data.bag import Bag
from heedmap.data.geometry import Geometry
from heedmap.layouts import (
    PatchLayout,
    find_bag_neighbor_pairs,
    group_bag_into_blocks,
    iter_bag_subsamples,
)
from heedmap.options import TrainingOptions
from heedmap.training.batch_loader import BatchLoader
from heedmap.training.config import TrainingConfig, build_training_config
from tests.cohorts import FAST_ENCODER_OPTIONS

pytestmark = pytest.mark.slow


def create_image_bag(size, grid_size):
    return Bag.from_source(
        np.zeros((grid_size**2, 1)),
        *PatchLayout().locate_instances(Geometry("image", size), None, grid_size),
    )


@pytest.mark.parametrize(("shift", "block_column_count", "edge_count"), [(0, 2, 16), (1, 3, 29)])
def test_group_bag_into_blocks_links_blocks_only_within_an_image(
    shift, block_column_count, edge_count
):
    bag = Bag.from_bags([create_image_bag([333, 77], 4), create_image_bag([9, 1001], 4)])
    blocks, pairs = group_bag_into_blocks(bag, 0, shift)
    y, x = np.indices((4, 4)).reshape(2, -1)
    expected = (x + shift) // 2 * 4 + y
    np.testing.assert_array_equal(blocks, [*expected, *expected + block_column_count * 4])
    assert len(pairs) == 2 * edge_count
    assert ((pairs < block_column_count * 4).sum(1) != 1).all()


def test_should_subsample_merges_only_large_steps_without_thorough():
    default_config = build_training_config(TrainingOptions(thorough=False))
    thorough_config = build_training_config(TrainingOptions(thorough=True))
    actual = [default_config.should_subsample("merge", np.full(count, 400)) for count in (500, 600)]
    assert actual == [False, True]
    assert not thorough_config.should_subsample("merge", np.full(5000, 400))


def test_train_with_merged_patches_localizes_single_patches(radiographs, tmp_path, monkeypatch):
    lengths = set()
    forward = BatchLoader.forward

    def record_forward(self, batch):
        lengths.add((torch.is_grad_enabled(), batch.layout.mask.shape[1]))
        return forward(self, batch)

    monkeypatch.setattr(BatchLoader, "forward", record_forward)
    monkeypatch.setattr(
        TrainingConfig, "should_subsample", lambda self, method, instance_counts: True
    )
    model = heedmap.train(
        radiographs / "images",
        labels=radiographs / "labels.csv",
        out=tmp_path / "m",
        **FAST_ENCODER_OPTIONS,
    )
    assert lengths == {(True, 32), (True, 40), (False, 64)}
    metrics = heedmap.evaluate(
        model.folder, labels=radiographs / "labels.csv", boxes=radiographs / "boxes.csv"
    )
    assert metrics["mean"]["pointing"]["value"] > 0.8


def test_iter_bag_subsamples_yields_each_shifted_view_as_separate_grid():
    located_instances = PatchLayout().locate_instances(
        Geometry("image", [333, 77], shift_count=2), None, 6
    )
    bag = Bag.from_source(np.zeros((36, 1)), *located_instances)
    subsamples = list(iter_bag_subsamples(bag))
    assert sorted(np.concatenate([rows for rows, _ in subsamples])) == list(range(36))
    subsample_pairs = {tuple(pair) for rows, pairs in subsamples for pair in rows[pairs].tolist()}
    assert subsample_pairs == set(map(tuple, find_bag_neighbor_pairs(bag).tolist()))
    assert len(subsample_pairs) == 4 * len(find_bag_neighbor_pairs(create_image_bag([1, 1], 3)))


def test_train_thorough_doubles_heatmap_resolution_and_reduces_peak_error(radiographs):
    options = {
        "labels": radiographs / "labels.csv",
        "encoder": "facebook/dinov2-small",
        **FAST_ENCODER_OPTIONS,
    }
    boxes = pd.read_csv(radiographs / "boxes.csv").set_index("image")
    errors = []
    for thorough in (False, True):
        model = heedmap.train(radiographs / "images", thorough=thorough, **options)
        results = heedmap.Results(model.validation)
        peaks = results.predictions.set_index("case").loc[
            boxes.index.str[:-4], ["peak_x", "peak_y"]
        ]
        errors.append(
            np.hypot(*(peaks.to_numpy() - boxes[["xmin", "ymin"]].to_numpy() - (22, 18)).T)
        )
    assert len(next(iter(results.values())).where.score) == 4 * 64
    assert np.median(errors[1]) < 0.95 * np.median(errors[0])
