"""Lessons 02, 04 and 05 in a real browser, against sums worked from the price list."""

import json

import pytest
from playwright.sync_api import expect

from ctxlab.accounting.models import model
from ctxlab.experiments.tool_costs import search_overhead

pytestmark = pytest.mark.system

# Opus 5.6, in dollars a token.
INPUT, WRITE, READ, OUTPUT = 4e-6, 5e-6, 0.2e-6, 20e-6


def cached_task(prefix, first, steps, *, warm):
    """Each request reads what the last one sent and writes the rest. `steps` are (output, result)."""
    usd, sent, new = 0, prefix * warm, first + prefix * (not warm)
    for output, result in steps:
        usd += sent * READ + new * WRITE + output * OUTPUT
        sent, new = sent + new, output + result
    return usd


def test_context_rot(reader):
    reader.run("02")
    result = reader.set(prompt_tokens="37,500", questions=7, reply_tokens=150, priced_as="claude-opus-5-6")
    uncached = 7 * (37_500 * INPUT + 150 * OUTPUT)
    cached = 37_500 * WRITE + 6 * (37_488 * READ + 12 * WRITE) + 7 * 150 * OUTPUT
    expect(result).to_contain_text(f"cost ${uncached:.3f} with no cache, and ${cached:.3f} with")

    expect(reader.set(task="one hop", length=6400)).to_contain_text("15 of 80 were not right")

    reader.edit("documents = None", "documents = 2")
    reader.edit("views.short_errors()", "views.short_errors()")
    reader.command("notebook:run-all-cells")
    expect(reader.cell("lesson.failure")).to_contain_text("of 20 were not right")
    expect(reader.page.get_by_text("NotRecorded")).to_have_count(0)


def test_tool_search(reader):
    tools = [{"name": f"tool_{n}", "inputSchema": {"type": "object"}} for n in range(7)]
    (reader.lab.folder / "mine.json").write_text(json.dumps({"tools": tools}), encoding="utf-8")
    reader.run("04")
    values = {"tools": 83, "tokens_a_tool": 350, "steps": 4, "searches": 1, "tasks_a_day": 50_000}
    result = reader.set(**values, priced_as="claude-opus-5-6")  # The prefix is always warm.

    base, steps = 2_000 + model("claude-opus-5-6").tool_prompt[0], [(300, 1_500)] * 4
    loaded = cached_task(base + 83 * 350, 200, steps, warm=True)
    searched = cached_task(
        base + search_overhead("claude-opus-5-6"), 200, [(100, 5 * 350), *steps], warm=True
    )
    expect(result).to_contain_text(f"Search saves ${(loaded - searched) * 50_000 * 30:,.2f} in 30 days")

    reader.edit("my_catalogue: str | None = None", 'my_catalogue = "mine.json"')
    reader.command("notebook:run-all-cells")
    expect(reader.page.get_by_label("tools", exact=True)).to_have_value("7")
    expect(reader.cell("mine.advice")).to_contain_text("Load them all")


def test_skills(reader):
    for name in ("tea", "toast"):
        (folder := reader.lab.folder / "my skills" / name).mkdir(parents=True)
        (folder / "SKILL.md").write_text(
            f"---\nname: {name}\ndescription: Makes {name}.\n---\nHeat it.", "utf-8"
        )
    reader.run("05")
    values = {"skills": 23, "metadata_tokens": 80, "body_tokens": 1_700, "skills_used": 2, "steps": 6}
    result = reader.set(
        **values, tasks_a_day="50k", priced_as="claude-opus-5-6"
    )  # The prefix is always warm.
    steps = [(200, 500)] * 6
    pasted = cached_task(2_000 + 23 * 1_780, 200, steps, warm=True) * 50_000 * 30
    on_demand = cached_task(2_000 + 23 * 80, 200, [(200, 1_700)] * 2 + steps, warm=True) * 50_000 * 30
    expect(result).to_contain_text(f"${on_demand:,.2f} with Skills on demand, and ${pasted:,.2f} with all")

    reader.edit("skills_folder: str | None = None", 'skills_folder = "my skills"')
    reader.command("notebook:run-all-cells")
    expect(reader.page.get_by_label("skills", exact=True)).to_have_value("2")
    expect(reader.cell("mine.advice")).to_contain_text("Pasting is cheaper")
