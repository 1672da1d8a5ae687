"""The evaluation of stored predictions against their ground truth."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from heedmap.evaluation.curves import Curves, compute_curves_by_split
from heedmap.evaluation.scoring import score_results
from heedmap.results.ground_truth import GroundTruth
from heedmap.results.store import StoredResults


class Evaluation(NamedTuple):
    """The inputs of a report other than the predictions.

    Attributes:
        ground_truth: The cases' targets, patients and annotations.
        metrics: The content of `metrics.json`. Empty without labels.
        curves: One entry for the cohort, or one per split if the splits' test sets overlap.
    """

    ground_truth: GroundTruth
    metrics: dict[str, Any]
    curves: Sequence[Curves]


EMPTY_EVALUATION = Evaluation(GroundTruth(), {}, ())


def evaluate_results(
    results: StoredResults,
    ground_truth: GroundTruth,
    notes: Sequence[str] = (),
    subgroups_by_case: Mapping[str, str] | None = None,
) -> Evaluation:
    """Compute the metrics and curves of the cases that have targets. See `score_results`."""
    return Evaluation(
        ground_truth,
        score_results(results, ground_truth, [*notes], subgroups_by_case),
        compute_curves_by_split(results, ground_truth),
    )
