"""The public results objects: a mapping from case ID to a prediction that can be plotted."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from heedmap.data.prediction import Prediction
from heedmap.report.index import INDEX_FILENAME
from heedmap.results.previews import read_previews
from heedmap.results.store import StoredResults
from heedmap.tasks import Task
from heedmap.utils.errors import HeedmapError
from heedmap.utils.files import write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


@dataclass(frozen=True, repr=False, eq=False)
class CaseResult(Prediction):
    """A stored prediction, with all attributes of `Prediction`. A notebook displays its figure.

    Attributes:
        folder: The results directory that contains the case.
        task: The task of the model that made the prediction.
    """

    folder: Path = field(kw_only=True)
    task: Task = field(kw_only=True)

    def figure(self, finding: str | None = None) -> "Figure":
        """Plot the case's estimates and one finding's heatmap.

        Args:
            finding: The name of the finding whose heatmap to draw. By default, the most probable
                finding with a positive call, or the most probable finding if none is positive.

        Returns:
            A matplotlib figure. It has no heatmap if no evidence was stored for the case.

        Raises:
            HeedmapError: If `finding` is not in `findings`.
        """
        # Imported lazily: matplotlib is slow to import, and `predict` does not need it.
        from heedmap.report.case_figure import draw_case_figure

        previews = read_previews(self.folder, self.case)
        return draw_case_figure(self.task, self, previews, self._get_finding_index(finding))

    def save(self, path: str | Path, finding: str | None = None) -> None:
        """Save the case's figure.

        Args:
            path: The output file. Its extension selects the format: .png (300 dpi), .pdf or .svg.
            finding: The name of the finding whose heatmap to draw, as in `figure`.

        Raises:
            HeedmapError: If the extension is unsupported, or `finding` is not in `findings`.
        """
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in _FIGURE_SUFFIXES:
            raise HeedmapError(
                f"{path}: expected one of the extensions {', '.join(_FIGURE_SUFFIXES)}, "
                f"got {path.suffix!r}."
            )
        write_file(path, self._render_figure(finding, suffix[1:], dpi=300))

    def _repr_png_(self) -> bytes:
        return self._render_figure(None, "png", dpi=100)

    def __repr__(self) -> str:
        rows = zip(self.findings, self.probability, self.call, strict=True)
        summary = ", ".join(f"{name} {value:.2f} {call}".strip() for name, value, call in rows)
        return f"<{self.case}: {summary}>"

    def _render_figure(self, finding: str | None, file_format: str, *, dpi: int) -> bytes:
        from matplotlib import rc_context

        buffer = io.BytesIO()
        with rc_context({"pdf.fonttype": 42}):  # Journals reject the default Type 3 fonts.
            self.figure(finding).savefig(buffer, format=file_format, dpi=dpi)
        return buffer.getvalue()

    def _get_finding_index(self, finding: str | None) -> int:
        if finding is None:
            is_positive = np.array(self.call) == "positive"
            return int(np.argmax(is_positive + self.probability))
        if finding not in self.findings:
            raise HeedmapError(
                f"finding: expected one of {', '.join(self.findings)}, got {finding!r}."
            )
        return self.findings.index(finding)


class Results(StoredResults, Mapping[str, CaseResult]):
    """A results directory, as a read-only mapping from case ID to `CaseResult`.

    Predictions are read on demand. Indexing with an unknown case ID raises `KeyError`.

    Args:
        folder: A directory that `predict` wrote. For a `Model`, or a directory from `train`, the
            model's validation results are opened.

    Attributes:
        folder: The results directory.
        predictions: `predictions.csv` as a data frame, with one row per case and finding.
        cases: A data frame with one row per case, indexed by case ID.
        metrics: The content of `metrics.json`.
        failed: The case ID and the reason for each case that has no prediction.
        info: The task, the findings, the thresholds and the description of the model.

    Raises:
        HeedmapError: If `folder` contains no results, or if they are corrupt.
    """

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / INDEX_FILENAME

    def __getitem__(self, case_id: str) -> CaseResult:
        if case_id not in self:
            examples = ", ".join(map(repr, self.cases.index[:3]))
            raise KeyError(
                f"{self.folder}: expected one of its case IDs, such as {examples}, got {case_id!r}."
            )
        prediction = self.load_prediction(case_id)
        return CaseResult(**vars(prediction), folder=self.folder, task=self.info.task)

    def __contains__(self, case_id: object) -> bool:
        return case_id in self.cases.index

    def __iter__(self) -> Iterator[str]:
        return iter(self.cases.index)

    def __len__(self) -> int:
        return len(self.cases)

    def __repr__(self) -> str:
        return f"<Results: {len(self):,} cases, {len(self.failed):,} failed, report {self.report}>"
