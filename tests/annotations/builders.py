"""Helpers that write small scans, and read annotations for them without training."""

import numpy as np

from heedmap.annotations.loading import read_annotations
from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.scans import open_scan
from heedmap.options import AnnotationOptions
from heedmap.tasks import MultiLabelTask
from tests.io.builders import write_image

HEIGHT, WIDTH = 48, 64


def create_mask(rows=slice(10, 30), columns=slice(20, 44)):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[rows, columns] = True
    return mask


def write_images(directory, case_ids=("a", "b"), shape=(HEIGHT, WIDTH)):
    for case_id in case_ids:
        write_image(directory / f"{case_id}.png", np.full(shape, 90, np.uint8))
    return directory


def load_annotations(scan_directory, findings=("mass",), **options):
    """Read annotations for the cases in `scan_directory`, which are positive for all findings."""
    cases, failures = find_cases([scan_directory])
    assert not failures
    geometries_by_case = {
        case: [open_scan(source, Preprocessing()).geometry for source in case.sources]
        for case in cases
    }
    targets_by_id = {case.id: np.ones(len(findings)) for case in cases}
    task = MultiLabelTask(tuple(findings))
    return read_annotations(
        AnnotationOptions(**options), geometries_by_case, task, targets_by_id, None
    )


def decode_image(annotations, case_id="a", finding="mass"):
    return annotations.get_finding_annotations(case_id, finding).decode_mask(0)


def decode_volume(annotations, shape, case_id="a", finding="mass"):
    entry = annotations.get_finding_annotations(case_id, finding)
    return np.stack(
        [np.broadcast_to(entry.decode_mask(index), shape[1:]) for index in range(shape[0])]
    )
