"""Loads a pretrained model with the library that saved it: transformers or timm."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from heedmap.encoders.hub import (
    CONFIG_FILENAME,
    PREPROCESSOR_CONFIG_FILENAME,
    ModelLocation,
    list_weight_files,
    read_json_config,
    read_preprocessor_config,
)
from heedmap.encoders.model_cards import infer_timm_arguments
from heedmap.encoders.resize_crop import (
    ResizeCrop,
    parse_timm_resize_crop,
    parse_transformers_resize_crop,
)
from heedmap.encoders.weights import PROJECTION_WEIGHT_NAME, read_weight
from heedmap.utils.errors import HeedmapError, import_extra
from heedmap.utils.progress import suppress_logging

Activation = Literal["softmax", "sigmoid"]
_ACTIVATIONS_BY_PROBLEM_TYPE: dict[str | None, Activation] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
_PREPROCESSING_KEYS = ("size", "mean", "std")


@dataclass(frozen=True)
class PretrainedModel:
    """A float32 model and the metadata in its files. Unspecified values are None.

    Attributes:
        module: the network, as built by its library.
        patch_size: a ViT's patch size in pixels, as a scalar or (height, width).
        native_size: the (height, width) of the input that it was built for, in pixels.
        resize_crop: its geometric preprocessing.
        mean: the normalization mean for pixel values in [0, 1], as a scalar or per channel.
        std: the normalization standard deviation, in the same form.
        labels: a classifier's class names.
        activation: the function from its logits to probabilities.
        feature_extractor_factory: for timm, builds a module that returns the feature maps of the
            stages at the given 0-based indices, or of all stages for None.
        projection_factory: for transformers, loads the projection of a CLIP-style model, or
            returns None if the weights have none.
    """

    module: nn.Module
    patch_size: Any
    native_size: tuple[int, int]
    resize_crop: ResizeCrop
    mean: Any
    std: Any
    labels: tuple[str, ...]
    activation: Activation | None = None
    feature_extractor_factory: Callable[[list[int] | None], nn.Module] | None = None
    projection_factory: Callable[[], nn.Linear | None] | None = None

    @property
    def input_size(self) -> int:
        return self.resize_crop.crop_size[0]


def load_pretrained_model(
    location: ModelLocation,
    arguments: dict[str, Any],
    *,
    is_classifier: bool = False,
    trust_remote_code: bool = False,
) -> PretrainedModel:
    """Load a model from its files.

    Args:
        arguments: JSON values for timm's constructor or the transformers config. Layer classes are
            specified by name: `{"mlp_layer": "SwiGLUPacked"}`. The keys `size`, `mean` and `std`
            instead override the model's preprocessing.
        is_classifier: whether to load the classification head, and reject a model without one.
    """
    preprocessing = {key: arguments[key] for key in _PREPROCESSING_KEYS if key in arguments}
    model_arguments = {key: value for key, value in arguments.items() if key not in preprocessing}
    try:
        if "architecture" in read_json_config(location.directory / CONFIG_FILENAME):
            model = _load_timm_model(location, model_arguments, is_classifier=is_classifier)
        else:
            model = _load_transformers_model(
                location,
                model_arguments,
                is_classifier=is_classifier,
                trust_remote_code=trust_remote_code,
            )
    except (HeedmapError, MemoryError):
        raise
    except Exception as error:  # Both libraries raise many exception types for mismatched files.
        cause = " ".join(str(error).split())[:200]
        raise HeedmapError(
            f"{location.name}: could not be loaded ({cause}).\n"
            "If its model card uses constructor arguments, pass them as --encoder-arguments."
        ) from error
    if is_classifier and not model.labels:
        raise _create_missing_head_error(location)
    if "size" in preprocessing:
        preprocessing["resize_crop"] = ResizeCrop.from_square_size(preprocessing.pop("size"))
    model = replace(model, **preprocessing)
    if model.mean is None or model.std is None:
        encoder_option = """--encoder-arguments '{"size": 224, "mean": 0.5, "std": 0.5}'"""
        options = "--size, --mean and --std" if is_classifier else encoder_option
        raise HeedmapError(
            f"{location.name}: expected the input normalization in {PREPROCESSOR_CONFIG_FILENAME}, "
            f"got none. Pass the values from its model card with {options}."
        )
    return model


def _load_transformers_model(
    location: ModelLocation,
    arguments: dict[str, Any],
    *,
    is_classifier: bool,
    trust_remote_code: bool,
) -> PretrainedModel:
    """Load a vision model, or the vision tower of a vision-language model."""
    import transformers

    has_custom_code = "auto_map" in read_json_config(location.directory / CONFIG_FILENAME)
    if has_custom_code and not trust_remote_code:
        raise HeedmapError(
            f"{location.name}: this model includes custom code. "
            f"Review it in {location.directory}, and add --trust-remote-code to run it."
        )
    auto_class = (
        transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel
    )
    options = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    with _suppress_transformers_output(transformers.logging):
        config = transformers.AutoConfig.from_pretrained(location.directory, **options)
        vision_config = getattr(config, "vision_config", config)
        for key, value in arguments.items():
            if key.startswith("_") or not hasattr(vision_config, key):
                raise HeedmapError(
                    f'{location.name}: expected a setting of the model config, got "{key}".'
                )
            setattr(vision_config, key, value)
        if config.model_type == "vit_mae":
            config = vision_config = _to_plain_vit_config(config)
        module, loading_info = auto_class.from_pretrained(
            location.directory,
            config=config if is_classifier else vision_config,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,  # Otherwise, on a GPU, it downloads and runs code from the Hub.
            **options,
        )
    _check_missing_keys(location, loading_info["missing_keys"])
    preprocessor_config = read_preprocessor_config(location.directory)
    resize_crop = parse_transformers_resize_crop(
        preprocessor_config, getattr(vision_config, "image_size", 224)
    )
    class_indices = range(config.num_labels) if is_classifier else ()
    return PretrainedModel(
        module,
        getattr(vision_config, "patch_size", None),
        resize_crop.crop_size,
        resize_crop,
        *_parse_normalization(preprocessor_config),
        labels=tuple(config.id2label[index] for index in class_indices),
        activation=_ACTIVATIONS_BY_PROBLEM_TYPE.get(getattr(config, "problem_type", None)),
        projection_factory=partial(_load_projection, location.directory),
    )


def _to_plain_vit_config(mae_config: Any) -> Any:
    """Return the config of a ViT that takes an MAE's weights, and keeps every patch in order."""
    from transformers import ViTConfig

    settings = mae_config.to_dict()
    keys = (settings.keys() & ViTConfig().to_dict().keys()) - {"model_type", "architectures"}
    return ViTConfig(**{key: settings[key] for key in keys})


