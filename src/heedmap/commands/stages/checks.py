"""The optional stage of `train`: the audit, site-held-out cross-validation and the baselines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from heedmap.commands.stages.cohort import Cohort
from heedmap.commands.stages.fitting import FitResult
from heedmap.commands.stages.validation import (
    CheckPredictions,
    build_test_sets,
    compute_check_predictions,
)
from heedmap.dataset.subgroups import encode_sites
from heedmap.evaluation.audit import describe_site_confounding
from heedmap.evaluation.scoring import LINEAR_PROBE_KEY, SITE_HELD_OUT_KEY, score_results
from heedmap.features.bag_store import CaseLostError
from heedmap.model.fold import Fold
from heedmap.options import TrainingOptions
from heedmap.report.terminal import BASELINE_TITLES, describe_main_metrics
from heedmap.results.ground_truth import GroundTruth
from heedmap.results.store import StoredResults, get_check_table_path, write_results_info
from heedmap.training.config import build_training_config
from heedmap.training.engine import TrainingEngine
from heedmap.training.linear_probe import fit_probes
from heedmap.training.shortcut_audit import find_shortcuts, find_site_confounding
from heedmap.training.splits import (
    MIN_SITE_COUNT,
    FoldPlan,
    build_fold_plans,
    build_site_held_out_splits,
    get_development_indices,
)
from heedmap.utils.progress import log

_TITLES_BY_CHECK = BASELINE_TITLES | {SITE_HELD_OUT_KEY: "site-held-out cross-validation"}


def run_checks(
    results: StoredResults, cohort: Cohort, fit: FitResult, options: TrainingOptions
) -> StoredResults:
    """Add the checks to the validation `results`. A check that raises is recorded as a note."""
    manifest = cohort.manifest
    notes: list[str] = []
    runners_by_check = _build_check_runners(fit, options)
    if SITE_HELD_OUT_KEY not in runners_by_check and len(set(manifest.sites) - {""}) > 1:
        notes.append(
            f"Site-held-out cross-validation was skipped: it needs {MIN_SITE_COUNT} sites with "
            "several patients each, and a known site for most cases."
        )
    if runners_by_check:
        metrics = score_results(results, GroundTruth.from_training(results), notes=[])
        metric_lines = describe_main_metrics(results.info.task, metrics)
        log.info("\n".join(["Out-of-fold metrics, before the checks:", *metric_lines]))
        if options.finetune:
            notes.append("Site-held-out and baseline metrics were computed with a frozen encoder.")
    thresholds_by_check = {}
    for name, run_check in runners_by_check.items():
        log.info(f"Training for comparison: {_TITLES_BY_CHECK[name]}.")
        with _record_failure(_TITLES_BY_CHECK[name], notes):
            predictions = run_check()
            path = results.folder / get_check_table_path(name)
            predictions.table.write_csv(
                path, results.info.task, is_validation=True, has_multiple_sources=False
            )
            thresholds_by_check[name] = predictions.thresholds
    audit = {"duplicates": cohort.duplicate_groups}
    card = results.info.card.copy()
    with _record_failure("shortcut audit", notes):
        audit["shortcuts"] = find_shortcuts(manifest, cohort.bag_statistics)
        audit["site_confounding"] = confounding = find_site_confounding(manifest)
        card["notes"] = [describe_site_confounding(confounding)] if confounding else []
    for note in notes:
        log.info(note)
    sites_by_case = dict(zip(manifest.ids, encode_sites(manifest).tolist(), strict=True))
    info = replace(
        results.info,
        checks=thresholds_by_check,
        sites=sites_by_case if SITE_HELD_OUT_KEY in thresholds_by_check else {},
        audit=audit,
        card=card,
        notes=results.info.notes + notes,
    )
    write_results_info(results.folder, info)
    return results.copy_with_info(info)


@contextmanager
def _record_failure(check_title: str, notes: list[str]) -> Iterator[None]:
    """Convert an exception other than `CaseLostError` to a warning and an entry in `notes`."""
    try:
        yield
    except CaseLostError:
        raise
    except Exception as error:
        # The message may contain paths, so it is logged but not stored in the shareable notes.
        log.warning(f"{type(error).__name__}: {error}")
        notes.append(f"A check failed with {type(error).__name__} and is omitted: {check_title}.")


def _build_check_runners(
    fit: FitResult, options: TrainingOptions
) -> dict[str, Callable[[], CheckPredictions]]:
    """Return, by check name, a function that trains and tests its model on frozen features."""
    manifest = fit.fold_fitter.manifest
    device = fit.fold_fitter.engine.device
    loader = fit.loader
    frozen_options = replace(options, finetune=False, epochs=None) if options.finetune else options
    fitter = replace(
        fit.fold_fitter,
        engine=TrainingEngine(device),
        config=fit.adapt_config(build_training_config(frozen_options)),
    )
    site_splits = build_site_held_out_splits(
        manifest, get_development_indices(fit.fold_plans), options.seed
    )

    def predict_test_sets(folds: Sequence[Fold], plans: Sequence[FoldPlan]) -> CheckPredictions:
        test_sets = build_test_sets(plans, folds, [loader.store])
        return compute_check_predictions(manifest, test_sets, device)

    def run_site_held_out_check() -> CheckPredictions:
        plans = build_fold_plans(
            replace(manifest, splits=site_splits),
            fold_count=len(site_splits),
            member_count=fitter.config.member_count,
            seed=options.seed,
        )
        return predict_test_sets(fitter.fit_folds(loader, plans).folds, plans)

    def run_linear_probe() -> CheckPredictions:
        return predict_test_sets(fit_probes(fitter, loader.store, fit.fold_plans), fit.fold_plans)

    def run_pooling_baseline(pooling: str) -> CheckPredictions:
        baseline_options = replace(frozen_options, pooling=pooling, smoothing=None)
        config = fit.adapt_config(build_training_config(baseline_options))
        baseline_fitter = replace(fitter, config=config, annotations_by_case={})
        folds = baseline_fitter.fit_folds(loader, fit.fold_plans).folds
        return predict_test_sets(folds, fit.fold_plans)

    runners_by_check: dict[str, Callable[[], CheckPredictions]] = {}
    if site_splits:
        runners_by_check[SITE_HELD_OUT_KEY] = run_site_held_out_check
    if options.baselines:
        runners_by_check[LINEAR_PROBE_KEY] = run_linear_probe
        for pooling in ("max", "abmil"):
            runners_by_check[pooling] = partial(run_pooling_baseline, pooling)
    return runners_by_check
