"""A model's output for one case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import Geometry

FloatArray = NDArray[np.floating]


class Peak(NamedTuple):
    """The maximum of a finding's heatmap. A coordinate along an axis that the case lacks is NaN.

    Attributes:
        source: The 0-based index of the source that contains the peak.
        x: The column, in source pixels (level 0 for a slide, display orientation for a volume).
        y: The row, in the same units.
        slice: The 0-based slice index.
        confidence: The approximate probability, in [0, 1], that the peak lies on the finding,
            given that the case has the finding.
    """

    source: float
    x: float
    y: float
    slice: float
    confidence: float


@dataclass(frozen=True)
class TopInstance:
    """One of the slices or tiles with the highest scores for a finding.

    Attributes:
        finding: An index into `Prediction.findings`.
        instance: A row index into `Evidence.coords`.
        map: A (rows, columns) attribution heatmap in [0, 1] that covers the slice or tile, or None
            if it was not computed.
        picture: JPEG data of a tile at full resolution. None for a slice, whose image is in the
            case's preview.
    """

    finding: int
    instance: int
    map: FloatArray | None = None
    picture: bytes | None = None


@dataclass(frozen=True)
class Evidence:
    """A case's logits, decomposed by instance: `evidence.sum(0) + bias` equals `logit`.

    Instances are an image's patches, a slide's tiles, a volume's slices, or rows of features.

    Attributes:
        coords: (instances, k): the center x, y in source pixels (level 0 for a slide), or a
            0-based slice index. Instances without positions have their row index.
        part: (instances,): the index of each instance's source within the case.
        geometry: The `Geometry` of each source.
        score: (instances, findings): the heatmap, or how strongly each instance shows each finding.
        evidence: (instances, findings): each instance's contribution to the logit. It scales as
            1 / instances.
        attention: (instances, findings): the pooling weights, which sum to 1 over instances.
        attention_sd: (instances, findings): the standard deviation of `attention` over ensemble
            members and samples.
        bias: (findings,): the model's baseline output plus the sum of `terms`.
        logit: (findings,): the case's logits.
        closeups: The top slices or tiles, grouped by finding, in descending order of score.
        map: For a volume, the (slices, rows, columns, findings) heatmap, whose maximum in each
            slice is `score`. None for other kinds, and for a model of entire slices.
        region: A mask of the peak's probable location, with the shape of `map`, or else of
            `score`. None if it was not computed.
        terms: Each covariate's (findings,) contribution to `bias`, by covariate name.
    """

    coords: FloatArray
    part: NDArray[np.int32]
    geometry: tuple[Geometry, ...]
    score: FloatArray
    evidence: FloatArray
    attention: FloatArray
    attention_sd: FloatArray
    bias: FloatArray
    logit: FloatArray
    closeups: tuple[TopInstance, ...] = ()
    map: FloatArray | None = None
    region: NDArray[np.bool_] | None = None
    terms: Mapping[str, FloatArray] = field(default_factory=dict)


@dataclass(frozen=True)
class Prediction:
    """A model's estimates for one case, with their uncertainty and localization.

    Attributes:
        case: The case id.
        findings: The names of the findings, in the order of every `findings` axis.
        probability: (findings,): the probabilities. For regression and survival, see `value`.
        low: (findings,): the lower bound of the uncertainty interval around `probability`.
        high: (findings,): its upper bound.
        threshold: (findings,): the decision thresholds.
        call: For each finding, "positive", "negative" or "uncertain". For survival, "high", "low"
            or "uncertain". For regression it is empty, unless the case is out of distribution.
        unusual: Whether the case is out of distribution. If so, all its calls are "uncertain".
        where: The per-instance `Evidence`, or None if it was not stored.
        peaks: The `Peak` of each finding's heatmap.
        covariate_estimate: (findings,): the estimate from the covariates alone, or None if the
            model has no covariates.
    """

    case: str
    findings: tuple[str, ...]
    probability: FloatArray
    low: FloatArray
    high: FloatArray
    threshold: FloatArray
    call: tuple[str, ...]
    unusual: bool
    where: Evidence | None
    peaks: tuple[Peak, ...] = ()
    covariate_estimate: FloatArray | None = None

    @property
    def value(self) -> FloatArray:
        """(findings,): the estimate for regression, or the log relative hazard for survival."""
        return self.probability

    @property
    def reported_finding_indices(self) -> list[int]:
        """The most probable finding's index, then those of the others not called "negative"."""
        top_index, *other_indices = np.argsort(-self.probability, kind="stable").tolist()
        return [top_index, *(index for index in other_indices if self.call[index] != "negative")]
