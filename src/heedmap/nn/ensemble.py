"""The interface through which training and inference run the members of an ensemble."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from heedmap.nn.bag_layout import BagLayout
from heedmap.nn.posterior import compute_smoothness_kl, sample_attention


class InstanceOutputs(NamedTuple):
    """Per-instance outputs of an ensemble, each of shape (bags, instances, members, findings).

    A bag's logit is bias + Σᵢ aᵢ·scoreᵢ, where a = softmax(f) and f ~ N(mean, exp(log_variance)).

    Attributes:
        score: The instance scores.
        mean: The mean of the attention logits f.
        log_variance: The log variance of f, or None for deterministic attention.
    """

    score: Tensor
    mean: Tensor
    log_variance: Tensor | None

    def truncate_findings(self, finding_count: int) -> "InstanceOutputs":
        """Drop auxiliary outputs.

        Args:
            finding_count: The number of leading findings to keep.

        Returns:
            Views of shape (bags, instances, members, finding_count).
        """
        tensors = (tensor if tensor is None else tensor[..., :finding_count] for tensor in self)
        return InstanceOutputs(*tensors)  # type: ignore[arg-type]

    def attention(self, layout: BagLayout, noise: Tensor | None = None) -> Tensor:
        """Compute the attention weights.

        Args:
            layout: The layout of the batch.
            noise: Standard normal noise that broadcasts against `mean`, or None for f = mean.

        Returns:
            (bags, instances, members, findings) weights, which sum to 1 over unmasked instances.
        """
        return sample_attention(self.mean, self.log_variance, layout.padding_mask, noise)

    def pool_scores(self, layout: BagLayout, noise: Tensor | None = None) -> Tensor:
        """Compute the attention-weighted sum of the scores.

        Args:
            layout: The layout of the batch.
            noise: Standard normal noise that broadcasts against `mean`, or None for f = mean.

        Returns:
            The logits without the bias, (bags, members, findings).
        """
        return (self.attention(layout, noise) * self.score).sum(1)

    def kl(self, layout: BagLayout) -> Tensor:
        """Compute the smoothness regularizer μᵀLμ + Tr(LΣ) − ½ log det Σ.

        Args:
            layout: The layout of the batch, which defines the Laplacian L.

        Returns:
            (bags, members, findings), divided by the bag's edge count, or by its instance count if
            that is larger.
        """
        total = compute_smoothness_kl(
            self.mean, self.log_variance, layout.padding_mask, layout, min_degree=1
        )
        edge_counts = layout.degree.sum(1) / 2
        return total / torch.maximum(edge_counts, layout.mask.sum(1))[:, None, None]


class Ensemble(nn.Module, ABC):
    """Members with independent parameters, so that those of all folds can be trained together.

    Args:
        feature_dim: The number of features per instance.
        member_count: The number of members.

    Attributes:
        centre: (members, feature_dim), to be set to the mean of the training features.
        scale: (members, feature_dim), to be set to their standard deviation.
        is_thread_safe: Whether several threads may call `forward` concurrently.
    """

    is_thread_safe = True
    centre: Tensor
    scale: Tensor

    def __init__(self, feature_dim: int, member_count: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(member_count, feature_dim))
        self.register_buffer("scale", torch.ones(member_count, feature_dim))

    @abstractmethod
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
            features: Unstandardized features, (bags, instances, feature_dim).
            layout: The layout of the batch.
            dtype: A reduced precision that may be used for matrix products.
            members: The members to run.
            member_mask: (bags, all members), whether a member trains on a bag. A member must not
                update any state from its other bags.

        Returns:
            The outputs of the selected members.
        """

    @abstractmethod
    def select_instance_scores(
        self, instances: InstanceOutputs, score: Tensor, evidence: Tensor
    ) -> Tensor:
        """Select the values by which instances are ranked and heatmaps are drawn.

        Args:
            instances: The uncalibrated outputs of `forward`.
            score: Calibrated scores averaged over members, (bags, instances, findings).
            evidence: Calibrated evidence averaged over members and multiplied by the bag's instance
                count, (bags, instances, findings).

        Returns:
            (bags, instances, findings).
        """

    def append_members(self, others: Sequence[Self]) -> None:
        """Append the members of other ensembles in place.

        Args:
            others: Ensembles with the same settings.
        """
        states = [ensemble.state_dict() for ensemble in (self, *others)]
        for name, tensor in self.state_dict(keep_vars=True).items():
            tensor.data = torch.cat([state[name] for state in states])

    def compute_probe_outputs(self) -> list[float]:
        """Return outputs that identify a user-defined pooling, or [] for a built-in one."""
        return []

    def compute_training_fingerprint(self) -> list:
        """Return JSON-serializable values that change with any edit to a user-defined pooling."""
        return []

    def copy_member_state(self, members: slice) -> dict[str, Tensor]:
        """Copy the parameters and buffers of some members.

        Args:
            members: The members to copy.

        Returns:
            The state dict, on the CPU, of an ensemble that has only those members.
        """
        return {
            name: tensor[members].to("cpu", copy=True) for name, tensor in self.state_dict().items()
        }
