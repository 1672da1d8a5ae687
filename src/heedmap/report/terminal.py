"""Formats metrics as lines of text for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from heedmap.evaluation.audit import describe_audit
from heedmap.evaluation.metrics import METRICS, list_metric_names
from heedmap.evaluation.scoring import LINEAR_PROBE_KEY, SITE_HELD_OUT_KEY
from heedmap.tasks import Task
from heedmap.utils.text import format_count

BASELINE_TITLES = {
    "covariates": "covariates alone",
    LINEAR_PROBE_KEY: "linear probe",
    "max": "max pooling",
    "abmil": "ABMIL",
}
_SITE_HELD_OUT_TITLE = "site-held-out"


def describe_metrics(task: Task, metrics: Mapping[str, Any]) -> list[str]:
    """Return one table per split, followed by the warnings, the notes and the audit."""
    lines = describe_main_metrics(task, metrics)
    lines += list_performance_warnings(task, metrics) + metrics["notes"]
    lines_by_check = describe_audit(metrics["audit"], has_covariates="scan_gain" in metrics["mean"])
    audit_lines = [f"  {line}" for check_lines in lines_by_check.values() for line in check_lines]
    if audit_lines:
        lines += ["Audit:", *audit_lines]
    return lines


def describe_main_metrics(task: Task, metrics: Mapping[str, Any]) -> list[str]:
    site_held_out = metrics.get(SITE_HELD_OUT_KEY)
    return [
        line
        for split_name, split_metrics in metrics.get("splits", {"": metrics}).items()
        for line in _describe_split(task, split_name, split_metrics, site_held_out)
    ]


def list_performance_warnings(task: Task, metrics: Mapping[str, Any]) -> list[str]:
    """Warn if the model is worse on held-out sites, or not better than the linear probe."""
    metric_name = task.summary_metrics[0]
    metric = metrics["mean"].get(metric_name)
    if not metric or metric["value"] is None:
        return []
    title = get_metric_title(metric_name)
    sign = 1 if METRICS[metric_name].higher_is_better else -1
    warnings = []
    site_held_out = metrics.get(SITE_HELD_OUT_KEY, {}).get("mean", {}).get(metric_name)
    if site_held_out and site_held_out["value"] is None:
        warnings.append(
            f"The site-held-out {title} is undefined: no site-held-out fold has both outcomes."
        )
    elif site_held_out and all(
        sign * (metric["value"] - site_held_out[bound]) > 0 for bound in ("low", "high")
    ):
        warnings.append(
            f"The site-held-out {title} is {site_held_out['value']:.2f}, compared with "
            f"{metric['value']:.2f}. Expect the site-held-out value at a new site, and report both."
        )
    probe = metrics.get("baselines", {}).get(LINEAR_PROBE_KEY)
    if (
        probe
        and probe["paired"]["low"] is not None
        and any(sign * probe["paired"][bound] >= 0 for bound in ("low", "high"))
    ):
        warnings.append(
            "A linear probe on mean features is not significantly worse than the model: "
            f"{title} {probe['mean'][metric_name]['value']:.2f} for the probe, "
            f"{metric['value']:.2f} for the model."
        )
    return warnings


def get_metric_title(metric_name: str) -> str:
    """Return a metric's title for use within a sentence: lowercase, unless it is an acronym."""
    title = METRICS[metric_name].title
    return title[0].lower() + title[1:] if title[1:2].islower() else title


def format_aligned_rows(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]


def format_metric(metric: Mapping[str, Any] | None) -> str:
    if not metric or metric["value"] is None:
        return "-"
    text = "{value:.2f} ({low:.2f} to {high:.2f})".format(**metric)
    if (prior_baseline := metric.get("blind")) is not None:
        text += f", prior baseline {prior_baseline:.2f}"
    return text


def _describe_split(
    task: Task, split_name: str, metrics: Mapping[str, Any], site_held_out: Mapping[str, Any] | None
) -> list[str]:
    summary_lines = [
        *_describe_multiclass_metrics(metrics, site_held_out),
        *_describe_calls(task, metrics),
        *describe_scan_gain(task, metrics),
    ]
    table_lines = format_aligned_rows(_build_table(task, split_name, metrics, site_held_out))
    return table_lines + [f"  {line}" for line in summary_lines]


