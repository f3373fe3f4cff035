"""How long the lessons take offline, and how long each control takes to redraw."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from ctxlab.commands.notebooks import KERNEL, own_kernel, shipped

# Run last in each lesson's kernel: moves every control to each end and back, as a reader would.
MOVE_CONTROLS = """
import gc, json, statistics, time
from ctxlab.views.controls import Panel

def redraw(control, value):
    start, samples = control.value, []
    for _ in range(3):
        began = time.perf_counter()
        control.value = value
        samples.append(time.perf_counter() - began)
        control.value = start
    return statistics.median(samples)

print(json.dumps([
    (max(redraw(control, control.options[end][1]) for end in (0, -1)), name)
    for panel in gc.get_objects() if type(panel) is Panel
    for name, control in getattr(panel, "controls", {}).items()
]))
"""


def seconds(*command: str, folder: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *command], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def slowest_control(lesson: Path, folder: str) -> str:
    notebook = nbformat.read(lesson, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(MOVE_CONTROLS))
    NotebookClient(notebook, timeout=600, kernel_name=KERNEL).execute(cwd=folder)
    times = json.loads(notebook.cells[-1].outputs[-1].text)
    return (
        f"{len(times)} controls, slowest {max(times)[0] * 1e3:.0f} ms ({max(times)[1]})"
        if times
        else "no sliders"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, own_kernel():
        floor = seconds("-c", "import anthropic, ipywidgets, matplotlib.figure, pandas", folder=scratch)
        for name, lessons in {"02_context_rot": ["02_context_rot"], "all lessons": []}.items():
            taken = seconds("-m", "ctxlab", "run", *lessons, folder=scratch)
            print(f"{name}: {taken:.1f} s, {taken / floor:.1f}x importing the libraries once ({floor:.1f} s)")
        for path in shipped():
            print(f"{path.stem}: {slowest_control(path, scratch)}")
