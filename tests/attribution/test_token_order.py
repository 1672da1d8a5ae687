import pytest
import torch
from torch import nn

import heedmap


class ViT(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        torch.manual_seed(0)
        self.patch_embedding = nn.Conv2d(3, 8, 4, 4)
        self.head = nn.Linear(8, 3)
        self.class_token = nn.Parameter(torch.randn(1, 1, 8))
        self.batch_axis = 0 if batch_first else 1
        options = {"dropout": 0.0, "norm_first": True, "batch_first": batch_first}
        blocks = [nn.TransformerEncoderLayer(8, 2, 8, **options) for _ in range(2)]
        self.blocks = nn.Sequential(*blocks)

    def forward(self, pixels):
        patches = self.patch_embedding(pixels).flatten(2).mT
        tokens = torch.cat([self.class_token.expand(len(pixels), -1, -1), patches], 1)
        tokens = self.blocks(tokens.transpose(0, self.batch_axis)).transpose(0, self.batch_axis)
        return self.head(tokens[:, 0])


@pytest.mark.parametrize("method", ["rollout", "gradient-rollout", "legrad", "libragrad"])
@pytest.mark.parametrize("image_count", [1, 10])
def test_attribute_supports_sequence_first_blocks(method, image_count):
    pixels = torch.randn(image_count, 3, 12, 12)
    expected = heedmap.attribute(ViT(batch_first=True), pixels, method)
    actual = heedmap.attribute(ViT(batch_first=False), pixels, method)
    assert actual == pytest.approx(expected, abs=1e-3)
