import pandas as pd
import pytest

import heedmap
from heedmap.dataset.tcga import _read_institutions
from tests.dataset.builders import build_cohort_from_text

# The first two codes belong to one hospital, for adenocarcinoma and squamous cell carcinoma.
CODES = ["05", "66", "NA", "ZZ"]
CASE_IDS = [f"TCGA-{code}-000{index}-01Z-00-DX1" for index, code in enumerate(CODES)]


def read_cohort(directory, **columns):
    text = pd.DataFrame({"id": CASE_IDS, "mass": [0, 1, 0, 1], **columns}).to_csv(index=False)
    return build_cohort_from_text(directory, text, " ".join(CASE_IDS))


@pytest.mark.parametrize(
    "cells", [None, CODES, ["5", "66.0", "", "zz"], [f"TCGA-{code}" for code in CODES]], ids=str
)
def test_tcga_sites_are_institutions_with_or_without_code_column(tmp_path, cells):
    cohort = read_cohort(tmp_path, **({"site": cells} if cells else {}))
    assert cohort.sites[:3] == ["Indivumed", "Indivumed", "Duke University"]
    assert cohort.sites[3] not in ("", *cohort.sites[:3])
    assert cohort.metadata_columns.get("site", cohort.sites) == cohort.sites


def test_tcga_sites_preserve_column_with_other_values(tmp_path):
    assert read_cohort(tmp_path, site=["5", "a", "b", "b"]).sites == ["5", "a", "b", "b"]


def test_institution_table_covers_published_codes_and_merges_spellings(data_directory):
    table = pd.read_csv(data_directory / "tcga-sites.csv", dtype=str, keep_default_na=False)
    table = table[~table["institution"].isin(["Unknown", "Test For lcml"])]
    merged = table["code"].map(_read_institutions()).groupby(table["institution"]).agg(set)
    assert all(len(names) == 1 and isinstance(min(names), str) for names in merged)
    assert merged["MSKCC"] == merged["Memorial Sloan Kettering"] != merged["MD Anderson"]


@pytest.mark.slow
def test_train_classifies_lung_subtypes_at_held_out_institutions(data_directory):
    dataset_directory = data_directory / "tcga-lung"
    model = heedmap.train(
        dataset_directory / "features",
        labels=dataset_directory / "labels.csv",
        findings="subtype",
        epochs=3,
    )
    metrics = heedmap.Results(model.validation).metrics
    assert metrics["unseen_sites"]["mean"]["auroc"]["value"] > 0.85
    assert "site_confounding" not in metrics["audit"]
