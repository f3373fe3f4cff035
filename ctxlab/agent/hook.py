"""`ctxlab hook`: a Claude Code PreToolUse hook that sends test output through the output filter.

It runs before every shell command, so it imports only a little of the standard library.
"""

import json
import re
import shlex
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

USAGE = """\
usage: ctxlab hook [--settings]

A Claude Code PreToolUse hook: reads an event as JSON and answers in JSON. Plain pytest,
npm test and go test commands are rewritten to print their failures and save the full log.

  --settings  print the hook's entry and permission rules for settings.json; no file is changed"""

MAX_EVENT_BYTES = 1_000_000
MAX_COMMAND_CHARACTERS = 50_000  # shlex takes seconds to split a much longer one.
MAX_CONFIG_CHARACTERS = 1_000_000

# Claude Code checks each part of a rewritten command against its permission rules. These two parts never
# vary, so exact rules allow them and nothing else. A subshell or a `$?` would prompt whatever the rules say.
KEEP_STATUS = "set -o pipefail"
# -I keeps the project's own modules and PYTHONPATH out of the filter.
FILTER = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("output_filter.py"))])

# One command: words and quoted strings, with no operator, redirection, comment or substitution.
PLAIN_COMMAND = re.compile(
    r"""(?:[^\n\r\0;&|<>(){}`$#\\'"]|\\[^\n\r\0]|'[^'\n\r\0]*'|"(?:[^"\n\r\0`$\\]|\\[^\n\r\0]|\$(?="))*+")++"""
)
TEST_COMMAND = re.compile(
    r"""
    (?: env\ | time\ | \w+=\S*\ | timeout\ [\d.]+[smh]?\ )*
    (?: (?:uv|poetry|pipenv|pdm|hatch|pixi)\ run\ # Then options. `--with pytest` does not run pytest.
        (?: (?:--with[\w-]*|--extra|--group|--package|--project|--directory|--python|-p)\ \S+\ | -\S+\ )*+
    )?
    (?:[^\s=]*/)?
    (?: py\.?test(?:-3)?
      | (?:python[\d.]*|py)\ (?:-[BEIOPSsu\d.]+\ |-[WX]\ ?\S+\ )*-m\ ?(?:coverage\ run\ -m\ )?pytest
      | coverage\ run\ -m\ pytest
      | npm\ (?:--silent\ |-s\ |(?:--prefix|--workspace|-w)[=\ ]\S+\ )*
        (?:t|tst|test|run(?:-script)?\ (?:--silent\ |-s\ )?test(?::\S+)?)
      | (?:pnpm|yarn)\ (?:run\ )?test(?::\S+)?
      | go\ test
    )(?:\ |$)
    """,
    re.VERBOSE,
)
# With these the command never ends, waits for a person, or prints a listing that is itself the answer.
NOT_A_TEST_RUN = re.compile(
    r"""
    (?: -h | -V | --?help | --version | --co | --collect-?only | --fixtures(?:-per-test)? | --markers
      | --setup-plan | --cache-show | --listTests | --showConfig | --?json | -list | -bench | -fuzz
      | --pdb | --trace | --inspect(?:-brk|-wait)? | --looponfail | --ui | --open | --interactive
      | --(?:auto-)?watch(?:All|-all|-path)? | \S+:(?:watch|ui|debug|dev|tdd|open)(?:[:-]\S*)?
    )(?:=(?!false).*)?
    """,
    re.VERBOSE,
)
LOOPING_PYTEST = re.compile(r"(?:^| )-[lqsvx]*f[lqsvx]*(?: |$)")
WATCHING_SCRIPT = re.compile(
    r"(?:^| )(?:-w|watch|nodemon|chokidar|onchange|vitest dev|cypress open)(?: |$)"
    # These watch unless they are told not to.
    r"|^(?!.*(?:CI[= ](?:true|1)|--watch(?:All)?=false|--no-watch|--single-run))"
    r".*(?:(?:react-scripts|craco|react-app-rewired|\bng) test|karma start)"
)
WORKSPACE = re.compile(r" (?:--prefix|--workspace|-w)[= ](\S+)")
ADDOPTS = re.compile(r"^addopts *=(.*(?:\n[ \t].*)*)", re.MULTILINE)
PYTEST_CONFIGS = ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
MANAGED_SETTINGS = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))


def is_plain_test_run(command: str, folder: Path | None) -> bool:
    if len(command) > MAX_COMMAND_CHARACTERS or not PLAIN_COMMAND.fullmatch(command):
        return False
    words = shlex.split(command)
    line = " ".join(re.sub(r"\s", "_", word) for word in words)
    if not (runner := TEST_COMMAND.match(line)):
        return False
    if manager := re.search(r"\b(npm|pnpm|yarn) ", runner[0]):
        options, watching = script_options(line, manager[1], folder), WATCHING_SCRIPT
    elif runner[0].rstrip().endswith("go test"):
        return not any(map(NOT_A_TEST_RUN.fullmatch, words))
    else:
        options, watching = pytest_options(words, folder), LOOPING_PYTEST
    return not watching.search(" ".join(options)) and not any(map(NOT_A_TEST_RUN.fullmatch, words + options))


