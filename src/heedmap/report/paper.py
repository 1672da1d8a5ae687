"""Writes the `paper` directory: the metrics table, the audit, the methods text and the plots."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from heedmap.evaluation.audit import write_audit
from heedmap.evaluation.bootstrap import is_interval
from heedmap.evaluation.curves import Curves
from heedmap.evaluation.scoring import SITE_HELD_OUT_KEY
from heedmap.report.methods import format_methods_markdown
from heedmap.results.store import StoredResults
from heedmap.storage.csv_files import open_csv_writer
from heedmap.utils.files import write_file
from heedmap.utils.text import format_aggregate_name

PAPER_DIRECTORY = "paper"
_METRICS_HEADER = (
    "part",
    "finding",
    "metric",
    "value",
    "low",
    "high",
    "blind",
    "cases",
    "patients",
    "p",
)


def write_paper(
    directory: Path,
    results: StoredResults,
    metrics: Mapping[str, Any],
    curves: Curves,
    plot_formats: Sequence[str],
) -> None:
    # Imported lazily: matplotlib is slow to import, and `predict` does not need it.
    from heedmap.report.plots import render_plot_files

    for filename, content in render_plot_files(results.info, metrics, curves, plot_formats).items():
        write_file(directory / filename, content)
    cohort_name = "in-sample" if metrics.get("in_sample") else "all"
    subsets = list(metrics.get("splits", {cohort_name: metrics}).items())
    if SITE_HELD_OUT_KEY in metrics:
        subsets.append((SITE_HELD_OUT_KEY, metrics[SITE_HELD_OUT_KEY]))
    with open_csv_writer(directory / "metrics.csv", _METRICS_HEADER) as write_row:
        for subset_name, subset_metrics in subsets:
            for row in _flatten_metrics(subset_name, subset_metrics):
                write_row(map(row.get, _METRICS_HEADER))
    write_audit(directory / "audit.csv", metrics["audit"])
    write_file(directory / "methods.md", format_methods_markdown(results, metrics))


def _flatten_metrics(subset_name: str, metrics: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield one row per metric. A metric that is computed on fewer cases overrides the counts."""
    counts = {"cases": metrics["cases"], "patients": metrics["patients"]}
    metrics_by_finding = metrics["findings"]
    aggregates = {
        format_aggregate_name("mean", metrics_by_finding): metrics["mean"],
        format_aggregate_name("all", metrics_by_finding): metrics,
    }
    for finding, finding_metrics in (metrics_by_finding | aggregates).items():
        for name, metric in finding_metrics.items():
            if is_interval(metric):
                yield {"part": subset_name, "finding": finding, "metric": name} | counts | metric
    parent_prefix = f"{subset_name}, ".removeprefix("all, ")
    for key, prefix in (("baselines", "baseline "), ("by", f"{metrics.get('by_column')} = ")):
        for name, nested_metrics in metrics.get(key, {}).items():
            yield from _flatten_metrics(parent_prefix + prefix + name, nested_metrics)
