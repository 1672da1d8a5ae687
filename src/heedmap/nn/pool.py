"""Probabilistic smooth attention pooling (Castro-Macías et al. 2025; Wu et al. 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from heedmap.nn.graphs import Adjacency
from heedmap.nn.linear import Linear, create_linear_layer
from heedmap.nn.noise import sample_noise
from heedmap.nn.posterior import compute_smoothness_kl, sample_attention, sample_logits
from heedmap.nn.sampling import sample_weighted_means


@dataclass(frozen=True)
class GaussianAttention:
    """The distribution N(μ, diag σ²) of a batch's attention logits.

    Attributes:
        features: Zero-padded features, (bags, instances, feature_dim).
        mean: μ, (bags, instances).
        log_variance: log σ², (bags, instances), or None for a point mass.
        mask: (bags, instances), false for padding.
        sample_count: The number of samples of the logits.
        should_shuffle_noise: Whether the samples differ between calls.
    """

    features: Tensor
    mean: Tensor
    log_variance: Tensor | None
    mask: Tensor
    sample_count: int
    should_shuffle_noise: bool

    def pool_values(self, values: Tensor) -> Tensor:
        """Return valuesᵀ softmax(f): (bags, instances, columns) to (bags, columns, samples)."""
        if self.log_variance is None:
            return self.pool_values_with_logits(values)[0]
        std = (self.log_variance / 2).exp()
        mean = self.mean.masked_fill(~self.mask, -torch.inf)
        cast_values = values.to(std.dtype)
        if not self.mask.all():
            order = self._sort_unmasked_first()
            mean, std = mean.gather(1, order), std.gather(1, order)
            cast_values = cast_values.take_along_dim(order[..., None], 1)
        with torch.autocast(mean.device.type, enabled=False):
            return sample_weighted_means(
                mean,
                std,
                cast_values,
                self.sample_count,
                should_shuffle_noise=self.should_shuffle_noise,
            ).to(values.dtype)

    def pool_values_with_logits(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result of `pool_values` and the sampled f, (bags, instances, samples)."""
        logits = self.mean[..., None]
        if self.log_variance is not None:
            noise = sample_noise(
                self.mask.shape[1],
                self.sample_count,
                reference_tensor=logits,
                should_shuffle=self.should_shuffle_noise,
            )
            epsilon = noise[self._sort_unmasked_first().argsort(1)]
            logits = sample_logits(logits, (self.log_variance[..., None] / 2).exp(), epsilon)
        weights = sample_attention(logits, None, self.mask, None)
        return (values.to(weights.dtype).mT @ weights).to(values.dtype), logits

    def compute_kl(self, adj: Tensor | None, *, min_degree: float = 0.0) -> Tensor:
        """Return each bag's KL term, (bags,)."""
        if adj is None:
            raise ValueError(
                "adj: expected a (bags, instances, instances) tensor for the KL term, got None"
            )
        # Lμ is invariant to a constant shift, and centering μ avoids cancellation error.
        center = (self.mean.detach() * self.mask).sum(1, True) / self.mask.sum(1, True)
        graph = Adjacency(adj, self.mask)
        with torch.autocast(adj.device.type, enabled=False):
            return compute_smoothness_kl(
                self.mean - center, self.log_variance, self.mask, graph, min_degree=min_degree
            )

    def _sort_unmasked_first(self) -> Tensor:
        """Return the order in which to assign noise, so that padding does not affect it."""
        return (~self.mask).argsort(dim=1, stable=True)


