"""Helpers that export a known heatmap, and load it with dciodvfy, dcmqi and Cornerstone3D."""

import json
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import SimpleITK

import heedmap
from heedmap.data.bag import Preview
from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.scans import open_scan
from tests.exports.format_samples import write_results
from tests.report import cohorts

BACKGROUND_SCORE = -2.5
PEAK_SCORE = 7.25
_CORNERSTONE_DIRECTORY = Path(__file__).parent / "cornerstone"


def export_impulse(source_path, directory, *, stored_voxel=(0, 0, 0)):
    """Export the only case under `source_path`, and return the files by path within its directory.

    The first finding scores `PEAK_SCORE` at one voxel, and `BACKGROUND_SCORE` elsewhere.

    Args:
        stored_voxel: (frame, row, column), with frames in ascending order along their normal.
    """
    (case,), _ = find_cases([source_path])
    geometry = open_scan(case.sources[0], Preprocessing()).geometry
    if grid := geometry.grid:
        scores = np.full(grid.shape[::-1], BACKGROUND_SCORE, np.float32)
        scores[stored_voxel] = PEAK_SCORE
        heatmaps = grid.to_display_orientation(scores.T)[..., None].repeat(2, -1)
        coords = np.arange(len(heatmaps))[:, None]
        evidence = cohorts.create_evidence(coords, [geometry], heatmaps.max((1, 2)))
        evidence = replace(evidence, map=heatmaps)
    else:  # An image's patch grid is square, so the peak is one pixel only in a square image.
        side = min(geometry.size)
        scores = np.full((side, side, 2), BACKGROUND_SCORE, np.float32)
        scores[stored_voxel[1:]] = PEAK_SCORE
        geometry = replace(geometry, step=[length / side for length in geometry.size])
        coords = cohorts.create_grid_coords(side, side, geometry.step)
        evidence = cohorts.create_evidence(coords, [geometry], scores.reshape(-1, 2))
    results = write_results(directory, {"case": lambda _: (case.sources[0], evidence, [Preview()])})
    exported = heedmap.export(results, to="dicom", out=directory / "export")
    return {path.relative_to(exported.folder / "case").as_posix(): path for path in exported.files}


def list_validation_errors(*paths):
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy is not on PATH. Install Debian's dicom3tools.")
    errors = []
    for path in paths:
        process = subprocess.run(
            ["dciodvfy", path], capture_output=True, text=True, errors="replace"
        )
        errors += [line for line in process.stderr.splitlines() if "Error" in line]
    return errors


def load_with_dcmqi(map_path, directory):
    """Return a parametric map's value range, and the LPS centroid of its maximal voxels."""
    executable = shutil.which("paramap2itkimage", path=sysconfig.get_path("scripts"))
    assert executable, "dcmqi is not installed. Run make test."
    _run_command(executable, "--inputDICOM", map_path, "--outputDirectory", directory)
    image = SimpleITK.ReadImage(directory / "pmap.nrrd")
    voxels = SimpleITK.GetArrayViewFromImage(image)
    index = np.argwhere(voxels == voxels.max()).mean(0)[::-1]
    position = image.TransformContinuousIndexToPhysicalPoint(index.tolist())
    return {"minimum": voxels.min(), "maximum": voxels.max(), "position": position}


def load_with_cornerstone(mode, paths, directory):
    """Return the result of `cornerstone/load.js`, whose `mode` is "map" or "images"."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("node or npm is not on PATH. Install Node.js 26.")
    _install_cornerstone()
    output_path = directory / "cornerstone.json"
    _run_command("node", _CORNERSTONE_DIRECTORY / "load.js", output_path, mode, *paths)
    return json.loads(output_path.read_bytes())


@cache
def _install_cornerstone():
    _run_command("make", "-C", Path(__file__).parents[2], "cornerstone")


def _run_command(*arguments):
    process = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, (process.stdout + process.stderr)[-3000:]
