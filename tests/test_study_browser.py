"""Exam practice in a real JupyterLab, in a real browser."""

import re

import nbformat
import pytest
from browser import PATIENCE, Reader
from playwright.sync_api import expect

from ctxlab.commands.notebooks import find
from ctxlab.study.questions import bank
from ctxlab.study.quiz import DOUBLE_CLICK_SECONDS

pytestmark = pytest.mark.system
# Its section has a comma and an apostrophe, and is far down its lesson.
LINKED = next(question for question in bank() if question.id == "built-in-output-cap")
# Added to the lesson, whose own quizzes draw at random.
EXTRA_CELLS = [
    """
from random import Random
from ctxlab.study import sittings

def only(name):
    chosen = [question for question in sittings.deal(Random(0)) if question.id == name]
    return quiz.Quiz([], "Start", lambda: sittings.Sitting(chosen))""",
    "only('drill:prompt_size')",
    f"only({LINKED.id!r})",
]


@pytest.fixture(scope="module")
def page(chromium, lab):
    """The lesson, run once for all these tests."""
    notebook = nbformat.read(find("10"), 4)
    notebook.cells += map(nbformat.v4.new_code_cell, EXTRA_CELLS)
    nbformat.write(notebook, lab.folder / "study.ipynb")
    opened = chromium.new_page(viewport={"width": 1_200, "height": 16_000})
    opened.set_default_timeout(PATIENCE)
    opened.goto(lab.url("lab/workspaces/study/tree/study.ipynb"))
    reader = Reader(opened, lab)
    reader.wait()
    reader.command("notebook:run-all-cells")
    yield opened
    opened.evaluate("() => window.jupyterapp.serviceManager.sessions.shutdownAll()")
    opened.close()


def panel(page, code):
    return page.locator(".jp-CodeCell", has_text=code).locator(".jp-Cell-outputArea")


def settle(area):
    """A quiz ignores clicks just after it turns a page."""
    area.page.wait_for_timeout(1_000 * DOUBLE_CLICK_SECONDS + 100)


def press(area, label):
    settle(area)
    area.get_by_role("button", name=label, exact=True).click()


def click_right_options(area, number):
    """Clicks their text, and not their boxes."""
    expect(area).to_contain_text(f"Question {number} of")
    expect(area.locator("input:checked")).to_have_count(0)
    expect(area.locator("input:disabled")).to_have_count(0)
    shown = area.locator(".widget-html p").first.inner_text()
    (question,) = (q for q in bank() if shown.startswith(q.text.replace("`", "")))
    settle(area)
    for option in question.options:
        if option.right:
            area.locator("label > span").filter(has_text=option.text.replace("`", "")).click()
    expect(area.locator("input:checked")).to_have_count(len(question.key))


def test_seven_answers_and_next_score_seven_and_the_next_review_is_dated(page):
    area = panel(page, "practice_quiz")
    total = sum(question.topic == "Memory" for question in bank())  # A topic with no drills.
    area.locator("select").select_option(label="Memory")
    press(area, "Start practice")
    for number in range(1, total + 1):
        click_right_options(area, number)
        press(area, "Next")
        expect(area).to_contain_text(f"{number}. Correct")
    expect(area).to_contain_text(f"{total} of {total} correct")

    press(panel(page, "progress_panel"), "Show my progress")
    expect(panel(page, "progress_panel").get_by_alt_text("No misses so far")).to_be_visible()

    press(panel(page, "review_quiz"), "Start review")
    expect(panel(page, "review_quiz")).to_contain_text(re.compile(r"next review is in \d+ days, on \w+day"))


def test_enter_submits_a_typed_answer_and_leaving_the_box_does_not(page):
    area = panel(page, "drill:prompt_size")
    press(area, "Start")
    stem = area.locator(".widget-html p").inner_text()
    fresh, wrote, read, _ = (int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", stem))
    box = area.get_by_placeholder("Your answer")
    box.press_sequentially("12")
    box.blur()
    box.fill("")
    box.press_sequentially(f"{fresh + wrote + read:,}")
    box.press("Enter")
    expect(area.get_by_text(re.compile(r"^(Correct|Not quite)\.$"))).to_have_text("Correct.")


def test_a_mock_survives_a_double_click_and_a_reload_and_asks_before_finishing(page, lab):
    area = panel(page, "mock_exam")
    area.locator("select").last.select_option(label="10 questions")
    press(area, "Start or resume mock")
    expect(area).to_contain_text("Question 1 of 10")
    settle(area)
    area.get_by_role("button", name="Next", exact=True).dblclick(delay=60)
    click_right_options(area, 2)
    expect(area).to_contain_text("Question 2 of 10 · 1 answered")
    shown = area.locator("label.widget-label-basic").all_inner_texts()

    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    reader = Reader(page, lab)
    reader.wait()
    reader.command("notebook:run-all-cells")
    press(area, "Start or resume mock")
    expect(area).to_contain_text("Question 2 of 10 · 1 answered")
    expect(area.locator("label.widget-label-basic")).to_have_text(shown)
    expect(area.locator("input:checked").first).to_be_visible()
    press(area, "Finish")
    expect(area.get_by_role("alert")).to_contain_text("1, 3, 4, 5, 6, 7, 8, 9, 10.")
    press(area, "Answer them")
    expect(area).to_contain_text("Question 1 of 10 · 1 answered")
    press(area, "Finish")
    press(area, "Finish anyway")
    expect(area).to_contain_text("1 of 10 correct")


def test_a_lesson_link_opens_at_its_section_in_the_same_jupyterlab(page):
    area = panel(page, LINKED.id)
    press(area, "Start")
    click_right_options(area, 1)
    labels = area.locator("label.widget-label-basic")
    wide = labels.first.evaluate("label => label.clientWidth")
    page.set_viewport_size({"width": 700, "height": 16_000})
    # JupyterLab lays the page out again a moment after the window changes.
    expect(labels.first).not_to_have_js_property("clientWidth", wide, timeout=PATIENCE)
    assert labels.evaluate_all("all => all.every(label => label.scrollWidth <= label.clientWidth)")
    assert max(labels.evaluate_all("all => all.map(label => label.clientHeight)")) > 40  # One has wrapped.
    press(area, "Check")
    link = area.get_by_role("link", name=LINKED.section)
    expect(link).to_have_attribute("href", re.compile("/files/"))  # JupyterLab has taken it over.
    page.set_viewport_size({"width": 1_200, "height": 700})
    link.click()
    expect(page.get_by_role("heading", name=LINKED.section)).to_be_in_viewport()
    assert len(page.context.pages) == 1
