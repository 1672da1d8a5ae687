"""Resolves the encoder, its layers and its input size. A cached resolution loads no network."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from heedmap.data.case import SourceKind
from heedmap.data.specs import EncoderSpec
from heedmap.encoders.hub import locate_model, record_model_directory
from heedmap.encoders.model_cards import (
    POOLINGS,
    get_model_card_arguments,
    infer_published_pooling,
)
from heedmap.options import EncoderOptions
from heedmap.storage.cache import load_or_compute_json
from heedmap.storage.schemas.inputs import EncoderSchema
from heedmap.utils.errors import HeedmapError

DEFAULT_ENCODER = "facebook/dinov2-small"
THOROUGH_MODE_ENCODER = "facebook/dinov2-base"
_INFERRED_POOLING = "inferred"
"""Only in a requested spec. Inference may read the weights, so its result is cached."""


def choose_encoder(
    options: EncoderOptions,
    kind: SourceKind,
    input_size: int | None = None,
    *,
    shift_count: int = 1,
) -> EncoderSpec:
    """Validate `options` against the encoder, and return its complete spec.

    Args:
        input_size: the input's side length in pixels, or None for the layout's default.
        shift_count: the number of shifted views along each axis.
    """
    encoder = DEFAULT_ENCODER if options.encoder is None else options.encoder
    arguments = _parse_arguments(options.encoder_arguments)
    requested_spec = EncoderSpec(
        name="",
        revision="",
        kind=kind,
        layers=_parse_layers(options.layer),
        size=input_size or 0,
        grid_size=0,
        feature_dim=0,
        shift_count=shift_count,
    )
    if not isinstance(encoder, str | Path):
        if input_size:
            arguments["size"] = input_size
        return _resolve_module_spec(encoder, replace(requested_spec, arguments=arguments))
    location = locate_model(str(encoder))
    arguments = get_model_card_arguments(location) | arguments
    pooling = arguments.pop("pooling", None)
    if pooling and pooling not in POOLINGS:
        raise HeedmapError(
            f'--encoder-arguments: expected "pooling" to be one of {json.dumps(POOLINGS)}, '
            f'got "{pooling}".'
        )
    requested_spec = replace(
        requested_spec,
        revision=location.revision,
        arguments=arguments,
        embedding_method=(pooling or _INFERRED_POOLING) if kind == "slide" else "",
    )

    def compute_serialized_spec() -> dict[str, Any]:
        from heedmap.encoders.families import load_backbone
        from heedmap.encoders.spec_resolution import resolve_encoder_spec

        backbone = load_backbone(location, arguments, trust_remote_code=options.trust_remote_code)
        named_spec = replace(requested_spec, name=location.name)
        if named_spec.embedding_method == _INFERRED_POOLING:
            named_spec = replace(named_spec, embedding_method=infer_published_pooling(location))
        return EncoderSchema.serialize(resolve_encoder_spec(named_spec, backbone))

    cache_key = EncoderSchema.serialize(requested_spec)
    schema = EncoderSchema.model_validate(load_or_compute_json(cache_key, compute_serialized_spec))
    spec = replace(schema.to_domain(), trust_remote_code=options.trust_remote_code)
    if location.directory != Path(str(encoder).removeprefix("local-dir:")).expanduser():
        return replace(spec, name=location.name)
    record_model_directory(location)
    return replace(spec, name=str(location.directory.resolve()))


def attach_user_encoder(spec: EncoderSpec, encoder: Any, *, trust_remote_code: bool) -> EncoderSpec:
    """Complete a stored `spec` with the values that only the user can supply.

    Args:
        encoder: the torch module used in training, the new path of a moved encoder, or None.
    """
    is_path = isinstance(encoder, str | Path)
    if not spec.probe_outputs:
        if encoder is not None and not is_path:
            raise HeedmapError(
                "encoder: expected a directory or None, got a module. "
                f"The model was trained with {spec.name}."
            )
        name = str(Path(encoder).resolve()) if encoder else spec.name
        return replace(spec, name=name, trust_remote_code=trust_remote_code)
    if encoder is None or is_path:
        raise HeedmapError(
            f"the model's encoder is a torch module, {spec.name}, which is not stored. "
            "In Python, pass it again: heedmap.load(MODEL, encoder=module)"
        )
    actual_spec = _resolve_module_spec(encoder, spec)
    has_same_weights = actual_spec.revision == spec.revision
    if not has_same_weights or not is_probe_close(actual_spec.probe_outputs, spec.probe_outputs):
        mismatch = "outputs" if has_same_weights else "weights"
        raise HeedmapError(
            f"encoder: expected the {spec.name} used in training, "
            f"got a module with different {mismatch}."
        )
    return replace(spec, module=actual_spec.module)


def is_probe_close(actual: list[float], expected: list[float]) -> bool:
    """Return whether a module's probe outputs match, within cross-machine rounding error."""
    tolerance = 1e-3 * np.abs(expected).max()
    return len(actual) == len(expected) and np.allclose(actual, expected, rtol=0, atol=tolerance)


def _resolve_module_spec(module: Any, requested_spec: EncoderSpec) -> EncoderSpec:
    from torch import nn

    from heedmap.encoders.families.user_module import UserModuleBackbone
    from heedmap.encoders.spec_resolution import resolve_encoder_spec

    if not isinstance(module, nn.Module):
        raise HeedmapError(
            f"encoder: expected a model name, a directory or a torch module, got {module!r:.60}."
        )
    backbone = UserModuleBackbone(module, requested_spec.arguments)
    spec = resolve_encoder_spec(replace(requested_spec, name=type(module).__name__), backbone)
    arguments = {"size": int(spec.size), "mean": [*backbone.mean], "std": [*backbone.std]}
    probe_outputs = backbone.compute_probe_outputs()
    if not np.isfinite(probe_outputs).all():
        raise HeedmapError(
            f"encoder: expected finite outputs from {spec.name}, got NaN or infinity. "
            "Check its weights."
        )
    if not is_probe_close(backbone.compute_probe_outputs(), probe_outputs):
        raise HeedmapError(
            f"encoder: expected the same output from {spec.name} for the same input, got a random "
            "one. Disable its dropout, masking and shuffling. For a masked autoencoder (MAE), "
            "pass its name or directory instead of a module."
        )
    return replace(
        spec,
        revision=backbone.compute_weights_digest(),
        arguments=arguments,
        probe_outputs=probe_outputs,
        module=backbone.module,
    )


def _parse_layers(layer: Any) -> list[int]:
    if layer is None:
        return []
    tokens = str(layer).split(",") if np.ndim(layer) == 0 else list(map(str, layer))
    if not all(token.strip().isdecimal() for token in tokens):
        raise HeedmapError(
            f"--layer: expected 1-based layer indices, such as 6 or 4,6,8, got {layer}."
        )
    return [int(token) for token in tokens]


def _parse_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    try:
        return dict(json.loads(arguments) if isinstance(arguments, str) else arguments or {})
    except (ValueError, TypeError) as error:
        raise HeedmapError(
            f"--encoder-arguments: expected a JSON object, got {arguments!r:.60} ({error})."
        ) from error
