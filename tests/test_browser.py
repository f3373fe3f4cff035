"""The shared controls, and lessons 00, 01 and 03, in a real JupyterLab in a real browser."""

import json
import re
import sys
import urllib.error

import pytest
from browser import Reader
from lab_server import Lab, serving
from monthly_bill import played_out
from playwright.sync_api import expect

pytestmark = pytest.mark.system


def dollars_in(locator):
    return [float(usd.replace(",", "")) for usd in re.findall(r"\$([\d,]+\.\d+)", locator.inner_text())]


def test_the_server_wants_its_token(lab):
    assert lab.get("api/contents")["content"]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        Lab(lab.address, "").get("api/contents")


def test_a_prediction_a_plan_a_slider_and_a_solution(reader):
    reader.run("00")
    reader.page.get_by_label("about 16 times").check()
    expect(reader.page.get_by_text("As you predicted.")).to_be_visible()

    result = reader.set(document_tokens="2,500", claude_model="claude-opus-5-6")
    expect(result).to_contain_text(re.compile(r"for claude-opus-5-6.* about 2[45],\d{3} prompt tokens"))
    # One write and nine reads of the page, and ten replies that use all their room, thinking included.
    by_hand = (2_500 * 5 + 9 * 2_500 * 0.2 + 10 * (1_024 + 4_000) * 20) / 1e6
    assert dollars_in(result)[0] == pytest.approx(by_hand, abs=0.03)

    reader.page.locator(".noUi-handle").focus()
    reader.page.keyboard.press("ArrowRight")
    expect(reader.page.get_by_label("document tokens", exact=True)).to_have_value("4,000")

    solution = reader.cell("prompt_size.check").locator("details p")
    expect(solution).to_be_hidden()
    reader.cell("prompt_size.check").get_by_text("Solution").click()
    expect(solution).to_contain_text("100,050")


def test_typed_growth_and_a_request_from_a_file(reader):
    reader.run("01")
    result = reader.set(
        model="claude-haiku-4-5", starting_tokens=12_345, tokens_per_step=777, max_tokens="4k"
    )
    prompts = list(enumerate(range(12_345, 300_000, 777), 1))
    cut_off, refused = (next(n for n, size in prompts if size + room > 200_000) for room in (4_000, 0))
    expect(result).to_contain_text(f"from request {cut_off}, and request {refused} is refused")

    reader.edit("my_request: str | None = None", 'my_request = "mine.json"')
    reader.edit("lesson.load(", "lesson.load(")
    error = reader.cell("lesson.load(").locator(".jp-OutputArea")
    expect(error).to_have_text(re.compile(r"^\s*FileNotFoundError: .*'mine.json'\s*$"))

    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/chart.png"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]
    (reader.lab.folder / "mine.json").write_text(
        json.dumps({"model": "claude-opus-5-6", "messages": messages})
    )
    reader.edit("lesson.load(", "lesson.load(")
    reader.edit("sizes = 0", "sizes = 0")
    expect(reader.cell("lesson.report(")).to_contain_text("Not counted: messages.0.content.0")
    expect(reader.cell("lesson.report(").locator("img")).to_be_visible()


def test_typed_traffic_gives_its_monthly_bill(reader):
    reader.run("03")
    traffic = {"conversations_a_day": 137, "prefix_tokens": 18_500, "turns": 7, "seconds_per_turn": 360}
    reader.set(**traffic)
    result = reader.set(reply_tokens=250)
    expected = played_out("claude-sonnet-5-6", **traffic, reply_tokens=250)
    expect(result).to_contain_text(f"${expected[0]:,.2f} with no cache")
    assert dollars_in(result)[0] == pytest.approx(min(expected), rel=0.02)

    result = reader.set(turns="lots")
    expect(result).to_have_text('Turns must be a whole number from 1 to 500, not "lots".')
    reader.set(
        model="claude-haiku-4-5", conversations_a_day="3,000", prefix_tokens="3k", turns=1, reply_tokens=300
    )
    expect(result).to_contain_text("under the minimum of 4,096 tokens. Thirty days cost $405.00")


def test_typed_values_survive_a_reload_and_a_saved_lesson_shows_its_stills(reader):
    reader.run("01")
    expect(reader.set(tokens_per_step="50,000")).to_contain_text("request 21 is refused")
    reader.command("docmanager:save")
    reader.open("01")
    still = reader.cell("views.explore(")
    expect(still).to_contain_text("tokens per step 50,000")
    expect(still).to_contain_text("request 21 is refused")
    expect(still.locator("img")).to_be_visible()
    expect(reader.page.get_by_text(re.compile("Error displaying widget|Loading widget"))).to_have_count(0)
    reader.edit("views.explore(", "views.explore(")
    expect(reader.page.get_by_label("tokens per step", exact=True)).to_have_value("50,000")


def test_a_lesson_saved_in_plain_jupyterlab_reopens_with_no_error(page, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path))
    (tmp_path / "jupyter_server_config.json").write_text('{"ServerApp": {"allow_root": true}}')
    (folder := tmp_path / "plain").mkdir()
    with serving([sys.executable, "-m", "jupyter"], folder) as lab:
        reader = Reader(page, lab)
        reader.run("00")
        reader.command("docmanager:save")
        reader.restart_kernel()
        reader.open("00")
        expect(reader.cell("views.explore(")).to_contain_text("document tokens 4,000")
        expect(page.get_by_text(re.compile("Error displaying widget|Loading widget"))).to_have_count(0)
