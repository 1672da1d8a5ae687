"""Time of `compute_attention_rollout` versus full-matrix rollout, on the same attention."""

import argparse
from functools import partial

import numpy as np
import torch
from common import print_row, time_interleaved

from heedmap.attribution.rollout import compute_attention_rollout


def sort_with_torch(values):
    return values.sort().values


def sort_with_numpy(values):
    return np.sort(values.numpy())


def compute_full_matrix_rollout(attentions, sort_values=sort_with_torch):
    """The reference algorithm: sort each layer for its threshold, and multiply full matrices."""
    token_count = attentions[0].shape[-1]
    product = identity = torch.eye(token_count)
    for attention in attentions:
        fused = attention[0].mean(0)
        threshold = sort_values(fused.flatten())[int(token_count**2 * 0.9)]
        layer = fused * (fused > threshold) + identity
        product = layer / layer.sum(1, keepdim=True) @ product
    patch_scores = product[0, 1:].numpy()
    return (patch_scores - patch_scores.min()) / np.ptp(patch_scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print_row("tokens", "heads", "sort", "full matrix, ms", "heedmap, ms", "speedup", "max error")
    print_row(*["---"] * 7)
    for token_count, head_count in ((197, 12), (1370, 6), (1370, 12)):
        shape = (1, head_count, token_count, token_count)
        attentions = [torch.randn(shape).mul(2).softmax(3) for _ in range(arguments.layers)]
        run_heedmap = partial(compute_attention_rollout, attentions)
        round_count = arguments.rounds * (5 if token_count < 500 else 1)
        for library, sort_values in (("torch", sort_with_torch), ("NumPy", sort_with_numpy)):
            run_peer = partial(compute_full_matrix_rollout, attentions, sort_values)
            peer_seconds, heedmap_seconds = time_interleaved(
                run_peer, run_heedmap, round_count=round_count
            )
            max_error = float(np.abs(run_heedmap().ravel() - run_peer()).max())
            timings = (
                f"{peer_seconds * 1e3:.1f}",
                heedmap_seconds * 1e3,
                peer_seconds / heedmap_seconds,
            )
            print_row(token_count, head_count, library, *timings, max_error)


if __name__ == "__main__":
    main()
