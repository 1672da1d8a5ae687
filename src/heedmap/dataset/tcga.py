"""Mapping of TCGA tissue source site codes to institutions.

A code identifies an institution and a TCGA study, so one hospital has a code per cancer subtype.
Site-held-out folds by code would train on one of a hospital's subtypes and test on another.

`tcga_institutions.csv` has the NCI Genomic Data Commons' code table, with spellings merged.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files

from heedmap.dataset.infer.lookup import normalize_id
from heedmap.dataset.manifest import Manifest
from heedmap.io.tables.cells import is_missing

_BARCODE = re.compile(r"TCGA-(\w\w)-\w{4}", re.IGNORECASE)


def assign_tcga_institutions(manifest: Manifest) -> Manifest:
    """Replace unknown sites, and columns that hold the barcodes' site codes, by institutions."""
    codes = []
    for case, patient_name in zip(manifest.cases, manifest.patient_names, strict=True):
        names = " ".join([case.id, *(source.name for source in case.sources), patient_name])
        match = _BARCODE.search(names)
        codes.append(match[1].upper() if match else "")
    if not any(codes):
        return manifest
    institutions = [code and _read_institutions().get(code, f"TCGA-{code}") for code in codes]

    def replace_codes(cells: Sequence[str]) -> Sequence[str]:
        if not _is_site_code_column(cells, codes):
            return cells
        return [institution or cell for institution, cell in zip(institutions, cells, strict=True)]

    metadata_columns = {
        name: replace_codes(cells) if not all(map(is_missing, cells)) else cells
        for name, cells in manifest.metadata_columns.items()
    }
    sites = replace_codes(manifest.sites)
    if sites is manifest.sites:
        return replace(manifest, metadata_columns=metadata_columns)
    detail = (
        f"Sites: {len({*codes} - {''}):,} TCGA site codes belong to "
        f"{len({*institutions} - {''}):,} institutions, which are used as the sites."
    )
    return replace(
        manifest,
        sites=sites,
        metadata_columns=metadata_columns,
        interpretation_notes=[*manifest.interpretation_notes, detail],
    )


def _is_site_code_column(cells: Sequence[str], codes: Sequence[str]) -> bool:
    """Return whether each barcoded case's cell is its code, as `05`, `5` or `TCGA-05`, or empty."""
    return all(
        normalize_id(cell.upper().removeprefix("TCGA-")) == normalize_id(code)
        for cell, code in zip(cells, codes, strict=True)
        if code and not is_missing(cell)
    )


@cache
def _read_institutions() -> dict[str, str]:
    text = (files("heedmap.dataset") / "tcga_institutions.csv").read_text(encoding="utf-8")
    rows = csv.DictReader(text.splitlines())
    return {code: row["institution"] for row in rows for code in row["codes"].split()}
