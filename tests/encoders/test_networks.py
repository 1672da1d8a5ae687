import json
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from heedmap.attribution.classifiers import load_classifier
from heedmap.encoders.families import load_backbone
from heedmap.encoders.hub import locate_model
from heedmap.encoders.selection import choose_encoder
from heedmap.options import EncoderOptions
from heedmap.utils.errors import HeedmapError
from tests.attribution.vit_models import (
    MODEL_SPECS,
    build_vit,
    create_clip_model,
    create_random_pixels,
    create_swin_models,
    create_timm_model,
    create_transformers_config,
    perturb_weights,
)
from tests.encoders.pretrained import (
    PREPROCESSOR_CONFIG,
    TINY_TIMM_ARGUMENTS,
    save_timm,
    save_transformers,
)

IMAGE = np.random.default_rng(0).integers(0, 256, (61, 93, 3), dtype=np.uint8)


def load_from_directory(directory, arguments=None, trust_remote_code=False):
    location = locate_model(str(directory))
    return load_backbone(location, arguments or {}, trust_remote_code=trust_remote_code)


@pytest.mark.parametrize("model_key", [key for key in MODEL_SPECS if key != "torchvision"])
def test_vit_backbone_loads_silently_and_implements_interface(model_key, tmp_path, capfd):
    spec = MODEL_SPECS[model_key]
    model = build_vit(model_key).bfloat16()
    if spec.library == "timm":
        save_timm(model, tmp_path, model_args=TINY_TIMM_ARGUMENTS | {"depth": 3} | spec.options)
    else:
        save_transformers(model, tmp_path)
    capfd.readouterr()
    backbone = load_from_directory(tmp_path)
    assert capfd.readouterr() == ("", "")
    expected_prefix_count = len(spec.pooling_weights) - 1
    assert backbone.prefix_token_count == expected_prefix_count
    assert backbone.has_class_token == (expected_prefix_count > 0)
    assert (backbone.input_size, backbone.strides) == (32, [8] * 3)
    assert not backbone.module.training
    backbone.select_layers([1])
    ((patches, pooled),) = backbone(create_random_pixels(2, 24, 48))
    assert (patches.shape, pooled.shape, pooled.dtype) == ((2, 3, 6, 32), (2, 32), torch.float32)


def test_load_backbone_extracts_clip_vision_tower(tmp_path):
    clip = create_clip_model()
    pixels = create_random_pixels()
    backbone = load_from_directory(save_transformers(clip, tmp_path))
    actual = backbone.module(pixels).last_hidden_state
    torch.testing.assert_close(actual, clip.vision_model(pixels).last_hidden_state)


@pytest.mark.parametrize(
    "layer_names", [("timm.layers.SwiGLUPacked", "torch.nn.SiLU"), ("SwiGLUPacked", "SiLU")]
)
def test_load_backbone_applies_constructor_arguments_with_layer_names(tmp_path, layer_names):
    arguments = {"init_values": 1e-5, "reg_tokens": 8, "no_embed_class": True, "num_classes": 0}
    layer_classes = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    model = perturb_weights(create_timm_model("vit_tiny_patch16_224", **arguments, **layer_classes))
    save_timm(model, tmp_path)
    arguments |= dict(zip(layer_classes, layer_names, strict=True))
    backbone = load_from_directory(tmp_path, arguments)
    assert backbone.prefix_token_count == 9
    pixels = create_random_pixels()
    torch.testing.assert_close(backbone.module(pixels), model(pixels))
    with pytest.raises(HeedmapError, match="constructor arguments"):
        load_from_directory(tmp_path, arguments | {"init_values": None})


def test_load_backbone_runs_custom_code_only_with_trust_remote_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.setattr("sys.path", [str(tmp_path / "modules"), *sys.path])
    model = build_vit("vit").vit
    model.config.auto_map = {"AutoModel": "custom.CustomModel"}
    directory = save_transformers(model, tmp_path / "model", save_original_format=False)
    sentinel_path = tmp_path / "executed"
    (tmp_path / "model/custom.py").write_text(
        "from transformers import ViTModel\n"
        f"open({str(sentinel_path)!r}, 'w').close()\n"
        "class CustomModel(ViTModel): pass\n"
    )
    with pytest.raises(HeedmapError, match="--trust-remote-code"):
        load_from_directory(directory)
    assert not sentinel_path.exists()
    backbone = load_from_directory(directory, trust_remote_code=True)
    assert type(backbone.module).__name__ == "CustomModel"


def test_load_backbone_requires_normalization_and_rejects_unknown_arguments(tmp_path):
    save_transformers(build_vit("dinov2"), tmp_path, preprocessor_config=None)
    with pytest.raises(HeedmapError, match="expected the input normalization"):
        load_from_directory(tmp_path)
    backbone = load_from_directory(tmp_path, {"size": 48, "mean": 0.5, "std": [1, 2, 3]})
    assert (backbone.input_size, backbone.mean, backbone.std) == (48, (0.5,) * 3, (1, 2, 3))
    with pytest.raises(HeedmapError, match='model config, got "color"'):
        load_from_directory(tmp_path, {"color": 1})