def _load_projection(directory: Path) -> nn.Linear | None:
    weight = read_weight(directory, PROJECTION_WEIGHT_NAME)
    if weight is None:
        return None
    projection = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    projection.weight = nn.Parameter(weight.to(torch.float32, copy=True))
    return projection


def _load_timm_model(
    location: ModelLocation, arguments: dict[str, Any], *, is_classifier: bool
) -> PretrainedModel:
    """Load a timm model, including its head if it has one."""
    timm = import_extra("timm", extra="timm")
    arguments = infer_timm_arguments(location) | arguments
    options = {key: _resolve_layer_class(key, value, timm) for key, value in arguments.items()}
    # A different `num_classes` would disable timm's strict loading of the weights.
    options.pop("num_classes", None)
    name = f"local-dir:{location.directory}"
    # Without an explicit file, older timm releases read a directory's safetensors as a pickle.
    options["pretrained_cfg_overlay"] = {
        "source": None,
        "file": str(list_weight_files(location.directory)[0]),
        "custom_load": False,
    }
    try:
        module = timm.create_model(name, pretrained=True, **options | {"dynamic_img_size": True})
    except TypeError as error:
        if "dynamic_img_size" not in str(error):
            raise
        module = timm.create_model(name, pretrained=True, **options)

    def create_feature_extractor(stage_indices: list[int] | None) -> nn.Module:
        selection = {} if stage_indices is None else {"out_indices": stage_indices}
        # timm warns about the unused weights of the removed head.
        with suppress_logging(logging.getLogger("timm"), logging.ERROR):
            return timm.create_model(
                name, pretrained=True, features_only=True, **options | selection
            )

    pretrained_config = module.pretrained_cfg
    resize_crop = parse_timm_resize_crop(pretrained_config)
    return PretrainedModel(
        module.float(),
        getattr(getattr(module, "patch_embed", None), "patch_size", None),
        resize_crop.crop_size,
        resize_crop,
        pretrained_config.get("mean"),
        pretrained_config.get("std"),
        labels=_read_timm_labels(location, module, timm) if is_classifier else (),
        feature_extractor_factory=create_feature_extractor,
    )


