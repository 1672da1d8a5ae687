"""A binary bag classifier with probabilistic attention pooling and torchmil's interface."""

import torch
from torch import Tensor, nn

from heedmap.nn.linear import create_linear_layer
from heedmap.nn.pool import ProbSmoothAttentionPool, unwrap_single_output


class ProbSmoothABMIL(nn.Module):
    """`ProbSmoothAttentionPool` and a linear classifier, compatible with torchmil's checkpoints.

    The classifier is linear, so it is applied to the instances and their scores are pooled. This
    gives the same logits as classifying each pooled vector, at a fraction of the cost. Shapes use B
    for bags, N for instances, D for features and M for samples.

    Args:
        in_shape: Shape of one instance, or None to infer it from the first call.
        att_dim: Half the hidden dimension of the attention MLP.
        covar_mode: "diag" for Gaussian attention logits, or "zero" for deterministic ones.
        n_samples_train: Number of attention samples in training mode.
        n_samples_test: Number of attention samples in eval mode.
        feat_ext: Feature extractor from (B, N, ...) to (B, N, D). Defaults to the identity.
        criterion: Loss on the logits. Defaults to binary cross-entropy.

    Raises:
        ValueError: If `covar_mode` is neither "diag" nor "zero".
    """

    def __init__(
        self,
        in_shape: tuple[int, ...] | None = None,
        att_dim: int = 128,
        covar_mode: str = "diag",
        n_samples_train: int = 1000,
        n_samples_test: int = 5000,
        feat_ext: nn.Module | None = None,
        criterion: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.criterion = nn.BCEWithLogitsLoss() if criterion is None else criterion
        self.feat_ext = nn.Identity() if feat_ext is None else feat_ext
        feature_dim = None if in_shape is None else _infer_feature_dim(self.feat_ext, in_shape)
        self.pool = ProbSmoothAttentionPool(
            feature_dim, att_dim, covar_mode, n_samples_train, n_samples_test
        )
        self.classifier = create_linear_layer(feature_dim, 1)

    def forward(
        self,
        X: Tensor,
        adj: Tensor | None = None,
        mask: Tensor | None = None,
        return_att: bool = False,
        return_samples: bool = False,
        return_kl_div: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """Classify a batch of bags.

        Args:
            X: Instances, (B, N, ...).
            adj: Dense or sparse adjacency matrices, (B, N, N). Required for the KL term.
            mask: (B, N), false for padding. None means no padding.
            return_att: Whether to also return the attention logits.
            return_samples: Whether the logits and attention logits keep a last axis of M samples.
            return_kl_div: Whether to also return the KL term.

        Returns:
            The logits (B,), or a tuple of them and the requested outputs, in this order: the
            attention logits (B, N); the KL term per unmasked instance, averaged over the bags.

        Raises:
            ValueError: If a shape is wrong, a bag is fully masked, or the KL term lacks `adj`.
        """
        attention = self.pool.compute_attention_distribution(self.feat_ext(X), adj, mask)
        scores = self.classifier(attention.features)
        if return_att and return_samples:
            logits, attention_logits = attention.pool_values_with_logits(scores)
        else:
            logits, attention_logits = attention.pool_values(scores), attention.mean
        outputs = [logits[:, 0] if return_samples else logits[:, 0].mean(1)]
        if return_att:
            outputs.append(attention_logits)
        if return_kl_div:
            outputs.append((attention.compute_kl(adj, min_degree=1) / attention.mask.sum(1)).mean())
        return unwrap_single_output(outputs)

    def compute_loss(
        self, Y: Tensor, X: Tensor, adj: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute the classification loss and the KL term.

        Args:
            Y: Binary labels, (B,).
            X: Instances, (B, N, ...).
            adj: Dense or sparse adjacency matrices, (B, N, N).
            mask: (B, N), false for padding. None means no padding.

        Returns:
            The logits (B,), and a dictionary with the criterion's mean over the samples under its
            class name and the KL term under "KLDiv".

        Raises:
            ValueError: If a shape is wrong or a bag is fully masked.
        """
        logits, kl = self(X, adj, mask, return_samples=True, return_kl_div=True)
        loss = self.criterion(logits, Y.reshape(-1, 1).to(logits.dtype).expand_as(logits))
        return logits.mean(1), {type(self.criterion).__name__: loss, "KLDiv": kl}

    def predict(
        self,
        X: Tensor,
        mask: Tensor | None = None,
        return_inst_pred: bool = True,
        return_samples: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """Predict bag logits and, by default, instance scores.

        Args:
            X: Instances, (B, N, ...).
            mask: (B, N), false for padding. None means no padding.
            return_inst_pred: Whether to also return the attention logits as instance scores.
            return_samples: Whether the outputs keep a last axis of M samples.

        Returns:
            The logits (B,), or a tuple of them and the attention logits (B, N).

        Raises:
            ValueError: If a shape is wrong or a bag is fully masked.
        """
        return self(X, mask=mask, return_att=return_inst_pred, return_samples=return_samples)


def _infer_feature_dim(extractor: nn.Module, in_shape: tuple[int, ...]) -> int:
    """Run the extractor once, in eval mode so that its running statistics do not change."""
    training_by_module = {module: module.training for module in extractor.modules()}
    reference_tensor = next(extractor.parameters(), torch.zeros(()))
    with torch.no_grad():
        feature_dim = extractor.eval()(reference_tensor.new_zeros(1, 1, *in_shape)).shape[-1]
    for module, is_training in training_by_module.items():
        module.training = is_training
    return int(feature_dim)
