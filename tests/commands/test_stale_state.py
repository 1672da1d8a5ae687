"""A source, checkpoint or run that has changed is detected and not reused."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import heedmap
from heedmap.commands import train as train_module
from heedmap.training.trainer import Trainer
from heedmap.utils.files import compute_sampled_digest
from tests.cohorts import FAST_TRAINING_OPTIONS, create_patient_bags

pytestmark = pytest.mark.slow


def test_export_rejects_modified_source_and_accepts_copied_source(radiograph_model, tmp_path):
    paths = [tmp_path / "images" / f"{name}.bmp" for name in "ab"]
    paths[0].parent.mkdir()
    images = np.random.default_rng(0).integers(256, size=(3, 40, 40), dtype=np.uint8)
    for path, image in zip(paths, images, strict=False):
        Image.fromarray(image).save(path)
    results = radiograph_model.predict(tmp_path / "images")
    Image.fromarray(images[2]).save(paths[0])
    shutil.move(shutil.copyfile(paths[1], tmp_path / "copy"), paths[1])
    exported = heedmap.export(results, to="png", out=tmp_path / "png")
    assert exported.failed == [
        ("a", "a.bmp: the file has changed since prediction. Run predict again.")
    ]
    assert {path.parent.name for path in exported.files} == {"b"}


@pytest.mark.parametrize("offset", [0, 1_234_567, 3_980_000])
def test_sampled_digest_detects_a_local_edit_in_a_large_file(tmp_path, offset):
    path, content = tmp_path / "scan", bytearray(4_000_000)
    path.write_bytes(content)
    original_digest = compute_sampled_digest([path])
    content[offset : offset + 20_000] = b"x" * 20_000
    path.write_bytes(content)
    assert compute_sampled_digest([path]) != original_digest


def create_pooling_class(dropout_rate=0.0, max_instance_count=1000, gradient_scale=1.0):
    class MeanPooling(torch.nn.Module):
        def __init__(self, feature_dim, output_count):
            super().__init__()
            self.dropout = torch.nn.Dropout(dropout_rate)
            self.linear = torch.nn.Linear(feature_dim, output_count)

        def forward(self, features, mask):
            scores = self.linear(self.dropout(features))
            scores = scores.detach() + gradient_scale * (scores - scores.detach())
            return scores[:, :max_instance_count].mean(1), scores

    return MeanPooling


@pytest.mark.parametrize(
    "pooling_changes",
    [{}, {"dropout_rate": 0.5}, {"max_instance_count": 500}, {"gradient_scale": 2.0}],
    ids=str,
)
def test_train_resumes_only_if_pooling_is_unchanged(pooling_changes, monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    bags, labels = create_patient_bags(12)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train_module, "predict_out_of_fold", raise_interrupt)
        heedmap.train(bags, labels=labels, pooling=create_pooling_class(), **FAST_TRAINING_OPTIONS)
    restore_calls = []
    restore_state = Trainer._restore_state
    monkeypatch.setattr(
        Trainer, "_restore_state", lambda *args: restore_calls.append(restore_state(*args))
    )
    heedmap.train(
        bags,
        labels=labels,
        pooling=create_pooling_class(**pooling_changes),
        **FAST_TRAINING_OPTIONS,
    )
    assert bool(restore_calls) == (not pooling_changes)


def test_torch_export_as_the_first_call_does_not_change_predictions(radiographs, radiograph_model):
    script = """
import contextlib, sys, torch, heedmap
model = heedmap.load(sys.argv[1])
module = model.module()
with contextlib.suppress(Exception):
    torch.export.export(module, (torch.zeros(1, 3, module.size, module.size),))
result = model.predict(sys.argv[2])["xray-0-002"]
print(result.low[0], result.probability[0], result.high[0])
"""
    path = radiographs / "images/xray-0-002.png"
    output = subprocess.check_output(
        [sys.executable, "-c", script, radiograph_model.folder, path], text=True
    )
    expected = radiograph_model.predict(path)["xray-0-002"]
    actual = [float(token) for token in output.splitlines()[-1].split()]
    assert actual == pytest.approx([*expected.low, *expected.probability, *expected.high], abs=1e-4)


def test_model_ignores_validation_of_overwriting_run(tmp_path):
    bags, labels = create_patient_bags(12)
    options = {
        "labels": labels,
        "out": tmp_path / "run",
        "overwrite": True,
        **FAST_TRAINING_OPTIONS,
    }
    first, second = (heedmap.train(bags, seed=seed, **options) for seed in (0, 1))
    assert (first.validation.exists(), second.validation.exists()) == (False, True)
    first.save(tmp_path / "saved")
    assert not (tmp_path / "saved/validation").exists()
    assert heedmap.load(tmp_path / "saved").get_identity()["id"] == first.get_identity()["id"]


def test_model_rejects_finetuned_encoder_of_overwriting_run(tmp_path):
    generator = np.random.default_rng(0)
    images = {f"c{index}": generator.integers(256, size=(32, 32), dtype="u1") for index in range(8)}
    labels = {case_id: index % 2 for index, case_id in enumerate(images)}
    options = {"layer": 1, "size": 28, "finetune": True, "epochs": 1, "folds": 2, "overwrite": True}
    first, _ = (
        heedmap.train(images, labels=labels, out=tmp_path, seed=seed, **options) for seed in (0, 1)
    )
    with pytest.raises(heedmap.HeedmapError, match="removed or replaced"):
        first.predict(images)
