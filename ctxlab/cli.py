"""The `ctxlab` command. Each subcommand is imported only when it is used."""

import sys
from importlib import import_module

from ctxlab import __version__

USAGE = """\
usage: ctxlab COMMAND [options]

  lab [DIR]                          copy the lessons to DIR and open them in JupyterLab
  run [LESSON...] [-p NAME VALUE]    run lessons with papermill, and write notebooks and HTML
  audit PATH... [--json]             explain the bill in an agent's logs, and say what to change
  serve [-- COMMAND]                 answer any agent's requests on loopback, and report what they cost
  verify [PATH] | --live             check the simulator against your recordings, or probe its rules
  hook                               Claude Code hook that shortens test output

`ctxlab COMMAND --help` says more."""

_COMMANDS = {
    "lab": "ctxlab.commands.lab",
    "run": "ctxlab.commands.run",
    "audit": "ctxlab.audit.command",
    "serve": "ctxlab.commands.serve",
    "verify": "ctxlab.commands.verify",
    "hook": "ctxlab.agent.hook",
}


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"ctxlab {__version__}" if command == "--version" else USAGE)
        return 0
    if command not in _COMMANDS:
        print(f"ctxlab: no such command: {command}\n\n{USAGE}", file=sys.stderr)
        return 2
    try:
        status: int = import_module(_COMMANDS[command]).main(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return 141
    except (ValueError, OSError) as error:
        print(f"ctxlab {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
