import pytest
import torch
from torch.testing import assert_close

from heedmap.nn import ProbSmoothABMIL, neighbour_graph


@pytest.fixture
def model():
    torch.manual_seed(0)
    return ProbSmoothABMIL((6,), att_dim=4, n_samples_train=20, n_samples_test=50).eval()


def create_chain_adjacency(bag_count, instance_count):
    return neighbour_graph(range(instance_count)).to_dense().expand(bag_count, -1, -1)


def test_abmil_logits_equal_classifier_on_pooled_features(model):
    X = torch.randn(2, 9, 6)
    expected = model.classifier(model.pool(X).mT)[..., 0]
    assert_close(model(X, return_samples=True), expected)
    assert_close(model.predict(X, return_samples=True)[0], expected)
    logits, attention = model.predict(X)
    assert_close(logits, expected.mean(1))
    assert attention.shape == (2, 9)


def test_compute_loss_averages_samples_and_normalizes_kl_per_instance(model):
    X, Y, adj = torch.randn(2, 9, 6), torch.tensor([0, 1]), create_chain_adjacency(2, 9)
    _, losses = model.compute_loss(Y, X, adj)
    margins = model(X, return_samples=True) * torch.tensor([[-1], [1]])
    assert_close(losses["BCEWithLogitsLoss"], -margins.sigmoid().log().mean())
    assert_close(losses["KLDiv"], model.pool(X, adj, return_kl_div=True)[1] / 9)


def test_abmil_ignores_padding_in_prediction_and_kl(model):
    X, Y, mask = torch.randn(1, 12, 6), torch.ones(1), torch.arange(12)[None] < 5
    assert_close(model.predict(X, mask)[0], model.predict(X[:, :5])[0])
    actual = model.compute_loss(Y, X, create_chain_adjacency(1, 12), mask)
    expected = model.compute_loss(Y, X[:, :5], create_chain_adjacency(1, 5))
    assert_close(actual, expected)


def test_kl_drives_variance_of_isolated_instance_to_one_half(model):
    X, empty_adjacency = torch.randn(1, 4, 6), torch.zeros(1, 4, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        optimizer.zero_grad()
        model(X, empty_adjacency, return_kl_div=True)[1].backward()
        optimizer.step()
    actual = model.pool(X, return_att_dist=True)[2]
    assert_close(actual, torch.full((1, 4, 1), 0.5), atol=0.02, rtol=0)


@pytest.mark.parametrize("in_shape", [(6,), None])
def test_abmil_loads_torchmil_checkpoint(in_shape):
    shapes_by_layer = {
        "pool.in_mlp.0.module": (8, 6),
        "pool.in_mlp.2": (8, 8),
        "pool.mu_f_nn": (1, 8),
        "pool.log_diag_Sigma_nn": (1, 8),
        "classifier.module": (1, 6),
    }
    state = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes_by_layer.items()}
    state |= {
        f"{name}.bias": torch.full(shape[:1], 0.25) for name, shape in shapes_by_layer.items()
    }
    model = ProbSmoothABMIL(in_shape, att_dim=4)
    model.load_state_dict(state)
    assert_close(model(torch.randn(1, 3, 6)), torch.tensor([0.25]))


def test_abmil_with_feature_extractor_learns_to_separate_bags():
    torch.manual_seed(0)
    extractor = torch.nn.Sequential(torch.nn.Flatten(2), torch.nn.Linear(6, 5))
    model = ProbSmoothABMIL((2, 3), att_dim=8, n_samples_train=8, feat_ext=extractor)
    X, Y = torch.randn(40, 10, 2, 3), torch.arange(40) % 2
    X[Y == 1, 4, 0, 0] += 8
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        _, losses = model.compute_loss(Y, X, create_chain_adjacency(40, 10))
        (losses["BCEWithLogitsLoss"] + 0.01 * losses["KLDiv"]).backward()
        optimizer.step()
    logits, attention = model.eval().predict(X)
    assert (logits > 0).tolist() == Y.bool().tolist()
    assert (attention[Y == 1].argmax(1) == 4).float().mean() > 0.9
