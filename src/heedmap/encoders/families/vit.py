"""Plain Vision Transformers from transformers and timm."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heedmap.encoders.backbone import Backbone, FeatureMap, match_input_channels
from heedmap.encoders.blocks import find_block_stacks
from heedmap.encoders.model_calls import call_model, get_first_tensor
from heedmap.encoders.model_cards import CLASS_AND_MEAN_POOLING, PROJECTED_POOLING
from heedmap.encoders.pretrained_models import PretrainedModel

_SALIENCY_DEPTH_FRACTION = 0.75


class _StopForwardError(Exception):
    """Raised by a hook to end a forward pass early."""


class VisionTransformer(Backbone):
    """A backbone whose layers are its blocks, each followed by a parameter-free layer norm."""

    has_attention = True

    def __init__(self, model: PretrainedModel, block_list_name: str) -> None:
        super().__init__(model.module, model.input_size, model.mean, model.std)
        self._block_list_name = block_list_name
        self._projection_factory = model.projection_factory
        self.patch_size = int(np.ravel(model.patch_size)[0])
        self.strides = [self.patch_size] * len(self.blocks)
        self._selected_layers: Sequence[int] = [1]

    @classmethod
    def from_pretrained(cls, model: PretrainedModel) -> "VisionTransformer | None":
        """Return None for any other architecture, such as one with windowed attention."""
        stacks = find_block_stacks(model.module)
        parent_names = {name.rpartition(".")[0] for name in stacks[0]} if stacks else set()
        # A masked autoencoder shuffles its patches even with a mask ratio of 0.
        is_masked_autoencoder = hasattr(getattr(model.module, "config", None), "mask_ratio")
        if len(parent_names) != 1 or model.patch_size is None or is_masked_autoencoder:
            return None
        (parent_name,) = parent_names
        if not isinstance(model.module.get_submodule(parent_name), nn.ModuleList | nn.Sequential):
            return None
        backbone = cls(model, parent_name)
        with torch.no_grad():
            pixels = torch.zeros(1, 3, *model.native_size)
            (tokens,) = backbone.compute_block_tokens(pixels, should_stop_early=True)
        patch_count = np.prod(np.array(model.native_size) // backbone.patch_size)
        backbone.prefix_token_count = tokens.shape[1] - int(patch_count)
        return backbone if tokens.ndim == 3 and backbone.prefix_token_count >= 0 else None

    @property
    def blocks(self) -> Any:
        """The wrapped module's `nn.ModuleList` or `nn.Sequential` of blocks."""
        return self.module.get_submodule(self._block_list_name)

    @property
    def has_class_token(self) -> bool:
        return bool(getattr(self.module, "has_class_token", self.prefix_token_count > 0))

    def select_layers(self, layers: Sequence[int]) -> None:
        self._selected_layers = layers
        del self.blocks[max(layers) :]
        if self.embedding_pooling == PROJECTED_POOLING and self._projection_factory:
            self.projection = self._projection_factory()

    def get_trainable_module(self) -> nn.Module:
        return self.blocks

    def has_trailing_tokens(self, input_size: int) -> bool:
        last_tokens = []

        def record_input(_block: nn.Module, args: Any, kwargs: Any) -> None:
            last_tokens.append(get_first_tensor((*args, *kwargs.values()))[0, -1])
            raise _StopForwardError

        with self.blocks[0].register_forward_pre_hook(record_input, with_kwargs=True):
            # Unlike a patch, a learned token is the same for two different images.
            for pixels in torch.randn(2, 1, 3, input_size, input_size, generator=torch.Generator()):
                with torch.no_grad(), suppress(_StopForwardError):
                    call_model(self.module, match_input_channels(self.module, pixels))
        return torch.equal(*last_tokens)

    def get_saliency_layer(self) -> nn.Module:
        return self.blocks[max(1, int(_SALIENCY_DEPTH_FRACTION * len(self.blocks))) - 1]

    def compute_block_tokens(
        self, pixels: Tensor, *, should_stop_early: bool = False
    ) -> list[Tensor]:
        """Return each selected block's (images, tokens, feature_dim) output, prefix tokens first.

        Args:
            should_stop_early: whether to stop after the first selected block.
        """
        outputs: list[Tensor] = []

        def record_output(_block: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.append(get_first_tensor(output))
            if should_stop_early:
                raise _StopForwardError

        with ExitStack() as hooks, suppress(_StopForwardError):
            for layer in self._selected_layers:
                hooks.enter_context(self.blocks[layer - 1].register_forward_hook(record_output))
            call_model(self.module, match_input_channels(self.module, pixels))
        return outputs

    def forward(self, pixels: Tensor) -> list[FeatureMap]:
        grid = [side // self.patch_size for side in pixels.shape[2:]]
        if self.embedding_pooling:
            pixels = match_input_channels(self.module, pixels)
            tokens, pooled = self._compute_published_embedding(pixels)
            patches = tokens[:, self.prefix_token_count :]
            if self.embedding_pooling == CLASS_AND_MEAN_POOLING:
                pooled = torch.cat([tokens[:, 0], patches.mean(1)], dim=1)
            elif pooled is None or pooled.ndim != 2:
                pooled = tokens[:, 0] if self.has_class_token else patches.mean(1)
            if self.projection is not None:
                pooled = self.projection(pooled)
            return [FeatureMap(patches.unflatten(1, grid), pooled)]
        feature_maps = []
        for tokens in self.compute_block_tokens(pixels):
            normalized = functional.layer_norm(tokens, tokens.shape[2:])
            patches = normalized[:, self.prefix_token_count :]
            pooled = normalized[:, 0] if self.has_class_token else patches.mean(1)
            feature_maps.append(FeatureMap(patches.unflatten(1, grid), pooled))
        return feature_maps

    def _compute_published_embedding(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the tokens after the network's final norm, and its pooled output, if any."""
        module: Any = self.module
        if hasattr(module, "forward_head"):
            tokens = module.forward_features(pixels)
            return tokens, module.forward_head(tokens, pre_logits=True)
        output = call_model(module, pixels)
        # The dense pooler is inherited from BERT, and was never trained in these models.
        has_untrained_pooler = hasattr(getattr(module, "pooler", None), "dense")
        pooled = None if has_untrained_pooler else output.get("pooler_output")
        return output.last_hidden_state, pooled
