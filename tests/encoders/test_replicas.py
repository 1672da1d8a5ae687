import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModel

import heedmap
from heedmap.data.geometry import Geometry
from heedmap.encoders.encoder import Encoder
from heedmap.encoders.selection import DEFAULT_ENCODER, choose_encoder
from heedmap.features.cache_entries import decode_features
from heedmap.features.encoder_replicas import EncoderReplicas
from heedmap.features.shared_buffer import SharedBuffer
from heedmap.layouts import PatchLayout
from heedmap.options import EncoderOptions
from heedmap.storage.keys import CACHE_ARRAYS
from tests.cohorts import FAST_ENCODER_OPTIONS, create_radiograph


def encode_images(replicas, images):
    """Return the dequantized features of (images, channels, size, size), as the cache would."""
    image_count, channel_count = images.shape[:2]
    buffer = SharedBuffer.from_spec(replicas.spec, image_count)
    buffer.get_pixels(channel_count)[:] = images
    with replicas.open_thread_pool():
        replicas.encode_frames(buffer, image_count, channel_count)
    arrays = {key: getattr(buffer.encoded_frames, name) for name, key in CACHE_ARRAYS.items()}
    features = decode_features(arrays).reshape(buffer.encoded_frames.values.shape)
    return features[:image_count].astype(np.float32)


def create_replicas(encoder, device="cpu"):
    return EncoderReplicas(encoder, [torch.device(device)])


@pytest.fixture(scope="module")
def encoder():
    return Encoder.from_spec(choose_encoder(EncoderOptions(), "image", input_size=112))


@pytest.fixture
def images(encoder):
    generator = np.random.default_rng(0)
    radiographs = [create_radiograph(generator, (40, 50)) for _ in range(5)]
    return np.stack([encoder.prepare_image(radiograph) for radiograph in radiographs])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_features_match_transformers_hidden_states(encoder, images, device):
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    pixels = ((torch.tensor(images).permute(0, 2, 3, 1) / 255 - mean) / std).permute(0, 3, 1, 2)
    with torch.no_grad():
        model = AutoModel.from_pretrained(DEFAULT_ENCODER)
        states = model(pixels, output_hidden_states=True).hidden_states
    expected = torch.cat(
        [torch.layer_norm(states[layer][:, 1:], [384]) for layer in encoder.spec.layers], 2
    )
    actual = torch.tensor(encode_images(create_replicas(encoder, device), images))
    assert torch.cosine_similarity(actual, expected, dim=2).mean() > 0.997
    assert len(encoder.backbone.blocks) == max(encoder.spec.layers) < 12


def test_encoder_disables_hub_kernel_downloads(encoder):
    assert not encoder.backbone.module.use_kernels


def test_grayscale_features_equal_those_of_three_identical_channels(encoder, images):
    actual = encode_images(create_replicas(encoder), images[:, :1])
    expected = encode_images(create_replicas(encoder), images)
    np.testing.assert_array_equal(actual, expected)


def test_quantization_rounds_to_nearest_step(encoder, images):
    float16_encoder = Encoder.from_spec(replace(encoder.spec, cache_bits=16))
    actual = encode_images(create_replicas(encoder), images)
    expected = encode_images(create_replicas(float16_encoder), images)
    step = np.ptp(expected, axis=1, keepdims=True) / 255
    assert (np.abs(actual - expected) <= step / 2 + np.abs(expected) * 2**-10 + 1e-3).all()
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_replicas_halve_batch_on_out_of_memory_error(encoder, images, monkeypatch):
    # In bfloat16, rounding on some CPUs depends on the batch size.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    replicas = create_replicas(encoder)
    expected = encode_images(replicas, images)
    original_forward = Encoder.forward

    def run_with_memory_limit(self, pixels):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return original_forward(self, pixels)

    monkeypatch.setattr(Encoder, "forward", run_with_memory_limit)
    assert encode_images(replicas, images) == pytest.approx(expected, abs=0.1)
    assert replicas.batch_size <= 2


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 1),
        ("facebook/dinov2-with-registers-small", 1),
        ("resnet18.a1_in1k", None),
        ("resnet18.a1_in1k", "2,3"),
    ],
)
def test_non_default_encoders_preserve_patch_positions(name, layer):
    encoder = Encoder.from_spec(choose_encoder(EncoderOptions(name, layer), "image"))
    images = [
        encoder.prepare_image(create_radiograph(np.random.default_rng(0), lesion_position))
        for lesion_position in (None, (125, 35))
    ]
    normal_features, lesion_features = encode_images(create_replicas(encoder), np.stack(images))
    peak_index = np.linalg.norm(lesion_features - normal_features, axis=1).argmax()
    geometry = Geometry("image", [160, 120])
    centers, _ = PatchLayout().locate_instances(geometry, None, encoder.spec.grid_size)
    assert centers[peak_index] == pytest.approx([125, 35], abs=12)


@pytest.mark.gpu
def test_replicas_switch_dtype_after_float16_overflow(encoder, images):
    overflowing_encoder = copy.deepcopy(encoder)
    block = overflowing_encoder.backbone.blocks[0]
    for weight in (block.layer_scale2.lambda1, block.mlp.fc2.weight):
        weight *= 3000
    replicas = create_replicas(overflowing_encoder, "cuda")
    cpu_replicas = create_replicas(overflowing_encoder)
    actual = torch.tensor(encode_images(replicas, images))
    expected = torch.tensor(encode_images(cpu_replicas, images))
    assert replicas.precision != torch.float16
    assert torch.cosine_similarity(actual, expected, dim=2).mean() > 0.99


@pytest.mark.gpu
@pytest.mark.parametrize("should_finetune", [False, True])
def test_gpu_trained_model_predicts_the_same_on_cpu(radiographs, tmp_path, should_finetune):
    image_directory = radiographs / "images"
    options = FAST_ENCODER_OPTIONS | {"device": "cuda", "finetune": should_finetune}
    model = heedmap.train(
        image_directory, labels=radiographs / "labels.csv", out=tmp_path / "model", **options
    )
    gpu_predictions, cpu_predictions = (
        heedmap.predict(model, image_directory, out=tmp_path / device, device=device).predictions
        for device in ("cuda", "cpu")
    )
    actual = gpu_predictions["probability"].to_numpy()
    assert actual == pytest.approx(cpu_predictions["probability"], abs=0.02)
    assert heedmap.Results(model.validation).metrics["mean"]["auroc"]["value"] > 0.9
