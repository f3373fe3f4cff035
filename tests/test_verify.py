"""`ctxlab verify`, on recordings whose usage the tests make up."""

from datetime import UTC, datetime, timedelta

import ctxlab
from ctxlab.accounting.usage import Usage
from ctxlab.commands.verify import main
from ctxlab.sources.recordings import Query, Recordings

REQUEST = {
    "model": "claude-opus-5",
    "max_tokens": 5,
    "cache_control": {"type": "ephemeral"},
    "messages": [{"role": "user", "content": "some" + " text" * 1_000}],
}


def record(folder, reads, request=REQUEST, destination="example.com"):
    """`reads` maps the second of each call to whether it read the cache."""
    recordings, size = Recordings(folder), ctxlab.count_tokens(request) - 2
    for second, read in reads.items():
        usage = Usage(2, cache_read=size) if read else Usage(2, cache_write_5m=size)
        response = {"model": request["model"], "content": [], "usage": usage.to_api()}
        sent = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=second)
        recordings.add(Query("/v1/messages", (), request), second, destination, sent, 200, response)
    return [str(folder)]


def test_recordings_that_follow_the_rules_pass(tmp_path, capsys):
    assert main(record(tmp_path, {0: False, 60: True, 400: False})) == 0
    assert "3 of 3 calls" in capsys.readouterr().out


def test_an_entry_that_outlives_its_ttl_is_listed(tmp_path, capsys):
    assert main(record(tmp_path, {0: False, 400: True})) == 1
    output = capsys.readouterr().out
    assert "1 of 2 calls" in output
    assert "2026-01-01 00:06:40" in output


def test_nothing_to_compare_is_not_a_pass(tmp_path, capsys):
    assert main([str(tmp_path / "missing")]) == 2
    assert main(record(tmp_path, {0: False}, REQUEST | {"model": "smollm2-360m"})) == 2
    assert "Skipped 1: the model is not Claude" in capsys.readouterr().out
    (tmp_path / "other.jsonl").write_text("{}\n")
    assert main([str(tmp_path)]) == 2
    assert "other.jsonl" in capsys.readouterr().err


def test_two_servers_on_one_host_have_a_cache_each(tmp_path):
    record(tmp_path, {0: False}, destination="gateway.test:8001")
    assert main(record(tmp_path, {10: False}, destination="gateway.test:8002")) == 0
