"""A user's own tools and Skills. The loopback server's answers are scripted, and measure no model."""

import json
import math
import re

import pytest
from loopback import message

import ctxlab
from ctxlab.agent.catalogue import all_tools, load_catalogue
from ctxlab.agent.skills import descriptions
from ctxlab.agent.tool_search import embeddings, fused, keywords, search_tool
from ctxlab.cli import main
from ctxlab.experiments import choices, tool_choice, triggers

CLAUDE, LOCAL = "claude-haiku-4-5", "smollm3-3b"
DESCRIBED = {
    "files.read": "Read a file from the disk.",
    "files_view": "Read a file from the disk quickly.",
    "erase": "Delete a folder.",
}
TOOLS = [
    {"name": name, "description": text, "inputSchema": {"type": "object"}} for name, text in DESCRIBED.items()
]
REQUESTS = "Request;Tool\r\nread a.txt;files.read\r\nread b.txt;FILES_READ\r\nbin it;erase\r\nhello;\r\n"
OURS = re.compile("github|slack|grafana|passwords|rooms|penguins|migrations", re.IGNORECASE)


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps({"tools": TOOLS}), encoding="utf-8")
    (tmp_path / "tools.csv").write_text(REQUESTS, encoding="utf-8-sig")
    (tmp_path / "skills.csv").write_text("request,skill\nbrew it,Tea\ngrill it,toast\nhi,none\n", "utf-8")
    for folder, ending in (("skills", ""), ("draft", " Use to brew or grill.")):
        for name, more in (("tea", ""), ("toast", ""), ("deploy", "disable-model-invocation: true\n")):
            (tmp_path / folder / name).mkdir(parents=True)
            text = f"---\ndescription: Makes {name}.{ending}\n{more}---\nHeat it."
            (tmp_path / folder / name / "SKILL.md").write_text(text, encoding="utf-8")
    return tmp_path


def calling(name):
    call = {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}
    return message(content=[call], stop_reason="tool_use")


def tool_cases(mine, **more):
    return tool_choice.cases(catalogue=mine / "tools.json", requests=mine / "tools.csv", **more)


def test_own_tools_give_accuracy_confusions_and_what_to_rewrite(server, mine):
    def answer(body, headers):
        return calling("files_view") if "txt" in body["messages"][0]["content"] else message("none")

    server.answer, cases = answer, tool_cases(mine)
    rows = ctxlab.evaluate(server.connect(5), cases, tool_choice.arms(CLAUDE), tool_choice.score)
    assert not OURS.search(repr([body for _, _, body in server.requests]))
    assert all('reply "none"' in body["messages"][0]["content"] for _, _, body in server.requests)
    loaded = tool_choice.with_choices(rows, cases).query("arm == 'all loaded'")
    assert list(loaded.outcome) == ["wrong", "wrong", "abstained", "correct"]
    assert choices.confusions(loaded).to_numpy().tolist() == [
        ["all loaded", "files_read", "files_view", 2, "read a.txt"],
        ["all loaded", "erase", "none", 1, "bin it"],
    ]
    assert choices.rewrite_first(loaded).drop(columns="arm").to_numpy().tolist() == [
        ["files_read", 2, 2, 0, '"read a.txt" "read b.txt"'],
        ["files_view", 2, 0, 2, '"read a.txt" "read b.txt"'],
        ["erase", 1, 1, 0, '"bin it"'],
    ]
    right = loaded.assign(outcome="correct")
    assert choices.confusions(right).empty and choices.rewrite_first(right).empty


def test_a_call_written_as_text_is_no_confusion_and_no_way_to_decline(server, mine):
    server.answer = lambda body, headers: message('{"name": "erase", "arguments": {}}')
    cases, arms = tool_cases(mine)[2:], tool_choice.versions(LOCAL, {"mine": TOOLS})
    rows = tool_choice.with_choices(ctxlab.evaluate(server.connect(0), cases, arms, tool_choice.score), cases)
    assert list(rows.outcome) == ["abstained", "wrong"]
    assert list(tool_choice.counting_text(rows).outcome) == ["correct", "wrong"]
    assert list(choices.mistakes(rows).text) == ["hello"]


def test_two_versions_of_the_tools_compare_as_a_pair(server, mine):
    new = [*TOOLS[:2], TOOLS[2] | {"description": "Bin a folder."}]
    server.answer = lambda body, headers: calling("erase") if "Bin a" in repr(body) else message("none")
    arms = tool_choice.versions(CLAUDE, {"old": mine / "tools.json", "new": new})
    rows = ctxlab.evaluate(server.connect(5), tool_cases(mine)[:3], arms, tool_choice.score)
    assert ctxlab.paired(rows, "arm", on="case", baseline="old").difference[0] == pytest.approx(1 / 3)


