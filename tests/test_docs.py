"""Runs the manual's examples unmodified on small synthetic datasets."""

import json
import os
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import typer

from heedmap.cli import cli
from heedmap.dataset.synthetic import write_cohort, write_label_tables
from tests.cohorts import write_bags, write_radiograph_cohort
from tests.io import pyramids

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
GUIDE_NAMES = ["images.md", "volumes.md", "slides.md"]
"""These pages run first, because the examples of the others use their outputs."""

COMMAND_GROUP = typer.main.get_command(cli)


def read_code_blocks(page):
    """Return a (language, code) pair for each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def parse_command_lines(code):
    """Return the arguments of each `heedmap` command in `code`."""
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("heedmap ")]


def write_example_datasets(root):
    """Write the inputs under the paths that the manual's examples use."""
    datasets = [("cxr", 25, "head", 13), ("external", 12, "new-head", 2)]
    for seed, (radiograph_name, image_count, ct_name, scan_count) in enumerate(datasets):
        write_radiograph_cohort(root / radiograph_name, image_count, seed)
        scans = write_cohort(root / ct_name / "scans", scan_count=scan_count, seed=seed)
        write_label_tables(scans, root / ct_name)
    labels_path = root / "cxr/labels.csv"
    pd.read_csv(labels_path).assign(sex=list("FFFFMMMM" * 4)[:25]).to_csv(labels_path, index=False)
    tissue = pyramids.create_synthetic_tissue()
    pyramids.write_slide_cohort(root / "pathology", tissue, 20, crop_size=448)
    table = write_bags(root, 24).assign(months=range(5, 29), age=range(50, 74), sex=[*"FFMM"] * 6)
    outcomes = table.assign(size=table["months"] / 3, grade=["mild", "moderate", "severe"] * 8)
    outcomes.rename(columns={"label": "died"}).to_csv(root / "outcomes.csv", index=False)


@pytest.mark.slow
def test_manual_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(os.environ, "HEEDMAP_CACHE", str(tmp_path / "cache"))
    write_example_datasets(tmp_path)
    guides = [ROOT / "docs" / name for name in GUIDE_NAMES]
    for page in guides + [page for page in PAGES if page not in guides]:
        for language, code in read_code_blocks(page):
            if language == "python":
                exec(compile(code, page.name, "exec"), {})
            elif language == "sh":
                for arguments in parse_command_lines(code):
                    assert not COMMAND_GROUP.main(arguments, standalone_mode=False), arguments
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert list(Path("overlays").rglob("*.nii.gz"))
    assert len(list(Path("qupath").glob("*.geojson"))) == 20


@pytest.mark.slow
def test_tutorial_runs_and_gives_stated_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for cell in json.loads((ROOT / "docs/tutorial.ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    assert namespace["metrics"]["mean"]["pointing"]["value"] > 0.8
    positive_case, negative_case = namespace["validation"]["a2"], namespace["validation"]["a0"]
    assert (*positive_case.call, *negative_case.call) == ("positive", "negative")
    assert negative_case.where.score.max() < 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_commands_parse_and_links_resolve(page):
    for _, code in read_code_blocks(page):
        for name, *arguments in parse_command_lines(code):
            COMMAND_GROUP.commands[name].make_context(name, arguments)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target_page = page.parent / target if target else page
        assert target_page.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_page.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs
