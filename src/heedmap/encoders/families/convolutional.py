"""Convolutional networks from timm and transformers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedmap.encoders.backbone import Backbone, FeatureMap, match_input_channels
from heedmap.encoders.pretrained_models import PretrainedModel


class ConvolutionalBackbone(Backbone):
    """A backbone whose layers are its stages: the last feature map at each resolution."""

    def __init__(self, model: PretrainedModel) -> None:
        factory = model.feature_extractor_factory
        module = factory(None) if factory else model.module
        super().__init__(module, model.input_size, model.mean, model.std)
        self._timm_extractor_factory = factory
        self._get_full_module = lambda: model.module  # A closure is not registered as a submodule.
        self._selected_layers: Sequence[int] | None = None

    @classmethod
    def from_pretrained(cls, model: PretrainedModel) -> "ConvolutionalBackbone | None":
        """Return None unless `model` has (images, channels, rows, columns) feature maps."""
        try:
            backbone = cls(model)
            with torch.no_grad():
                outputs = backbone._compute_stage_outputs(torch.zeros(1, 3, *model.native_size))
        except (AttributeError, RuntimeError, TypeError, ValueError):  # No stage outputs.
            return None
        if not outputs or getattr(model.module, "output_fmt", "NCHW") != "NCHW":
            return None
        downsampling_factors = (model.native_size[0] / output.shape[2] for output in outputs)
        backbone.strides = [2 ** round(math.log2(factor)) for factor in downsampling_factors]
        return backbone

    def select_layers(self, layers: Sequence[int]) -> None:
        if self.embedding_pooling:
            self.module = self._get_full_module().eval()
        elif self._timm_extractor_factory:
            self.module = self._timm_extractor_factory([layer - 1 for layer in layers]).eval()
        else:
            self._selected_layers = layers

    def forward(self, pixels: Tensor) -> list[FeatureMap]:
        if self.embedding_pooling:
            return [self._compute_published_embedding(match_input_channels(self.module, pixels))]
        outputs = self._compute_stage_outputs(pixels)
        if self._selected_layers:
            outputs = [outputs[layer - 1] for layer in self._selected_layers]
        return self._to_feature_maps(outputs)

    def _compute_published_embedding(self, pixels: Tensor) -> FeatureMap:
        """Return the last feature map, with the classifier's input as its pooled features."""
        module: Any = self.module
        if self._timm_extractor_factory:
            ((patches, _),) = self._to_feature_maps([module.forward_features(pixels)])
            return FeatureMap(patches, module.forward_head(patches.permute(0, 3, 1, 2), True))
        # The pooling is recomputed, so that it depends on the output of the saliency layer.
        output = module(pixels, output_hidden_states=True)
        last_map, norm_name = output.last_hidden_state, "layernorm"
        if last_map.ndim == 3:  # DINOv3 returns tokens: the normalized mean, and then the patches.
            last_map, norm_name = output.hidden_states[-1], "layer_norm"
        ((patches, pooled),) = self._to_feature_maps([last_map])
        return FeatureMap(patches, getattr(module, norm_name, torch.nn.Identity())(pooled))

    def _compute_stage_outputs(self, pixels: Tensor) -> list[Tensor]:
        pixels = match_input_channels(self.module, pixels)
        if self._timm_extractor_factory:
            return list(self.module(pixels))
        states = self.module(pixels, output_hidden_states=True).hidden_states
        states_by_resolution = {state.shape[2:]: state for state in states if state.ndim == 4}
        return list(states_by_resolution.values())
