"""Estimators for right-censored time-to-event data. Arrays are (patients,)."""

from math import erfc, sqrt

import numpy as np
from numpy.typing import NDArray

from heedmap.tasks.ranking import divide_or_nan, split_by_fold


def compute_life_table(
    times: NDArray, events: NDArray, query_times: NDArray
) -> tuple[NDArray, NDArray]:
    """Return the number of events and the number at risk at each of the sorted `query_times`."""
    event_times = np.sort(times[events == 1])
    event_counts = np.searchsorted(event_times, query_times, "right") - np.searchsorted(
        event_times, query_times
    )
    return event_counts, len(times) - np.searchsorted(np.sort(times), query_times)


def estimate_cumulative_hazard(times: NDArray, events: NDArray, query_times: NDArray) -> NDArray:
    """Evaluate the Nelson–Aalen estimator at `query_times`."""
    unique_times = np.unique(times)
    event_counts, at_risk_counts = compute_life_table(times, events, unique_times)
    cumulative_hazard = np.append(0, np.cumsum(event_counts / at_risk_counts))
    return cumulative_hazard[np.searchsorted(unique_times, query_times, "right")]


def compute_kaplan_meier(times: NDArray, events: NDArray) -> tuple[NDArray, NDArray]:
    """Return the unique times and the survival probability after each."""
    unique_times = np.unique(times)
    event_counts, at_risk_counts = compute_life_table(times, events, unique_times)
    return unique_times, np.cumprod(1 - event_counts / at_risk_counts)


def compute_log_rank_p_value(
    times: NDArray, events: NDArray, group_mask: NDArray[np.bool_]
) -> float | None:
    """Return the log-rank p-value of `group_mask` against the rest, or None if it is undefined."""
    unique_times = np.unique(times)
    event_counts, at_risk_counts = compute_life_table(times, events, unique_times)
    group_event_counts, group_at_risk_counts = compute_life_table(
        times[group_mask], events[group_mask], unique_times
    )
    group_fraction = group_at_risk_counts / at_risk_counts
    expected_counts = event_counts * group_fraction
    variance = np.sum(
        expected_counts
        * (1 - group_fraction)
        * (at_risk_counts - event_counts)
        / (at_risk_counts - 1).clip(1)
    )
    excess_event_count = np.sum(group_event_counts - expected_counts)
    return erfc(abs(excess_event_count) / sqrt(2 * variance)) if variance > 0 else None


def compute_concordance_index(
    risk: NDArray,
    times: NDArray,
    events: NDArray,
    weights: NDArray | None = None,
    folds: NDArray | None = None,
) -> NDArray:
    """Return Harrell's C-index for each row of (resamples, patients) `weights`.

    Two patients of the same fold are comparable if one's event precedes the other's time, or
    coincides with the other's censoring. A tie in risk counts as half concordant.
    """
    weights = np.ones((1, len(risk))) if weights is None else weights
    counts = np.zeros((3, len(weights)))
    for rows in split_by_fold(folds):
        time_rank = 2 * np.unique(times[rows], return_inverse=True)[1] + (events[rows] == 0)
        risk_rank = np.unique(risk[rows], return_inverse=True)[1]
        counts += [
            _count_later_lower_pairs(time_rank, ordering, events[rows], weights[:, rows])
            for ordering in (
                risk_rank,
                risk_rank.max(initial=0) - risk_rank,
                time_rank.max(initial=0) - time_rank,
            )
        ]
    concordant_count, discordant_count, pair_count = counts
    return 0.5 + divide_or_nan(concordant_count - discordant_count, 2 * pair_count)


def _count_later_lower_pairs(
    time_rank: NDArray, rank: NDArray, events: NDArray, weights: NDArray
) -> NDArray:
    """Return the total weight of pairs of an event and a later patient with a lower `rank`.

    Each pair is counted at the highest bit in which its ranks differ, in O(n log n) overall.
    """
    total = np.zeros(len(weights))
    for bit in range(int(rank.max(initial=0)).bit_length()):
        rank_prefix = rank >> (bit + 1)
        is_high = (rank >> bit) & 1
        order = np.lexsort((is_high, time_rank, rank_prefix))
        sorted_weights = weights[:, order]
        prefix_ends = np.searchsorted(rank_prefix[order], rank_prefix[order], "right") - 1
        cumulative_lower_weights = (sorted_weights * (1 - is_high[order])).cumsum(1)
        total += (
            sorted_weights * (cumulative_lower_weights[:, prefix_ends] - cumulative_lower_weights)
        ) @ (is_high * events)[order]
    return total
