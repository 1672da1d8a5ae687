import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from heedmap.nn import ProbSmoothAttentionPool, neighbour_graph, neighbour_pairs
from heedmap.nn.noise import sample_noise
from heedmap.nn.sampling import sample_weighted_means

seeds = st.integers(0, 1000)
modes = st.sampled_from(["diag", "zero"])
ALL_OUTPUT_FLAGS = {"return_att_samples": True, "return_att_dist": True, "return_kl_div": True}


def create_pool_and_inputs(seed, mode="diag", bag_count=3, instance_count=7):
    torch.manual_seed(seed)
    pool = ProbSmoothAttentionPool(5, 4, mode, 8, 16).double().eval()
    weights = torch.rand(bag_count, instance_count, instance_count).double()
    weights = weights * (torch.rand_like(weights) < 0.4)
    return pool, torch.randn(bag_count, instance_count, 5).double(), weights + weights.mT


@given(seeds, modes)
def test_pool_matches_dense_formulas(seed, mode):
    pool, X, adj = create_pool_and_inputs(seed, mode)
    z, f, mean, variance, kl = pool(X, adj, **ALL_OUTPUT_FLAGS)
    laplacian = adj.sum(2).diag_embed() - adj
    expected = (mean.mT @ laplacian @ mean).flatten()
    assert_close(mean, pool.mu_f_nn(pool.in_mlp(X)))
    if mode == "diag":
        assert_close(variance, pool.log_diag_Sigma_nn(pool.in_mlp(X)).exp())
        sigma = variance[..., 0].diag_embed()
        expected = expected + torch.einsum("bii", laplacian @ sigma) - sigma.logdet() / 2
    else:
        assert variance is None
        assert_close(f, mean)
    assert f.shape == (3, 7, 16 if mode == "diag" else 1)
    assert_close(kl, expected.mean())
    assert_close(z, X.mT @ f.softmax(1))
    assert_close(pool(X), z)


@given(seeds, modes)
def test_pool_ignores_padding_at_any_position(seed, mode):
    pool, X, adj = create_pool_and_inputs(seed, mode, bag_count=1)
    unmasked_indices = torch.randperm(12)[:7].sort().values
    padded = torch.full((1, 12, 5), torch.nan).double().index_copy(1, unmasked_indices, X)
    padded_adj = torch.ones(1, 12, 12).double()
    padded_adj[0, unmasked_indices[:, None], unmasked_indices] = adj[0]
    mask = torch.zeros(1, 12).index_fill(1, unmasked_indices, 1)
    actual = pool(padded, padded_adj, mask, return_kl_div=True)
    expected = pool(X, adj, return_kl_div=True)
    assert_close(actual, expected)
    z, f = pool(padded, mask=mask, return_att_samples=True)
    assert_close((z, f[:, unmasked_indices]), pool(X, return_att_samples=True))


@given(seeds)
def test_pool_distribution_is_permutation_equivariant(seed):
    pool, X, adj = create_pool_and_inputs(seed)
    order = torch.randperm(7)
    z, _, mean, variance, kl = pool(X, adj, n_samples=4000, **ALL_OUTPUT_FLAGS)
    permuted_outputs = pool(
        X[:, order], adj[:, order][:, :, order], n_samples=4000, **ALL_OUTPUT_FLAGS
    )
    assert_close(permuted_outputs[2:], (mean[:, order], variance[:, order], kl))
    assert_close(permuted_outputs[0].mean(2), z.mean(2), atol=0.02, rtol=0)


@given(seeds, modes)
def test_pool_gives_same_outputs_for_sparse_and_dense_adjacency(seed, mode):
    pool, X, adj = create_pool_and_inputs(seed, mode)
    mask = (torch.rand(3, 7) < 0.7).index_fill(1, torch.tensor([2]), True)
    actual = pool(X, adj.to_sparse(), mask, return_kl_div=True)
    expected = pool(X, adj, mask, return_kl_div=True)
    assert_close(actual, expected)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("mode", ["diag", "zero"])
def test_pool_passes_gradcheck(mode, is_sparse):
    pool, X, adj = create_pool_and_inputs(0, mode, bag_count=2, instance_count=4)
    adj = adj.to_sparse() if is_sparse else adj
    mask = torch.tensor([[1, 0, 1, 1], [1, 1, 1, 1]])
    assert torch.autograd.gradcheck(
        lambda features: pool(features, adj, mask, return_kl_div=True), X.requires_grad_()
    )


@pytest.mark.parametrize("max_std", [0.5, 5.0, 500.0])
def test_sample_weighted_means_matches_softmax_in_value_and_gradient(max_std):
    torch.manual_seed(0)
    inputs = mean, std, values = (
        300 * torch.randn(2, 700),
        max_std * torch.rand(2, 700),
        torch.randn(2, 700, 2),
    )
    for tensor in inputs:
        tensor.requires_grad_()
    actual = sample_weighted_means(mean, std, values, 2000, should_shuffle_noise=False)
    epsilon = sample_noise(mean.shape[1], 2000, reference_tensor=mean, should_shuffle=False)
    expected = values.mT @ (mean[..., None] + std[..., None] * epsilon).softmax(1)
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    gradients = (
        torch.autograd.grad(output.square().mean(), inputs) for output in (actual, expected)
    )
    assert_close(*gradients, atol=1e-4, rtol=1e-2)


def test_sample_noise_is_normal_and_uncorrelated_beyond_bank_size():
    values = sample_noise(600, 4000, reference_tensor=torch.zeros(1), should_shuffle=False).numpy()
    assert stats.kstest(values[599], "norm").pvalue > 0.1
    assert stats.kstest(values[:, 5], "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(values) - np.eye(600)).max() < 0.1


def test_noise_bank_has_lower_error_than_independent_samples():
    torch.manual_seed(0)
    mean, scores = torch.randn(2, 1, 30)
    std = torch.full_like(mean, 1.5)
    independent_estimates = (
        ((mean + std * torch.randn(400, 200, 30)).softmax(2) * scores).sum(2).mean(1)
    )
    bank_estimates = [
        sample_weighted_means(mean, std, scores[..., None], 200, should_shuffle_noise=True).mean()
        for _ in range(400)
    ]
    expected_mean = independent_estimates.mean()
    assert (
        torch.stack(bank_estimates) - expected_mean
    ).square().mean() < independent_estimates.var()


def test_pool_is_stochastic_in_training_and_batch_independent_in_eval():
    pool, X, _ = create_pool_and_inputs(1)
    assert_close(pool(X)[1:2], pool(X[1:2]))
    pool.train()
    assert pool(X).shape == (3, 5, 8)
    assert not torch.allclose(pool(X).mean(2), pool(X).mean(2))


def test_pool_keeps_large_adjacency_sparse():
    pool = ProbSmoothAttentionPool(2, 2, n_samples_train=4)
    adj = neighbour_graph(np.arange(300_000))[None]
    assert pool(torch.randn(1, 300_000, 2), adj, return_kl_div=True)[1].isfinite()


def test_pool_infers_feature_dim_from_first_call():
    assert ProbSmoothAttentionPool()(torch.randn(2, 3, 9), n_samples=4).shape == (2, 9, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adj": torch.ones(3, 7)}, "pass it as mask"),
        ({"mask": torch.zeros(3, 7)}, "fully masked"),
        ({"mask": torch.ones(3, 6)}, "mask: expected shape"),
        ({"return_kl_div": True}, "adj: expected .* for the KL term"),
        ({"n_samples": 0}, "at least 1"),
    ],
)
def test_pool_rejects_invalid_arguments(options, message):
    pool, X, _ = create_pool_and_inputs(0)
    with pytest.raises(ValueError, match=message):
        pool(X, **options)


def test_neighbour_graph_links_eight_adjacent_tiles_and_none_across_gap():
    tiles = np.vstack([np.indices((3, 3)).reshape(2, -1).T * 256, [[1024, 0]]])
    assert neighbour_graph(tiles, 256).to_dense().sum(1).tolist() == [3, 5, 3, 5, 8, 5, 3, 5, 3, 0]
    assert neighbour_pairs([0, 1, 3]).tolist() == [[0, 1]]
