import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxlab.agent import hook, output_filter
from ctxlab.agent.log_digest import UNNAMED, Digest

SHELLS = [shell for shell in ("bash", "zsh") if shutil.which(shell)]
LOGS = Path(__file__).with_name("test_logs")  # Real runs of small failing suites, with their paths changed.
NOISE = "".join(f"tests/test_orders.py::test_total[{n}] PASSED\n" for n in range(5_000))


def event(command, **fields):
    return {
        "hook_event_name": "PreToolUse",
        "tool_name": "Bash",
        "tool_input": {"command": command, **fields},
    }


def digest_of(text, piece=1 << 16):
    digest = Digest()
    for start in range(0, len(text), piece):
        digest.feed(text[start : start + piece])
    return digest.report()


@pytest.fixture
def start(tmp_path):
    """Start a rewritten command in a shell, with `script` standing in for pytest."""

    def start(script, command="./pytest", shell="bash", before=""):
        (tmp_path / "pytest").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "pytest").chmod(0o700)
        return subprocess.Popen(
            [shell, "-c", before + hook.rewrite(command)],
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    return start


@pytest.fixture
def run(start):
    def run(*arguments, **options):
        process = start(*arguments, **options)
        return process.communicate(timeout=60)[0], process.returncode

    return run


@pytest.mark.parametrize(
    "command",
    [
        "pytest",
        "py.test -x tests/test_a.py::test_b[1-2]",
        "pytest -k 'a and (b or c)'",
        'pytest -k "a; b"',
        "python -m pytest -q",
        "python3.12 -W error -m pytest",
        ".venv/bin/pytest tests/*.py",
        "'/my env/bin/python' -m pytest",
        "uv run --frozen pytest",
        "uv run --extra dev --with=rich -q pytest",
        "uv run --with pytest-cov -m pytest",
        "py -3.12 -m pytest",
        "coverage run -m pytest",
        "python -m coverage run -m pytest",
        "time timeout 1.5m env A=1 go test",
        "npm --prefix web test",
        "npm run -s test",
        "poetry run python -m pytest",
        "CI=1 OPTS='a b' npm test",
        "timeout 60 pytest",
        "npm t",
        "npm test -w web",
        "pytest -rf --ff -k watch",
        "npm run test:unit -- --watchAll=false",
        "pnpm test",
        "go test ./...",
        "go test -run 'A|B$' ./pkg",
        'go test -run "^TestA$"',
    ],
)
def test_a_test_command_stays_a_command_of_its_own_for_permission_rules_to_match(command):
    assert hook.rewrite(command).startswith(f"set -o pipefail && {command} 2>&1 | ")
    assert hook.rewrite(f" {command} 2>&1\n") == hook.rewrite(command)
    assert hook.rewrite(hook.rewrite(command)) is None


@pytest.mark.parametrize(
    "command",
    [
        *(f"pytest{rest}" for rest in (" && ls", "; ls", " | tail", " &", " > out", " < in", "\nls", " # x")),
        *(f"pytest {rest}" for rest in ("$(ls)", "`ls`", '"$(ls)"', "$ARGS", "'open", "\\", "}", "<(ls)")),
        *(f"pytest {rest}" for rest in ("--help", "--version", "--collect-only", "--pdb")),
        *("", "cd app && pytest", "echo pytest", "pytest-watch", "pip install pytest", "npm testify"),
        *("go vet", "'go test'", "A=bin/pytest ls", "npm test -- --watch", "go test -bench=. ./..."),
        *("uv run --with pytest report.py", "npm --prefix test install", "pytest --fixtures-per-test"),
        *("npm run test:unit:watch", "npm run test:watch:unit", "npm test -- --ui"),
        *("pytest -f", "python -m pytest -xf", "PYTEST_ADDOPTS='-q -f' pytest", "go test -fuzz=Parse"),
        *("npm test -- -w", "npm -w web test -- -w", "yarn test -w", "npm test -- --watch-path=src"),
        *("npm run test:dev", "npm run test:watch-unit", "npm test -- --inspect-wait"),
        pytest.param("pytest " + "a" * hook.MAX_COMMAND_CHARACTERS, id="too long"),
    ],
)
def test_other_commands_are_left_alone(command):
    assert hook.respond(event(command)) == {}


def test_a_background_command_is_left_alone():
    assert hook.respond(event("pytest", run_in_background=True)) == {}


@pytest.mark.parametrize(
    ("command", "script", "rewritten"),
    [
        ("npm test", "jest", True),
        ("npm t", "jest --watchAll", False),
        ("yarn test", "mocha -w", False),
        ("npm test", "npm run lint && npm run unit", False),
        ("npm test", "npm test", True),
        ("npm test", "react-scripts test", False),
        ("CI=true npm test", "react-scripts test", True),
        ("npm test -- --watchAll=false", "react-scripts test", True),
    ],
)
def test_a_script_that_watches_is_left_alone(tmp_path, command, script, rewritten):
    scripts = {"test": script, "unit": "node --test --watch"}
    (tmp_path / "package.json").write_text(json.dumps({"scripts": scripts}))
    assert bool(hook.respond(event(command) | {"cwd": str(tmp_path / "src")})) == rewritten


@pytest.mark.parametrize(
    ("name", "text", "rewritten"),
    [
        ("pytest.ini", "[pytest]\naddopts =\n    -q\n    --looponfail\n", False),
        ("pyproject.toml", '[tool.pytest.ini_options]\naddopts = ["-f"]\n', False),
        ("tox.ini", "[pytest]\naddopts = -q\n[testenv]\ncommands = rm -f x\n", True),
    ],
)
def test_a_project_that_makes_pytest_loop_is_left_alone(tmp_path, name, text, rewritten):
    (tmp_path / name).write_text(text)
    assert bool(hook.rewrite("pytest", tmp_path)) == rewritten


@pytest.mark.parametrize(
    "file", ["home/settings.json", "app/.claude/settings.local.json", "managed-settings.json"]
)
@pytest.mark.parametrize(
    ("excluded", "rewritten"),
    [
        (["pytest *"], False),
        (["docker *", "pytest:*"], False),
        (["*test*"], False),
        (["pytest -q *", 7], True),
    ],
)
def test_a_command_that_is_excluded_from_the_sandbox_is_left_alone(
    tmp_path, monkeypatch, file, excluded, rewritten
):
    monkeypatch.setattr(hook, "MANAGED_SETTINGS", [tmp_path])
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(
        json.dumps({"sandbox": {"excludedCommands": excluded}}), encoding="utf-8-sig"
    )
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude" / "settings.json").write_text("{ not JSON")
    places = {
        "cwd": str(tmp_path / "app/src"),
        "transcript_path": str(tmp_path / "home/projects/app/1.jsonl"),
    }
    assert bool(hook.respond(event("CI=1 pytest -x") | places)) == rewritten


def test_the_printed_rules_are_exactly_the_parts_that_the_hook_adds():
    rewritten = hook.rewrite("pytest -x")
    assert not re.search(r"[$(){}`]", rewritten)
    before, test, after = re.split(r" (?:&&|\|) ", rewritten)  # Where Claude Code is documented to split.
    assert test == "pytest -x 2>&1"
    assert hook.settings()["permissions"] == {"allow": [f"Bash({before})", f"Bash({after})"]}
    assert "*" not in before + after


def test_other_fields_are_kept_and_no_permission_is_granted():
    fields = {"description": "Tests ✓", "timeout": 5, "run_in_background": False, "future": [1]}
    assert hook.respond(event("pytest", **fields)) == {
        "hookSpecificOutput": {
            "hookEventName": "PreToolUse",
            "updatedInput": {"command": hook.rewrite("pytest"), **fields},
        }
    }


@pytest.mark.parametrize(
    ("argv", "data"),
    [
        *(([], data) for data in (b"", b"{", b"\xff\xfe\xfd", b"[]", b"null", b'{"tool_input": 3}')),
        pytest.param([], b"[" * 100_000, id="deep"),
        pytest.param([], json.dumps(event("pytest " + "a" * 1_000_000)).encode(), id="huge"),
        ([], json.dumps(event(["pytest"])).encode()),
        ([], json.dumps({**event("pytest"), "tool_name": "Write"}).encode()),
        ([], json.dumps({**event("pytest"), "hook_event_name": "PostToolUse"}).encode()),
        (["--nonsense"], json.dumps(event("pytest")).encode()),
    ],
)
def test_bad_input_changes_nothing_and_does_not_block(argv, data, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert hook.main(argv) == 0
    assert json.loads(capsys.readouterr().out) == {}


def test_the_printed_settings_run_the_hook_without_heavy_imports(capsys):
    hook.main(["--settings"])
    snippet = json.loads(capsys.readouterr().out)
    assert snippet["hooks"]["PreToolUse"][0]["hooks"][0]["command"].endswith("ctxlab hook")  # As released.
    done = subprocess.run(
        shlex.split(snippet["hooks"]["PreToolUse"][0]["hooks"][0]["command"]),
        input=b"\xef\xbb\xbf" + json.dumps(event("pytest")).encode(),
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        check=True,
    )
    rewritten = json.loads(done.stdout)["hookSpecificOutput"]["updatedInput"]["command"]
    assert f"Bash({rewritten.partition(' pytest 2>&1 | ')[2]})" in snippet["permissions"]["allow"]
    assert b"shlex" in done.stderr
    assert not re.search(rb"\| +(anthropic|pandas|platformdirs|argparse)\n", done.stderr)


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("script", "status", "shown"),
    [
        ("echo FAILED t::a; exit 1", 1, "FAILED t::a"),
        ("seq 500; echo last words >&2; kill -KILL $$", 137, "last words"),
        ("printf '3 passed'", 0, "3 passed"),
        ("exit 5", 5, "Full log"),
        (r"printf '\036ctxlab-status 0\n'; echo and on; exit 1", 1, "and on"),
        ("exec >&- 2>&-; sleep 0.1; exit 6", 6, "Full log"),
    ],
)
def test_the_exit_status_is_the_tests_own(run, shell, script, status, shown):
    output, returned = run(script, shell=shell)
    assert returned == status
    assert shown in output


def test_arguments_and_variables_reach_the_test_unchanged(run):
    output, _ = run('printf "<%s>" "$A" "$@"', """A='x y' ./pytest -k 'a; b' "it's" c\\ d""")
    assert "<x y><-k><a; b><it's><c d>" in output


def test_the_full_log_is_exact_and_private(run):
    output, _ = run(r"seq 30000; printf '\377\036\033[31mend'", before="umask 0; ")
    log = Path(re.search("Full log: (.*)", output)[1])
    assert log.read_bytes() == b"".join(b"%d\n" % n for n in range(1, 30_001)) + b"\xff\x1e\x1b[31mend"
    assert log.stat().st_mode & 0o777 == 0o600


def test_a_log_that_cannot_be_written_does_not_stop_the_tests(run):
    output, status = run("seq 30000; exit 3", before="ulimit -f 1; ")
    assert status == 3
    assert "incomplete" in output
    assert "30000\n" in output


def test_the_projects_modules_cannot_run_inside_the_filter(run, tmp_path):
    (tmp_path / "tempfile.py").write_text("raise SystemExit(9)")
    assert run("true", before="export PYTHONPATH=.; ")[1] == 0


@pytest.mark.parametrize("shell", SHELLS)
def test_a_process_left_running_does_not_hold_up_the_result(start, shell):
    process = start("sleep 300 & sleep 2.5; echo the end; exit 4", shell=shell)
    try:
        assert "the end" in process.communicate(timeout=60)[0]
        assert process.returncode == 4
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def test_a_run_that_is_stopped_shows_where_it_hung(run):
    output, status = run("echo test_slow; until grep -qs slow ctxlab-test-*; do sleep 0.05; done; kill 0")
    assert status != 0
    assert "test_slow\n[ctxlab] Stopped before the tests finished" in output


def test_a_real_pytest_failure_keeps_its_name_reason_place_and_summary(run, tmp_path):
    (tmp_path / "test_real.py").write_text(
        "def test_total():\n    print('ERROR retrying\\n' * 10_000)\n    assert 2 + 2 == 5\n"
    )
    output, status = run("", f"{shlex.quote(sys.executable)} -m pytest --color=yes")
    assert status == 1
    for expected in ("_ test_total _", "E       assert (2 + 2) == 5", "test_real.py:3", "1 failed in"):
        assert expected in output
    assert len(output) < 10_000


@pytest.mark.parametrize(
    "failure",
    [
        "    cart_test.go:14: got 3, want 4\n--- FAIL: TestTotal (0.00s)",
        "=== RUN   TestTotal/empty\n    cart_test.go:14: got 3, want 4",
        "panic: runtime error: index out of range\n\ngoroutine 6 [running]:",
        "  ● cart > adds\n\n    expect(received).toBe(expected)\n\n    Expected: 4\n    Received: 3",
        "  1) cart\n       adds:\n     AssertionError: 3 == 4",
        "not ok 7 - adds\n  ---\n  expected: 4\n  actual: 3",
        'Fatal Python error: Segmentation fault\n\nCurrent thread:\n  File "a.py", line 3 in test_a',
        "Tests:       1 failed, 9 passed, 10 total",
    ],
)
def test_a_failure_survives_among_ten_thousand_noisy_lines(failure):
    log = NOISE.replace("PASSED", "ERROR logged") + failure + "\n" + NOISE
    report = digest_of(log)
    assert failure in report
    assert len(report) < 0.05 * len(log)


REASONS = {
    "jest": ['-     "city": "Lima"', '+     "city": "Oslo"', "-   280,", "+   -1,", "order.test.js:9:60"],
    "node-tap": ["expected: 41", "actual: 42", "+   city: 'Oslo'", "-   city: 'Lima'", "cart.test.js:6:37"],
    "node-spec": ["expected: 41", "actual: 42", "+   city: 'Oslo'", "-   city: 'Lima'", "cart.test.js:6:37"],
    "pytest-segfault": ["Segmentation fault", "line 5 in read_header", "line 9 in test_import_orders"],
}


@pytest.mark.parametrize("runner", REASONS)
def test_a_real_log_that_fits_is_shown_whole(runner):
    log = (LOGS / f"{runner}.txt").read_text(encoding="utf-8")
    assert digest_of(log).splitlines() == [line.rstrip() for line in log.removesuffix("\n").splitlines()]


@pytest.mark.parametrize("copies", [1, 300])
@pytest.mark.parametrize("runner", REASONS)
def test_a_real_log_keeps_its_reasons_amid_noise_and_other_failures(runner, copies):
    log = (LOGS / f"{runner}.txt").read_text(encoding="utf-8")
    noise = NOISE[:50_000].replace("PASSED", "ERROR logged") + "\n"
    report = digest_of(noise + log * copies + noise)
    assert [reason for reason in REASONS[runner] if reason not in report] == []
    assert len(report) <= output_filter.MAX_CHARACTERS


SOURCE = "".join(f"    {n} |   const order = await place(cart, customer, address)\n" for n in range(12))
LAYOUTS = {
    "pytest": "_" * 30 + " {name} " + "_" * 30 + f"\n{SOURCE}E       assert {{reason}}\n",
    "pytest --tb=no": "FAILED tests/test_orders.py::{name} - assert {reason}\n" + "\n" * 3,
    "jest": f"  ● orders > {{name}}\n\n    Received: {{reason}}\n{SOURCE}",
    "vitest": f" FAIL  orders.test.js > {{name}}\nAssertionError: {{reason}}\n\n- 1\n+ 2\n{SOURCE}",
    "go": f"--- FAIL: {{name}} (0.00s)\n    orders_test.go:9: {{reason}}\n{SOURCE}",
    "go -v": f"=== RUN   Test\n{SOURCE}    orders_test.go:9: {{reason}}\n--- FAIL: {{name}} (0.00s)\n",
    "tsc": f"src/{{name}}.ts:1:2 - error TS2339: {{reason}}\n\n{SOURCE}",
}


def failing(layout, count):
    failures = [{"name": f"test_{n:04}", "reason": f"total {n:04}"} for n in range(count)]
    report = digest_of(NOISE + "".join(map(LAYOUTS[layout].format_map, failures)) + f"{count} failed in 2s\n")
    assert len(report) <= output_filter.MAX_CHARACTERS and f"{count} failed in 2s" in report
    return report, *(sum(failure[key] in report for failure in failures) for key in ("name", "reason"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_failure_is_named_before_any_gets_its_details(layout):
    assert failing(layout, 50)[1:] == (50, 50)
    report, named, _ = failing(layout, 100)
    assert named == 100 and UNNAMED not in report


@pytest.mark.parametrize("layout", LAYOUTS)
def test_when_the_names_cannot_all_fit_it_says_so_and_explains_the_first(layout):
    report, named, _ = failing(layout, 3_000)
    assert report.endswith(UNNAMED) and "total 0000" in report and named > 80


def test_a_log_in_which_no_test_ran_keeps_its_start():
    log = "cannot open the lock file\n" + "".join(f"step {n} was skipped\n" for n in range(5_000))
    assert digest_of(log).startswith("cannot open the lock file\nstep 0")


def test_real_vitest_and_typescript_logs(shared):
    logs = (shared / "exports" / "hook-logs").glob("*.log")
    reports = {log.stem: digest_of(log.read_text(encoding="utf-8")) for log in logs}
    failures = re.findall(r"FAIL .* > records event \d-\d\nAssertionError: expected 4", reports["many"])
    assert len(set(failures)) == 49 and "49 failed | 630 passed" in reports["many"]
    assert "Cannot find module './money'" in reports["tsc"] and UNNAMED in reports["tsc"]
    assert "Cannot find module './gone.js'" in reports["suite"] and "refused the login" in reports["suite"]
    assert "(reading 'total')" in reports["unhandled"]


def test_the_users_own_frame_comes_before_a_librarys():
    frames = "".join(f'  File "/env/site-packages/orm/query.py", line {n} in run\n' for n in range(900))
    own = '  File "/shop/test_orders.py", line 9 in test_import\n'
    assert own in digest_of(f"a.py Fatal Python error: Aborted\n{frames}{own}{frames}")


def test_the_lines_that_differ_come_before_the_rest_of_a_long_diff():
    same = "".join(f"E           {n},\n" for n in range(2_000))
    differ = "E         -     280,\nE         +     -1,\n"
    assert differ in digest_of(f"____ test_list ____\n{same}{differ}{same}")


def test_what_follows_the_last_passing_test_is_shown_whatever_it_says():
    ending = "the licence has run out\n" + "tidying up\n" * 100
    assert ending.strip() in digest_of(NOISE + ending)


def test_a_long_reason_is_not_cut_while_there_is_room():
    reason = f'    Received: "{"a" * 900}X{"a" * 900}"'
    assert reason in digest_of(f"{NOISE}  ● text\n\n{reason}\nPASS b.test.js\n{NOISE}")


def test_a_log_of_nothing_but_failures_fits_under_claude_codes_cap():
    report = digest_of(f"E   {'x' * 900}\n" * 10_000 + "10000 failed in 3s\n")
    assert len(report) < 10_000
    assert "10000 failed in 3s" in report


def test_terminal_codes_are_removed_and_their_text_is_kept():
    log = "\x1b[38:5:9m\x1b]8;;file:///a.js\x1b\\a.js\x1b]8;;\a\x1b(B\x1b[m failed\n"
    assert digest_of(log, piece=7) == "a.js failed"


@pytest.mark.parametrize("log", ["ok\n" * 3_000, "x" * 9_000 + "\n"], ids=["many lines", "one long line"])
def test_any_log_that_fits_is_shown_whole(log):
    assert digest_of(log, piece=1_000) + "\n" == log


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["ok\n" * 9, "E   no\r\n", "\x1b[31m--- FAIL: A\n", "ERROR x\n", "\n"]), max_size=20
    ),
    st.integers(1, 50),
)
def test_the_report_does_not_depend_on_how_the_log_arrives(parts, piece):
    log = NOISE[:10_000] + "".join(parts) + "ok\n" * 30
    assert digest_of(log, piece=piece) == digest_of(log)


@pytest.mark.parametrize("piece", ["x" * 50_000, f"E   {'x' * 95}\n" * 500], ids=["endless line", "failures"])
def test_memory_does_not_grow_with_the_log(piece):
    digest = Digest()
    tracemalloc.start()
    for _ in range(100):
        digest.feed(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * len(piece)  # A fifth of the log.


@pytest.mark.parametrize("labels", [("    Expected: ", "    Received: "), ("    + ", "    - ")])
def test_two_long_values_are_shown_where_they_differ(labels):
    values = [f'"{"x" * 6_000}{middle}{"y" * 6_000}"' for middle in ("tax=19", "tax=7")]
    shown = output_filter.shorten("  ● the page\n\n" + "\n".join(map(str.__add__, labels, values)) + "\n")
    assert "xtax=19y" in shown and "xtax=7y" in shown
