"""From an 8-bit tile to its features, each family against the recipe of its model card.

The networks are tiny and random. They have the architecture and the file layout of the published
ones, and a mock of the Hub serves them under the published repository IDs.
"""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked
from torchvision import transforms

from heedmap.encoders import hub
from heedmap.encoders.encoder import Encoder
from heedmap.encoders.selection import choose_encoder
from heedmap.options import EncoderOptions
from heedmap.utils.errors import HeedmapError
from tests.attribution.vit_models import perturb_weights

TILE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (224, 224, 3), dtype=np.uint8))
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
H_OPTIMUS = {"mean": [0.707223, 0.578729, 0.703617], "std": [0.211883, 0.230117, 0.177517]}
HALF = {"mean": [0.5] * 3, "std": [0.5] * 3}
IMAGENET_STATISTICS = {"image_mean": IMAGENET["mean"], "image_std": IMAGENET["std"]}
TINY_LAYERS = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
TINY_VIT = TINY_LAYERS | {"image_size": 224, "patch_size": 32}
TINY_CONVNET = {"hidden_sizes": [4, 6, 8, 12], "depths": [1] * 4}
TINY_TIMM_VIT = {"embed_dim": 24, "depth": 2, "num_heads": 2}
GATED_MLP = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
MIDNIGHT_CARD = "model = AutoModel.from_pretrained('kaiko-ai/midnight')"


