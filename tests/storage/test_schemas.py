"""Pins every stored key. A change here changes a file format, and requires a migration."""

import json
import shutil
from dataclasses import fields, is_dataclass, replace
from typing import get_args, get_type_hints, is_typeddict

import pytest

import heedmap
from heedmap.data.specs import EncoderSpec, Preprocessing
from heedmap.features.cached_bag_store import CachedBagStore
from heedmap.results.ground_truth import read_ground_truth, write_ground_truth
from heedmap.results.store import ResultsInfo, StoredResults
from heedmap.storage import keys
from heedmap.storage.schemas import geometry, metrics, model, output_record, results
from heedmap.storage.schemas.base import Schema
from heedmap.training.config import TrainingConfig
from tests.storage.released_inputs import VARIANTS_DIRECTORY

ROOT_SCHEMAS = [
    model.ModelFile,
    results.ResultsFile,
    results.SourceSchema,
    results.TrainingSetFile,
    results.GroundTruthFile,
    metrics.MetricsFile,
    geometry.GeometrySchema,
    output_record.OutputRecordFile,
]
STORED_KEYS = {
    "ModelFile": (
        "card covariates encoder exclusive extractor findings finetuned fold_settings folds "
        "format_version heedmap_version history id kind labelling modality patches "
        "pooling_probe precision preprocessing reading recipe seed task thresholds width"
    ),
    "TaskSchema": "at_chance column name operating_points",
    "EncoderSchema": (
        "arguments bits embedding grid kind layers name probe revision shifts size width"
    ),
    "PreprocessingSchema": "clahe depth_step pet_scale tile_microns tile_pixels windows",
    "PetScaleSchema": "midpoint unit",
    "ReadingSchema": (
        "b_value fused grouping modality most_sources often_missing roles sequence series "
        "series_rules unstacked"
    ),
    "LabelingSchema": "blank group id uncertain",
    "CovariateSchema": "levels name",
    "TrainingConfigSchema": (
        "any_shares balance batch blur covariance decay dropout encoder_rate epochs folds "
        "hidden local mark_weight members most_patches pace pooling rate seed sharp sharpness "
        "smoothing"
    ),
    "FoldSchema": "covariates maps margin",
    "HeatmapConfigSchema": "anchored gain heights offset sharp unit",
    "CovariateModelSchema": "alone centre scale weights",
    "Card": "calibrated figures methods notes",
    "HistoryRowSchema": "fold inner_score loss step",
    "ResultsFile": (
        "audit card checks exclusive findings folds format_version heedmap_version history "
        "is_overlap_checked kind labelling model notes seen sites task thresholds unusual "
        "validation windows"
    ),
    "ModelIdentity": "encoder id name pooling",
    "Audit": "at_chance duplicates mislabelled shortcuts site_confounding",
    "Shortcut": "auroc finding trait",
    "DuplicateGroup": "cases conflict labels",
    "SuspectLabel": "case estimate finding label",
    "SourceSchema": (
        "aliases digest files format frame_indices kind modality name path patient role site study"
    ),
    "TrainingSetFile": "fingerprint_counts has_declared_patients held_out_folds untested_cases",
    "GroundTruthFile": "boxes masks outlines slices targets",
    "MetricsFile": (
        "audit baselines by by_column cases confusion doubt findings graded in_sample mean "
        "notes paired patients splits unseen_sites"
    ),
    "FindingMetrics": "beats_chance events known log_rank_p negatives positives risk_groups",
    "RiskGroup": "events patients survival time",
    "Metric": "blind cases high low p patients value",
    "AbstentionMetrics": "called error_rate_called error_rate_uncertain",
    "PairedTest": "difference high low metric p",
    "GeometrySchema": "grid kind mpp notes offset role shifts size slices step unit",
    "VoxelGridSchema": "affine axes directions flips header positions shape",
    "OutputRecordFile": "digests files kind",
}


