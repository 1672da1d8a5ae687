"""`heedmap demo`: trains, predicts and evaluates on synthetic head CT scans."""

from pathlib import Path

from heedmap.commands.evaluate import evaluate
from heedmap.commands.predict import predict
from heedmap.commands.train import train
from heedmap.dataset.synthetic import write_cohort, write_label_tables
from heedmap.report.results_api import Results
from heedmap.storage.output_directories import open_output_directory
from heedmap.utils.progress import log

TRAINING_SCAN_COUNT = 60
TEST_SCAN_COUNT = 12


def demo(*, out: str | Path = "heedmap-demo", overwrite: bool = False) -> Results:
    """Write synthetic head CT scans as DICOM, train on 60 of them, and evaluate on 12 others.

    Args:
        out: Directory for the scans (`training/`, `new/`), `model/` and `results/`.
            Default: "heedmap-demo".
        overwrite: Replace an earlier demo in `out`. Default: False.

    Returns:
        The evaluated results of the 12 test scans.

    Raises:
        HeedmapError: If `out` holds an earlier output and `overwrite` is False, or the default
            encoder cannot be loaded.

    Example:
        print(heedmap.demo().report)
    """
    out = Path(out)
    log.info("These scans are synthetic: they are generated, and contain no patient data.")
    scan_counts = {"training": TRAINING_SCAN_COUNT, "new": TEST_SCAN_COUNT}
    with open_output_directory(out, "demo", overwrite=overwrite) as output:
        for seed, (name, scan_count) in enumerate(scan_counts.items()):
            directory = output.staging_directory / name
            scans = write_cohort(directory / "scans", scan_count=scan_count, seed=seed)
            write_label_tables(scans, directory)
    training_directory, test_directory = out / "training", out / "new"
    model = train(
        training_directory / "scans",
        labels=training_directory / "labels.csv",
        out=out / "model",
        overwrite=overwrite,
    )
    log.info("\nPredicting held-out synthetic scans.")
    results = predict(model, test_directory / "scans", out=out / "results", overwrite=overwrite)
    evaluate(results, labels=test_directory / "labels.csv", slices=test_directory / "slices.csv")
    return results
