"""The report, opened from disk in Firefox."""

import shutil
import socket
import subprocess

import pytest
from marionette_driver import By, Wait
from marionette_driver.marionette import Marionette

pytestmark = pytest.mark.browser

FIREFOX_PATH = shutil.which("firefox-esr") or shutil.which("firefox")
COUNT_HEATMAP_PIXELS_SCRIPT = """
const canvas = document.querySelector("#main-pane canvas");
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
return data.filter((value, offset) => offset % 4 === 0 && value - data[offset + 2] > 100).length;
"""


@pytest.fixture
def firefox(tmp_path):
    if not FIREFOX_PATH:
        pytest.skip("no firefox on PATH")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (tmp_path / "user.js").write_text(f'user_pref("marionette.port", {port});')
    command = [FIREFOX_PATH, "--headless", "--marionette", "--offline", "--profile", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            driver = Marionette("127.0.0.1", port=port)
            driver.start_session()
            yield driver
            driver.delete_session()
        finally:
            process.terminate()


def test_report_renders_every_kind_and_persists_annotations(firefox, all_kinds_results):
    def count_heatmap_pixels():
        Wait(firefox, 20).until(
            lambda driver: driver.find_elements(By.CSS_SELECTOR, "#case[aria-busy=false]")
        )
        return firefox.execute_script(COUNT_HEATMAP_PIXELS_SCRIPT)

    firefox.navigate(all_kinds_results.report.as_uri())
    for case_id in ("volume", "slide", "features", "two views", "image"):
        firefox.find_element(By.LINK_TEXT, case_id).click()
        assert count_heatmap_pixels() > 20, case_id
        firefox.find_element(By.ID, "back").click()
    firefox.find_element(By.LINK_TEXT, "image").click()
    count_heatmap_pixels()
    firefox.find_element(By.TAG_NAME, "body").send_keys("p")
    firefox.refresh()
    assert count_heatmap_pixels() > 20 and firefox.find_element(By.ID, "case-id").text == "image"
    firefox.find_element(By.ID, "back").click()
    assert "You have annotated 1 case" in firefox.find_element(By.ID, "annotation-status").text
