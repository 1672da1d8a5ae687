"""A linear layer that selects the faster of torch's two CPU backends."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_CONVOLUTION_ROWS = 128


def apply_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear`, as a 1 × 1 convolution for large float32 inputs on a CPU.

    Torch dispatches float32 matrix products to MKL, which reaches half the throughput of an AMD
    core, and convolutions to oneDNN, which reaches the full throughput of any core.
    """
    row_count = values.shape[:-1].numel()
    if not values.is_cpu or values.dtype != torch.float32 or row_count < _MIN_CONVOLUTION_ROWS:
        return functional.linear(values, weight, bias)
    channels_last = values.reshape(1, row_count, 1, -1).permute(0, 3, 1, 2)
    result = functional.conv2d(channels_last, weight[..., None, None], bias)
    return result.permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


class LazyLinear(nn.LazyLinear):
    cls_to_become = Linear


def create_linear_layer(in_dim: int | None, out_dim: int) -> nn.Module:
    """Return a linear layer nested under the name `module`, as in torchmil's checkpoints."""
    layer = LazyLinear(out_dim) if in_dim is None else Linear(in_dim, out_dim)
    return nn.Sequential(OrderedDict(module=layer))
