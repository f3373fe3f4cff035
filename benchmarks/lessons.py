"""How long the lessons take offline, and the CPU time of each control's redraw.

python benchmarks/lessons.py [LESSON...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from ctxlab.commands.notebooks import KERNEL, find, own_kernel, shipped

# Run last in each lesson's kernel. Every value is new to the kernel, as what a reader types would be.
MOVE_CONTROLS = """
import gc, json, statistics, time
from ctxlab.views.controls import Explorer, Number

def redraws(control, values):
    start, samples = control.value, []
    for value in values:
        if value != start:
            began = time.process_time()
            control.value = value
            samples.append(time.process_time() - began)
            control.value = start
    return samples or [0]

def measure(name, control):
    if isinstance(control, Number):
        near = [min(max(control.value * times, control.low), control.high) for times in (0.6, 1.3, 1.9)]
        near, ends = [round(value) if control.whole else value for value in near], (control.low, control.high)
    else:
        choices = [value for _, value in control.options]
        near, ends = choices[:4], choices[-1:]
    return name, statistics.median(redraws(control, near)), max(redraws(control, ends))

explorers = [found for found in gc.get_objects() if type(found) is Explorer]
print(json.dumps([measure(*named) for explorer in explorers for named in explorer.controls.items()]))
"""


def seconds(*command: str, folder: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *command], cwd=folder, check=True)
    return time.perf_counter() - began


def slowest_control(lesson: Path, folder: str) -> str:
    notebook = nbformat.read(lesson, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(MOVE_CONTROLS))
    NotebookClient(notebook, timeout=600, kernel_name=KERNEL).execute(cwd=folder)
    times = json.loads(notebook.cells[-1].outputs[-1].text)
    if not times:
        return "no controls"
    usual, at_limit = (max(times, key=lambda row: row[column]) for column in (1, 2))
    return (
        f"{len(times)} controls; slowest near its start {usual[1] * 1e3:.0f} ms ({usual[0]}), "
        f"at a limit {at_limit[2] * 1e3:.0f} ms ({at_limit[0]})"
    )


if __name__ == "__main__":
    chosen = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch, own_kernel():
        os.environ["CTXLAB_HOME"] = scratch
        floor = seconds("-c", "import anthropic, ipywidgets, matplotlib.figure, pandas", folder=scratch)
        taken = seconds("-m", "ctxlab", "run", *chosen, folder=scratch)
        print(f"ctxlab run: {taken:.1f} s, {taken / floor:.1f}x importing the libraries once ({floor:.1f} s)")
        for path in map(find, chosen) if chosen else shipped():
            print(f"{path.stem}: {slowest_control(path, scratch)}", flush=True)
