"""The contract of every registered pooling."""

from dataclasses import fields

import numpy as np
import pytest
import torch

from heedmap.model.fold import Fold
from heedmap.nn import BagLayout, EvidenceHead, neighbour_pairs
from heedmap.nn.poolings import POOLINGS
from heedmap.options import TrainingOptions
from heedmap.storage.keys import to_attribute_names, to_stored_names

pytestmark = pytest.mark.parametrize("name", POOLINGS)


def create_head(name):
    torch.manual_seed(0)
    return EvidenceHead(5, 2, pooling=name, members=2, hidden=8)


def create_layout(*lengths):
    return BagLayout.of(
        lengths, [neighbour_pairs(np.arange(length)[:, None]) for length in lengths]
    )


def test_pooling_ignores_padding_and_other_bags(name):
    head, features = create_head(name).eval(), torch.randn(2, 7, 5)
    single_layout, padded_layout = create_layout(4), create_layout(4, 7)
    instances = head(features, padded_layout)
    actual = instances.pool_scores(padded_layout)[:1]
    expected = head(features[:1, :4], single_layout).pool_scores(single_layout)
    torch.testing.assert_close(actual, expected)
    attention = instances.attention(padded_layout)
    torch.testing.assert_close(attention.sum(1), torch.ones(2, 2, 2))
    assert not attention[0, 4:].any()


def test_pooling_trains_every_parameter(name):
    head, layout = create_head(name), create_layout(6)
    head(torch.randn(1, 6, 5), layout).pool_scores(layout).sum().backward()
    assert all(parameter.grad is not None for parameter in head.parameters())


def test_pooling_has_stored_keys_and_help(name):
    state = torch.nn.ModuleList([Fold(create_head(name), 2)]).state_dict()
    assert to_attribute_names(to_stored_names(state)).keys() == state.keys()
    (option,) = (field for field in fields(TrainingOptions) if field.name == "pooling")
    assert name in option.metadata["help"]
