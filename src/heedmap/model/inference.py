"""Batched inference with all folds of a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heedmap.data.bag import Bag, Preview
from heedmap.data.case import Case
from heedmap.data.prediction import Evidence, Peak, Prediction
from heedmap.data.specs import Covariate
from heedmap.features.bag_store import BagStore
from heedmap.layouts import find_bag_neighbor_pairs
from heedmap.model.bag_summaries import summarize_bag
from heedmap.model.covariate_model import build_column_membership, build_design_matrix
from heedmap.model.fingerprints import compute_fingerprints
from heedmap.model.fold import Fold
from heedmap.model.heatmaps import HeatmapConfig, aggregate_evidence_by_slice, compute_heatmaps
from heedmap.nn.bag_layout import BagLayout, batch_by_length, pad_bags
from heedmap.tasks import Task
from heedmap.utils.concurrency.torch_threads import map_in_threads
from heedmap.utils.devices import compute_device_budget, select_fast_dtype
from heedmap.utils.errors import CaseError, Failure

_MAX_CASES_PER_CHUNK = 256
_NO_PEAK = Peak(0, *[np.nan] * 4)


class InferenceResult(NamedTuple):
    """A case's prediction, with the fingerprints and previews of its sources."""

    case: Case
    prediction: Prediction
    fingerprints: NDArray
    previews: list[Preview]
    logit: NDArray