def _build_table(
    task: Task, split_name: str, metrics: Mapping[str, Any], site_held_out: Mapping[str, Any] | None
) -> list[list[str]]:
    """Return a header, and rows for the findings, their mean, the baselines and the subgroups."""
    metric_names = (*task.summary_metrics, *list_metric_names("annotations"))
    titles = {name: get_metric_title(name) for name in metric_names if name in metrics["mean"]}

    def build_row(
        label: str, row_metrics: Mapping[str, Any], site_held_out_metrics: Mapping[str, Any]
    ) -> list[str]:
        cells = [format_metric(row_metrics.get(name)) for name in titles] or ["-"]
        if site_held_out:
            cells.insert(1, format_metric(site_held_out_metrics.get(metric_names[0])))
        return [label, *cells]

    column_titles = list(titles.values()) or [""]
    if site_held_out:
        column_titles.insert(1, _SITE_HELD_OUT_TITLE)
    rows = [[split_name, *column_titles]]
    for finding, finding_metrics in metrics["findings"].items():
        label = f"{finding} (chance level)" if finding in task.chance_level_findings else finding
        site_held_out_metrics = site_held_out["findings"][finding] if site_held_out else {}
        rows.append(build_row(label, finding_metrics, site_held_out_metrics))
    if len(task.findings) > 1:
        site_held_out_metrics = site_held_out["mean"] if site_held_out else {}
        rows.append(build_row("mean", metrics["mean"], site_held_out_metrics))
    for name, baseline in metrics.get("baselines", {}).items():
        rows.append(build_row(BASELINE_TITLES[name], baseline["mean"], {}))
    for name, subgroup in metrics.get("by", {}).items():
        rows.append(build_row(f"{name} (n = {subgroup['cases']:,})", subgroup["mean"], {}))
    return rows


def _describe_multiclass_metrics(
    metrics: Mapping[str, Any], site_held_out: Mapping[str, Any] | None
) -> list[str]:
    """Return one line per metric. Accuracy is followed by its site-held-out and baseline values."""
    comparisons = {_SITE_HELD_OUT_TITLE: site_held_out} if site_held_out else {}
    for name, baseline in metrics.get("baselines", {}).items():
        comparisons[BASELINE_TITLES[name]] = baseline
    lines = []
    for spec in METRICS.values():
        if not spec.task_type.is_exclusive or (metrics.get(spec.name) or {}).get("value") is None:
            continue
        line = f"{spec.title} {format_metric(metrics[spec.name])}"
        if spec.name == "accuracy":
            for title, comparison in comparisons.items():
                line += f"; {title} {format_metric(comparison.get(spec.name))}"
        lines.append(line)
    return lines


def _describe_calls(task: Task, metrics: Mapping[str, Any]) -> list[str]:
    call_rate = (metrics.get("call_rate") or {}).get("value")
    if call_rate is None:
        return []
    prefix = "Mean " if len(task.findings) > 1 else ""
    ppv, npv = (format_metric(metrics["mean"].get(name)) for name in ("ppv", "npv"))
    predictive_values = (
        f"{format_metric(metrics[name])} of {format_count(metrics[name]['cases'], f'{call} call')}"
        for name, call in (("called_ppv", "positive"), ("called_npv", "negative"))
        if metrics[name]["cases"]
    )
    correct_text = f" Correct: {'; '.join(predictive_values)}." if call_rate else ""
    return [
        f"{prefix}PPV {ppv}, NPV {npv}. Like sensitivity and specificity, both include all cases.",
        f"{1 - call_rate:.0%} of calls are uncertain.{correct_text}",
    ]


def describe_scan_gain(task: Task, metrics: Mapping[str, Any]) -> list[str]:
    """Return a line for the paired test of the model against the covariates alone, if any."""
    gain = metrics["mean"].get("scan_gain")
    if gain is None or gain["value"] is None:
        return []
    prefix = "mean " if len(task.findings) > 1 else ""
    estimate = "{value:+.3f} ({low:+.3f} to {high:+.3f}), p = {p:.2g}".format(**gain)
    title = prefix + get_metric_title(task.skill_metric)
    return [f"Gain of the scan over the covariates alone, in {title}: {estimate}."]
