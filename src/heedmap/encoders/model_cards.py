"""Constructor arguments, preprocessing and pooling that only an encoder's model card specifies.

An encoder is identified by its repository ID or by its files, never by its directory's name.
"""

import re
from typing import Any

from heedmap.encoders.hub import (
    CONFIG_FILENAME,
    ModelLocation,
    read_json_config,
    read_preprocessor_config,
)
from heedmap.encoders.weights import PROJECTION_WEIGHT_NAME, read_weight_shapes

NATIVE_POOLING = "own"
CLASS_AND_MEAN_POOLING = "class and mean"
PROJECTED_POOLING = "projected"
POOLINGS = (NATIVE_POOLING, CLASS_AND_MEAN_POOLING, PROJECTED_POOLING)
_HEAD_COUNT_OVERRIDES = {("vit_giant_patch14_224", 1536): 24}
"""Attention heads by (architecture, non-default `embed_dim`). Weight shapes do not imply them."""

_H_OPTIMUS_ARGUMENTS = {
    "size": 224,
    "mean": [0.707223, 0.578729, 0.703617],
    "std": [0.211883, 0.230117, 0.177517],
}
_ARGUMENTS_BY_REPOSITORY: dict[str, dict[str, Any]] = {
    "bioptimus/h-optimus-0": _H_OPTIMUS_ARGUMENTS,
    "bioptimus/h-optimus-1": _H_OPTIMUS_ARGUMENTS,
    "kaiko-ai/midnight": {"size": 224, "mean": 0.5, "std": 0.5, "pooling": CLASS_AND_MEAN_POOLING},
    "paige-ai/virchow": {"pooling": CLASS_AND_MEAN_POOLING},
    "paige-ai/virchow2": {"pooling": CLASS_AND_MEAN_POOLING},
}
"""Default `encoder_arguments` by repository ID, in lowercase since the Hub ignores case."""

_LOADING_CALL_PATTERN = re.compile(
    r"""(?:from_pretrained|create_model)\(\s*["'](?:hf[-_]hub:)?([\w.-]+/[\w.-]+)["']"""
)


def get_model_card_arguments(location: ModelLocation) -> dict[str, Any]:
    """Return the `encoder_arguments` that a known encoder's model card specifies, or else `{}`.

    A directory may hold a modified copy, so the preprocessing in its files takes precedence.
    """
    if location.repository:
        return dict(_ARGUMENTS_BY_REPOSITORY.get(location.repository.lower(), {}))
    config = read_json_config(location.directory / CONFIG_FILENAME)
    arguments = _ARGUMENTS_BY_REPOSITORY.get(_read_source_repository(location, config), {})
    has_preprocessing = "mean" in config.get("pretrained_cfg", config) or bool(
        read_preprocessor_config(location.directory)
    )
    return {
        key: value for key, value in arguments.items() if key == "pooling" or not has_preprocessing
    }


def infer_published_pooling(location: ModelLocation) -> str:
    """Return the pooling of the published embedding, as the model's files imply it.

    A timm model saved with an empty `global_pool` is assumed to pool as Virchow's card specifies.
    """
    config = read_json_config(location.directory / CONFIG_FILENAME)
    if (config | config.get("model_args", {})).get("global_pool") == "":
        return CLASS_AND_MEAN_POOLING
    # Custom code may apply a projection of the same name to other features.
    is_stock_transformers_model = not {"architecture", "auto_map"} & config.keys()
    if is_stock_transformers_model and PROJECTION_WEIGHT_NAME in read_weight_shapes(
        location.directory
    ):
        return PROJECTED_POOLING
    return NATIVE_POOLING


def infer_timm_arguments(location: ModelLocation) -> dict[str, Any]:
    """Return the constructor arguments that a ViT's weight shapes imply and its config omits."""
    config = read_json_config(location.directory / CONFIG_FILENAME)
    is_vit = config["architecture"].startswith("vit_")
    shapes = read_weight_shapes(location.directory) if is_vit else {}
    arguments: dict[str, Any] = {"init_values": 1e-5} if "blocks.0.ls1.gamma" in shapes else {}
    fc1_shape = shapes.get("blocks.0.mlp.fc1.weight")
    fc2_shape = shapes.get("blocks.0.mlp.fc2.weight")
    if fc1_shape and fc2_shape and fc1_shape[0] == 2 * fc2_shape[1]:  # A packed gated MLP.
        embed_dim = fc1_shape[1]
        patch_size = shapes["patch_embed.proj.weight"][-1]
        image_size = config.get("pretrained_cfg", config).get("input_size", [224])[-1]
        arguments |= {
            "mlp_layer": "SwiGLUPacked",
            "act_layer": "SiLU",
            "mlp_ratio": (fc1_shape[0] + 0.5) / embed_dim,
            "depth": sum(
                name.endswith(".mlp.fc1.weight") for name in shapes if name.startswith("blocks")
            ),
            "reg_tokens": shapes.get("reg_token", (0, 0))[1],
            "patch_size": patch_size,
            "img_size": image_size,
            "no_embed_class": shapes.get("pos_embed", (0, 0))[1] == (image_size // patch_size) ** 2,
        }
        if head_count := _HEAD_COUNT_OVERRIDES.get((config["architecture"], embed_dim)):
            arguments |= {"embed_dim": embed_dim, "num_heads": head_count}
    stored_arguments = config.get("model_args", {})
    return {name: value for name, value in arguments.items() if name not in stored_arguments}


def _read_source_repository(location: ModelLocation, config: dict[str, Any]) -> str:
    """Return the lowercase ID of the repository that a directory is a copy of, or "" if unknown.

    It is the one repository that the model card's example code loads, or else the one that
    transformers 4 recorded in the config.
    """
    card_path = location.directory / "README.md"
    card = card_path.read_text("utf-8", errors="replace") if card_path.is_file() else ""
    repositories: set[str] = set(_LOADING_CALL_PATTERN.findall(card.lower()))
    if len(repositories) == 1:
        return repositories.pop()
    return str(config.get("_name_or_path", "")).lower()