def test_two_versions_of_the_skills_compare_as_a_pair(server, mine):
    def answer(body, headers):
        asked, is_draft = body["messages"][0]["content"], "brew" in body["system"][0]["text"]
        name = "none" if '"hi"' in asked else "toast" if is_draft and "grill" in asked else "tea"
        return message(f"Either tea or toast could fit.\n**Answer:** {name}")

    server.answer, cases = answer, triggers.cases(mine / "skills", mine / "skills.csv")
    arms = triggers.arms(CLAUDE, {"old": mine / "skills", "new": mine / "draft"})
    rows = triggers.with_choices(ctxlab.evaluate(server.connect(5), cases, arms, triggers.score), cases)
    sent = repr([body for _, _, body in server.requests])
    assert not OURS.search(sent) and "deploy" not in sent
    assert ctxlab.paired(rows, "arm", on="case", baseline="old").difference[0] == pytest.approx(1 / 3)
    assert choices.confusions(rows).to_numpy().tolist() == [["old", "toast", "tea", 1, "grill it"]]


def test_our_examples_are_never_mixed_with_a_users_data(server, mine):
    def run(cases, arms):
        return ctxlab.evaluate(server.connect(5), cases, arms, triggers.score)

    own_skills = triggers.cases(mine / "skills", mine / "skills.csv")
    for mixed in (
        lambda: triggers.cases(mine / "skills"),
        lambda: triggers.cases(requests=mine / "skills.csv"),
        lambda: tool_choice.cases(catalogue=TOOLS),
        lambda: tool_choice.cases([5], requests=mine / "tools.csv"),
        lambda: triggers.trigger_trials(CLAUDE, {"mine": descriptions(mine / "skills")}),
        lambda: run(own_skills, triggers.arms(CLAUDE, triggers.description_styles())),
        lambda: run(tool_choice.cases(), tool_choice.versions(CLAUDE, {"mine": TOOLS})),
    ):
        with pytest.raises(ValueError, match=r"Give both|written for these"):
            mixed()
    assert server.requests == []


@pytest.mark.parametrize(
    ("label", "cause"),
    [("files_veiw", "Did you mean files_view"), ("n/a", 'Write "none"'), (["erase", "x"], "needs 'x'")],
)
def test_a_label_that_names_no_tool_is_refused(label, cause):
    with pytest.raises(ValueError, match=cause):
        tool_choice.cases(catalogue=TOOLS, requests=[{"request": "Go", "tool": label}])


def test_own_catalogues_grow_around_every_request(mine):
    tools = [{"name": f"t{n}", "input_schema": {"type": "object"}} for n in range(20)]
    requests = [{"request": f"do {n}", "tool": f"t{n}" if n < 7 else None} for n in range(10)]
    cases = tool_choice.cases([5, 20], catalogue=tools, requests=requests)
    assert sorted((len(case["tools"]), case["text"]) for case in cases) == [
        (size, f"do {n}") for size in (5, 20) for n in range(10)
    ]
    assert all(case["needs"] in ["none", *(tool["name"] for tool in case["tools"])] for case in cases)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("**Pdf**.", "PDF"),
        ("None, not pdf", "none"),
        ("math", "none"),
        ("flow-pdf", "none"),
        ("Answer: pdf:forms", "pdf:forms"),
        ("The pdf skill is for files, so no.\nAnswer: none", "none"),
    ],
)
def test_a_reply_loads_the_skill_that_it_answers_with(server, reply, expected):
    server.script = [message(reply)]
    said = server.connect().messages.create(
        model=CLAUDE, max_tokens=9, messages=[{"role": "user", "content": "?"}]
    )
    (case,) = triggers.cases({"PDF": "Files.", "pdf:forms": "Forms."}, [{"request": "Go", "skill": "pdf"}])
    assert triggers.chosen(case, said) == expected


def by_meaning(texts):
    return [[bool(re.search(words, text)) for words in ("Delete|bin", "[Rr]ead")] for text in texts]


def test_a_search_is_an_argument_and_needs_no_model(mine):
    both, cases = fused(keywords, embeddings(by_meaning)), tool_cases(mine)
    rows = choices.retrieval(cases, {"keywords": keywords, "fused": both})
    assert rows[rows.text == "bin it"][["chose", "outcome"]].to_numpy().tolist() == [
        ["none", "wrong"],
        ["erase", "correct"],
    ]
    assert "67% (2 of 3)" in ctxlab.compare(rows).text
    assert list(choices.rewrite_first(rows).name) == ["erase"]
    assert (
        len(tool_choice.arms(CLAUDE, lambda tools: lambda query: ["erase"])["searched"](cases[0])["tools"])
        == 1
    )
    assert search_tool(cases[0]["tools"], both).call({"query": "bin it"})[0]["tool_name"] == "erase"
    with pytest.raises(ValueError, match="must return names"):
        choices.retrieval(cases, {"whole tools": lambda tools: lambda query: tools})


