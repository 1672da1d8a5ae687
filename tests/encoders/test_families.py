"""The `Backbone` contract, checked on every sample of every registered family."""

import copy
import pkgutil

import pytest
import torch

from heedmap.attribution.methods import attribute
from heedmap.data.specs import EncoderSpec
from heedmap.encoders import families
from heedmap.encoders.backbone import Backbone
from heedmap.encoders.encoder import Encoder
from heedmap.encoders.families import ENCODER_FAMILIES, load_backbone
from heedmap.encoders.model_calls import get_first_tensor
from heedmap.encoders.model_cards import NATIVE_POOLING
from heedmap.encoders.spec_resolution import resolve_encoder_spec
from tests.attribution.vit_models import IMAGE_SIZE, create_random_pixels
from tests.encoders.family_samples import SAMPLES, USER_MODULE_KEY

BATCH_SIZE = 2
INPUT_SIZE = 64
PIXELS = create_random_pixels(BATCH_SIZE, INPUT_SIZE, INPUT_SIZE)


@pytest.fixture(
    scope="module",
    params=[
        (family, create_sample) for family, samples in SAMPLES.items() for create_sample in samples
    ],
    ids=lambda sample: sample[1].__name__.removeprefix("create_"),
)
def sample(request, tmp_path_factory):
    family, create_sample = request.param
    torch.manual_seed(0)
    encoder, arguments = create_sample(tmp_path_factory.mktemp("encoder"))
    return family, lambda: load_backbone(encoder, arguments, trust_remote_code=False)


@pytest.fixture
def load_sample(sample):
    return sample[1]


@pytest.fixture
def backbone(load_sample):
    """The sample, configured to return all its layers."""
    backbone = load_sample()
    backbone.select_layers(list_layers(backbone))
    return backbone


def list_layers(backbone):
    return list(range(1, max(1, len(backbone.strides)) + 1))


def test_registry_lists_every_module_and_has_samples_of_every_family():
    expected = {*ENCODER_FAMILIES, USER_MODULE_KEY}
    assert {family for family, samples in SAMPLES.items() if samples} == expected
    module_names = {module.name for module in pkgutil.iter_modules(families.__path__)}
    assert module_names == {family.partition(":")[0] for family in expected}


def test_load_backbone_selects_the_family_of_the_sample(sample, backbone):
    assert isinstance(backbone, Backbone)
    assert type(backbone) is pkgutil.resolve_name(f"{families.__name__}.{sample[0]}")


def test_backbone_is_float32_in_eval_mode_with_rgb_statistics(backbone):
    assert {weight.dtype for weight in backbone.parameters()} == {torch.float32}
    assert not any(module.training for module in backbone.module.modules())
    assert (backbone.input_size, len(backbone.mean), len(backbone.std)) == (IMAGE_SIZE, 3, 3)
    assert min(backbone.std) > 0


def test_forward_returns_a_channels_last_map_per_layer_at_its_stride(backbone):
    feature_maps = backbone(PIXELS)
    assert len(feature_maps) == len(list_layers(backbone))
    for patches, pooled in feature_maps:
        assert (patches.ndim, len(patches)) == (4, BATCH_SIZE)
        assert pooled.shape == (BATCH_SIZE, patches.shape[3])
        assert patches.isfinite().all() and pooled.isfinite().all()
    if backbone.strides:
        height, width = INPUT_SIZE, 2 * INPUT_SIZE
        pixels = create_random_pixels(1, height, width)
        actual = [patches.shape[1:3] for patches, _ in backbone(pixels)]
        assert actual == [(height // stride, width // stride) for stride in backbone.strides]


def test_forward_encodes_each_image_independently(backbone):
    expected = [(patches[:1], pooled[:1]) for patches, pooled in backbone(PIXELS)]
    torch.testing.assert_close(backbone(PIXELS[:1]), expected, atol=1e-4, rtol=1e-4)


def test_select_layers_preserves_their_features(backbone, load_sample):
    feature_maps = backbone(PIXELS)
    layers = list_layers(backbone)
    for selected_layers in (layers[:1], layers[::2]):
        truncated = load_sample()
        truncated.select_layers(selected_layers)
        expected = [feature_maps[layer - 1] for layer in selected_layers]
        torch.testing.assert_close(truncated(PIXELS), expected)


def test_default_layers_are_valid_and_full_depth_is_the_last(backbone):
    layers = list_layers(backbone)
    assert set(backbone.choose_default_layers([0.01, 0.5, 0.75])) <= set(layers)
    assert backbone.choose_default_layers([1]) == layers[-1:]


def test_embedding_gives_one_pooled_vector_per_image(load_sample):
    backbone = load_sample()
    backbone.embedding_pooling = NATIVE_POOLING
    backbone.select_layers(list_layers(backbone)[-1:])
    ((patches, pooled),) = backbone(PIXELS)
    assert (patches.ndim, pooled.ndim, len(pooled)) == (4, 2, BATCH_SIZE)


def test_trainable_parameters_belong_to_the_module_and_receive_gradients(backbone):
    backbone.requires_grad_(False)
    weights = set(backbone.get_trainable_module().requires_grad_(True).parameters())
    assert weights <= set(backbone.module.parameters())
    backbone(PIXELS)[-1].patch_features[..., 0].sum().backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in weights)


def test_saliency_layer_outputs_one_differentiable_row_per_token(backbone):
    outputs = []
    with backbone.get_saliency_layer().register_forward_hook(
        lambda _, __, output: outputs.append(get_first_tensor(output))
    ):
        patches = backbone(PIXELS)[-1].patch_features
    (activations,) = outputs
    row_count = activations.flatten(1, -2).shape[1]
    assert row_count == backbone.prefix_token_count + patches.shape[1] * patches.shape[2]
    assert torch.autograd.grad(patches[..., 0].sum(), activations)[0].any()


def test_has_attention_implies_attention_rollout(backbone):
    if not backbone.has_attention:
        pytest.skip("has_attention is False")
    pixels = create_random_pixels()
    expected = backbone(pixels)[-1].patch_features.shape[:3]
    assert attribute(backbone.module, pixels, method="rollout").shape == expected


def test_supports_reduced_precision_implies_similar_features_in_bfloat16(backbone):
    if not backbone.supports_reduced_precision:
        pytest.skip("supports_reduced_precision is False")
    expected = backbone(PIXELS)[-1].patch_features
    actual = backbone.bfloat16()(PIXELS.bfloat16())[-1].patch_features
    assert (actual - expected).norm() < 0.1 * expected.norm()


def test_deep_copy_is_independent_of_the_original(backbone):
    expected = backbone(PIXELS)
    replica = copy.deepcopy(backbone)
    for weight in backbone.parameters():
        weight.detach().zero_()
    torch.testing.assert_close(replica(PIXELS), expected)


def test_encoder_output_matches_the_resolved_spec(load_sample):
    requested_spec = EncoderSpec("sample", "", "image", [], INPUT_SIZE, 0, 0, {})
    spec = resolve_encoder_spec(requested_spec, load_sample())
    pixels = create_random_pixels(BATCH_SIZE, spec.size, spec.size)
    features = Encoder(spec, load_sample())(pixels)
    assert (len(features), features.shape[2]) == (BATCH_SIZE, spec.feature_dim)
    assert features.shape[1] >= spec.grid_size**2 > 1