class Predictor:
    """Predicts with an ensemble of folds, synchronizing with the device once per batch.

    Args:
        stores: One store for all folds, or one per fold if the encoders are fine-tuned.
        validate_bag: Raises `CaseError` for a bag that the folds cannot accept.
        should_compute_heatmaps: Whether predictions include their evidence and peaks.
    """

    def __init__(
        self,
        task: Task,
        covariates: Sequence[Covariate],
        folds: Sequence[Fold],
        stores: Sequence[BagStore],
        device: torch.device,
        validate_bag: Callable[[Case, Bag], None] = lambda case, bag: None,
        *,
        should_compute_heatmaps: bool = True,
    ) -> None:
        self._should_compute_heatmaps = should_compute_heatmaps
        self._task = task
        self._covariates = covariates
        self._folds = folds
        self._stores = stores
        self._device = device
        self._budget = compute_device_budget(device)
        self._validate_bag = validate_bag
        # bfloat16 halves the CPU time, and loses no further precision for 8-bit features.
        can_reduce_precision = stores[0].feature_bits == 8 and device.type == "cpu"
        self._dtype = select_fast_dtype(device) if can_reduce_precision else None
        fold_groups = [folds] if len(stores) == 1 else [[fold] for fold in folds]
        self._merged_folds = [Fold.merge_folds(group).to(device) for group in fold_groups]
        self._bias = average_fold_attribute(folds, "bias")
        self._threshold = average_fold_attribute(folds, "threshold")
        self._interval_half_width = float(np.mean([fold.interval_half_width for fold in folds]))
        self._heatmap_config = HeatmapConfig.average_configs(
            [fold.heatmap_config for fold in folds]
        )
        member_count, self._feature_dim = self._merged_folds[0].head.centre.shape
        self._max_batch_rows = min(
            self._budget.max_rows, self._budget.max_scores // (member_count * len(task.findings))
        )

    def __call__(self, cases: Sequence[Case]) -> Iterator[InferenceResult | Failure]:
        """Yield each case's outcome in order. Chunks of small bags run in parallel threads."""
        lengths = [
            self._stores[0].estimate_instance_count(case, self._feature_dim) for case in cases
        ]
        are_small = max(lengths) <= self._budget.max_rows
        if not (are_small and self._merged_folds[0].head.is_thread_safe and len(cases) > 1):
            thread_count = 0
        elif self._device.type == "cpu":
            thread_count = torch.get_num_threads()
        else:
            thread_count = self._budget.reader_thread_count
        chunks = self._split_into_chunks(cases, lengths)
        for outcomes in map_in_threads(self._predict_chunk, chunks, thread_count):
            yield from outcomes

    def _split_into_chunks(self, cases: Sequence[Case], lengths: list[int]) -> Iterator[list[Case]]:
        chunk: list[Case] = []
        row_count = 0
        for case, length in zip(cases, lengths, strict=True):
            if chunk and (
                row_count + length > self._max_batch_rows or len(chunk) == _MAX_CASES_PER_CHUNK
            ):
                yield chunk
                chunk = []
                row_count = 0
            chunk.append(case)
            row_count += length
        yield chunk

    @torch.inference_mode()
    def _predict_chunk(self, cases: list[Case]) -> list[InferenceResult | Failure]:
        outcomes: dict[str, InferenceResult | Failure] = {}
        loaded_cases = []
        for case in cases:
            try:
                bags = [store.read_bag(case) for store in self._stores]
                self._validate_bag(case, bags[0])
                loaded_cases.append((case, bags))
            except CaseError as error:
                outcomes[case.id] = error.to_failure(case.id)
        lengths = np.array([len(bags[0].source_index) for _, bags in loaded_cases])
        for batch in batch_by_length(lengths, self._max_batch_rows):
            batch_cases, batch_bags = zip(*(loaded_cases[index] for index in batch), strict=True)
            case_ids = (case.id for case in batch_cases)
            outcomes |= dict(
                zip(case_ids, self._predict_batch(batch_cases, batch_bags), strict=True)
            )
        return [outcomes[case.id] for case in cases]

    def _predict_batch(
        self, cases: Sequence[Case], bags_by_case: Sequence[list[Bag]]
    ) -> Iterator[InferenceResult | Failure]:
        bags_by_store = list(zip(*bags_by_case, strict=True))
        device_outputs, sample_count = self._run_folds(bags_by_store)
        summaries_by_store = [
            [summarize_bag(bag) for bag in store_bags] for store_bags in bags_by_store
        ]
        is_ood = self._detect_out_of_distribution(summaries_by_store)
        outputs = device_outputs.cpu().numpy()
        sampled_logits = outputs[:, :sample_count].astype(np.float64)
        instance_outputs = outputs[:, sample_count:].reshape(len(cases), 4, -1, outputs.shape[2])
        for index, (case, bag) in enumerate(zip(cases, bags_by_store[0], strict=True)):
            case_outputs = instance_outputs[index, :, : len(bag.source_index)]
            if not np.isfinite(case_outputs).all():
                yield Failure(
                    case.id,
                    "its features are so far outside the training range that the outputs overflow.",
                )
                continue
            prediction, logit = self._build_prediction(
                case,
                bag,
                case_outputs,
                sampled_logits[index],
                is_ood=bool(is_ood[index]) or bag.is_partial,
            )
            previews = (
                self._stores[0].read_previews(case, bag) if self._should_compute_heatmaps else []
            )
            case = self._stores[0].attach_digests(case) if self._should_compute_heatmaps else case
            yield InferenceResult(
                case,
                prediction,
                compute_fingerprints(summaries_by_store[0][index]),
                previews,
                logit,
            )

    def _run_folds(self, bags_by_store: Sequence[Sequence[Bag]]) -> tuple[Tensor, int]:
        """Return each bag's `FoldOutput` packed in one device tensor, and its logit row count."""
        bags = bags_by_store[0]
        lengths = [len(bag.source_index) for bag in bags]
        layout = BagLayout.of(lengths, [*map(find_bag_neighbor_pairs, bags)]).to(self._device)
        fold_outputs = []
        for fold, store_bags in zip(self._merged_folds, bags_by_store, strict=True):
            bag_features = [torch.from_numpy(bag.features) for bag in store_bags]
            features = pad_bags(bag_features).to(self._device)
            fold_outputs.append(fold(features, layout, self._budget.max_samples, self._dtype))
        logits = torch.cat([output.logits for output in fold_outputs]).transpose(0, 1)
        instance_outputs = torch.stack(
            [torch.cat(output[1:], dim=1) for output in fold_outputs]
        ).mean(0)
        return torch.cat([logits, instance_outputs], dim=1), logits.shape[1]

    def _detect_out_of_distribution(
        self, summaries_by_store: list[list[NDArray]]
    ) -> NDArray[np.bool_]:
        """Return whether each case's most distant source is an outlier for the median fold."""
        case_offsets = np.cumsum([0, *map(len, summaries_by_store[0][:-1])])
        summary_matrices = [
            torch.from_numpy(np.concatenate(summaries)).flatten(1)
            for summaries in summaries_by_store
        ]
        distances = [
            fold.ood_detector(summary_matrices[index % len(summary_matrices)]).numpy()
            for index, fold in enumerate(self._folds)
        ]
        return ~(np.median(np.maximum.reduceat(distances, case_offsets, axis=1), axis=0) <= 1)

    def _compute_covariate_terms(self, case: Case) -> tuple[dict[str, NDArray], NDArray | None]:
        """Return the term of each covariate, and the covariate-only estimate."""
        if not self._covariates:
            return {}, None
        design_matrix = build_design_matrix(self._covariates, [case])
        models = [fold.covariate_model for fold in self._folds if fold.covariate_model]
        column_terms = np.mean([model.compute_terms(design_matrix)[0] for model in models], axis=0)
        terms = build_column_membership(self._covariates) @ column_terms
        fold_logits = [model.predict_from_covariates(design_matrix)[0] for model in models]
        covariate_estimate = self._task.compute_estimates(np.mean(fold_logits, axis=0))
        names = (covariate.name for covariate in self._covariates)
        return dict(zip(names, terms, strict=True)), covariate_estimate

    def _build_prediction(
        self,
        case: Case,
        bag: Bag,
        instance_outputs: NDArray,
        sampled_logits: NDArray,
        *,
        is_ood: bool,
    ) -> tuple[Prediction, NDArray]:
        task = self._task
        score, evidence, attention, attention_squared = instance_outputs
        evidence = evidence.astype(np.float64)  # Keeps the sum over a large bag accurate.
        terms, covariate_estimate = self._compute_covariate_terms(case)
        bias = sum(terms.values(), self._bias)
        logit = evidence.sum(0) + bias
        estimate = task.compute_estimates(logit)
        samples = task.compute_estimates(sampled_logits + (bias - self._bias))
        decision = task.make_decision(estimate, samples, self._threshold, self._interval_half_width)
        low, high, calls = task.apply_ood_abstention(decision) if is_ood else decision
        final_calls = tuple(task.apply_chance_level_abstention(calls).tolist())
        prediction = Prediction(
            case.id,
            task.findings,
            estimate,
            low,
            high,
            self._threshold,
            final_calls,
            is_ood,
            None,
            covariate_estimate=covariate_estimate,
        )
        if not self._should_compute_heatmaps:
            return replace(prediction, peaks=(_NO_PEAK,) * len(logit)), logit
        relative_logits = task.compute_relative_logits(logit, bias)
        heatmaps = compute_heatmaps(bag, score, attention, relative_logits, self._heatmap_config)
        attention_std = np.sqrt((attention_squared - attention**2).clip(0))
        arrays = heatmaps.score, evidence, attention, attention_std, bias, logit
        case_evidence = Evidence(
            bag.coords,
            bag.source_index,
            bag.geometries,
            *arrays,
            region=heatmaps.region,
            terms=terms,
        )
        if bag.geometries[0].kind == "voxels":
            case_evidence = aggregate_evidence_by_slice(case_evidence, bag.fused_volumes)
        return replace(prediction, where=case_evidence, peaks=heatmaps.locate_peaks(bag)), logit


def average_fold_attribute(folds: Sequence[Fold], name: str) -> NDArray:
    return np.mean([getattr(fold, name).tolist() for fold in folds], axis=0)