def test_skills_can_be_searched_too(mine):
    cases = triggers.cases(mine / "draft", mine / "skills.csv")
    assert list(choices.retrieval(cases).outcome) == ["correct", "correct"]


def test_descriptions_that_are_nearly_alike():
    twice, once = 1 + math.log(4 / 3), 1 + math.log(4 / 2)  # Four words are shared, and one is not.
    by_hand = math.sqrt(4 * twice**2 / (4 * twice**2 + once**2))
    assert choices.alike(DESCRIBED).to_numpy().tolist() == [["files.read", "files_view", round(by_hand, 2)]]
    assert choices.alike({"a": "", "b": ""}).empty and choices.alike({"a": "Alone"}).empty
    many = {f"t{n}": f"word{n} other{n}" for n in range(1_200)} | {"copy": "Word700 other700."}
    assert choices.alike(many).to_numpy().tolist() == [["t700", "copy", 1.0]]


def test_public_requests_get_the_recall_of_a_direct_count(shared):
    path = shared / "second-set/tools/retrieval/bfcl_live.json"
    queries, find = json.loads(path.read_bytes())["queries"], keywords(all_tools(load_catalogue(path)))
    rows = choices.retrieval(tool_choice.cases(catalogue=path, requests=queries))
    hits = [bool(set(query["gold"]) & set(find(query["query"])[:5])) for query in queries]
    assert list(rows.outcome == "correct") == hits and (sum(hits), len(hits)) == (283, 312)


@pytest.mark.parametrize(
    ("number", "library", "path", "requests", "sent"),
    [
        ("04", "my_catalogue", "tools.json", "tools.csv", 8),
        ("05", "skills_folder", "skills", "skills.csv", 3),
    ],
)
def test_a_lesson_runs_on_own_files_and_spends_on_nothing_else(
    server, mine, number, library, path, requests, sent
):
    def run(**parameters):
        options = [word for name, value in parameters.items() for word in ("-p", name, str(value))]
        return main(["run", number, "--out", str(mine / "out"), "-p", library, str(mine / path), *options])

    live = {"source": "live", "model": CLAUDE, "budget_usd": 5, "base_url": server.url}
    assert run(my_requests=mine / requests) == 0
    assert run(**live) == 1 and server.requests == []
    assert run(**live, my_requests=mine / requests) == 0
    assert len(server.requests) == sent and not OURS.search(repr([body for _, _, body in server.requests]))


def test_a_skill_that_only_a_new_version_has_is_refused_since_loading_it_would_score_as_none(server, mine):
    old = descriptions(mine / "skills")
    arms = triggers.arms(CLAUDE, {"old": old, "new": old | {"chat": "Greets."}})
    with pytest.raises(ValueError, match="'chat' is not among those of the cases"):
        ctxlab.evaluate(server.connect(), triggers.cases(old, mine / "skills.csv"), arms, triggers.score)
    assert not server.requests


def test_a_tool_that_only_a_new_version_has_is_offered_and_named_as_the_confusion(server):
    cases = tool_choice.cases(
        catalogue=TOOLS, requests=[{"request": "hi", "tool": "none", "group": "small talk"}]
    )
    server.answer = lambda body, headers: calling(body["tools"][-1]["name"])
    arms = tool_choice.versions(CLAUDE, {"new": [*TOOLS, TOOLS[0] | {"name": "greet"}]})
    rows = tool_choice.with_choices(ctxlab.evaluate(server.connect(), cases, arms, tool_choice.score), cases)
    assert choices.confusions(rows).to_numpy().tolist() == [["new", "none", "greet", 1, "hi"]]


def test_a_request_may_accept_a_tool_or_none(server):
    cases = tool_choice.cases(catalogue=TOOLS, requests=[{"request": "tidy up?", "tool": "None|erase"}])
    server.script = [calling("erase"), message("none"), calling("files_view")]
    arms = tool_choice.versions(LOCAL, {"mine": TOOLS})
    rows = ctxlab.evaluate(server.connect(), cases, arms, tool_choice.score, repeats=3)
    assert list(rows.outcome) == ["correct", "correct", "wrong"] and 'reply "none"' in str(server.requests[0])


def test_a_users_own_columns_do_not_get_in_the_way():
    request = {"request": "brew tea", "skill": "tea", "tools": "kettle", "source": "ticket"}
    (row,) = choices.retrieval(triggers.cases({"tea": "Brews tea."}, [request])).itertuples()
    assert (row.outcome, row.case_source) == ("correct", "ticket")
