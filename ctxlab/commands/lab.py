"""`ctxlab lab`: open the learner's own copy of the lessons."""

import argparse
import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from ctxlab.commands.copies import update
from ctxlab.commands.notebooks import own_kernel, shipped


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ctxlab lab",
        description="Copy the lessons to DIR, or update the copies that you have not changed, and open "
        "JupyterLab there. "
        "Other options, such as --browser=firefox, go to JupyterLab.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", nargs="?", default="ctxlab-lessons", metavar="DIR")
    parser.add_argument("--port", type=int, help="the port to listen on")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    arguments, for_jupyter = parser.parse_known_args(argv)
    for option, following in pairwise(argv):
        if option in for_jupyter and "=" not in option and following == arguments.folder:
            parser.error(f"write {option}={following}, or put DIR before {option}")
    for_jupyter += [f"--port={arguments.port}"] if arguments.port is not None else []
    for_jupyter += ["--no-browser"] if arguments.no_browser else []
    folder = Path(arguments.folder).expanduser().absolute()
    for news in update(folder, shipped()):
        print(news, flush=True)

    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    command.append(f"--LabApp.default_url=/lab/tree/{shipped()[0].name}")
    command.append("--ServerApp.jpserver_extensions=ctxlab.commands.stills=True")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # As in a container, where there is no other user.
        command.append("--ServerApp.allow_root=True")
    with own_kernel(), subprocess.Popen([*command, *for_jupyter]) as jupyter:
        # Ctrl-C reaches Jupyter too, which asks before it stops.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: jupyter.terminate())
        return jupyter.wait()
