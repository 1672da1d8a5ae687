"""The training history."""

from typing import NamedTuple


class HistoryRow(NamedTuple):
    """One validation point in a model's training history.

    Attributes:
        fold: The fold's index.
        step: The training step.
        loss: The mean training loss since the previous row.
        inner_score: The score on the validation split.
    """

    fold: int
    step: int
    loss: float
    inner_score: float