def pytest_options(words: list[str], folder: Path | None) -> list[str]:
    """The command's words, and those that PYTEST_ADDOPTS or the project's `addopts` adds."""
    added = [word.partition("=")[2] for word in words if word.startswith("PYTEST_ADDOPTS=")]
    for name in PYTEST_CONFIGS:
        added += ADDOPTS.findall(nearest(name, folder))
    return words + re.findall(r"[^\s\"',\[\]]+", " ".join(added))


def script_options(line: str, manager: str, folder: Path | None) -> list[str]:
    """The command's words, and those of each script in package.json that it leads to."""
    own, _, passed_on = line.partition(" -- ")
    if manager == "npm" and (workspace := WORKSPACE.search(own)):  # To npm itself, -w means a workspace.
        own, folder = WORKSPACE.sub("", own), folder and folder / workspace[1]
    words = ["test" if word in ("t", "tst") else word for word in f"{own} {passed_on}".split()]
    try:
        scripts = dict(json.loads(nearest("package.json", folder))["scripts"])
    except (ValueError, LookupError, TypeError):
        return words
    for word in words:  # The list grows as it is read, so a script that calls another is followed.
        words += re.findall(r"[^\s\"';&|]+", str(scripts.pop(word, "")))
    return words


def nearest(name: str, folder: Path | None) -> str:
    """The text of the file with this name in `folder` or the closest one above it, if there is one."""
    for place in (folder, *folder.parents) if folder else ():
        if (place / name).is_file():
            return text_of(place / name)
    return ""


def text_of(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_CONFIG_CHARACTERS)


def claude_codes_settings(folder: Path, transcript: Path) -> list[Path]:
    """The files that may apply. The user's own are beside the `projects` folder that holds the transcript."""
    homes = [place / ".claude" for place in (folder, *folder.parents)]
    homes += [place.parent for place in transcript.parents if place.name == "projects"]
    files = [home / name for home in homes for name in ("settings.json", "settings.local.json")]
    for place in MANAGED_SETTINGS:
        files += [place / "managed-settings.json", *place.glob("managed-settings.d/*.json")]
    return files


def runs_outside_the_sandbox(command: str, files: list[Path]) -> bool:
    """Whether `sandbox.excludedCommands` may cover it. It would not cover the parts that the hook adds.

    Claude Code looks past variables and wrappers such as `timeout`, so a pattern may start at any word.
    """
    patterns: list[object] = []
    for file in files:
        with suppress(OSError, ValueError, LookupError, TypeError):
            patterns += json.loads(text_of(file))["sandbox"]["excludedCommands"]
    starts = (re.sub(r"[: ]\*$", "", str(pattern)).replace("[", "[[]") for pattern in patterns)
    return any(fnmatchcase(f" {command} ", f"* {start} *") for start in starts)


def rewrite(command: str, folder: str | Path | None = ".") -> str | None:
    """The command with its output filtered, or None if it is to be left alone.

    `folder` is where it will run, whose configuration may make it watch. With None, no file is read.
    """
    command = command.strip(" \t\n").removesuffix(" 2>&1")
    if not is_plain_test_run(command, None if folder is None else Path(folder).absolute()):
        return None
    # The test stays a command of its own, word for word, so the user's rules for it apply as before.
    return f"{KEEP_STATUS} && {command} 2>&1 | {FILTER}"


def respond(event: object) -> dict[str, object]:
    """The answer to one event. It never holds a permissionDecision: that stays with the user."""
    match event:
        case {"tool_name": "Bash", "tool_input": {"command": str(command), **other_fields}, **rest}:
            # A background command is read while it runs, and the filter reports only at the end.
            in_background = other_fields.get("run_in_background")
            if in_background or rest.get("hook_event_name", "PreToolUse") != "PreToolUse":
                return {}
            folder, transcript = Path(str(rest.get("cwd", "."))), rest.get("transcript_path")
            if not (filtered := rewrite(command, folder)):
                return {}
            files = claude_codes_settings(folder, Path(str(transcript))) if transcript else []
            if not runs_outside_the_sandbox(command, files):
                updated = {"command": filtered, **other_fields}
                return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": updated}}
    return {}


def settings() -> dict[str, object]:
    """What to merge into Claude Code's settings.json."""
    # The interpreter that FILTER names: under another of its names, the hook's command would miss the rule.
    command = shlex.join([sys.executable, "-P", "-m", "ctxlab", "hook"])
    hook = {"type": "command", "command": command, "timeout": 10}
    return {
        "hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [hook]}]},
        "permissions": {"allow": [f"Bash({KEEP_STATUS})", f"Bash({FILTER})"]},
    }


def read_event(argv: list[str]) -> object:
    if argv:
        raise ValueError(f"unknown arguments {shlex.join(argv)}; see ctxlab hook --help")
    data = sys.stdin.buffer.read(MAX_EVENT_BYTES + 1)
    if len(data) > MAX_EVENT_BYTES:
        raise ValueError(f"the event is over {MAX_EVENT_BYTES:,} bytes")
    return json.loads(data)


def main(argv: list[str]) -> int:
    """Always 0. Status 2 would block the user's command, which is why argparse is not used."""
    if argv == ["--settings"]:
        print(json.dumps(settings(), indent=2))
    elif argv in (["-h"], ["--help"]) or (not argv and sys.stdin.isatty()):
        print(USAGE)
    else:
        try:
            answer = respond(read_event(argv))
        except (ValueError, RecursionError, OSError) as error:
            print(f"ctxlab hook: command left unchanged: {error}", file=sys.stderr)
            answer = {}
        print(json.dumps(answer))
    return 0
