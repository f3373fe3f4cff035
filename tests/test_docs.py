"""The manual's examples run, and its index is the package's front door."""

import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
from loopback import message

import ctxlab
from ctxlab.experiments.scoring import score_value
from ctxlab.paths import PACKAGE
from ctxlab.sources.client import adapter_of

DOCS = PACKAGE.parent / "docs"


def blocks(page, fence="python"):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [page for page in [PACKAGE.parent / "README.md", *sorted(DOCS.glob("*.md"))] if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_and_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    for number, (block, shown) in enumerate(re.findall(pattern, page.read_text("utf-8"), re.S | re.M), 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), names)
        printed = " ".join(capsys.readouterr().out.split())
        assert [line for line in shown.splitlines() if " ".join(line.split()) not in printed] == [], printed


def test_the_hand_built_experiment_compares_two_prompts(server, capsys):
    def right_only_when_careful(body, headers):
        a, b = map(int, re.findall(r"\d+", body["messages"][0]["content"]))
        return message(f"{a * b + body['system'].startswith('Reply'):,}")

    (example,) = blocks(DOCS / "experiments.md", "py")
    server.answer, names = right_only_when_careful, {}
    exec(example.replace("http://127.0.0.1:8080", server.url), names)
    assert len([line for line in example.splitlines() if line]) <= 12
    assert re.search(r"careful +100% \(40 of 40\) +\+100 ", capsys.readouterr().out)


def test_the_table_of_scored_replies():
    page = (DOCS / "experiments.md").read_text(encoding="utf-8")
    table = re.findall(r"^\| ([^`|]+) \| `(correct|wrong|abstained)` \|$", page, re.M)
    assert len(table) == 8 and all(score_value(reply, 4821, [1177]) == outcome for reply, outcome in table)


def test_the_four_ways_to_connect(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    (example,) = blocks(DOCS / "recordings.md", "py")
    sources, names = [], {"ctxlab": ctxlab}
    for line in example.replace("http://127.0.0.1:8080", server.url).splitlines():
        exec(line, names)
        sources.append(adapter_of(names["client"]).source.name)
    assert sources == ["recorded", "simulated", "live", "live"]


def test_the_index_and_dir_show_the_same_documented_names():
    indexed = set(re.findall(r"`ctxlab\.(\w+)[`(]", (DOCS / "api.md").read_text(encoding="utf-8")))
    assert set(ctxlab.__all__) == indexed - {"agent", "testing"} == set(dir(ctxlab)) - {"__version__"}
    for name in ctxlab.__all__:
        assert len(getattr(ctxlab, name).__doc__) > 40 and name in ctxlab.__doc__


def test_the_modules_and_errors_in_the_index_are_where_it_says():
    index = (DOCS / "api.md").read_text(encoding="utf-8")
    errors = re.findall(r"^\| `([A-Z]\w+)` \| `(ctxlab[\w.]+)`", index, re.M)
    assert errors and all(issubclass(getattr(import_module(home), name), Exception) for name, home in errors)
    cells = re.findall(r"^\| `(ctxlab\.(?:\w+\.)?)(\w+`[^|]*)", index, re.M)
    modules = [package + name for package, names in cells for name in re.findall(r"(\w+)`", names)]
    assert "ctxlab.experiments.verifiers" in modules and all(map(find_spec, modules))


@pytest.mark.parametrize("name", ["cost", "run_session", "why_miss"])
def test_the_accounting_loads_without_the_sdk_or_pandas(name):
    code = f"import sys, ctxlab; ctxlab.{name}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"anthropic", "pandas", "matplotlib"} & set(loaded.stdout.split())


def test_no_import_points_upward():
    layers = [
        "accounting",
        "sources",
        "agent",
        "experiments",
        "views",
        "audit",
        "study",
        "course",
        "commands",
    ]
    level = {name: number for number, name in enumerate(layers)}
    for file in PACKAGE.glob("*/**/*.py"):
        room = file.relative_to(PACKAGE).parts[0]
        for other in re.findall(r"^\s*(?:from|import) ctxlab\.(\w+)", file.read_text(encoding="utf-8"), re.M):
            assert level.get(other, 0) <= level[room], f"{file} imports {other}"
