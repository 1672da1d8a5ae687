"""`Results`, `CaseResult` and case figures."""

import io
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.path import Path as PolygonPath
from PIL import Image

from heedmap.data.geometry import Geometry
from heedmap.report.case_scripts import write_case_script
from heedmap.report.overlays import trace_region_contours
from heedmap.results.previews import get_script_path, read_previews
from heedmap.utils.errors import HeedmapError
from tests.report import cohorts


def test_results_map_case_ids_to_predictions(all_kinds_results):
    assert list(all_kinds_results) == list(cohorts.EVIDENCE_FACTORIES)
    assert len(all_kinds_results) == len(cohorts.EVIDENCE_FACTORIES)
    assert all_kinds_results.report.is_file()
    case = all_kinds_results["volume"]
    assert (case.call, case.where.evidence.shape) == (("positive", "negative"), (12, 2))
    assert repr(case) == "<volume: Mass 0.90 positive, Effusion 0.10 negative>"
    with pytest.raises(KeyError, match=r"case IDs, such as 'image', 'volume'.*got 49"):
        all_kinds_results[49]


@pytest.mark.parametrize("case_id", cohorts.EVIDENCE_FACTORIES)
@pytest.mark.filterwarnings("error")
def test_repr_png_renders_every_kind(all_kinds_results, case_id):
    pixels = np.asarray(Image.open(io.BytesIO(all_kinds_results[case_id]._repr_png_()))).astype(int)
    heatmap_panel = pixels[:, 400:]
    assert (heatmap_panel[..., 0] - heatmap_panel[..., 2] > 100).any()
    _, expected_previews = cohorts.EVIDENCE_FACTORIES[case_id]()
    assert read_previews(all_kinds_results.folder, case_id) == expected_previews


@pytest.mark.parametrize(
    ("case_id", "finding", "size", "expected"),
    [
        ("image", None, (1200, 400), (975, 75)),
        ("image", "Effusion", (1200, 400), (225, 325)),
        ("slide", "Mass", (4000, 2000), (3030, 1370)),
    ],
)
def test_figure_heatmap_peaks_at_finding(all_kinds_results, case_id, finding, size, expected):
    figure = all_kinds_results[case_id].figure(finding)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    axes = next(axes for axes in figure.axes if axes.get_xlim() == (0, size[0]))
    left, bottom, right, top = np.rint(axes.bbox.extents).astype(int)
    pixels = np.asarray(canvas.buffer_rgba()).astype(int)[::-1][bottom:top, left:right][::-1]
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 2] > 100)
    assert (right - left) / (top - bottom) == pytest.approx(size[0] / size[1], rel=0.02)
    actual = (np.array([columns.mean(), rows.mean()]) + 0.5) * size[0] / (right - left)
    assert actual == pytest.approx(expected, abs=size[0] / 150)


def test_save_writes_publication_formats_without_parsing_mathtext(tmp_path):
    name = r"$\broken{$ 5$"
    evidence, previews = cohorts.create_image_evidence()
    prediction = cohorts.create_prediction(name, [0.9, 0.1], evidence, findings=(name, "$x$"))
    case = cohorts.write_results(tmp_path / "out", [(prediction, previews)])[name]
    case.save(tmp_path / "figure.pdf", "$x$")
    case.save(tmp_path / "figure.PNG")
    pdf = (tmp_path / "figure.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert Image.open(tmp_path / "figure.PNG").info["dpi"] == pytest.approx((300, 300), abs=1)
    with pytest.raises(HeedmapError, match=r"expected one of the extensions \.png.*got '\.docx'"):
        case.save(tmp_path / "figure.docx")
    with pytest.raises(HeedmapError, match=r"expected one of .*\$x\$, got 'Mass'"):
        case.figure("Mass")


def test_case_script_omits_identifying_filenames(tmp_path):
    evidence, previews = cohorts.create_volume_evidence()
    slice_names = [f"DOE_JANE.CT.{index}" for index in range(12)]
    evidence = replace(evidence, geometry=(replace(evidence.geometry[0], slice_names=slice_names),))
    write_case_script(tmp_path, cohorts.create_prediction("1", [1, 0], evidence), previews)
    assert "DOE" not in (tmp_path / get_script_path("1")).read_text()


def test_results_api_imports_no_slow_library():
    script = "import sys, heedmap.report.results_api; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"matplotlib", "torch", "sklearn"} & set(module_names)


def test_region_contours_are_limited_and_enclose_fragmented_region():
    size = [2000, 2000]
    region = np.random.default_rng(0).random((40_000, 1)) < 0.05
    coords = cohorts.create_grid_coords(200, 200, 10)
    evidence = cohorts.create_evidence(coords, [Geometry("slide", size, [10, 10])], region)
    (contours,) = trace_region_contours(replace(evidence, region=region), 0, 0, size).values()
    masks = [PolygonPath(contour).contains_points(evidence.coords / size) for contour in contours]
    is_enclosed = np.sum(masks, axis=0) % 2  # Even-odd rule: a nested contour is a hole.
    assert len(contours) <= 200
    assert is_enclosed[region[:, 0]].mean() > 0.99
