"""The pipeline's head: an ensemble with one probabilistic smooth attention per finding."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from heedmap.nn.bag_layout import BagLayout
from heedmap.nn.ensemble import Ensemble, InstanceOutputs
from heedmap.nn.linear import apply_linear
from heedmap.nn.poolings import POOLINGS
from heedmap.nn.stacked import StackedGate, StackedLinear, StackedTransformerLayer

COVARIANCE_MODES = ("diag", "zero")

# Longer bags are processed in chunks of this many instances, to bound memory.
_CHUNK_SIZE = 4096
_GPU_CHUNK_SIZE = 2**15

_MAX_RETAINED_CHUNKS = 4
"""With more chunks than this, the backward pass recomputes their activations."""

_INITIAL_LOG_VARIANCE = -2.0
_CPU_CACHE_ELEMENTS = 2**19


class EvidenceHead(Ensemble):
    """Computes a score and an attention logit per instance and finding with a small MLP.

    The first axis of every parameter and buffer indexes the ensemble members.

    Args:
        width: The number of features per instance.
        findings: The number of outputs.
        members: The number of ensemble members.
        hidden: The hidden dimension. For "transformer" it must be a multiple of 8.
        pooling: "tied" uses the score as the mean attention logit, so it attends only to evidence
            for the finding. "free" learns the mean separately. "transformer" is "free" after two
            transformer layers. "abmil" is gated attention. "max" selects the highest score, and
            "mean" weights all instances equally.
        covariance: "diag" for Gaussian attention logits, or "zero" for deterministic ones.
        blur: The number of times that each score is averaged with the mean of its neighbors'
            scores. Member i uses `blur[i % len(blur)]`.
        sharpness: Inverse temperature, which multiplies the mean attention logit. Values below 1
            spread the attention over more instances.
        dropout: The fraction of the features that each member drops in a training step.

    Raises:
        ValueError: If `pooling` or `covariance` is unknown.
    """

    blur: Tensor

    def __init__(
        self,
        width: int,
        findings: int,
        *,
        members: int = 1,
        hidden: int = 32,
        pooling: str = "tied",
        covariance: str = "diag",
        blur: Sequence[int] = (0,),
        sharpness: float = 1.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(width, members)
        if pooling not in POOLINGS:
            raise ValueError(f"pooling: expected one of {[*POOLINGS]}, got {pooling!r}")
        if covariance not in COVARIANCE_MODES:
            raise ValueError(f"covariance: expected one of {COVARIANCE_MODES}, got {covariance!r}")
        self.findings = findings
        self.sharpness = sharpness
        self.dropout = dropout
        self.pooling = POOLINGS[pooling]
        self.max_blur_steps = max(blur[:members])
        blur_steps = torch.tensor([[blur[index % len(blur)]] for index in range(members)])
        self.register_buffer("blur", blur_steps, persistent=False)
        self.output_names = ["score"]
        if not self.pooling.attention_mean_function and not self.pooling.is_gated:
            self.output_names.append("mean")
        if covariance == "diag" and self.pooling.is_probabilistic:
            self.output_names.append("log_variance")
        self.first = StackedLinear(members, width, hidden)
        self.layers = nn.ModuleList(
            StackedTransformerLayer(members, hidden)
            for _ in range(self.pooling.transformer_layer_count)
        )
        self.last = StackedLinear(
            members, hidden, len(self.output_names) * findings, weight_std=0.02
        )
        self.gate = StackedGate(members, hidden, findings) if self.pooling.is_gated else None
        if self.pooling.is_gated:
            self.output_names.append("mean")

    def forward(
        self,
        features: Tensor,
        layout: BagLayout,
        dtype: torch.dtype | None = None,
        members: slice = slice(None),
        member_mask: Tensor | None = None,
    ) -> InstanceOutputs:
        """Score the instances of a batch.

        Args:
            features: (bags, instances, width). They are standardized by `centre` and `scale`.
            layout: The padding mask and neighbor graph of the batch.
            dtype: A reduced precision for the matrix products. None uses that of the parameters.
            members: The members to run.
            member_mask: Ignored, since this head has no running statistics.

        Returns:
            The scores and the distribution of the attention logits, each of shape (bags, instances,
            members, findings).
        """
        parameter_dtype = self.centre.dtype
        # Standardization is folded into the first layer, so all members share one matrix product.
        # The features are only shifted to a common origin, which minimizes their rounding error.
        origin = self.centre.mean(0).to(features.dtype)
        weight, bias = self.first.get_member_parameters(members, parameter_dtype)
        weight = weight / self.scale[members, None]
        if self.dropout and self.training:
            weight = weight * functional.dropout(torch.ones_like(weight[:, :1]), self.dropout)
        bias = bias + (weight * (origin - self.centre[members, None])).sum(2)
        weight, bias = weight.to(dtype or parameter_dtype), bias.to(dtype or parameter_dtype)

        def process_chunk(chunk: Tensor, mask: Tensor) -> Tensor:
            centered = _subtract_origin(
                chunk.flatten(0, 1), origin.to(parameter_dtype), dtype or parameter_dtype
            )
            return self._run_network(centered, mask, weight, bias, members)

        chunk_size = _CHUNK_SIZE if features.is_cpu or self.layers else _GPU_CHUNK_SIZE
        chunks = list(
            zip(features.split(chunk_size, 1), layout.mask.split(chunk_size, 1), strict=True)
        )
        if len(chunks) > _MAX_RETAINED_CHUNKS and torch.is_grad_enabled():
            process_chunk = partial(checkpoint, process_chunk, use_reentrant=False)
        # Preallocated, since small per-chunk results would fragment the heap.
        shape = (len(self.output_names), *layout.mask.shape, len(weight), self.findings)
        outputs = self.centre.new_empty(shape)
        for index, chunk_inputs in enumerate(chunks):
            outputs[:, :, index * chunk_size : (index + 1) * chunk_size] = process_chunk(
                *chunk_inputs
            )
        outputs_by_name = dict(zip(self.output_names, outputs, strict=True))
        score = outputs_by_name["score"]
        for blur_step in range(self.max_blur_steps):
            score = layout.blur_values(score, (blur_step < self.blur[members]) / 2)
        mean = (
            self.pooling.attention_mean_function(score, layout.padding_mask)
            if self.pooling.attention_mean_function
            else outputs_by_name["mean"]
        )
        mean = mean if self.sharpness == 1 else self.sharpness * mean
        log_variance = outputs_by_name.get("log_variance")
        if log_variance is not None:
            # Clamped, so that out-of-distribution features cannot overflow the variance.
            log_variance = (log_variance + _INITIAL_LOG_VARIANCE).clamp(max=8)
        return InstanceOutputs(score, mean, log_variance)

    def append_members(self, others: Sequence[Self]) -> None:
        super().append_members(others)
        self.blur = torch.cat([head.blur for head in (self, *others)])

    def select_instance_scores(
        self, instances: InstanceOutputs, score: Tensor, evidence: Tensor
    ) -> Tensor:
        """Return `score`, or `evidence` if the attention is learned separately from the score.

        In that case, training does not constrain the scores of unattended instances.
        `Ensemble.select_instance_scores` documents the arguments.
        """
        return score if self.pooling.attention_mean_function else evidence

    def _run_network(
        self, features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, members: slice
    ) -> Tensor:
        """Return (outputs, bags, instances, members, findings).

        Activations are laid out as (members, hidden, rows), which neither the forward nor the
        backward pass has to transpose.
        """
        hidden = apply_linear(weight.flatten(0, 1), features)
        hidden = functional.gelu(hidden + bias.reshape(-1, 1)).unflatten(0, bias.shape)
        for layer in self.layers:
            hidden = layer(hidden.mT.unflatten(1, mask.shape), mask, members).flatten(1, 2).mT
        output_weight, output_bias = self.last.get_member_parameters(members, hidden.dtype)
        outputs = torch.baddbmm(output_bias[..., None], output_weight, hidden)
        if self.gate:
            outputs = torch.cat([outputs, self.gate(hidden.mT, members).mT], dim=1)
        return outputs.view(len(output_weight), len(self.output_names), -1, *mask.shape).permute(
            1, 3, 4, 0, 2
        )


def _subtract_origin(rows: Tensor, origin: Tensor, dtype: torch.dtype) -> Tensor:
    """Return rows − origin in `dtype`. A CPU casts fastest via float32, in cache-sized chunks."""
    if not rows.is_cpu or dtype == origin.dtype:
        return rows.to(origin.dtype, copy=True).sub_(origin).to(dtype)
    centered = torch.empty_like(rows, dtype=dtype)
    chunk_size = max(1, _CPU_CACHE_ELEMENTS // len(origin))
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        centered[chunk] = rows[chunk].to(origin.dtype, copy=True).sub_(origin)
    return centered
