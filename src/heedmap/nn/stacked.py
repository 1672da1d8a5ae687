"""Layers that stack the weights of several ensemble members and run them in one batched call."""

import torch
from torch import Tensor, nn
from torch.nn import functional

ATTENTION_HEAD_COUNT = 8


class StackedLinear(nn.Module):
    """Maps (members, ..., input_dim) to (members, ..., output_dim), with weights per member."""

    def __init__(
        self, member_count: int, input_dim: int, output_dim: int, *, weight_std: float | None = None
    ) -> None:
        super().__init__()
        weight_std = (3 * input_dim) ** -0.5 if weight_std is None else weight_std
        self.weight = nn.Parameter(torch.randn(member_count, output_dim, input_dim) * weight_std)
        self.bias = nn.Parameter(torch.zeros(member_count, output_dim))

    def get_member_parameters(self, members: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.weight[members].to(dtype), self.bias[members].to(dtype)

    def forward(self, values: Tensor, members: slice) -> Tensor:
        weight, bias = self.get_member_parameters(members, values.dtype)
        flat_outputs = torch.baddbmm(bias[:, None], values.flatten(1, -2), weight.mT)
        return flat_outputs.unflatten(1, values.shape[1:-1])


class StackedGate(nn.Module):
    """Gated attention logits, wᵀ(tanh(Vh) ⊙ sigmoid(Uh)), for (members, ..., hidden_dim)."""

    def __init__(self, member_count: int, hidden_dim: int, output_dim: int) -> None:
        super().__init__()
        self.both = StackedLinear(member_count, hidden_dim, 2 * hidden_dim)
        self.merge = StackedLinear(member_count, hidden_dim, output_dim)

    def forward(self, hidden: Tensor, members: slice) -> Tensor:
        values, gates = self.both(hidden, members).chunk(2, dim=-1)
        return self.merge(values.tanh() * gates.sigmoid(), members)


class StackedTransformerLayer(nn.Module):
    """A pre-norm transformer layer over (members, bags, instances, hidden_dim)."""

    def __init__(self, member_count: int, hidden_dim: int) -> None:
        super().__init__()
        self.project = StackedLinear(member_count, hidden_dim, 3 * hidden_dim)
        self.merge = StackedLinear(member_count, hidden_dim, hidden_dim, weight_std=0.02)
        self.expand = StackedLinear(member_count, hidden_dim, 2 * hidden_dim)
        self.contract = StackedLinear(member_count, 2 * hidden_dim, hidden_dim, weight_std=0.02)

    def forward(self, hidden: Tensor, mask: Tensor, members: slice) -> Tensor:
        member_count, bag_count, instance_count, hidden_dim = hidden.shape
        projected = self.project(functional.layer_norm(hidden, (hidden_dim,)), members)
        queries, keys, values = projected.view(
            member_count * bag_count, instance_count, 3, ATTENTION_HEAD_COUNT, -1
        ).permute(2, 0, 3, 1, 4)
        attention_mask = (
            None if mask.is_cpu and mask.all() else mask.repeat(member_count, 1)[:, None, None]
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, attention_mask)
        hidden = hidden + self.merge(attended.transpose(1, 2).reshape(hidden.shape), members)
        expanded = self.expand(functional.layer_norm(hidden, (hidden_dim,)), members)
        return hidden + self.contract(functional.gelu(expanded), members)
