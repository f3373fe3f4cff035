import csv
import json
import re
from collections import Counter
from datetime import date
from itertools import product
from pathlib import Path
from random import Random

import pytest

import ctxlab
from ctxlab.study.cards import back, export_anki, markup
from ctxlab.study.claims import CONFIRMED, DIFFERS, claims
from ctxlab.study.questions import bank, covered, exams, read_table
from ctxlab.study.sittings import deal, drills
from ctxlab.views.text import Unclear

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
SINGLE = [question for question in bank() if len(question.key) == 1]
MULTIPLE = [question for question in bank() if len(question.key) > 1]


def test_the_bank_is_large_and_has_no_repeats():
    assert len(bank()) >= 100 and len(MULTIPLE) >= 15
    assert len({q.id for q in bank()}) == len({q.text for q in bank()}) == len(bank())
    assert min(Counter(q.topic for q in bank()).values()) >= 7


def test_every_question_is_complete():
    for q in bank():
        assert (len(q.key), len(q.options)) in ((1, 4), (2, 5)), q.id
        assert len({o.text for o in q.options}) == len({o.why for o in q.options}) == len(q.options), q.id
        assert all(o.why.rstrip('"').endswith(".") for o in q.options), q.id
        assert q.domains and all(domain in exams()[e].weights for e, domain in q.domains.items()), q.id
        assert q.source.url.startswith("https://") and isinstance(q.source.dated, date), q.id


def test_the_terms_of_the_lessons_are_asked_about():
    terms = """model_context_window_exceeded defer_loading compact_20260112 clear_tool_uses_20250919
    clear_at_least exclude_tools memory_20250818 cache_control citations effort SKILL.md workspace
    PreToolUse context-mode ANTHROPIC_BASE_URL /context /clear /compact evaluator-optimizer
    max_budget_usd LangGraph allowed_callers tool_addition diagnostics"""
    everything = " ".join(text for q in bank() for text in (q.text, *(o.text + o.why for o in q.options)))
    assert [term for term in terms.split() if term not in everything] == []


# What each exam's guide lists on context, cost, tools or agents, by domain.
LISTED = {
    "Architect Foundations": {
        "agents": "agent-loop coordinator subagent-context enforced-steps hooks decomposition sessions",
        "tools and MCP": "tool-descriptions tool-errors tool-access mcp-servers built-in-tools",
        "Claude Code": "claude-md commands-and-skills path-rules plan-mode claude-code-in-ci",
        "prompting": "validation batches second-review",
        "context": "key-facts agent-errors large-codebases provenance",
    },
    "Architect Professional": {
        "design": "workflow-or-agent coordinator decomposition",
        "models and context": "choosing-a-model window caching skills",
        "integration": "too-many-tools monitoring retrieval mcp-api-or-cli progressive-discovery",
        "evaluation": "metrics test-sets ab-tests diagnosis cost-and-quality",
    },
    "Developer Professional": {
        "architecture": "mid-conversation-changes",
        "observability": "cache-diagnostics",
        "cost": "cache-misses",
    },
}


@pytest.mark.parametrize("exam", LISTED)
def test_each_objective_has_three_questions(exam):
    counts = Counter((q.domains.get(exam), q.objective) for q in bank())
    listed = [(domain, objective) for domain, names in LISTED[exam].items() for objective in names.split()]
    assert {pair: counts[pair] for pair in listed if counts[pair] < 3} == {}


def test_the_weights_add_up_and_the_domains_left_out_are_known():
    assert all(sum(exam.weights.values()) == pytest.approx(100) for exam in exams().values())
    left_out = [exam.weights.keys() - covered(name).keys() for name, exam in exams().items()]
    assert left_out == [set(), {"governance", "stakeholders"}, {"security"}, {"security", "fleets"}]


def test_architect_foundations_is_not_asked_about_prices_or_the_cache():
    asked = {q.topic for q in bank() if "Architect Foundations" in q.domains}
    assert not asked & {"Caching", "Keeping the cache", "Reading the bill"}


@pytest.mark.parametrize("lesson", sorted({question.lesson for question in bank() if question.section}))
def test_every_link_leads_to_a_heading(lesson):
    cells = json.loads((NOTEBOOKS / f"{lesson}.ipynb").read_text(encoding="utf-8"))["cells"]
    prose = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    links = {f"{lesson}.ipynb#{h.replace(' ', '-')}" for h in re.findall(r"^##+ (.+)$", prose, re.MULTILINE)}
    linked = [q for q in bank() if q.section and q.lesson == lesson]
    assert {q.id: q.link for q in linked if q.link not in links} == {}


def test_a_question_with_no_lesson_links_to_its_source_alone():
    question = next(q for q in bank() if not q.section)
    assert re.findall(r'href="([^"]+)"', back(question)) == [question.source.url]


def test_no_question_of_the_first_release_has_lost_its_id():
    released = (Path(__file__).parent / "released_question_ids.txt").read_text(encoding="utf-8").split()
    assert set(released) <= {q.id for q in (*bank(), *drills(Random(0)))}


def test_the_words_are_plain():
    texts = [q.text + back(q, link=False).split("<small>")[0] for q in (*bank(), *drills(Random(0)))]
    texts += [option.text for q in bank() for option in q.options] + list(claims().to_numpy().flat)
    assert re.findall(r"(?i)\b(?:markers?|dearer|dearest|mends?|the course)\b", " ".join(texts)) == []


