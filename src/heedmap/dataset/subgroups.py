"""Assignment of cases to subgroups by a column's categories or quantiles."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heedmap.dataset.infer.lookup import normalize_id
from heedmap.dataset.manifest import Manifest
from heedmap.io.tables import headers
from heedmap.io.tables.cells import is_missing, is_number
from heedmap.io.tables.numbers import read_numbers
from heedmap.io.tables.table import Table
from heedmap.io.tables.text_labels import normalize_label_name
from heedmap.tasks.continuous import encode_quantile_bins
from heedmap.utils.text import quote_names

_MAX_GROUP_COUNT = 100
_MAX_CODE_COUNT = 10  # A numeric column with more distinct values is continuous.


def assign_subgroups(manifest: Manifest, column: str, table_path: Path) -> dict[str, str]:
    """Return each case's subgroup by case id, sorted by subgroup, omitting missing values.

    Args:
        column: A metadata column, or "site". A continuous column is binned into quartiles.
        table_path: The table's name, for error messages.
    """
    columns: dict[str, Sequence[str]] = {"site": manifest.sites} if any(manifest.sites) else {}
    columns.update(manifest.metadata_columns)
    table = Table(table_path, columns, range(1, len(manifest.cases) + 1))
    if column in manifest.task.target_columns:
        raise table.make_error(
            f'--by: expected a metadata column, got the label column "{column}".'
        )
    column = table.require_column(column, "--by")
    cells = table.columns[column]
    if is_continuous_column(cells) and not headers.is_site(column):
        values = read_numbers(table, column)
        codes = assign_quantile_bins(values, 4)
        values_by_bin = {code: values[codes == code] for code in set(codes.tolist()) - {-1}}
        names_by_code = _format_bin_ranges(values_by_bin)
    else:
        codes = encode_categories(cells)
        # Reversed, so that the first spelling of each category is its name.
        coded_cells = reversed([*zip(codes.tolist(), cells, strict=True)])
        names_by_code = {code: cell for code, cell in coded_cells if code >= 0}
    if len(names_by_code) > _MAX_GROUP_COUNT:
        raise table.make_error(
            f"expected at most {_MAX_GROUP_COUNT} distinct values in column "
            f"{quote_names([column])} (--by), got {len(names_by_code):,}. "
            "Add a column with fewer groups."
        )
    return {
        manifest.cases[index].id: names_by_code[int(codes[index])]
        for index in np.argsort(codes, kind="stable")
        if codes[index] >= 0
    }


def _format_bin_ranges(bins: Mapping[int, NDArray]) -> dict[int, str]:
    """Name each bin by its range, with enough digits to keep all the ranges' limits distinct."""
    limits = {float(limit) for values in bins.values() for limit in (values.min(), values.max())}
    for digit_count in range(max(4, len(f"{max(map(abs, limits)):.0f}")), 18):
        texts = {limit: f"{limit:.{digit_count}g}" for limit in limits}
        if len(set(texts.values())) == len(limits):
            break
    return {
        index: f"{texts[values.min()]} to {texts[values.max()]}" for index, values in bins.items()
    }


def encode_sites(manifest: Manifest) -> NDArray[np.intp]:
    """Return each case's site index, or -1 if unknown. `05` and `5` are the same site."""
    return encode_categories([normalize_id(site) for site in manifest.sites])


def is_continuous_column(cells: Sequence[str]) -> bool:
    values = [cell for cell in set(cells) if not is_missing(cell)]
    return len(values) > _MAX_CODE_COUNT and all(map(is_number, values))


def encode_categories(cells: Sequence[str]) -> NDArray[np.intp]:
    """Return each cell's category index, or -1 if missing. Letter case and padding are ignored."""
    keys_by_cell = {cell: normalize_label_name(cell) for cell in set(cells) if not is_missing(cell)}
    codes_by_key = {key: code for code, key in enumerate(sorted(set(keys_by_cell.values())))}
    codes = [codes_by_key[keys_by_cell[cell]] if cell in keys_by_cell else -1 for cell in cells]
    return np.array(codes, np.intp)


def assign_quantile_bins(values: NDArray, bin_count: int) -> NDArray[np.intp]:
    """Return the index of each value's quantile bin, or -1 if the value is missing."""
    one_hot = encode_quantile_bins(values, bin_count)
    return np.where(one_hot.any(1), one_hot.argmax(1), -1)
