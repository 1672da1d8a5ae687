"""The estimate panel of a case figure: probabilities, or a value and its additive terms."""

import numpy as np
from matplotlib.axes import Axes

from heedmap.data.prediction import Prediction
from heedmap.io.tables.cells import is_normal_class
from heedmap.tasks import Task

MAX_PLOTTED_FINDINGS = 15
# Case IDs and finding names are user input, so "$" must not be parsed as mathtext.
MATPLOTLIB_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
}
_MAX_LABEL_LENGTH = 36
_POSITIVE_COLOR = "#c2410c"
_UNCERTAIN_COLOR = "#7c6f8f"
_NEUTRAL_COLOR = "#3b76b8"


def draw_estimates(axes: Axes, task: Task, prediction: Prediction, finding_index: int) -> None:
    """Draw a case's estimates, and highlight the finding at `finding_index`."""
    if task.estimate_kind == "value":
        _draw_value_contributions(axes, prediction)
    else:
        _draw_probabilities(axes, task, prediction, finding_index)


def _get_call_color(prediction: Prediction, finding_index: int) -> str:
    call = prediction.call[finding_index]
    if call == "uncertain":
        return _UNCERTAIN_COLOR
    if call in ("positive", "high") and not is_normal_class(prediction.findings[finding_index]):
        return _POSITIVE_COLOR
    return _NEUTRAL_COLOR


def _draw_value_contributions(axes: Axes, prediction: Prediction) -> None:
    """Draw the additive contributions of the scan and of each covariate to the baseline value."""
    estimate = f"{prediction.value[0]:.4g} ({prediction.low[0]:.4g} to {prediction.high[0]:.4g})"
    color = _get_call_color(prediction, 0)
    axes.set_title(f"{estimate} {prediction.call[0]}", color=color, weight="bold")
    if (evidence := prediction.where) is None:
        axes.set_axis_off()
        return
    covariate_terms = [terms[0] for terms in evidence.terms.values()]
    contributions = [evidence.evidence.sum(), *covariate_terms]
    rows = range(len(contributions))
    axes.barh(rows, contributions, 0.5, color=_NEUTRAL_COLOR)
    axes.set_yticks(rows, ["scan", *map(elide_label, evidence.terms)])
    axes.axvline(0, color="black", lw=0.8)
    axes.invert_yaxis()
    baseline = evidence.bias[0] - sum(covariate_terms)
    axes.set_xlabel(f"Contribution (baseline {baseline:.4g})", size=8)
    axes.set_box_aspect(0.3 + 0.2 * len(covariate_terms))
    axes.spines[["left", "top", "right"]].set_visible(False)


def _draw_probabilities(axes: Axes, task: Task, prediction: Prediction, finding_index: int) -> None:
    order = np.argsort(-prediction.probability, kind="stable").tolist()
    indices = sorted({*order[:MAX_PLOTTED_FINDINGS], finding_index}, key=order.index)
    rows = np.arange(len(indices))
    colors = [_get_call_color(prediction, index) for index in indices]
    axes.hlines(rows, prediction.low[indices], prediction.high[indices], colors, lw=6, alpha=0.35)
    if not task.is_exclusive:
        axes.scatter(prediction.threshold[indices], rows, 90, "black", marker="|", linewidths=1.2)
    axes.scatter(prediction.probability[indices], rows, 28, colors, zorder=3, clip_on=False)
    axes.set_yticks(rows, [elide_label(prediction.findings[index]) for index in indices])
    axes.get_yticklabels()[indices.index(finding_index)].set_fontweight("bold")
    for row, index in enumerate(indices):
        is_chance_level = task.findings[index] in task.chance_level_findings
        call = "chance level" if is_chance_level else prediction.call[index]
        text = f"{prediction.probability[index]:.2f} {call}"
        axes.text(1.06, row, text, color=colors[row], va="center", size=8)
    axes.set(xlim=(0, 1), xticks=(0, 0.5, 1), ylim=(len(indices) - 0.5, -0.5))
    x_label = (
        "Probability and interval" if task.is_exclusive else "Probability, interval, threshold (|)"
    )
    if len(indices) < len(order):
        x_label += f"\n{len(indices)} of {len(order)} findings"
    axes.set_xlabel(x_label, size=8)
    axes.set_box_aspect(0.1 + 0.2 * len(indices))
    axes.tick_params(left=False)
    axes.grid(axis="y", color="#e2e8f0")
    axes.set_axisbelow(True)
    axes.spines[["left", "top", "right"]].set_visible(False)


def elide_label(label: str) -> str:
    """Elide the middle of a long label, because related names tend to differ at either end."""
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    half_length = _MAX_LABEL_LENGTH // 2
    return f"{label[:half_length]}…{label[1 - half_length :]}"