@pytest.fixture(autouse=True)
def isolate_cache_and_seed(tmp_path, monkeypatch):
    monkeypatch.setenv("HEEDMAP_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """An empty directory, which is also the snapshot of every Hub repository."""
    directory = tmp_path / "snapshot"
    directory.mkdir()
    monkeypatch.setattr(hub, "_fetch_snapshot", lambda repository, revision: directory)
    return directory


def choose_slide_encoder(name, **arguments):
    return choose_encoder(EncoderOptions(str(name), encoder_arguments=arguments), "slide")


@torch.no_grad()
def assert_features_equal(spec, expected, tile=TILE):
    encoder = Encoder.from_spec(spec)
    images = torch.tensor(encoder.prepare_image(np.array(tile)))[None]
    actual = encoder(encoder.normalize_images(images))[:, 0]
    assert spec.feature_dim == expected.shape[1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def normalize_tile(statistics, tile=TILE):
    return transforms.Normalize(**statistics)(transforms.ToTensor()(tile))[None]


def crop_tile():
    """Resize the tile to 256 pixels, and crop its center to 224."""
    resize = transforms.Resize(256, interpolation=transforms.InterpolationMode.BICUBIC)
    return transforms.CenterCrop(224)(resize(TILE))


def pool_class_and_mean(tokens, prefix_token_count=1):
    return torch.cat([tokens[:, 0], tokens[:, prefix_token_count:].mean(1)], dim=1)


def save_model(directory, class_name, options, preprocessor=None):
    model_class = getattr(transformers, class_name)
    model = perturb_weights(model_class(model_class.config_class(**options)))
    model.save_pretrained(directory)
    if preprocessor:
        preprocessor.save_pretrained(directory)
    return model.requires_grad_(False)


def save_midnight(directory, preprocessor=None):
    options = TINY_VIT | {"patch_size": 14, "image_size": 518, "use_swiglu_ffn": True}
    return save_model(directory, "Dinov2Model", options, preprocessor)


def save_timm_model(directory, architecture, statistics, stored_arguments, card_arguments):
    """Save a model whose config has `stored_arguments`, but lacks `card_arguments`."""
    arguments = {"num_classes": 0} | stored_arguments | card_arguments
    model = perturb_weights(timm.create_model(architecture, **arguments))
    config = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": stored_arguments,
        "pretrained_cfg": {"input_size": [3, 224, 224], "num_classes": 0, "crop_pct": 1.0}
        | statistics,
    }
    (directory / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return model.requires_grad_(False)


def create_dual_encoder_options():
    text_config = TINY_LAYERS | {"vocab_size": 9}
    return {"vision_config": TINY_VIT, "text_config": text_config, "projection_dim": 10}


def get_class_token(output):
    return output.last_hidden_state[:, 0]


def get_pooler_output(output):
    return output.pooler_output.flatten(1)


@pytest.mark.parametrize(
    ("class_name", "options", "pool"),
    [
        ("ViTModel", TINY_VIT, get_class_token),
        ("Dinov2Model", TINY_VIT, get_class_token),
        ("Dinov2WithRegistersModel", TINY_VIT, get_pooler_output),
        ("DINOv3ViTModel", TINY_VIT | {"num_register_tokens": 4}, get_pooler_output),
        ("SiglipVisionModel", TINY_VIT, get_pooler_output),
        ("CLIPVisionModel", TINY_VIT, get_pooler_output),
        ("CLIPVisionModelWithProjection", TINY_VIT, lambda output: output.image_embeds),
        ("ResNetModel", TINY_CONVNET | {"embedding_size": 4}, get_pooler_output),
        ("ConvNextModel", TINY_CONVNET, get_pooler_output),
        ("ConvNextV2Model", TINY_CONVNET, get_pooler_output),
        ("DINOv3ConvNextModel", TINY_CONVNET, get_pooler_output),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_features_match_transformers_recipe(directory, class_name, options, pool):
    preprocessor = transformers.ViTImageProcessor(**IMAGENET_STATISTICS)
    model = save_model(directory, class_name, options, preprocessor)
    expected = pool(model(**preprocessor(TILE, return_tensors="pt")))
    assert_features_equal(choose_slide_encoder(directory), expected)


@pytest.mark.parametrize("class_name", ["CLIPModel", "ChineseCLIPModel"])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_features_match_clip_and_plip_recipe(directory, class_name, is_pickled):
    preprocessor = transformers.CLIPImageProcessor()
    model = save_model(directory, class_name, create_dual_encoder_options(), preprocessor)
    if is_pickled:
        (directory / "model.safetensors").unlink()
        torch.save(model.state_dict(), directory / "pytorch_model.bin")
    expected = model.get_image_features(**preprocessor(TILE, return_tensors="pt")).pooler_output
    spec = choose_slide_encoder("vinid/plip")
    assert (spec.embedding_method, spec.feature_dim) == ("projected", 10)
    assert_features_equal(spec, expected)


def test_stored_clip_spec_keeps_unprojected_features_and_finetuned_weights(directory, tmp_path):
    preprocessor = transformers.CLIPImageProcessor()
    model = save_model(directory, "CLIPModel", create_dual_encoder_options(), preprocessor)
    spec = choose_slide_encoder(directory)
    stored_spec = replace(spec, embedding_method="own", feature_dim=16)
    assert choose_slide_encoder(directory, pooling="own") == stored_spec
    expected = model.vision_model(**preprocessor(TILE, return_tensors="pt")).pooler_output
    assert_features_equal(stored_spec, expected)
    weights_path = tmp_path / "finetuned.safetensors"
    save_file(Encoder.from_spec(stored_spec).backbone.module.state_dict(), weights_path)
    assert Encoder.from_spec(spec, weights_path).backbone.projection.out_features == 10


def test_projection_applies_only_to_last_layer_of_tiles(directory):
    preprocessor = transformers.CLIPImageProcessor()
    save_model(directory, "CLIPModel", create_dual_encoder_options(), preprocessor)
    for kind, layer in [("slide", 1), ("image", 2)]:
        spec = choose_encoder(EncoderOptions(str(directory), layer=layer), kind)
        assert (spec.embedding_method, spec.feature_dim) == ("", 16)


@pytest.mark.parametrize(
    ("pooling", "message"), [("projected", "without visual_projection"), ("max", "one of")]
)
def test_choose_encoder_rejects_unavailable_pooling(directory, pooling, message):
    save_model(directory, "ViTModel", TINY_VIT, transformers.ViTImageProcessor())
    with pytest.raises(HeedmapError, match=message):
        choose_slide_encoder(directory, pooling=pooling)


def test_features_match_masked_autoencoder_without_masking(directory):
    preprocessor = transformers.ViTImageProcessor(**IMAGENET_STATISTICS)
    options = TINY_VIT | {"decoder_num_hidden_layers": 1, "decoder_intermediate_size": 8}
    model = save_model(directory, "ViTMAEForPreTraining", options, preprocessor)
    model.config.mask_ratio = 0.0
    expected = get_class_token(model.vit(**preprocessor(TILE, return_tensors="pt")))
    assert_features_equal(choose_slide_encoder(directory), expected)


def test_features_match_dinov2_recipe_only_after_its_crop(directory):
    preprocessor = transformers.BitImageProcessor(
        size={"shortest_edge": 256}, **IMAGENET_STATISTICS
    )
    model = save_model(directory, "Dinov2Model", TINY_VIT, preprocessor)
    spec = choose_slide_encoder(directory)
    cropped = preprocessor(TILE, do_rescale=False, do_normalize=False, return_tensors="pt")
    cropped_tile = Image.fromarray(cropped.pixel_values[0].permute(1, 2, 0).byte().numpy())
    expected = model(**preprocessor(TILE, return_tensors="pt")).pooler_output
    assert_features_equal(spec, expected, cropped_tile)
    assert_features_equal(spec, model(normalize_tile(IMAGENET)).pooler_output)


def test_features_match_prov_gigapath_recipe_only_after_its_crop(directory):
    arguments = {"img_size": 224, "patch_size": 16, "init_values": 1e-5, "mlp_ratio": 5.33334}
    model = save_timm_model(
        directory, "vit_giant_patch14_dinov2", IMAGENET, TINY_TIMM_VIT | arguments, {}
    )
    spec = choose_slide_encoder("hf_hub:prov-gigapath/prov-gigapath")
    assert_features_equal(spec, model(normalize_tile(IMAGENET, crop_tile())), crop_tile())
    assert_features_equal(spec, model(normalize_tile(IMAGENET)))


@pytest.mark.parametrize("repository", ["bioptimus/H-optimus-0", "bioptimus/H-optimus-1", None])
def test_features_match_h_optimus_recipe(directory, repository):
    card_arguments = {"img_size": 224, "init_values": 1e-5, "dynamic_img_size": False}
    statistics = {} if repository else H_OPTIMUS
    model = save_timm_model(
        directory, "vit_giant_patch14_reg4_dinov2", statistics, TINY_TIMM_VIT, card_arguments
    )
    spec = choose_slide_encoder(f"hf-hub:{repository}" if repository else directory)
    assert_features_equal(spec, model(normalize_tile(H_OPTIMUS)))


@pytest.mark.parametrize(
    ("architecture", "card_arguments"),
    [
        ("vit_large_patch16_224", {"init_values": 1e-5}),
        (
            "vit_giant_patch14_224",
            GATED_MLP
            | {"init_values": 1e-5, "mlp_ratio": 5.33334, "reg_tokens": 8, "no_embed_class": True},
        ),
    ],
    ids=["UNI", "UNI2-h"],
)
def test_features_match_uni_recipe(directory, architecture, card_arguments):
    model = save_timm_model(directory, architecture, IMAGENET, TINY_TIMM_VIT, card_arguments)
    assert_features_equal(choose_slide_encoder(directory), model(normalize_tile(IMAGENET)))


@pytest.mark.parametrize(("repository", "register_count"), [("Virchow", 0), ("Virchow2", 4)])
def test_features_match_virchow_recipe(directory, repository, register_count):
    arguments = {"init_values": 1e-5, "global_pool": "", "reg_tokens": register_count}
    model = save_timm_model(
        directory, "vit_huge_patch14_224", IMAGENET, TINY_TIMM_VIT | arguments, GATED_MLP
    )
    expected = pool_class_and_mean(model(normalize_tile(IMAGENET)), 1 + register_count)
    for name in (f"hf-hub:paige-ai/{repository}", directory):
        assert_features_equal(choose_slide_encoder(name), expected)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("convnext_tiny", {"depths": [1] * 4, "dims": [8, 8, 16, 16]}),
        ("vit_small_patch16_dinov3", TINY_TIMM_VIT),
    ],
)
def test_features_match_timm_dinov3_recipe(directory, architecture, arguments):
    model = save_timm_model(directory, architecture, IMAGENET, arguments, {})
    assert_features_equal(choose_slide_encoder(directory), model(normalize_tile(IMAGENET)))


def test_stage_four_matches_truncated_resnet_of_trident(directory):
    model = save_timm_model(directory, "resnet50", IMAGENET, {"layers": [1] * 4}, {})
    up_to_layer3 = torch.nn.Sequential(*list(model.children())[:7])
    spec = choose_encoder(EncoderOptions(str(directory), layer=4), "slide")
    assert_features_equal(spec, up_to_layer3(normalize_tile(IMAGENET)).mean((2, 3)))


def test_features_match_midnight_recipe(directory):
    output = save_midnight(directory)(normalize_tile(HALF))
    expected = pool_class_and_mean(output.last_hidden_state)
    assert_features_equal(choose_slide_encoder("Kaiko-AI/midnight@main"), expected)
    class_token_spec = choose_slide_encoder("kaiko-ai/midnight", pooling="own")
    assert_features_equal(class_token_spec, output.pooler_output)


@pytest.mark.parametrize("filename", ["README.md", "config.json"])
def test_copy_of_midnight_is_identified_by_its_files(directory, filename):
    model = save_midnight(directory)
    config = json.loads((directory / "config.json").read_text())
    config["_name_or_path"] = "kaiko-ai/midnight"
    (directory / filename).write_text(
        MIDNIGHT_CARD if filename == "README.md" else json.dumps(config)
    )
    expected = pool_class_and_mean(model(normalize_tile(HALF)).last_hidden_state)
    assert_features_equal(choose_slide_encoder(directory), expected)


def test_preprocessor_config_of_directory_overrides_copied_model_card(directory):
    model = save_midnight(directory, transformers.ViTImageProcessor(**IMAGENET_STATISTICS))
    (directory / "README.md").write_text(MIDNIGHT_CARD)
    expected = pool_class_and_mean(model(normalize_tile(IMAGENET)).last_hidden_state)
    assert_features_equal(choose_slide_encoder(directory), expected)


@pytest.mark.parametrize(
    "card",
    [
        "It outperforms [Midnight](https://huggingface.co/kaiko-ai/midnight).",
        f'{MIDNIGHT_CARD}\nother = AutoModel.from_pretrained("lab/other")',
    ],
)
def test_directory_without_normalization_is_not_assumed_to_be_midnight(tmp_path, card):
    save_midnight(tmp_path / "midnight")
    (tmp_path / "midnight/README.md").write_text(card)
    with pytest.raises(HeedmapError, match="expected the input normalization"):
        choose_slide_encoder(tmp_path / "midnight")


@pytest.mark.parametrize(
    "name", ["midnight-run", "virchow", "kaiko-ai/midnight", "MahmoodLab/CONCH"]
)
def test_directory_name_does_not_change_features(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model = save_midnight(name, transformers.ViTImageProcessor(**IMAGENET_STATISTICS))
    assert_features_equal(choose_slide_encoder(name), model(normalize_tile(IMAGENET)).pooler_output)


def test_similar_repository_id_does_not_change_features(directory):
    model = save_midnight(directory, transformers.ViTImageProcessor(**IMAGENET_STATISTICS))
    expected = model(normalize_tile(IMAGENET)).pooler_output
    assert_features_equal(choose_slide_encoder("lab/midnight"), expected)


def test_stored_spec_keeps_preprocessing_that_directory_name_selected(directory):
    model = save_midnight(directory, transformers.ViTImageProcessor(**IMAGENET_STATISTICS))
    stored_spec = replace(
        choose_slide_encoder(directory),
        arguments={"size": 224, "mean": 0.5, "std": 0.5},
        embedding_method="class and mean",
        feature_dim=32,
    )
    expected = pool_class_and_mean(model(normalize_tile(HALF)).last_hidden_state)
    assert_features_equal(stored_spec, expected)


def test_choose_encoder_rejects_conch_with_remedy(directory):
    for filename in ("pytorch_model.bin", "meta.yaml"):
        (directory / filename).touch()
    for name in ("hf_hub:MahmoodLab/conch", "MahmoodLab/conchv1_5", directory):
        with pytest.raises(HeedmapError, match="as CONCH does, pass it from Python"):
            choose_slide_encoder(name)
