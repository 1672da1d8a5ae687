"""Standard normal noise for attention logits, from a precomputed bank.

Sampling instances × samples new normal values costs more than the rest of the pooling. Each row of
the bank is a Latin hypercube column: one value from each of M equally likely strata, in random
order. Every sample is still exactly normal, and a mean over them has no more variance than one over
M − 1 independent samples (Owen 1997). Bags longer than the bank reuse it with its columns rotated.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor

MAX_ABS_NOISE = 5.5
"""The noise is clamped to this absolute value."""

_BANK_SIZE = 2**19
_MIN_BANK_ROWS = 64


@lru_cache(maxsize=4)
def _get_bank(sample_count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return (rows, 2 × sample_count). Each row is repeated, so that a rotation is a slice."""
    # Torch's modes are thread-local. In the calling thread, the cache could receive a fake tensor
    # from torch.export, or an inference tensor that autograd rejects.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(_generate_bank, sample_count, device, dtype).result()


def _generate_bank(sample_count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    shape = (max(_MIN_BANK_ROWS, _BANK_SIZE // sample_count), sample_count)
    generator = torch.Generator().manual_seed(sample_count)
    strata, offsets = torch.rand(2, *shape, generator=generator, dtype=torch.float64)
    values = torch.special.ndtri((strata.argsort(1) + offsets) / sample_count)
    return values.clamp(-MAX_ABS_NOISE, MAX_ABS_NOISE).repeat(1, 2).to(device, dtype)


def iter_noise_blocks(
    instance_count: int, sample_count: int, *, reference_tensor: Tensor, should_shuffle: bool
) -> Iterator[Tensor]:
    """Yield (rows, sample_count) blocks of noise that have `instance_count` rows in total.

    Args:
        reference_tensor: Determines the device and dtype.
        should_shuffle: Whether to permute the rows with torch's global generator. Otherwise row i
            is the same on every call.
    """
    bank = _get_bank(sample_count, reference_tensor.device, reference_tensor.dtype)
    bank_row_count = len(bank)
    if should_shuffle:
        bank = bank[torch.randperm(bank_row_count)[:instance_count].to(bank.device)]
    for pass_index, start in enumerate(range(0, instance_count, bank_row_count)):
        shift = pass_index % sample_count
        yield bank[: instance_count - start, shift : shift + sample_count]


def sample_noise(
    instance_count: int, sample_count: int, *, reference_tensor: Tensor, should_shuffle: bool
) -> Tensor:
    """Return the concatenated blocks of `iter_noise_blocks`, (instance_count, sample_count)."""
    blocks = iter_noise_blocks(
        instance_count,
        sample_count,
        reference_tensor=reference_tensor,
        should_shuffle=should_shuffle,
    )
    return torch.cat(list(blocks))
