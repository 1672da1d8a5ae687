"""Reads a checkpoint's tensors or their shapes, without building its network."""

from pathlib import Path
from typing import TYPE_CHECKING

from heedmap.encoders.hub import list_weight_files

if TYPE_CHECKING:
    from torch import Tensor

PROJECTION_WEIGHT_NAME = "visual_projection.weight"
"""The matrix from a CLIP-style model's pooled vision features to its image embedding."""


def read_weight_shapes(directory: Path) -> dict[str, tuple[int, ...]]:
    import torch
    from safetensors import safe_open

    shapes: dict[str, tuple[int, ...]] = {}
    for path in list_weight_files(directory):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = file.keys()
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
        else:
            state = torch.load(path, "meta", weights_only=True)
            shapes |= {name: value.shape for name, value in state.items() if torch.is_tensor(value)}
    return shapes


def read_weight(directory: Path, name: str) -> "Tensor | None":
    """Return the tensor called `name`, or None if the checkpoint has none."""
    import torch
    from safetensors import safe_open

    weight: Tensor | None = None
    for path in list_weight_files(directory):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = file.keys()
                weight = file.get_tensor(name) if name in names else None
        else:
            weight = torch.load(path, "cpu", weights_only=True).get(name)
        if weight is not None:
            break
    return weight
