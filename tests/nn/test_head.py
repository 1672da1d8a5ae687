import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from heedmap.nn import BagLayout, EvidenceHead, neighbour_graph, neighbour_pairs
from heedmap.nn.linear import apply_linear
from heedmap.nn.poolings import POOLINGS


def create_chain_layout(*lengths):
    return BagLayout.of(lengths, [neighbour_pairs(range(length)) for length in lengths])


def create_head(pooling, member_count=2):
    head = EvidenceHead(5, 3, members=member_count, hidden=8, pooling=pooling)
    for tensor in (head.centre.normal_(), head.scale.uniform_(0.5, 2), head.last.weight):
        tensor.data.mul_(3)
    return head


@given(st.integers(0, 1000), st.sampled_from(list(POOLINGS)))
def test_head_output_is_independent_of_padding_and_other_members(seed, pooling):
    torch.manual_seed(seed)
    ensemble, features = create_head(pooling), torch.randn(2, 9, 5)
    second_member = create_head(pooling, member_count=1)
    second_member.load_state_dict(
        {name: values[1:] for name, values in ensemble.state_dict().items()}
    )
    actual = ensemble(features, create_chain_layout(9, 4))
    expected = second_member(features[1:, :4], create_chain_layout(4))
    assert_close(actual.score[1:, :4, 1:], expected.score)
    assert_close(
        actual.attention(create_chain_layout(9, 4))[1:, :4, 1:],
        expected.attention(create_chain_layout(4)),
    )
    assert_close(actual.kl(create_chain_layout(9, 4))[1:, 1:], expected.kl(create_chain_layout(4)))


def test_head_kl_matches_formula_and_passes_gradcheck():
    torch.manual_seed(0)
    head, layout = create_head("tied").double(), create_chain_layout(6)
    features = torch.randn(1, 6, 5, dtype=torch.float64, requires_grad=True)
    instances = head(features, layout)
    mean = instances.mean[0, :, 1, 2]
    variance = instances.log_variance[0, :, 1, 2].exp().diag()
    adj = neighbour_graph(range(6)).to_dense().double()
    laplacian = adj.sum(1).diag() - adj
    expected = mean @ laplacian @ mean + (laplacian @ variance).trace() - variance.logdet() / 2
    assert_close(instances.kl(layout)[0, 1, 2], expected / 6)
    assert torch.autograd.gradcheck(lambda inputs: head(inputs, layout).kl(layout), features)


@pytest.mark.parametrize("row_count", [3, 300])
def test_apply_linear_matches_functional_linear(row_count):
    inputs = [
        torch.randn(*shape, requires_grad=True) for shape in ((2, row_count, 7), (4, 7), (4,))
    ]
    actual = apply_linear(*inputs)
    expected = torch.nn.functional.linear(*inputs)
    assert_close(actual, expected)
    actual_gradients = torch.autograd.grad(actual.square().mean(), inputs)
    expected_gradients = torch.autograd.grad(expected.square().mean(), inputs)
    assert_close(actual_gradients, expected_gradients)
