"""Early stopping: each fold keeps the weights with the best score on its validation split."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

_SCORE_TOLERANCE = 0.002
"""A later snapshot is preferred unless its score is lower by more than this."""


class Snapshot(NamedTuple):
    """The state of a fold at one training step.

    Attributes:
        best_score: The best validation score so far.
        pooled_scores: (validation cases, findings), the logits without the bias.
    """

    best_score: float
    head_state: dict[str, Tensor]
    loader_state: dict[str, Tensor]
    pooled_scores: Tensor


def select_best_snapshots(
    best_snapshots: Sequence[Snapshot], latest_snapshots: Sequence[Snapshot]
) -> list[Snapshot]:
    """Select, for each fold, either its best snapshot so far or its latest one."""
    return [
        latest._replace(best_score=max(latest.best_score, best.best_score))
        if latest.best_score >= best.best_score - _SCORE_TOLERANCE
        else best
        for best, latest in zip(best_snapshots or latest_snapshots, latest_snapshots, strict=True)
    ]