@contextmanager
def _suppress_transformers_output(logging_module: Any) -> Iterator[None]:
    verbosity = logging_module.get_verbosity()
    has_progress_bars = logging_module.is_progress_bar_enabled()
    logging_module.set_verbosity_error()
    logging_module.disable_progress_bar()
    try:
        yield
    finally:
        logging_module.set_verbosity(verbosity)
        if has_progress_bars:
            logging_module.enable_progress_bar()


def _check_missing_keys(location: ModelLocation, missing_keys: Any) -> None:
    """Reject weights that transformers would initialize randomly, except unused ones."""
    required_keys = sorted(
        key for key in missing_keys if "pooler" not in key and "mask_token" not in key
    )
    if required_keys and all("classifier" in key for key in required_keys):
        raise _create_missing_head_error(location)
    if required_keys:
        raise HeedmapError(
            f"{location.name}: the weights lack {len(required_keys)} tensors of the model that "
            f"{CONFIG_FILENAME} describes, such as {required_keys[0]}. Save or download it again."
        )


def _create_missing_head_error(location: ModelLocation) -> HeedmapError:
    return HeedmapError(
        f"{location.name}: expected a classifier, got an encoder with no classes to explain. "
        "Set --model to a classifier, or to a model that `heedmap train` built on this encoder."
    )


def _parse_normalization(preprocessor_config: dict[str, Any]) -> tuple[Any, Any]:
    """Return the mean and standard deviation, converted to pixel values in [0, 1]."""
    mean, std = preprocessor_config.get("image_mean"), preprocessor_config.get("image_std")
    if not preprocessor_config.get("do_normalize", True):
        mean, std = 0.0, 1.0
    if mean is None or std is None:
        return None, None
    should_rescale = preprocessor_config.get("do_rescale", True)
    rescale_factor = preprocessor_config.get("rescale_factor", 1 / 255) if should_rescale else 1
    statistics = torch.tensor([mean, std], dtype=torch.float64) / (255 * rescale_factor)
    return statistics[0].tolist(), statistics[1].tolist()


def _resolve_layer_class(key: str, value: Any, timm: Any) -> Any:
    """Resolve a name such as "SwiGLUPacked" or "torch.nn.SiLU" without importing anything."""
    if not (key.endswith("_layer") and isinstance(value, str)):
        return value
    namespaces = (nn,) if value.startswith(("torch.", "nn.")) else (timm.layers, nn)
    for namespace in namespaces:
        layer_class = getattr(namespace, value.rpartition(".")[2], None)
        # SwiGLUPacked is a `functools.partial`.
        if isinstance(layer_class, type) or hasattr(layer_class, "func"):
            return layer_class
    return value


def _read_timm_labels(location: ModelLocation, module: Any, timm: Any) -> tuple[str, ...]:
    config = read_json_config(location.directory / CONFIG_FILENAME)
    names = config.get("label_names") or config.get("labels")
    indices = range(module.num_classes)
    if isinstance(names, dict):
        return tuple(names.get(str(index), str(index)) for index in indices)
    if names:
        descriptions_by_name = config.get("label_descriptions") or {}
        return tuple(descriptions_by_name.get(name, name) for name in names)
    # The checkpoints that timm publishes omit their labels, which are ImageNet's.
    subset = timm.data.infer_imagenet_subset(module)
    if subset and location.name.startswith("timm/"):
        return tuple(map(timm.data.ImageNetInfo(subset).index_to_description, indices))
    return tuple(map(str, indices))
