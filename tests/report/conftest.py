import numpy as np
import pytest

from tests.report.browser import open_monitored_page
from tests.report.cohorts import write_all_kinds_results


@pytest.fixture
def page(browser):
    with open_monitored_page(browser) as (monitored_page, _):
        yield monitored_page


@pytest.fixture(scope="session")
def all_kinds_results(tmp_path_factory):
    """Results with one case of each kind, in a directory that was renamed after writing."""
    parent = tmp_path_factory.mktemp("all-kinds")
    boxes = {"image": {"Effusion": np.array([[600, 100, 800, 300, 0]]), "Unknown": np.ones((1, 5))}}
    results = write_all_kinds_results(parent / "staging", boxes=boxes)
    return type(results)(results.folder.rename(parent / "moved #1 ü"))
