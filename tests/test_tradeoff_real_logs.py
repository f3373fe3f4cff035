"""The shipped loss curve, and the figures in docs/tradeoff.md, are what the published sessions give."""

import re
from functools import cache
from pathlib import Path

import pytest

import ctxlab
from benchmarks.compactions import value_check
from ctxlab.audit import summaries
from ctxlab.audit.threads import PROFILES
from ctxlab.audit.tradeoff import published, replay_of
from scripts.loss_curve import files

pytestmark = pytest.mark.xdist_group("full-text")
DOCS = (Path(__file__).parents[1] / "docs" / "tradeoff.md").read_text(encoding="utf-8")
replayed = cache(replay_of)


def test_the_shipped_numbers_are_what_the_logs_give(shared):
    for name, data in files(replayed(shared / "full-text")[0]).items():
        assert (PROFILES / name).read_bytes() == data


def test_the_check_on_real_compactions_is_as_the_docs_give_it(shared):
    lines = list(value_check(replayed(shared / "full-text")[0].threads))
    assert len(lines) > 4 and all(line in DOCS for line in lines)


def test_the_guide_s_examples_print_what_their_comments_say(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "".join(re.findall(r"^```python\n(.*?)^```", DOCS, re.DOTALL | re.MULTILINE))
    exec(code, {})
    said, printed = re.findall(r"^print.*  # (.*)", code, re.MULTILINE), capsys.readouterr().out.splitlines()
    assert len(said) == 2 and set(said) <= set(printed)


def test_the_docs_give_the_shipped_numbers():
    rows, kept = published(), summaries.published()
    for row in rows.itertuples():
        lost = f"{row.lost_share:.1%} ({row.low:.1%} to {row.high:.1%})"
        assert f"| {row.policy} | ${row.usd:,.0f} | ${row.refetch_usd:,.0f} | {lost} |" in DOCS
    assert f"{kept.middle:.0%} of such calls, with quartiles of {kept.worst:.0%} and {kept.best:.0%}" in DOCS
    assert "Entire Inc." in ctxlab.plot(rows[rows["family"] == "cap"]).get_label()
