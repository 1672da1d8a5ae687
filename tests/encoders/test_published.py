"""A slide's features equal the embedding that the encoder's library computes."""

import json

import pytest
import timm
import torch
import transformers

from heedmap.encoders.encoder import Encoder
from heedmap.encoders.hub import locate_model
from heedmap.encoders.selection import choose_encoder
from heedmap.options import EncoderOptions
from tests.attribution.vit_models import IMAGE_SIZE, PATCH_SIZE
from tests.encoders.pretrained import (
    PREPROCESSOR_CONFIG,
    TINY_TIMM_ARGUMENTS,
    save_timm,
    save_transformers,
)

TINY_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "image_size": IMAGE_SIZE,
    "patch_size": PATCH_SIZE,
}


def add_weight_noise(model):
    """Perturb the weights, so that no norm's affine transform is the identity."""
    torch.manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight += 0.3 * torch.randn_like(weight)
    return model.eval()


def assert_embedding_matches(name, compute_expected, **options):
    encoder = Encoder.from_spec(choose_encoder(EncoderOptions(name, **options), "slide"))
    pixels = torch.randn(2, 3, encoder.spec.size, encoder.spec.size)
    with torch.no_grad():
        actual = encoder(pixels)[:, 0]
        torch.testing.assert_close(actual, compute_expected(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["ViT", "Dinov2", "CLIPVision", "SiglipVision"])
def test_embedding_matches_transformers(tmp_path, architecture):
    config = getattr(transformers, f"{architecture}Config")(**TINY_CONFIG)
    model = add_weight_noise(getattr(transformers, f"{architecture}Model")(config))

    def compute_expected(pixels):
        output = model(pixels)
        return output.last_hidden_state[:, 0] if architecture == "ViT" else output.pooler_output

    assert_embedding_matches(save_transformers(model, tmp_path), compute_expected)


@pytest.mark.parametrize("global_pool", ["token", "avg", "map"])
def test_embedding_matches_timm(tmp_path, global_pool):
    arguments = TINY_TIMM_ARGUMENTS | {"depth": 3, "global_pool": global_pool}
    model = add_weight_noise(timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments))
    assert_embedding_matches(save_timm(model, tmp_path / "model", model_args=arguments), model)


def test_embedding_matches_pretrained_models():
    dinov2 = transformers.AutoModel.from_pretrained(locate_model("facebook/dinov2-small").directory)
    assert_embedding_matches("facebook/dinov2-small", lambda pixels: dinov2(pixels).pooler_output)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    assert_embedding_matches("resnet18.a1_in1k", resnet)


def test_encoder_reads_nested_preprocessor_config(tmp_path):
    save_transformers(transformers.ViTModel(transformers.ViTConfig(**TINY_CONFIG)), tmp_path, None)
    config = {"image_processor": PREPROCESSOR_CONFIG}
    (tmp_path / "processor_config.json").write_text(json.dumps(config))
    encoder = Encoder.from_spec(choose_encoder(EncoderOptions(str(tmp_path)), "image"))
    assert encoder.backbone.mean == pytest.approx(PREPROCESSOR_CONFIG["image_mean"])
