"""One fold of a model: its ensemble members and their shared calibration."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from heedmap.model.bag_summaries import SUMMARY_ROW_COUNT
from heedmap.model.covariate_model import CovariateModel
from heedmap.model.heatmaps import HeatmapConfig
from heedmap.model.out_of_distribution import OutOfDistributionDetector
from heedmap.nn.bag_layout import BagLayout
from heedmap.nn.custom_ensemble import CustomEnsemble, PoolingFactory
from heedmap.nn.ensemble import Ensemble
from heedmap.nn.head import EvidenceHead
from heedmap.nn.noise import sample_noise
from heedmap.nn.posterior import mask_logits, sample_logits

ATTENTION_SAMPLE_COUNT = 16
_CONFIG_KEYS_BY_HEAD_PARAMETER = {
    "pooling": "pooling",
    "covariance": "covariance",
    "members": "member_count",
    "hidden": "hidden_dim",
    "blur": "blur_steps",
    "sharpness": "inverse_temperature",
    "dropout": "dropout",
}


class FoldOutput(NamedTuple):
    """A fold's outputs for a batch. All except `logits` are means over members and samples.

    Attributes:
        logits: Calibrated, (samples × members, bags, findings).
        score, evidence, attention, attention_squared: (bags, instances, findings).
    """

    logits: Tensor
    score: Tensor
    evidence: Tensor
    attention: Tensor
    attention_squared: Tensor


def build_ensemble(
    feature_dim: int,
    finding_count: int,
    config: Mapping[str, Any],
    custom_pooling: PoolingFactory | None,
) -> Ensemble:
    """Create an ensemble with one output per finding, and an optional "any finding" output."""
    output_count = finding_count + bool(config["any_finding_weights"])
    if custom_pooling:
        return CustomEnsemble(
            feature_dim,
            output_count,
            member_count=config["member_count"],
            pooling_factory=custom_pooling,
        )
    arguments = {name: config[key] for name, key in _CONFIG_KEYS_BY_HEAD_PARAMETER.items()}
    return EvidenceHead(feature_dim, output_count, **arguments)


class Fold(nn.Module):
    """An ensemble whose calibration maps each score to gain × score + offset, with a fixed bias.

    The attention sums to 1, so this is an affine map of the logit, and the evidence still sums to
    the logit without the bias.

    Attributes:
        bias: (findings,), the task's bias for the fold's development cases.
        any_finding_weights: (findings,), the weight of the "any finding" score in each finding's
            heatmap. Empty if the head has no such output.
        interval_half_width: The half-width of a regression's prediction interval.
    """

    bias: Tensor
    gain: Tensor
    offset: Tensor
    threshold: Tensor
    any_finding_weights: Tensor

    def __init__(
        self, head: Ensemble, finding_count: int, any_finding_weights: Sequence[float] = ()
    ) -> None:
        super().__init__()
        self.head = head
        self.heatmap_config = HeatmapConfig.create_default(finding_count)
        self.interval_half_width = 0.0
        self.covariate_model: CovariateModel | None = None
        self.register_buffer(
            "any_finding_weights", torch.tensor(any_finding_weights), persistent=False
        )
        self.ood_detector = OutOfDistributionDetector(SUMMARY_ROW_COUNT * head.centre.shape[1])
        for name in ("bias", "gain", "offset", "threshold"):
            self.register_buffer(name, torch.zeros(finding_count))

    @staticmethod
    def merge_folds(folds: Sequence["Fold"]) -> "Fold":
        """Return one fold with the members of all `folds`, each keeping its fold's calibration."""
        merged = copy.deepcopy(folds[0])
        merged.head.append_members([fold.head for fold in folds[1:]])
        for name in ("bias", "gain", "offset"):
            values_by_fold = torch.stack([getattr(fold, name) for fold in folds])
            setattr(merged, name, values_by_fold.repeat_interleave(len(folds[0].head.centre), 0))
        return merged

    def forward(
        self,
        features: Tensor,
        layout: BagLayout,
        max_chunk_size: int = 2**18,
        dtype: torch.dtype | None = None,
        member_slice: slice = slice(None),
    ) -> FoldOutput:
        """Run the members on (bags, instances, feature_dim) features and sample their attention.

        Args:
            max_chunk_size: The maximum number of attention weights to sample at a time.
            dtype: A reduced precision that the head may use.
            member_slice: The members to run.
        """
        outputs = self.head(features, layout, dtype, member_slice)
        instances = outputs.truncate_findings(len(self.threshold))
        score = torch.addcmul(self.offset, instances.score, self.gain)
        bag_count, instance_count, member_count, finding_count = score.shape
        mean = mask_logits(instances.mean, layout.padding_mask)
        # One row per bag, member and finding, so that all reductions run along the last axis.
        scores, means = (
            tensor.permute(0, 2, 3, 1).reshape(-1, 1, instance_count) for tensor in (score, mean)
        )
        if instances.log_variance is None:
            stds = torch.zeros_like(means)
            epsilon = means.new_zeros(1, 1)
        else:
            stds = (
                (instances.log_variance / 2)
                .exp()
                .permute(0, 2, 3, 1)
                .reshape(-1, 1, instance_count)
            )
            epsilon = sample_noise(
                instance_count, ATTENTION_SAMPLE_COUNT, reference_tensor=score, should_shuffle=False
            ).T.contiguous()
        # Preallocated, since small results between the chunks' large samples fragment the heap.
        logits = means.new_empty(len(means), len(epsilon))
        attention, attention_squared = (
            means.new_empty(len(means), instance_count) for _ in range(2)
        )
        rows_per_chunk = max(1, max_chunk_size // (instance_count * len(epsilon)))
        for start in range(0, len(means), rows_per_chunk):
            chunk = slice(start, start + rows_per_chunk)
            weights = sample_logits(means[chunk], stds[chunk], epsilon).softmax(2)
            logits[chunk] = (weights * scores[chunk]).sum(2)
            attention[chunk] = weights.mean(1)
            attention_squared[chunk] = (weights * weights).mean(1)
        evidence, attention, attention_squared = (
            tensor.view(bag_count, member_count, finding_count, instance_count).mean(1).mT
            for tensor in (attention * scores[:, 0], attention, attention_squared)
        )
        logits = (
            logits.view(bag_count, member_count, finding_count, -1).permute(3, 0, 1, 2) + self.bias
        )
        if len(self.any_finding_weights):
            score = torch.addcmul(
                score, outputs.score[..., -1:], self.gain * self.any_finding_weights
            )
        instance_scores = self.head.select_instance_scores(
            instances, score.mean(2), evidence * layout.mask.sum(1)[:, None, None]
        )
        return FoldOutput(
            logits.transpose(1, 2).flatten(0, 1),
            instance_scores,
            evidence,
            attention,
            attention_squared,
        )
