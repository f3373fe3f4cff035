"""Lesson 09 on logs that are not its own."""

import pytest
from claude_code_logs import agent
from test_audit_resumed import start_of

from ctxlab.accounting.usage import Usage, price
from ctxlab.course import audit as lesson
from ctxlab.views.results import Shown, parts_of


def words(parts):
    return " ".join(part.text for part in parts_of(parts) if isinstance(part, Shown))


def test_it_covers_every_thread_and_takes_a_number_for_a_session(tmp_path):
    log = agent(2, session="124cf")
    for _ in range(3):
        log.reply(Usage(input=100_000), agentId="big")
    log.reply(Usage(input=5), agentId="big", model="claude-next")
    log.save(tmp_path)
    agent(40, session="dearer").save(tmp_path)
    session = lesson.session_in(tmp_path, 124)
    assert session.usd == pytest.approx(1.5 + 0.1275 + 0.04375)
    assert "the bill is uncached input: $1.50" in words(lesson.cause_and_change(session))
    assert (session.main_thread["name"], session.last_request.usd) == ("agent-big", 0.5)
    assert "6 requests in 2 threads cost $1.67" in words(lesson.overview(session))


def test_for_a_folder_it_says_which_session_it_shows_and_shows_all_of_a_resumed_one(tmp_path):
    whole = agent(30, session="resumed")
    whole.save(tmp_path)
    start_of(whole, 25, "original").save(tmp_path)
    agent(26, session="other").save(tmp_path)
    shown = words(lesson.overview(lesson.session_in(tmp_path)))
    assert (
        "30 requests" in shown and "session resumed, the most expensive conversation in 3 sessions" in shown
    )
    assert "25 requests" in words(lesson.overview(lesson.session_in(tmp_path, "orig")))


def test_as_logged_counts_the_log_s_own_compactions(tmp_path):
    log = agent(3)
    for _ in range(2):
        log.add("system", subtype="compact_boundary")
        log.user("summary")
        log.reply(Usage(cache_write_5m=25_000))
    shown = words(lesson.compared(lesson.session_in(log.save(tmp_path)), lesson.Change()))
    assert [line.split()[-1] for line in shown.splitlines()[1:]] == ["2", "2"]


def test_one_request_gets_sentences_and_no_claim(tmp_path):
    session = lesson.session_in(agent(1).save(tmp_path))
    shown = words(
        (
            lesson.growth(session),
            lesson.misses(session.report),
            lesson.levers(session),
            lesson.cause_and_change(session),
        )
    )
    for sentence in ("No thread is long enough", "No request missed", "none of the settings"):
        assert sentence in shown


def test_a_log_with_no_price_is_one_sentence(tmp_path):
    with pytest.raises(ValueError, match=r"no request with a price.*claude-next"):
        lesson.session_in(agent(2, model="claude-next").save(tmp_path))


@pytest.mark.system
def test_typed_values_are_priced_in_the_browser(reader):
    from playwright.sync_api import expect

    reader.run("09")
    expect(reader.set(compact_at=0)).to_contain_text("$48.87")
    expect(reader.set(compact_at=50_000)).to_contain_text("100,000 to 1,000,000")
    expect(reader.set(compact_at=175_000)).to_contain_text('"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "175000"')
    usd = sum(price(request.usage, "claude-sonnet-5-6") for request in lesson.published().threads[0].requests)
    expect(reader.set(compact_at=0, model="claude-sonnet-5-6")).to_contain_text(f"${usd:.2f}")
