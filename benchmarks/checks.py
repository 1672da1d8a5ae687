"""Results and run time of `train`'s checks, on real datasets and with an injected shortcut.

python benchmarks/checks.py [NAME ...]
"""

import logging
import sys
import time
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import DATA_DIRECTORY, print_row
from PIL import Image

import heedmap
from heedmap.commands import train
from heedmap.commands.stages import checks, validation
from heedmap.report import index
from heedmap.training.fitting import FoldFitter
from heedmap.utils.progress import log

SITE_COUNT = 10


def create_shortcut_dataset():
    """Return real radiographs with random labels, and a prevalence and a watermark per site."""
    generator = np.random.default_rng(0)
    table = pd.read_csv(DATA_DIRECTORY / "chest-xray/labels.csv")
    filenames = table.drop_duplicates("Patient ID").head(500)["Image Index"]
    sites = np.arange(500) % SITE_COUNT
    watermarks = generator.integers(0, 256, (SITE_COUNT, 4, 4))
    images = {}
    for filename, site in zip(filenames, sites, strict=True):
        image = np.array(Image.open(DATA_DIRECTORY / "chest-xray/images" / filename).convert("L"))
        image[:48, :48] = np.kron(watermarks[site], np.ones((12, 12)))
        images[filename] = image
    is_positive = generator.random(500) < np.where(sites % 2, 0.9, 0.1)
    labels = pd.DataFrame({"id": list(images), "hospital": sites, "ill": is_positive.astype(int)})
    return images, labels, {}


def create_dataset_loader(relative_path, **options):
    case_directory = DATA_DIRECTORY / relative_path
    return lambda: (case_directory, case_directory.with_name("labels.csv"), options)


# Each function returns (cases, labels, options of `train`).
DATASET_LOADERS = {
    "lung": create_dataset_loader("tcga-lung/features", findings="subtype"),
    "kidney": create_dataset_loader("tcga-kidney/features", findings="subtype"),
    "lung-baselines": create_dataset_loader(
        "tcga-lung/features", findings="subtype", baselines=True
    ),
    "kidney-baselines": create_dataset_loader(
        "tcga-kidney/features", findings="subtype", baselines=True
    ),
    "planted": create_shortcut_dataset,
    "xray": create_dataset_loader("chest-xray/images"),
    "ultrasound": create_dataset_loader("ultrasound/images", findings="diagnosis"),
    "ct": create_dataset_loader("head-ct/scans"),
}
TIMED_FUNCTIONS = [
    (FoldFitter, "fit_folds"),
    (train, "run_checks"),
    (checks, "find_shortcuts"),
    (validation, "find_chance_level_findings"),
    (index, "write_paper"),
]


def wrap_with_timer(function, seconds_by_name):
    """Record only the first call's time, because `run_checks` calls `fit_folds` again."""

    def call_with_timer(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds_by_name.setdefault(function.__name__, time.perf_counter() - start)
        return result

    return call_with_timer


def measure_checks(cases, labels, options):
    """Train, and yield table cells with the AUROCs, the audit and the timings."""
    seconds_by_name = {}
    with ExitStack() as stack:
        cache_directory = stack.enter_context(TemporaryDirectory())
        stack.enter_context(patch.dict("os.environ", HEEDMAP_CACHE=cache_directory))
        for owner, name in TIMED_FUNCTIONS:
            wrapper = wrap_with_timer(getattr(owner, name), seconds_by_name)
            stack.enter_context(patch.object(owner, name, wrapper))
        model = wrap_with_timer(heedmap.train, seconds_by_name)(cases, labels=labels, **options)
    metrics = heedmap.Results(model.validation).metrics
    sections = {"patient-level": metrics, "site-held-out": metrics.get("unseen_sites")}
    for name, section in (sections | metrics.get("baselines", {})).items():
        if section:
            yield name + " {value:.2f} ({low:.2f} to {high:.2f})".format(**section["mean"]["auroc"])
    for shortcut in metrics["audit"].get("shortcuts", ()):
        yield "{trait} predicts {finding} {auroc:.2f}".format(**shortcut)
    yield from (f"{check} {len(entries)}" for check, entries in metrics["audit"].items())
    yield from (f"{name} {seconds:.2f} s" for name, seconds in seconds_by_name.items())


if __name__ == "__main__":
    log.setLevel(logging.ERROR)
    for name in sys.argv[1:] or DATASET_LOADERS:
        print_row(name, *measure_checks(*DATASET_LOADERS[name]()))