@pytest.mark.parametrize("size", [len, lambda text: len(text.split())], ids=["characters", "words"])
@pytest.mark.parametrize("rank", range(4))
def test_length_does_not_give_the_answer_away(size, rank):
    """Always picking the longest option, or the second longest and so on, scores about a quarter."""
    picks = [sorted(q.options, key=lambda option: size(option.text))[rank] for q in SINGLE]
    assert 0.15 < sum(option.right for option in picks) / len(picks) < 0.35


def test_length_does_not_give_several_answers_away():
    ranked = [sorted(q.options, key=lambda option: len(option.text)) for q in MULTIPLE]
    for pair in (slice(2), slice(-2, None)):
        assert sum(all(option.right for option in options[pair]) for options in ranked) / len(ranked) < 0.25


def test_position_does_not_give_the_answer_away():
    dealt = [question for seed in range(3) for question in deal(Random(seed)) if len(question.key) == 1]
    for questions in (SINGLE, dealt):
        counts = Counter(question.key for question in questions)
        assert all(0.15 < counts[letter] / len(questions) < 0.35 for letter in "ABCD")


def test_the_answer_is_never_the_odd_one_out():
    """Three options that open alike, such as "It succeeds", would point at the fourth."""
    for q, length in product(SINGLE, range(1, 6)):
        openings = {option: " ".join(option.text.split()[:length]) for option in q.options}
        wrong = {opening for option, opening in openings.items() if not option.right}
        assert len(wrong) > 1 or wrong == set(openings.values()), q.id


def terms_in(text):
    return set(re.findall(r"\w{4,}", text.lower()))


TELLS = {
    "echoes the scenario": lambda q, option: len(terms_in(q.text) & terms_in(option.text)),
    "shares most with the others": lambda q, option: sum(
        len(terms_in(option.text) & terms_in(other.text)) for other in q.options if other is not option
    ),
    "has two parts": lambda q, option: " and " in option.text,
    "has a comma": lambda q, option: "," in option.text,
    "has no comma": lambda q, option: "," not in option.text,
    "avoids absolutes": lambda q, option: not re.search(r"\b(all|always|every|never|only)\b", option.text),
    "has code": lambda q, option: "`" in option.text,
}


@pytest.mark.parametrize("tell", TELLS)
def test_wording_does_not_give_the_answer_away(tell):
    score = 0
    for q in SINGLE:
        signs = {option: TELLS[tell](q, option) for option in q.options}
        picks = [option for option, sign in signs.items() if sign == max(signs.values())]
        score += sum(option.right for option in picks) / len(picks)
    assert 0.15 < score / len(SINGLE) < 0.35


def test_marking_needs_all_the_right_options():
    question = MULTIPLE[0]
    first, second = question.key
    wrong = next(letter for letter in "ABCDE" if letter not in question.key)
    assert question.mark(f"{second}, {first}".lower())
    assert not question.mark(first + wrong)
    for response in ("", first, "ABCDE", first + "Z"):
        with pytest.raises(Unclear, match="Choose 2"):
            question.mark(response)


def test_the_output_cap_loses_the_end_of_a_long_failing_log():
    (question,) = (q for q in bank() if q.id == "built-in-output-cap")
    rights = {option.text: option.right for option in question.options}
    assert rights["The early part of the log, abridged, without the traceback or the end"]
    assert not rights["The start of the log and its very end, with the count of failed tests"]


def test_a_newer_bank_is_refused(tmp_path):
    (path := tmp_path / "topic.toml").write_text("version = 2")
    with pytest.raises(ValueError, match="format version 1"):
        read_table(path)


def test_text_stays_text():
    assert markup("<b> `a|b` $1") == "&lt;b&gt; <code>a|b</code> <span>$</span>1"


def test_anki_export(tmp_path):
    path = tmp_path / "cards.txt"
    assert export_anki(path) == len(bank())
    lines = path.read_text(encoding="utf-8").splitlines()
    assert lines[:2] == ["#separator:tab", "#html:true"]
    rows = list(csv.reader([line for line in lines if not line.startswith("#")], delimiter="\t"))
    for (front, answer, tag, guid), question in zip(rows, bank(), strict=True):
        assert all(markup(o.text) in front and markup(o.why) in answer for o in question.options)
        assert "".join(re.findall(r"<b>(\w) is right", answer)) == question.key
        assert " " not in tag and guid == f"ctxlab-{question.id}"


def test_anki_export_never_overwrites(tmp_path):
    (path := tmp_path / "mine.txt").write_text("my notes")
    with pytest.raises(ValueError, match="File exists"):
        export_anki(path)
    assert path.read_text() == "my notes"


def verdict_on(words):
    table = claims()
    (verdict,) = table[table["claim"].str.contains(words, regex=False)]["verdict"]
    return verdict


def test_claims():
    table = claims()
    assert set(table["verdict"]) == {CONFIRMED, DIFFERS, "not verifiable"}
    for words in ("0.1x on Opus 5", "1.25x", "512", "2,600,000", "have a 1M window"):
        assert verdict_on(words) == CONFIRMED
    for words in ("0.1x on every", "are the current models", "standard prices", "the same share"):
        assert verdict_on(words) == DIFFERS


def test_a_calculated_verdict_follows_the_facts():
    ctxlab.add_model("claude-haiku-4-5", min_cacheable=512)
    assert verdict_on("512") == DIFFERS
