"""95% confidence intervals from a patient-level bootstrap, with small-sample corrections."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Interval = dict[str, float | None]

_Z_95 = 1.96
_MAX_WEIGHTS_PER_BATCH = 2**21
_BINOMIAL_PRIOR_WEIGHT = 5
"""The pseudo-count of errors that shrinks the bootstrap variance toward the binomial variance."""

_CROSS_VALIDATION_VARIANCE_INFLATION = 2
"""In cross-validation, each case is tested by a model trained on the others, so each pair of cases
contributes twice. This at most doubles the variance, and reaches that bound on pure noise."""


class BootstrapDistribution(NamedTuple):
    """The bootstrap distribution of one metric.

    Attributes:
        values: (1 + resamples,), the value on the cohort and then on each resample. NaN where the
            metric is undefined.
        effective_sample_size: The effective number of patients.
        is_cross_validated: Whether the variance needs the correction for cross-validation.
        subset_mask: (cases,) or (cases, findings), the cases on which the metric is computed. None
            for all cases.
    """

    values: NDArray
    effective_sample_size: float
    is_cross_validated: bool
    subset_mask: NDArray | None = None

    @property
    def resampled_values(self) -> NDArray:
        """The resamples' values without NaN, or the cohort's value if all of them are NaN."""
        defined_values = self.values[1:][~np.isnan(self.values[1:])]
        return defined_values if len(defined_values) else self.values[:1]

    @property
    def variance_inflation(self) -> int:
        return _CROSS_VALIDATION_VARIANCE_INFLATION if self.is_cross_validated else 1

    @property
    def degrees_of_freedom(self) -> float:
        return max(1, self.effective_sample_size - 1)


def iter_bootstrap_weights(patients: NDArray, sites: NDArray | None = None) -> Iterator[NDArray]:
    """Yield batches of case weights, each of shape (resamples, cases).

    The first batch is one row of ones, for the original cohort. The other batches resample the
    patients with replacement.

    Args:
        patients: (cases,), the patient id of each case.
        sites: (cases,), the site id of each case, to resample the sites as well.
    """
    groupings = [
        np.unique(ids, return_inverse=True)[1] for ids in (patients, sites) if ids is not None
    ]
    yield np.ones((1, len(patients)))
    generator = np.random.default_rng(0)
    resample_count = 500 if len(patients) <= 5000 else 200
    batch_size = max(1, _MAX_WEIGHTS_PER_BATCH // len(patients))
    for start in range(0, resample_count, batch_size):
        weights = np.ones((min(batch_size, resample_count - start), len(patients)))
        for group_indices in groupings:
            group_count = group_indices.max() + 1
            draws = generator.integers(group_count, size=(len(weights), group_count))
            group_weights = np.array([np.bincount(row, minlength=group_count) for row in draws])
            weights *= group_weights[:, group_indices]
        yield weights


def is_interval(entry: object) -> bool:
    """Return whether an entry of `metrics.json` is a metric's value with its interval."""
    return isinstance(entry, dict) and isinstance(entry.get("value", ""), float | None)


def compute_paired_difference(
    candidate: BootstrapDistribution, reference: BootstrapDistribution
) -> Interval:
    """Test `candidate - reference`, which must be computed on the same resamples.

    Returns:
        "difference", its 95% confidence limits "low" and "high", and the two-sided p-value "p".
        All are None if the difference is undefined.
    """
    from scipy.special import stdtr, stdtrit

    differences = BootstrapDistribution(
        candidate.values - reference.values,
        min(candidate.effective_sample_size, reference.effective_sample_size),
        candidate.is_cross_validated or reference.is_cross_validated,
    )
    difference = float(differences.values[0])
    if np.isnan(difference):
        return dict.fromkeys(("difference", "low", "high", "p"))
    if np.allclose([difference, *differences.resampled_values], 0):
        return {"difference": 0.0, "low": 0.0, "high": 0.0, "p": 1.0}
    bootstrap_variance = differences.resampled_values.var() * differences.variance_inflation
    # Resampling cannot capture the effect of one additional patient, so add 1 / n².
    standard_error = np.sqrt(bootstrap_variance + max(1, differences.effective_sample_size) ** -2)
    half_width = stdtrit(differences.degrees_of_freedom, 0.975) * standard_error
    p_value = 2 * stdtr(differences.degrees_of_freedom, -abs(difference) / standard_error)
    return {
        "difference": difference,
        "low": float(difference - half_width),
        "high": float(difference + half_width),
        "p": float(p_value),
    }


def compute_wilson_interval(
    distribution: BootstrapDistribution, value_range: tuple[float, float]
) -> tuple[float, float]:
    """Return the 95% Wilson score interval, at the sample size implied by the bootstrap variance.

    With almost no errors the bootstrap variance is uninformative, and the sample size tends to
    `distribution.effective_sample_size`.

    Args:
        distribution: The metric's bootstrap distribution.
        value_range: Its finite `(minimum, maximum)`, which is rescaled to [0, 1].

    Returns:
        `(low, high)`, in the metric's units.
    """
    minimum, maximum = value_range
    span = maximum - minimum
    fraction = float(np.clip((distribution.values[0] - minimum) / span, 0, 1))
    sample_size = max(1, distribution.effective_sample_size)
    binomial_variance = fraction * (1 - fraction)
    bootstrap_variance = distribution.resampled_values.var() / span**2
    design_effect = (sample_size**2 * bootstrap_variance + _BINOMIAL_PRIOR_WEIGHT) / (
        sample_size * binomial_variance + _BINOMIAL_PRIOR_WEIGHT
    )
    shrinkage = _Z_95**2 * design_effect * distribution.variance_inflation / sample_size
    center = fraction + shrinkage / 2
    radius = np.sqrt(shrinkage * binomial_variance + shrinkage**2 / 4)
    low = (center - radius) / (1 + shrinkage) if fraction > 0 else 0
    high = (center + radius) / (1 + shrinkage) if fraction < 1 else 1
    return minimum + span * low, minimum + span * high


def compute_log_interval(
    distribution: BootstrapDistribution, value_range: tuple[float, float]
) -> tuple[float, float]:
    """Return the 95% Student's t interval on the log of the distance from the finite bound.

    Args:
        distribution: The metric's bootstrap distribution.
        value_range: Its `(minimum, maximum)`, of which one is infinite.

    Returns:
        `(low, high)`, in the metric's units.
    """
    from scipy.special import stdtrit

    bound = min(value_range, key=abs)
    distances = np.abs(distribution.resampled_values - bound).clip(1e-12)
    standard_error = np.log(distances).std() * distribution.variance_inflation**0.5
    factor = np.exp(min(20, stdtrit(distribution.degrees_of_freedom, 0.975) * standard_error))
    signed_distance = distribution.values[0] - bound
    low, high = sorted(bound + signed_distance * scale for scale in (factor, 1 / factor))
    return low, high
