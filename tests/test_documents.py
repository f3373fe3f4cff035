"""Context rot on a user's own documents. The server's answers are scripted, and measure no model."""

import re

import nbformat
import pytest
from loopback import message

import ctxlab
from ctxlab.cli import main
from ctxlab.commands.notebooks import find
from ctxlab.experiments.documents import experiment
from ctxlab.experiments.scoring import ANSWER_LINE

MODEL = "claude-haiku-5-5"
FACTS = {
    0: "Refunds are approved by Priya.",
    40: "The canteen has 45 seats.",
    300: "Logs are kept\nfor forty-five days.",
    599: "Nobody may deploy on a Friday.",
}
QUESTIONS = """question,answer,passage
Who approves refunds?,Priya,
How many days are logs kept?,45,
Can I deploy on a Friday?,No,nobody may  deploy
Who owns the moon?,,
"""
ANSWERS = {"refunds": "Priya", "logs": "45 days", "Friday": "No", "moon": "unknown"}


@pytest.fixture
def files(tmp_path):
    paragraphs = [
        FACTS.get(n, f"Café rule {1_000 + n} says to water each plant by the door.") for n in range(600)
    ]
    (tmp_path / "handbook.md").write_text("\n\n".join(paragraphs), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "questions.csv").write_text(QUESTIONS, encoding="utf-8")
    return tmp_path / "handbook.md", tmp_path / "questions.csv"


def reads_only_short_prompts(body, headers):
    prompt = body["messages"][0]["content"]
    (right,) = (said for word, said in ANSWERS.items() if word in prompt.splitlines()[-1])
    said = f"Omar comes up first.\nAnswer: {right if len(prompt) < 9_000 else 'Omar'}"
    return message(said, model=body["model"], input_tokens=len(prompt) // 3)


def test_each_length_is_the_text_as_written_around_the_same_passage(files):
    cases, arms, _ = experiment(MODEL, *files, [500, 2_000, 8_000])
    assert [case["passage"] for case in cases[:3]] == [FACTS[0], FACTS[300], FACTS[599]]
    for case in cases:
        inner = case["passage"]
        for length, arm in arms.items():
            request = arm(case)
            sent = re.search(r"(?s)<document>\n(.*)\n</document>", request["messages"][0]["content"])[1]
            assert inner in sent and sent in files[0].read_text(encoding="utf-8-sig")
            assert sent.index(case["passage"]) / len(sent) == pytest.approx(case["depth"], abs=0.1)
            assert ctxlab.count_tokens(request) == pytest.approx(length, rel=0.1)
            assert request["system"].endswith(ANSWER_LINE) and request["max_tokens"] >= 1_000
            inner = sent


def test_the_usual_lengths_end_with_the_text_or_the_window(files):
    cases, arms, _ = experiment(MODEL, files[0].parent, files[1], max_tokens=77)
    request = arms[max(arms)](cases[1])
    assert list(arms)[:2] == [500, 2_000] and request["max_tokens"] == 77
    assert request["messages"][0]["content"].count("Café") >= 595
    assert max(experiment("smollm2-360m", *files).arms) < 8_192 - 1_024


def test_a_text_with_no_paragraphs_or_spaces_still_gives_each_length(files):
    files[0].write_text("字" * 9_000 + "田中" + "文" * 9_000, encoding="utf-8")
    (case,), arms, _ = experiment(MODEL, files[0], [{"question": "誰?", "answer": "田中"}], [3_000, 9_000])
    assert "田中" in case["passage"]
    assert [ctxlab.count_tokens(arm(case)) for arm in arms.values()] == pytest.approx(list(arms), rel=0.1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"questions": [{"question": "Who?", "answer": "Zed"}]}, "Add a column `passage`"),
        ({"questions": [{"question": "Who?", "answer": "Zed", "passage": "Zed does"}]}, "word for word"),
        ({"questions": [{"question": "Who?", "answer": "Refunds are approved by Priya."}]}, "judge="),
        ({"lengths": [500, 100_000]}, "never repeated"),
        ({"lengths": [5_000_000]}, "do not fit"),
        ({"lengths": 500}, "list of whole numbers"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"documents": []}, "no text"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(files, changes, words):
    with pytest.raises(ValueError, match=words):
        experiment(MODEL, **{"documents": files[0], "questions": files[1]} | changes)


def test_a_file_that_is_not_text_is_named(files):
    files[0].write_bytes(b"%PDF-1.7\n\xe2\xe3\xcf\xd3")
    with pytest.raises(ValueError, match=r"handbook\.md is not UTF-8"):
        experiment(MODEL, *files)


def test_replies_cut_off_in_the_longest_prompts_fail_the_run(files, server, capsys):
    def cut_off_when_long(body, headers):
        reply = reads_only_short_prompts(body, headers)
        return reply | {"stop_reason": "max_tokens"} if reply["usage"]["input_tokens"] > 3_000 else reply

    server.answer = cut_off_when_long
    ctxlab.evaluate(server.connect(), *experiment(MODEL, *files, [500, 8_000]))
    assert "Check 2 FAILED: 4 of 4 replies were cut off (arm 8000)" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["live", "recorded"])
def test_lesson_02s_steps_give_the_readers_curve_and_send_nothing_else(
    files, server, source, tmp_path, monkeypatch
):
    """The settings are the ones that the lesson says to paste."""
    notebook = nbformat.read(find("02"), 4)
    (steps,) = re.findall(r"(?s)```python\n(.*?)```", "".join(cell.source for cell in notebook.cells))
    notebook.cells[1].source += f"\n{steps}\nsource, base_url = {source!r}, {server.url!r}"
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    server.answer = reads_only_short_prompts
    monkeypatch.chdir(tmp_path)
    assert main(["run", "mine.ipynb", "--out", "out", "--timeout", "900"]) == 0

    ran = nbformat.read(tmp_path / "out" / "mine.ipynb", 4)
    shown = str(next(cell.outputs for cell in ran.cells if "mine = experiment" in cell.source))
    if source == "live":
        assert "Accuracy goes from 100% at" in shown and "to 0% at" in shown and "image/png" in shown
        assert len(server.requests) == 4 * len(experiment(MODEL, *files).arms)
        assert all("<document>" in body["messages"][0]["content"] for _, _, body in server.requests)
    else:
        assert f"On {MODEL}: " in shown and "to send" in shown and not server.requests


def test_a_text_with_few_spaces_keeps_its_length(tmp_path):
    half = "这是关于厨房的一段说明。" * 800
    (tmp_path / "zh.txt").write_text(f"{half} 附录\n\n日志保留45天。\n\n附录 {half}", encoding="utf-8")
    asked = [{"question": "日志保留几天", "answer": 45}]
    (case,), arms, _ = experiment("claude-haiku-4-5", tmp_path / "zh.txt", asked, [4_000])
    assert ctxlab.count_tokens(arms[4_000](case)) == pytest.approx(4_000, rel=0.05)