def test_grayscale_backbone_accepts_rgb_pixels(tmp_path):
    config = create_transformers_config(transformers.ViTConfig, num_channels=1)
    preprocessor_config = {"size": 32, "image_mean": [0.5], "image_std": [0.25]}
    save_transformers(transformers.ViTModel(config), tmp_path, preprocessor_config)
    backbone = load_from_directory(tmp_path)
    assert backbone(create_random_pixels())[0].patch_features.shape == (2, 4, 4, 32)


def test_convolutional_network_loads_as_backbone_but_not_as_classifier(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6, 8, 12], depths=[1] * 4)
    model = transformers.ResNetForImageClassification(config).eval()
    backbone = load_from_directory(save_transformers(model, tmp_path))
    assert backbone.strides == [4, 8, 16, 32]
    assert backbone.choose_default_layers([0.5]) == [3]
    assert backbone.choose_default_layers([1]) == [4]
    backbone.select_layers([4])
    pixels = create_random_pixels(2, 64, 96)
    ((patches, pooled),) = backbone(pixels)
    expected = model.resnet(pixels)
    torch.testing.assert_close(patches, expected.last_hidden_state.permute(0, 2, 3, 1))
    torch.testing.assert_close(pooled, expected.pooler_output.flatten(1))
    with pytest.raises(HeedmapError, match="expected a plain Vision Transformer, got ResNet"):
        load_classifier(str(tmp_path))


def test_choose_encoder_rejects_tokens_after_the_patches(tmp_path):
    dimensions = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 2}
    config = transformers.YolosConfig(image_size=[32, 32], num_detection_tokens=3, **dimensions)
    options = EncoderOptions(save_transformers(transformers.YolosModel(config), tmp_path))
    with pytest.raises(HeedmapError, match="appends other tokens"):
        choose_encoder(options, "image")


def test_load_backbone_rejects_swin(tmp_path):
    with pytest.raises(HeedmapError, match="expected a plain Vision Transformer or"):
        load_from_directory(save_transformers(create_swin_models()[0], tmp_path))


def test_masked_autoencoder_returns_every_patch_in_row_major_order(tmp_path):
    config = create_transformers_config(transformers.ViTMAEConfig, mask_ratio=0.75)
    model = perturb_weights(transformers.ViTMAEModel(config))
    backbone = load_from_directory(save_transformers(model, tmp_path))
    backbone.select_layers([2])
    pixels = create_random_pixels()
    config.mask_ratio = 0.0
    output = model(pixels, noise=torch.arange(16.0).expand(2, -1), output_hidden_states=True)
    expected = torch.nn.functional.layer_norm(output.hidden_states[2][:, 1:], [32])
    torch.testing.assert_close(backbone(pixels)[0].patch_features.flatten(1, 2), expected)


def test_choose_encoder_rejects_module_that_shuffles_its_patches():
    class MaeFeatureMap(transformers.ViTMAEModel):
        def forward(self, pixels):
            return super().forward(pixels).last_hidden_state[:, 1:].mT.unflatten(2, (4, 4))

    module = MaeFeatureMap(create_transformers_config(transformers.ViTMAEConfig, mask_ratio=0.0))
    options = EncoderOptions(module, encoder_arguments={"size": 32, "mean": 0.5, "std": 0.5})
    with pytest.raises(HeedmapError, match="expected the same output from MaeFeatureMap"):
        choose_encoder(options, "image")


def test_loading_rejects_missing_weights_and_corrupt_files(tmp_path):
    directory = save_transformers(build_vit("vit").vit, tmp_path)
    with pytest.raises(HeedmapError, match="no classes"):
        load_classifier(directory)
    with pytest.raises(HeedmapError, match="weights lack"):
        load_from_directory(directory, {"num_hidden_layers": 4})
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(HeedmapError, match="could not be loaded"):
        load_from_directory(directory)
    (tmp_path / "config.json").write_text(json.dumps(PREPROCESSOR_CONFIG)[:-9])
    with pytest.raises(HeedmapError, match="corrupt"):
        load_from_directory(directory)


@pytest.mark.parametrize(
    "preprocessor_config",
    [
        PREPROCESSOR_CONFIG,
        PREPROCESSOR_CONFIG | {"do_normalize": False},
        PREPROCESSOR_CONFIG | {"do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3},
        PREPROCESSOR_CONFIG
        | {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32},
        PREPROCESSOR_CONFIG
        | {"image_processor_type": "DeiTImageProcessor", "size": 40, "crop_size": 32},
        {"size": 32, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    ],
)
def test_classifier_preprocessing_matches_transformers(tmp_path, preprocessor_config):
    directory = save_transformers(build_vit("vit"), tmp_path, preprocessor_config)
    transform = AutoImageProcessor.from_pretrained(directory)
    expected = transform(IMAGE, return_tensors="pt").pixel_values
    actual, _ = load_classifier(directory).preprocess_image(IMAGE)
    torch.testing.assert_close(actual, expected, atol=0.04, rtol=0)


def test_classifier_preprocessing_and_labels_match_timm(tmp_path):
    classifier = load_classifier(save_timm(build_vit("timm"), tmp_path, label_names=list("abcde")))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(classifier.module))
    expected = transform(Image.fromarray(IMAGE))
    actual, _ = classifier.preprocess_image(IMAGE)
    torch.testing.assert_close(actual[0], expected, atol=0.02, rtol=0)
    assert classifier.labels == tuple("abcde")
