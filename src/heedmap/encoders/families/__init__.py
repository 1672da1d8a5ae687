"""The registry of encoder families. Each is a module of this package that defines a `Backbone`."""

from pkgutil import resolve_name
from typing import Any

from heedmap.encoders.backbone import Backbone
from heedmap.encoders.families.user_module import UserModuleBackbone
from heedmap.encoders.hub import ModelLocation
from heedmap.encoders.pretrained_models import load_pretrained_model
from heedmap.utils.errors import HeedmapError

ENCODER_FAMILIES = {
    "vit:VisionTransformer": "a plain Vision Transformer",
    "convolutional:ConvolutionalBackbone": "a convolutional network",
}
"""Maps `module:class` to its description in error messages, in order of precedence. The class
method `from_pretrained(model: PretrainedModel)` returns the backbone, or None for a model of
another family."""


def load_backbone(encoder: Any, arguments: dict[str, Any], *, trust_remote_code: bool) -> Backbone:
    """Load a backbone without network access.

    Args:
        encoder: a `ModelLocation`, or a torch module, which is copied.
        arguments: as in `load_pretrained_model`. For a module, `size`, `mean` and `std`.
    """
    if not isinstance(encoder, ModelLocation):
        return UserModuleBackbone(encoder, arguments)
    model = load_pretrained_model(encoder, arguments, trust_remote_code=trust_remote_code)
    for family in ENCODER_FAMILIES:
        if backbone := resolve_name(f"{__name__}.{family}").from_pretrained(model):
            return backbone
    raise HeedmapError(
        f"{encoder.name}: expected {' or '.join(ENCODER_FAMILIES.values())}, "
        f"got {type(model.module).__name__}. Windowed attention (Swin) "
        "is supported only as a torch module passed from Python."
    )
