"""Images and heatmaps of the tiles or slices with the highest scores for a finding."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from heedmap.data.case import Case, Source
from heedmap.data.geometry import Geometry
from heedmap.data.prediction import Prediction, TopInstance
from heedmap.io.readers.features.instances import open_source_slide
from heedmap.io.scans import open_scan
from heedmap.layouts import LAYOUTS
from heedmap.model.instance_attribution import compute_instance_heatmaps
from heedmap.model.pixel_model import PixelModel
from heedmap.model.trained_model import TrainedModel
from heedmap.utils.array_types import ImageArray
from heedmap.utils.devices import select_fast_dtype
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import apply_clahe, compress_image

TOP_INSTANCE_COUNT = 3
_MAX_NEGATIVE_FINDING_RANK = 5
_MAX_TILE_SIZE = 1024


class TopInstanceExtractor:
    """Adds the top instances to predictions, with heatmaps for findings that are not negative.

    Args:
        should_explain: Whether to compute a heatmap within each instance. Otherwise tiles get only
            a preview.
    """

    def __init__(self, model: TrainedModel, device: torch.device, *, should_explain: bool) -> None:
        self.model = model
        self.device = device
        self.should_explain = should_explain and bool(
            model.intake.encoder and model.intake.encoder.grid_size > 1
        )

    def __call__(self, case: Case, prediction: Prediction) -> Prediction:
        evidence = prediction.where
        assert evidence
        layouts = [LAYOUTS[geometry.kind] for geometry in evidence.geometry]
        if evidence.map is not None:
            return prediction
        # The report already has a preview of every slice, but not of tiles.
        if not any(
            layout.top_instance_label and (self.should_explain or not layout.max_preview_side)
            for layout in layouts
        ):
            return prediction
        top_findings = np.argsort(-prediction.probability)[:_MAX_NEGATIVE_FINDING_RANK]
        requested_keys: list[tuple[int, int]] = []
        for finding_index, call in enumerate(prediction.call):
            if call != "negative" or (layouts[0].is_planar and finding_index in top_findings):
                ranking = np.argsort(-evidence.score[:, finding_index], kind="stable")
                requested_keys += [
                    (finding_index, index) for index in ranking[:TOP_INSTANCE_COUNT].tolist()
                ]
        try:
            top_instances_by_key = self._extract_top_instances(case, prediction, requested_keys)
        except CaseError:  # The source is no longer readable, but the prediction is still valid.
            return prediction
        top_instances = tuple(
            top_instances_by_key[key] for key in requested_keys if key in top_instances_by_key
        )
        return replace(prediction, where=replace(evidence, closeups=top_instances))

    def _extract_top_instances(
        self, case: Case, prediction: Prediction, requested_keys: list[tuple[int, int]]
    ) -> dict[tuple[int, int], TopInstance]:
        evidence = prediction.where
        assert evidence

        @cache
        def get_reader(source_index: int) -> Callable[[np.ndarray], ImageArray | None]:
            source = case.sources[min(source_index, len(case.sources) - 1)]
            return self._open_reader(source, evidence.geometry[source_index])

        findings_by_instance = defaultdict(list)
        for finding_index, instance_index in requested_keys:
            findings_by_instance[instance_index].append(finding_index)
        top_instances_by_key = {}
        for instance_index, finding_indices in findings_by_instance.items():
            source_index = int(evidence.part[instance_index])
            image = get_reader(source_index)(evidence.coords[instance_index])
            if image is None:
                continue
            is_tile = not LAYOUTS[evidence.geometry[source_index].kind].max_preview_side
            preview = compress_image(image) if is_tile else None
            if is_tile and self.model.intake.preprocessing.clahe:
                image = apply_clahe(image)
            explained_findings = [
                finding_index
                for finding_index in finding_indices
                if prediction.call[finding_index] != "negative"
            ]
            heatmaps_by_finding = dict(
                zip(
                    explained_findings,
                    self._compute_heatmaps(image, explained_findings),
                    strict=True,
                )
            )
            for finding_index in finding_indices:
                top_instances_by_key[finding_index, instance_index] = TopInstance(
                    finding_index, instance_index, heatmaps_by_finding.get(finding_index), preview
                )
        return top_instances_by_key

    def _open_reader(
        self, source: Source, geometry: Geometry
    ) -> Callable[[np.ndarray], ImageArray | None]:
        if geometry.slice_names:
            scan = open_scan(source, self.model.intake.preprocessing)
            return lambda coords: scan.read_frame(int(coords[0]))
        if not (slide := open_source_slide(source, geometry)):
            return lambda center: None
        step = geometry.step[0]
        return lambda center: slide.read_tile(
            center, step, min(max(1, round(step)), _MAX_TILE_SIZE)
        )

    def _compute_heatmaps(
        self, image: ImageArray, finding_indices: list[int]
    ) -> list[np.ndarray | None]:
        if not (self.should_explain and finding_indices):
            return [None] * len(finding_indices)
        return [*compute_instance_heatmaps(self._pixel_model, image, finding_indices)]

    @cached_property
    def _pixel_model(self) -> PixelModel:
        module = PixelModel(self.model).to(self.device)
        can_reduce_precision = module.encoder.backbone.supports_reduced_precision
        module.encoder.to(select_fast_dtype(self.device) if can_reduce_precision else None)
        return module
