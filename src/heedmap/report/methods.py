"""The methods paragraph: how a model was trained, and how its metrics were computed."""

from collections.abc import Iterator, Mapping
from typing import Any

from heedmap.evaluation.scoring import SITE_HELD_OUT_KEY
from heedmap.report.terminal import BASELINE_TITLES
from heedmap.results.store import StoredResults
from heedmap.utils.text import escape_markdown, format_count, join_names

_REFERENCES = {
    "Castro-Macías et al. 2025": "Probabilistic smooth attention for deep multiple instance "
    "learning in medical imaging. arXiv:2507.14932.",
    "He et al. 2016": "Deep residual learning for image recognition. CVPR. arXiv:1512.03385.",
    "Ilse et al. 2018": "Attention-based deep multiple instance learning. ICML. arXiv:1802.04712.",
    "Oquab et al. 2024": "DINOv2: learning robust visual features without supervision. TMLR. "
    "arXiv:2304.07193.",
    "Wilson 1927": "Probable inference, the law of succession, and statistical inference. "
    "JASA 22:209.",
}


def describe_methods(results: StoredResults, metrics: Mapping[str, Any]) -> str:
    """Return the paragraph and its references as plain text."""
    paragraph = " ".join(_describe_evaluation(results, metrics))
    return "\n".join([paragraph, "", *_list_references(paragraph), ""])


def format_methods_markdown(results: StoredResults, metrics: Mapping[str, Any]) -> str:
    """Return `methods.md`: the paragraph, its references and the run's notes."""
    info = results.info
    paragraph = " ".join(_describe_evaluation(results, metrics))
    lines = [escape_markdown(paragraph), "", *_list_references(paragraph), ""]
    if notes := dict.fromkeys([*info.notes, *info.card.get("notes", ()), *metrics["notes"]]):
        bullets = [f"- {escape_markdown(note)}" for note in notes]
        lines += ["## Notes from the run", "", *bullets, ""]
    return "\n".join(lines)


def _list_references(paragraph: str) -> list[str]:
    return [
        f"- {citation}. {reference}"
        for citation, reference in _REFERENCES.items()
        if citation in paragraph
    ]


def _describe_evaluation(results: StoredResults, metrics: Mapping[str, Any]) -> Iterator[str]:
    info, model = results.info, results.info.model
    yield info.card.get("methods") or (
        f"The model was trained with heedmap (encoder {model.get('encoder') or 'none'}, pooling "
        f"{model.get('pooling')}); no further training details were recorded."
    )
    if duplicate_count := sum(len(group["cases"]) for group in info.audit.get("duplicates", ())):
        yield (
            f"{format_count(duplicate_count, 'case')} were near-duplicates; no group of duplicates "
            "was divided between a training set and its test set."
        )
    yield from _describe_test_set(results, metrics)
    yield from _describe_statistics(results, metrics)
    if SITE_HELD_OUT_KEY in metrics:
        yield (
            f"Training was repeated in {len(info.checks[SITE_HELD_OUT_KEY])} folds of "
            "site-held-out cross-validation, whose confidence intervals also resample sites."
        )
    if baselines := [BASELINE_TITLES[name] for name in metrics.get("baselines", ())]:
        citation = " (Ilse et al. 2018)" if "ABMIL" in baselines else ""
        yield f"The baselines, on the same folds, were {join_names(baselines)}{citation}."
    if "scan_gain" in metrics["mean"]:
        yield "The gain over the covariates alone was tested by two-sided paired bootstrap t-test."
    if "by" in metrics:
        yield f"Subgroups were defined by {metrics.get('by_column')}."
    if info.task.chance_level_findings:
        reference = "the covariates alone" if results.table.has_covariates else "chance"
        yield (
            f"The model abstained on {join_names(info.task.chance_level_findings)}, for which it "
            f"was not better than {reference} in validation."
        )


def _describe_test_set(results: StoredResults, metrics: Mapping[str, Any]) -> Iterator[str]:
    info = results.info
    if not info.validation:
        prediction_method = "predicted by the ensemble mean of all folds"
    elif info.is_overlap_checked:
        prediction_method = "each predicted out of fold"
    else:
        prediction_method = "each calibrated on other patients"
    yield (
        f"Figures are for {format_count(metrics['cases'], 'case')} of "
        f"{format_count(metrics['patients'], 'patient')}, {prediction_method}."
    )
    if "splits" in metrics:
        yield "They are for the first split: overlapping test sets were evaluated separately."
    if metrics.get("in_sample"):
        yield "All these patients were in the training set, so the metrics are in-sample."
    elif info.seen:
        yield "Patients with a case in the training set were excluded."
    if not info.is_overlap_checked:
        yield "Overlap with the training set could not be checked."
    if results.failed and not info.validation:
        yield f"{format_count(len(results.failed), 'case')} could not be predicted."


def _describe_statistics(results: StoredResults, metrics: Mapping[str, Any]) -> Iterator[str]:
    info = results.info
    is_cross_validated = len(info.folds) > 1 and "splits" not in metrics
    if is_cross_validated and "auroc" in metrics["mean"]:
        yield (
            "AUROC and average precision were computed within folds, and averaged with weights "
            "proportional to the numbers of positive-negative pairs and of positives."
        )
    if "c_index" in metrics["mean"]:
        pair_scope = ", using within-fold pairs" if is_cross_validated else ""
        yield f"Harrell's C-index was computed on each patient's mean risk score{pair_scope}."
    if "call_rate" in metrics:
        yield "Sensitivity, specificity, PPV and NPV include the cases whose call was uncertain."
    yield (
        "The 95% confidence intervals are based on a patient-level bootstrap; for proportions and "
        "areas under curves they are score intervals (Wilson 1927) with the bootstrap variance."
    )
    if is_cross_validated:
        yield "For cross-validation, that variance was doubled."
