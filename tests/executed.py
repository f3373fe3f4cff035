"""Runs a lesson as `ctxlab run` does, and keeps its outputs and its variables for the tests of its claims."""

import gc
import html
import os
import pickle
import re
import subprocess
import sys
import traceback
from functools import cached_property
from pathlib import Path

import cloudpickle
import nbformat

TESTS = Path(__file__).parent
LAST_CELL = """
import sys as _sys
_sys.path.append({tests!r})
from executed import after_the_lesson as _after
_after(globals(), {folder!r}, {try_controls})
"""


def execute(path, folder, try_controls=True):
    notebook = nbformat.read(path, 4)
    last_cell = LAST_CELL.format(tests=str(TESTS), folder=str(folder), try_controls=try_controls)
    notebook.cells.append(nbformat.v4.new_code_cell(last_cell))
    for name in ("work", "home", "variables"):
        (folder / name).mkdir(parents=True)
    nbformat.write(notebook, folder / path.name)
    run = subprocess.run(
        [sys.executable, "-m", "ctxlab", "run", folder / path.name],
        cwd=folder / "work",
        env=os.environ | {"CTXLAB_HOME": str(folder / "home")},
        capture_output=True,
        text=True,
    )
    (folder / "problem").write_text(run.stdout + run.stderr if run.returncode else "", encoding="utf-8")


class Lesson:
    """An executed lesson. Its variables and functions are attributes. Clients and widgets become None."""

    def __init__(self, path, folder):
        self.saved_file, self.run_folder = path, folder
        problem = (folder / "problem").read_text(encoding="utf-8")
        assert not problem, problem
        self.html_file = folder / "work" / "ctxlab-out" / f"{path.stem}.html"

    def __getattr__(self, name):
        file = self.run_folder / "variables" / name.encode().hex()
        if not file.exists():
            raise AttributeError(f"{self.saved_file.stem} has no variable {name} that can be pickled")
        setattr(self, name, pickle.loads(file.read_bytes()))
        return getattr(self, name)

    @cached_property
    def notebook(self):
        notebook = nbformat.read(self.html_file.with_suffix(".ipynb"), 4)
        notebook.cells.pop()
        return notebook

    def changed_cells(self):
        """The comparison that strict nbval makes: (source, saved outputs, new outputs) where they differ."""
        pairs = zip(nbformat.read(self.saved_file, 4).cells, self.notebook.cells, strict=True)
        cells = [(saved.source, comparable(saved), comparable(new)) for saved, new in pairs]
        return [(source, saved, new) for source, saved, new in cells if saved != new]

    @cached_property
    def prose(self):
        """The Markdown cells on one line, with dollar signs as a reader sees them."""
        text = " ".join(cell.source for cell in self.notebook.cells if cell.cell_type == "markdown")
        return " ".join(re.sub(r"</?span>", "", text).replace(r"\$", "$").split())

    @cached_property
    def output(self):
        """What the cells showed, on one line: text, tables, and each figure's title and caption."""
        outputs = [output for cell in self.notebook.cells for output in cell.get("outputs", [])]
        texts = [output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs]
        return " ".join(" ".join(texts).split())


def figures_in(text):
    """The numbers in a sentence, in order: "2,000 at $2.50 is 5%" gives [2000, 2.5, 5]."""
    found = re.findall(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?", html.unescape(text))
    return [float(number.replace(",", "")) for number in found]


def comparable(cell):
    """A cell's outputs as nbval compares them: all but the bytes of images, with each stream joined up."""
    streams, shown = {}, []
    for output in cell.get("outputs", []):
        if output.output_type == "stream":
            streams[output.name] = streams.get(output.name, "") + output.text
        else:
            data = output.get("data", {"error": output.get("evalue")})
            shown.append({kind: "" if kind == "image/png" else value for kind, value in data.items()})
    return streams, shown


# The rest runs in the lesson's own kernel, after its last cell.


def after_the_lesson(variables, folder, try_controls):
    for name, value in list(variables.items()):
        if not name.startswith("_") and name not in ("In", "Out", "exit", "quit", "get_ipython", "open"):
            _keep(value, Path(folder, "variables", name.encode().hex()))  # Some file systems ignore case.
    for explorer in explorers() if try_controls else ():
        try_the_ends(explorer)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        homes = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
        is_client = type(value).__name__ in ("Anthropic", "AsyncAnthropic")
        return (_nothing, ()) if is_client or "ipywidgets" in homes else super().reducer_override(value)


def _nothing():
    return None


def _keep(value, path):
    try:
        with path.open("wb") as file:
            _Pickler(file).dump(value)
    except (TypeError, pickle.PicklingError):  # Such as a lock. A test that asks for it is told so.
        path.unlink()


def explorers():
    from ctxlab.views.controls import Explorer

    return [found for found in gc.get_objects() if type(found) is Explorer]


def ends_of(control):
    if hasattr(control, "options"):
        return control.options[0][1], control.options[-1][1]
    return control.low, control.high


def extremes(explorer):
    """Each control at each of its ends, then all at their first and all at their last."""
    start = explorer.values()
    ends = {name: ends_of(control) for name, control in explorer.controls.items()}
    cases = [start | {name: end} for name, pair in ends.items() for end in pair]
    cases += [{name: pair[side] for name, pair in ends.items()} for side in (0, 1)]
    return [case for index, case in enumerate(cases) if case != start and case not in cases[:index]]


def try_the_ends(explorer):
    """A headless run never moves a control. At every end there must be a result, or our own refusal."""
    from ctxlab.views.controls import _bundle
    from ctxlab.views.results import parts_of

    for case in extremes(explorer):
        try:
            texts = [_bundle(part)["text/plain"] for part in parts_of(explorer.function(**case))]
        except ValueError as error:
            frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
            ours = frame.f_globals["__name__"].startswith(("ctxlab", "__main__"))
            if not ours or "raise " not in traceback.extract_tb(error.__traceback__)[-1].line:
                raise AssertionError(f"{explorer.function.__name__} fails at {case}: {error}") from error
        else:
            assert not re.search(r"\b(nan|inf)\b", " ".join(texts)), (case, texts)
