"""Exam practice in a real JupyterLab, in a real browser."""

import re
import sys

import nbformat
import pytest
from chromium import browser_page
from lab_server import serving
from playwright.sync_api import expect

from ctxlab.study import progress
from ctxlab.study.questions import bank

pytestmark = pytest.mark.system
IDLE = "() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
# Its section has a comma and an apostrophe, and is far down its lesson.
LINKED = next(question for question in bank() if question.id == "built-in-output-cap")
SETUP = f"""
from random import Random
from ctxlab.study import quiz, sittings
from ctxlab.study.questions import bank

def only(*questions):
    return quiz.Quiz([], "Start", lambda: sittings.Sitting(questions))

linked = next(question for question in bank() if question.id == {LINKED.id!r})
drill = next(drill for drill in sittings.drills(Random(0)) if drill.id == "drill:prompt_size")
"""
PANELS = {
    "review": "quiz.review_quiz()",
    "practice": "quiz.practice_quiz()",
    "mock": "quiz.mock_exam()",
    "drill": "only(drill)",
    "link": "only(linked)",
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """One JupyterLab with the copied lessons, and a notebook beside them that holds each panel."""
    folder = tmp_path_factory.mktemp("study") / "lessons"
    folder.mkdir()
    cells = [nbformat.v4.new_code_cell(source) for source in (SETUP, *PANELS.values())]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "panels.ipynb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTXLAB_HOME", str(folder.parent))
        with (
            serving([sys.executable, "-m", "ctxlab"], folder) as lab,
            browser_page(1_200, 2_400) as (page, _),
        ):
            page.goto(lab.url("lab/tree/panels.ipynb"))
            page.wait_for_function(IDLE)
            page.evaluate("async () => { await jupyterapp.commands.execute('notebook:run-all-cells') }")
            yield page, folder.parent


@pytest.fixture
def page(session, monkeypatch):
    monkeypatch.setenv("CTXLAB_HOME", str(session[1]))
    return session[0]


def panel(page, name):
    return page.locator(".jp-Cell-outputArea").nth(1 + list(PANELS).index(name))


def press(area, label):
    area.get_by_role("button", name=label, exact=True).click()


def click_right_options(area, number):
    """Clicks their text, and not their boxes."""
    expect(area).to_contain_text(f"Question {number} of")
    expect(area.locator("input:checked")).to_have_count(0)
    expect(area.locator("input:disabled")).to_have_count(0)
    shown = area.locator(".widget-html p").first.inner_text()
    (question,) = (q for q in bank() if shown.startswith(q.text.replace("`", "")))
    for option in question.options:
        if option.right:
            area.locator("label > span").filter(has_text=option.text.replace("`", "")).click()
    expect(area.locator("input:checked")).to_have_count(len(question.key))


def test_seven_answers_and_next_score_seven_and_the_next_review_is_dated(page):
    area, before = panel(page, "practice"), len(progress.answers())
    total = sum(question.topic == "Memory" for question in bank())  # A topic with no drills.
    area.locator("select").select_option(label="Memory")
    press(area, "Start practice")
    for number in range(1, total + 1):
        click_right_options(area, number)
        press(area, "Next")
        expect(area).to_contain_text(f"{number}. Correct")
    expect(area).to_contain_text(f"{total} of {total} correct")
    assert [answer.right for answer in progress.answers()[before:]] == [True] * total

    press(panel(page, "review"), "Start review")
    expect(panel(page, "review")).to_contain_text(re.compile(r"next review is in \d+ days, on \w+day"))


def test_enter_submits_a_typed_answer_and_leaving_the_box_does_not(page):
    area = panel(page, "drill")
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


def test_finish_asks_first_and_lists_the_blank_questions(page):
    area = panel(page, "mock")
    area.locator("select").last.select_option(label="10 questions")
    press(area, "Start mock")
    press(area, "Next")
    expect(area).to_contain_text("Question 2 of 10")
    click_right_options(area, 2)
    press(area, "Finish")
    expect(area.get_by_role("alert")).to_contain_text("1, 3, 4, 5, 6, 7, 8, 9, 10.")
    press(area, "Answer them")
    expect(area).to_contain_text("Question 1 of 10 · 1 answered")
    press(area, "Finish")
    press(area, "Finish anyway")
    expect(area).to_contain_text("1 of 10 correct")


def test_a_lesson_link_opens_at_its_section_in_the_same_jupyterlab(page):
    area = panel(page, "link")
    press(area, "Start")
    click_right_options(area, 1)
    press(area, "Check")
    link = area.get_by_role("link", name=LINKED.section)
    expect(link).to_have_attribute("href", re.compile("/files/"))  # JupyterLab has taken it over.
    page.set_viewport_size({"width": 1_200, "height": 700})
    link.click()
    expect(page.get_by_role("heading", name=LINKED.section)).to_be_in_viewport()
    assert len(page.context.pages) == 1