class ProbSmoothAttentionPool(nn.Module):
    """Pools bags with Gaussian attention logits that are regularized to be smooth over a graph.

    With H = MLP(X), μ and log σ² are linear in H, f ~ N(μ, diag σ²) and z = Xᵀ softmax(f). The
    regularizer is KL = μᵀLμ + Tr(LΣ) − ½ log det Σ, with L = D − A and Σ = diag σ². In eval mode
    the samples are the same on every call. Shapes use B for bags, N for instances, D for features
    and M for samples.

    Args:
        in_dim: The feature dimension, or None to infer it from the first call.
        att_dim: Half the hidden dimension of the MLP.
        covar_mode: "diag", or "zero" for f = μ, one sample and KL = μᵀLμ.
        n_samples_train: Number of samples in training mode.
        n_samples_test: Number of samples in eval mode.

    Raises:
        ValueError: If `covar_mode` is neither "diag" nor "zero".
    """

    def __init__(
        self,
        in_dim: int | None = None,
        att_dim: int = 128,
        covar_mode: str = "diag",
        n_samples_train: int = 1000,
        n_samples_test: int = 5000,
    ) -> None:
        super().__init__()
        if covar_mode not in ("diag", "zero"):
            raise ValueError(f'covar_mode: expected "diag" or "zero", got {covar_mode!r}')
        self.covar_mode = covar_mode
        self.n_samples_train = n_samples_train
        self.n_samples_test = n_samples_test
        hidden_dim = 2 * att_dim
        self.in_mlp = nn.Sequential(
            create_linear_layer(in_dim, hidden_dim),
            nn.GELU(),
            Linear(hidden_dim, hidden_dim),
            nn.GELU(),
        )
        self.mu_f_nn = nn.Linear(hidden_dim, 1)
        self.log_diag_Sigma_nn = nn.Linear(hidden_dim, 1) if covar_mode == "diag" else None

    def forward(
        self,
        X: Tensor,
        adj: Tensor | None = None,
        mask: Tensor | None = None,
        return_att_samples: bool = False,
        return_att_dist: bool = False,
        return_kl_div: bool = False,
        n_samples: int | None = None,
    ) -> Tensor | tuple[Tensor | None, ...]:
        """Pool a batch of bags.

        Args:
            X: Features, (B, N, D).
            adj: Dense or sparse adjacency matrices, (B, N, N). Required for the KL term.
            mask: (B, N), false for padding. None means no padding.
            return_att_samples: Whether to also return the sampled attention logits f.
            return_att_dist: Whether to also return μ and σ².
            return_kl_div: Whether to also return the KL term.
            n_samples: M. Defaults to `n_samples_train` or `n_samples_test`, depending on the mode.

        Returns:
            z (B, D, M), or a tuple of z and the requested outputs, in this order: f (B, N, M); μ
            and σ², each (B, N, 1), with None for σ² if `covar_mode` is "zero"; the KL term,
            averaged over the bags.

        Raises:
            ValueError: If a shape is wrong, a bag is fully masked, `n_samples` is below 1, or the
                KL term lacks `adj`.
        """
        attention = self.compute_attention_distribution(X, adj, mask, n_samples)
        outputs: list[Tensor | None]
        if return_att_samples:
            outputs = [*attention.pool_values_with_logits(attention.features)]
        else:
            outputs = [attention.pool_values(attention.features)]
        if return_att_dist:
            log_variance = attention.log_variance
            variance = None if log_variance is None else log_variance.exp()[..., None]
            outputs += [attention.mean[..., None], variance]
        if return_kl_div:
            outputs.append(attention.compute_kl(adj).mean())
        return unwrap_single_output(outputs)

    def compute_attention_distribution(
        self, X: Tensor, adj: Tensor | None, mask: Tensor | None, n_samples: int | None = None
    ) -> GaussianAttention:
        """Validate the inputs and compute the distribution of the attention logits.

        Args:
            X: Features, (B, N, D).
            adj: Adjacency matrices, (B, N, N), or None. Only the shape is checked.
            mask: (B, N), false for padding. None means no padding.
            n_samples: M. Defaults to `n_samples_train` or `n_samples_test`, depending on the mode.

        Returns:
            The distribution, with its parameters in at least float32.

        Raises:
            ValueError: If a shape is wrong, a bag is fully masked, or `n_samples` is below 1.
        """
        mask = _validate_inputs(X, adj, mask)
        if n_samples is None:
            n_samples = self.n_samples_train if self.training else self.n_samples_test
        if n_samples < 1:
            raise ValueError(f"n_samples: expected at least 1, got {n_samples}")
        if not mask.all():
            X = X.where(mask[..., None], 0)  # Padding may contain any value, including NaN.
        hidden = self.in_mlp(X)
        precision = torch.promote_types(hidden.dtype, torch.float32)
        mean = self.mu_f_nn(hidden)[..., 0].to(precision)
        log_variance = None
        if self.log_diag_Sigma_nn is not None:
            log_variance = self.log_diag_Sigma_nn(hidden)[..., 0].to(precision)
        return GaussianAttention(
            X, mean, log_variance, mask, n_samples, should_shuffle_noise=self.training
        )


def unwrap_single_output(outputs: list) -> Tensor | tuple:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _validate_inputs(X: Tensor, adj: Tensor | None, mask: Tensor | None) -> Tensor:
    """Check the shapes, and return `mask` as booleans, all true if it is None."""
    if X.ndim != 3:
        raise ValueError(f"X: expected shape (bags, instances, features), got {tuple(X.shape)}")
    bag_count, instance_count, _ = X.shape
    if adj is not None and adj.shape != (bag_count, instance_count, instance_count):
        raise ValueError(
            f"adj: expected shape {(bag_count, instance_count, instance_count)}, "
            f"got {tuple(adj.shape)}. If this is a mask, pass it as mask=."
        )
    mask = X.new_ones(bag_count, instance_count, dtype=torch.bool) if mask is None else mask.bool()
    if mask.shape != (bag_count, instance_count):
        raise ValueError(
            f"mask: expected shape {(bag_count, instance_count)}, got {tuple(mask.shape)}"
        )
    if not mask.any(1).all():
        raise ValueError(
            "mask: expected at least 1 instance per bag, got an empty or fully masked bag"
        )
    return mask
