"""Detection of shortcuts: metadata columns and file properties that alone predict the labels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from heedmap.dataset.manifest import DEFAULT_FOLD_COUNT, Manifest
from heedmap.dataset.subgroups import (
    assign_quantile_bins,
    encode_categories,
    encode_sites,
    is_continuous_column,
)
from heedmap.io.formats import get_known_extension
from heedmap.io.tables import headers
from heedmap.io.tables.cells import is_no_finding
from heedmap.io.tables.numbers import read_numbers
from heedmap.io.tables.table import Table
from heedmap.tasks.ranking import compute_auroc, compute_effective_sample_size
from heedmap.training.bag_validation import BagStatistics
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import quote_names

_MIN_SHORTCUT_AUROC = 0.65
_FAMILY_WISE_ERROR_RATE = 0.01
_MIN_CONFOUNDED_AUROC = 0.95
_MAX_CASE_COUNT = 20_000
_QUANTILE_BIN_COUNT = 6


def find_shortcuts(manifest: Manifest, bags: Sequence[BagStatistics]) -> list[dict[str, Any]]:
    """Return the traits and findings whose AUROC is high and significant, the highest first."""
    return _find_predictive_traits(
        manifest,
        lambda rows: _iter_traits(
            manifest.select_cases(rows), [bags[row] for row in rows.tolist()]
        ),
    )


def find_site_confounding(manifest: Manifest) -> list[dict[str, Any]]:
    """Return each finding whose labels nearly coincide with the sites, and the sites' AUROC."""
    entries = _find_predictive_traits(
        manifest, lambda rows: [("site", encode_sites(manifest)[rows])]
    )
    return [
        {"finding": entry["finding"], "auroc": entry["auroc"]}
        for entry in entries
        if entry["auroc"] >= _MIN_CONFOUNDED_AUROC
    ]


def _find_predictive_traits(
    manifest: Manifest, select_traits: Callable[[NDArray], Iterable[tuple[str, NDArray]]]
) -> list[dict[str, Any]]:
    """Test the traits that `select_traits` returns for a sample of the manifest's rows.

    A trait's score for a case comes from the labels of the other folds' cases with the same level.
    """
    generator = np.random.default_rng(0)
    rows = np.sort(generator.permutation(len(manifest.cases))[:_MAX_CASE_COUNT])
    binary_targets = manifest.task.binarize_targets(manifest.targets)[rows]
    patients = manifest.patient_indices[rows]
    fold_indices = generator.permutation(patients.max() + 1)[patients] % DEFAULT_FOLD_COUNT
    traits = [(name, levels) for name, levels in select_traits(rows) if np.ptp(levels)]
    critical_z = -ndtri(_FAMILY_WISE_ERROR_RATE / max(1, len(traits) * binary_targets.shape[1]))
    auroc_by_key: dict[tuple[str, str], float] = {}
    for finding, labels in zip(manifest.task.findings, binary_targets.T, strict=True):
        is_known = ~np.isnan(labels)
        positive_count = len(np.unique(patients[labels == 1]))
        negative_count = len(np.unique(patients[labels == 0]))
        sample_size = compute_effective_sample_size(positive_count, negative_count)
        if not sample_size:
            continue
        min_auroc = max(_MIN_SHORTCUT_AUROC, 0.5 + critical_z * np.sqrt(1 / 4 / sample_size))
        for name, levels in traits:
            scores = _compute_out_of_fold_scores(
                levels[is_known] + 1, labels[is_known], fold_indices[is_known]
            )
            auroc = compute_auroc(scores, labels[is_known], fold_indices[is_known])
            if auroc >= min_auroc:
                auroc_by_key[name, finding] = max(auroc, auroc_by_key.get((name, finding), 0))
    ranked = sorted(auroc_by_key.items(), key=lambda entry: -entry[1])
    return [
        {"trait": name, "finding": finding, "auroc": auroc} for (name, finding), auroc in ranked
    ]


def _compute_out_of_fold_scores(levels: NDArray, labels: NDArray, fold_indices: NDArray) -> NDArray:
    counts, positives = np.zeros((2, DEFAULT_FOLD_COUNT, levels.max() + 1))
    np.add.at(counts, (fold_indices, levels), 1)
    np.add.at(positives, (fold_indices, levels), labels)
    counts, positives = counts.sum(0) - counts, positives.sum(0) - positives
    base_rate = positives.sum(1, keepdims=True) / counts.sum(1, keepdims=True).clip(1)
    return np.asarray(((positives - base_rate * counts) / (counts + 2))[fold_indices, levels])


def _iter_traits(
    manifest: Manifest, bags: Sequence[BagStatistics]
) -> Iterator[tuple[str, NDArray]]:
    """Yield each trait's name and per-case levels. Numeric traits come both raw and binned."""
    covariate_names = {covariate.name for covariate in manifest.covariates}
    columns = {
        name: cells
        for name, cells in manifest.metadata_columns.items()
        if _is_candidate_column(name) and name not in covariate_names
    }
    for name, cells in columns.items():
        title = f"column {quote_names([name])}"
        yield title, encode_categories(cells)
        with suppress(HeedmapError):  # A column that fails to parse stays categorical.
            if is_continuous_column(cells):
                table = Table(Path(), {name: cells}, range(len(cells)))
                yield title, assign_quantile_bins(read_numbers(table, name), _QUANTILE_BIN_COUNT)
    sites = encode_categories(manifest.sites)
    if not any(np.array_equal(sites, encode_categories(cells)) for cells in columns.values()):
        yield "the site", sites
    sources = [case.sources[0] for case in manifest.cases]
    geometries = [bag.geometry[0] for bag in bags]
    yield "the scanner", encode_categories([source.scanner or "" for source in sources])
    yield "the view or series", encode_categories([source.role for source in sources])
    extensions = [
        get_known_extension(source.files[0].name) if source.files else "" for source in sources
    ]
    yield "the file type", encode_categories(extensions)
    yield "the number of files", np.array([len(case.sources) for case in manifest.cases])
    sizes = np.array([geometry.size or [1, 1] for geometry in geometries], float)
    if manifest.cases[0].kind != "features":
        yield "the image size", np.unique(sizes, axis=0, return_inverse=True)[1]
        yield "the image size", assign_quantile_bins(sizes.prod(1), _QUANTILE_BIN_COUNT)
        yield (
            "the image aspect ratio",
            assign_quantile_bins(sizes[:, 0] / sizes[:, 1], _QUANTILE_BIN_COUNT),
        )
    resolutions = np.array([geometry.mpp for geometry in geometries], float)
    yield "the resolution", assign_quantile_bins(resolutions, _QUANTILE_BIN_COUNT)
    if manifest.cases[0].kind != "image":
        lengths = [
            len(geometry.slice_names) or bag.instance_count
            for geometry, bag in zip(geometries, bags, strict=True)
        ]
        noun = "slices" if geometries[0].slice_names else "instances"
        yield (
            f"the number of {noun}",
            assign_quantile_bins(np.array(lengths, float), _QUANTILE_BIN_COUNT),
        )


def _is_candidate_column(column: str) -> bool:
    """Return false for ids, splits and other forms of the diagnosis, which trivially predict it."""
    predicates = (
        headers.is_id,
        headers.is_split,
        headers.is_diagnosis,
        headers.is_unnamed,
        is_no_finding,
    )
    return not any(predicate(column) for predicate in predicates)
