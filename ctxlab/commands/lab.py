"""`ctxlab lab`: open the learner's own copy of the lessons."""

import argparse
import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from ctxlab.commands.notebooks import own_kernel, shipped


def copy_lessons(folder: Path) -> list[Path]:
    """Copy in the lessons that are missing. Returns those left alone that differ from the shipped ones."""
    folder.mkdir(parents=True, exist_ok=True)
    differing = []
    for lesson in shipped():
        target, content = folder / lesson.name, lesson.read_bytes()
        if not os.path.lexists(target):
            draft = folder / f".{lesson.name}.{os.getpid()}"
            draft.write_bytes(content)
            draft.rename(target)
        elif not target.is_file() or target.read_bytes() != content:
            differing.append(target)
    return differing


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ctxlab lab",
        description="Copy the lessons to DIR, never over an existing file, and open JupyterLab there. "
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
    if kept := copy_lessons(folder):
        print(
            f"Kept your version of {', '.join(p.stem for p in kept)}. Rename one to get a fresh copy.",
            flush=True,
        )

    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    command.append(f"--LabApp.default_url=/lab/tree/{shipped()[0].name}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # As in a container, where there is no other user.
        command.append("--ServerApp.allow_root=True")
    with own_kernel(), subprocess.Popen([*command, *for_jupyter]) as jupyter:
        # Ctrl-C reaches Jupyter too, which asks before it stops.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: jupyter.terminate())
        return jupyter.wait()
