"""The lessons in a real JupyterLab, in a real browser."""

import urllib.error

import pytest
from lab_server import Lab
from playwright.sync_api import expect

pytestmark = pytest.mark.system


def test_the_server_wants_its_token(lab):
    assert lab.get("api/contents")["content"]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        Lab(lab.address, "").get("api/contents")


def test_a_prediction_is_marked(reader):
    reader.run("00_start_here")
    reader.page.get_by_label("about 16 times").check()
    expect(reader.page.get_by_text("As you predicted.")).to_be_visible()
