"""The guides' examples that need a server, on the files that they show. The server's replies are scripted."""

import json
import re

import numpy as np
import pytest
from loopback import message
from support_logs import api_log, order
from test_docs import DOCS, blocks

SENTENCES = ["Refunds are approved by Priya.", "Logs are kept for 45 days.", "Nobody may deploy on a Friday."]


def run(page, server):
    """The rows that each example ends with."""
    names, found = {"encode": lambda texts: np.array([[len(text), 1.0] for text in texts])}, []
    for block in blocks(DOCS / page, "py"):
        assert len([line for line in block.splitlines() if line]) <= 13
        exec(block.replace("http://127.0.0.1:8080", server.url), names)
        found.append(names["rows"])
    return found


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def written(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")

    return written


def test_experiments_on_your_own_data(write, server):
    names = ("requests.csv", "skill-requests.csv", "questions.csv", "why.csv")
    for name, text in zip(names, blocks(DOCS / "own-data.md", "csv"), strict=True):
        write(name, text)
    for name, words in (("tools.json", "Files."), ("draft.json", "Rename or read a README.")):
        tools = [
            {"name": n, "description": words, "input_schema": {"type": "object"}}
            for n in ("move_file", "read_text_file")
        ]
        write(name, json.dumps(tools))
    for folder in (".claude/skills", "draft-skills"):
        for skill in ("pdf", "deploy"):
            write(f"{folder}/{skill}/SKILL.md", f"---\nname: {skill}\ndescription: In {folder}.\n---\nDo it.")
    write(
        "handbook.md",
        "\n\n".join([*SENTENCES, *(f"Room {n} has a plant by the door." for n in range(900, 1_900))]),
    )

    def answer(body, _):
        said = json.dumps(body)
        if product := re.search(r"What is (\d+) times (\d+)", said):
            slip = "not explain" in said and "Check that" not in said
            return message(f"Answer: {int(product[1]) * int(product[2]) + slip}", model=body["model"])
        if "Rename notes" in said and body.get("tools"):
            call = {"type": "tool_use", "id": "toolu_1", "name": "move_file", "input": {}}
            return message(content=[call], stop_reason="tool_use", model=body["model"])
        words = (
            "Verdict: correct"
            if "Verdict" in said
            else "Answer: pdf"
            if "skill" in said.lower()
            else "Answer: Priya"
        )
        return message(words, model=body["model"])

    server.answer = answer
    prompts, steps, tools, _, _, skills, documents, judged = run("own-data.md", server)

    def right(rows):
        return rows["outcome"].eq("correct").groupby(rows["arm"], sort=False).sum().tolist()

    assert (right(prompts), right(steps), right(skills)) == ([0, 20], [0, 20], [1, 1])
    assert (right(tools)[0], right(documents), right(judged)) == (2, [1, 1, 1], [1, 1])


def test_asking_a_model_what_your_agent_forgets(write, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    write("calls.jsonl", "\n".join(map(json.dumps, api_log(52, {52: 1}))))
    write("questions.csv", *blocks(DOCS / "probe.md", "csv"))
    server.answer = lambda body, _: message(f"Answer: {order(1)}", model=body["model"])
    made, own = run("probe.md", server)
    assert made["turn"].unique().tolist() == [10, 30, 50] and own["turn"].tolist() == [40] * 3
    assert {*made["outcome"], *own["outcome"]} == {"correct"}