def collect_keys(annotation, keys_by_type):
    """Add the keys of each schema that `annotation` is or contains."""
    name = getattr(annotation, "__name__", None)
    if name in keys_by_type:
        return
    if is_typeddict(annotation):
        annotations_by_key = get_type_hints(annotation)
    elif isinstance(annotation, type) and issubclass(annotation, Schema):
        annotation.model_rebuild()
        schema_fields = annotation.model_fields.items()
        annotations_by_key = {field.alias or key: field.annotation for key, field in schema_fields}
    else:
        annotations_by_key = {}
    if annotations_by_key:
        keys_by_type[name] = " ".join(sorted(annotations_by_key))
    for nested_annotation in annotations_by_key.values() or get_args(annotation):
        collect_keys(nested_annotation, keys_by_type)


def test_json_keys_match_released_format():
    actual = {}
    for schema in ROOT_SCHEMAS:
        collect_keys(schema, actual)
    assert actual == STORED_KEYS


def test_tensor_dataset_and_column_keys_match_released_format():
    assert " ".join(keys.TENSOR_KEYS.values()) == (
        "bias gain offset threshold head.centre head.scale head.members.# head.first "
        "head.layers.#.project head.layers.#.merge head.layers.#.expand head.layers.#.contract "
        "head.gate.both head.gate.merge head.last "
        "novelty.centre novelty.scale novelty.directions novelty.limit"
    )
    assert " ".join(keys.EVIDENCE_DATASETS.values()) == (
        "coords part score evidence attention attention_sd map region"
    )
    assert " ".join([*keys.CACHE_ARRAYS.values(), *keys.FAILURE_COLUMNS, *keys.PEAK_COLUMNS]) == (
        "values scales whole case reason peak_source peak_x peak_y peak_slice peak_confidence"
    )


def test_cache_keys_match_released_format(cache_directory):
    spec = EncoderSpec("name", "revision", "image", [5, 6], 280, 20, 768, cache_bits=8)
    store = CachedBagStore(spec, Preprocessing(((40.0, 80.0),)))
    assert store._config_digests == (
        "7f4a053135e605a41ef379ef10b1d0cf",
        "f1de82c9afac3c2d452031175c953c17",
    )
    resized_store = replace(store, spec=replace(spec, size=224))
    assert resized_store._config_digests[0] != store._config_digests[0]


def test_schemas_cover_all_dataclass_fields():
    pairs = [(TrainingConfig, model.TrainingConfigSchema), (ResultsInfo, results.ResultsInfoSchema)]
    pairs += [
        (schema.domain_type, schema)
        for schema in Schema.__subclasses__()
        if is_dataclass(schema.domain_type)
    ]
    assert len(pairs) == 11
    for domain_type, schema in pairs:
        expected = {field.name for field in fields(domain_type) if field.compare} - {"task"}
        assert set(schema.model_fields) == expected


def test_to_stored_names_rejects_unregistered_tensor():
    with pytest.raises(KeyError, match="center is not in TENSOR_KEYS"):
        keys.to_stored_names({"0.head.center": None})


@pytest.mark.parametrize("source_index", [None, 1])
def test_ground_truth_round_trips_case_and_source_polygons(tmp_path, source_index):
    directory = shutil.copytree(VARIANTS_DIRECTORY / "slide/results", tmp_path / "results")
    stored = StoredResults(directory)
    polygons = {stored.info.findings[0]: [[source_index, ["POLYGON ((0 0, 9 0, 9 9, 0 0))"]]]}
    expected = {"targets": {}, "boxes": {}, "slices": {}, "masks": {}, "outlines": {"a": polygons}}
    (directory / "truth.json").write_text(json.dumps(expected))
    write_ground_truth(tmp_path, read_ground_truth(stored), stored.info.findings)
    actual = json.loads((tmp_path / "truth.json").read_text())
    assert actual == expected


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("recipe", "hidden_width", 4), ("recipe", "members", "six"), ("reading", "folder", None)],
)
def test_load_reports_unknown_or_invalid_key(tmp_path, section, key, value):
    path = shutil.copytree(VARIANTS_DIRECTORY / "abmil/model", tmp_path / "model") / "model.json"
    content = json.loads(path.read_text())
    content[section][key] = value
    path.write_text(json.dumps(content))
    expected_message = f"model.json: the key {section}.{key} is invalid"
    with pytest.raises(heedmap.HeedmapError, match=expected_message):
        heedmap.load(path.parent)
