"""The stored name of each tensor, HDF5 dataset and CSV column, by the attribute that it holds.

Renaming an attribute changes a key of these mappings, never a value.
"""

import re
from collections.abc import Mapping

TENSOR_KEYS = {
    "bias": "bias",
    "gain": "gain",
    "offset": "offset",
    "threshold": "threshold",
    "head.centre": "head.centre",
    "head.scale": "head.scale",
    "head.members.#": "head.members.#",
    "head.first": "head.first",
    "head.layers.#.project": "head.layers.#.project",
    "head.layers.#.merge": "head.layers.#.merge",
    "head.layers.#.expand": "head.layers.#.expand",
    "head.layers.#.contract": "head.layers.#.contract",
    "head.gate.both": "head.gate.both",
    "head.gate.merge": "head.gate.merge",
    "head.last": "head.last",
    "ood_detector.center": "novelty.centre",
    "ood_detector.scale": "novelty.scale",
    "ood_detector.principal_components": "novelty.directions",
    "ood_detector.distance_threshold": "novelty.limit",
}
"""`heads.safetensors`: the prefix of a name in a `Fold`, after the fold index. `#` is an index.
The remainder, such as `.weight` or the names inside a custom pooling, is stored unchanged."""

EVIDENCE_DATASETS = {
    "coords": "coords",
    "part": "part",
    "score": "score",
    "evidence": "evidence",
    "attention": "attention",
    "attention_sd": "attention_sd",
    "map": "map",
    "region": "region",
}
"""`evidence/CASE.h5`, by the attributes of `Evidence`."""

CACHE_ARRAYS = {"values": "values", "scales": "scales", "frame_features": "whole"}
"""A cache entry, by the attributes of `EncodedFrames`."""

PEAK_COLUMNS = ("peak_source", "peak_x", "peak_y", "peak_slice", "peak_confidence")
"""`predictions.csv`, in the order of `Peak`."""

FAILURE_COLUMNS = ("case", "reason")
"""`failed.csv`, in the order of `Failure`."""


def to_stored_names[T](state: Mapping[str, T]) -> dict[str, T]:
    """Rename the state dict of a list of folds to the keys of `heads.safetensors`."""
    return {_rename_tensor(name, TENSOR_KEYS): tensor for name, tensor in state.items()}


def to_attribute_names[T](stored_state: Mapping[str, T]) -> dict[str, T]:
    """Invert `to_stored_names`."""
    attributes_by_key = {key: attribute for attribute, key in TENSOR_KEYS.items()}
    return {_rename_tensor(key, attributes_by_key): tensor for key, tensor in stored_state.items()}


def _rename_tensor(name: str, replacements: Mapping[str, str]) -> str:
    fold_index, _, attribute_path = name.partition(".")
    for prefix, replacement in replacements.items():
        pattern = prefix.replace(".", r"\.").replace("#", r"(\d+)") + r"(?=\.|$)"
        if match := re.match(pattern, attribute_path):
            new_prefix = replacement.replace("#", "".join(match.groups()))
            return f"{fold_index}.{new_prefix}{attribute_path[match.end() :]}"
    raise KeyError(f"the tensor {name} is not in TENSOR_KEYS")
