"""What can be checked of the lessons as they are saved. tests/claims/ executes them."""

import os
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module

import nbformat
import pytest

from ctxlab import course as exercises
from ctxlab.commands.notebooks import shipped
from ctxlab.course.exercise import Exercise
from ctxlab.paths import PACKAGE

each_lesson = pytest.mark.parametrize("lesson", shipped(), ids=lambda path: path.stem)
EXERCISES = {
    f"{module.name}.{name}": value
    for module in pkgutil.iter_modules(exercises.__path__)
    for name, value in vars(import_module(f"{exercises.__name__}.{module.name}")).items()
    if isinstance(value, Exercise)
}


@each_lesson
def test_it_is_saved_whole_and_reads_without_a_kernel(lesson):
    """nbval passes a notebook that was saved unexecuted, so that is checked here."""
    cells = [cell for cell in nbformat.read(lesson, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    code, text = "\n".join(cell.source for cell in cells), lesson.read_text(encoding="utf-8")
    assert all(part in code for part in ("predict(", ".reveal(", ".check(None)"))
    assert not re.search(r"widget-view|NBVAL_|nbval-|\"stderr\"|/home/|/root/|/tmp/|/Users/", text)
    for output in (
        output for cell in cells for output in cell.outputs if "image/png" in output.get("data", {})
    ):
        assert re.search(
            r"(?i)recorded|simulated|calculated|counted|published|logged|measured|invented",
            output.data["text/plain"],
        )


@each_lesson
def test_two_prices_are_not_typeset_as_a_formula(lesson):
    """JupyterLab pairs even escaped dollar signs, unless each is inside an element of its own."""
    for cell in nbformat.read(lesson, 4).cells:
        if cell.cell_type == "markdown":
            assert cell.source.replace(r"<span>\$</span>", "").count(r"\$") < 2


@pytest.mark.parametrize("exercise", EXERCISES.values(), ids=EXERCISES)
def test_an_exercise_accepts_its_answer_and_explains_each_miss(exercise):
    assert exercise.feedback(exercise.expected()).startswith("Right")
    assert exercise.feedback(None).startswith("Not tried")
    for miss, cause in exercise.misses().items():
        assert exercise.feedback(miss) == f"Not {miss!r}. {cause}"


@pytest.mark.parametrize(
    ("files", "old", "new", "lesson", "sign"),
    [
        ("accounting/models.toml", "output = 40", "output = 41", "00_start_here", "41.000"),
        (
            "recordings/rot/*.jsonl",
            '"The pilot lives in Lisbon."',
            '"The pilot lives in Oslo."',
            "02_context_rot",
            "Oslo",
        ),
    ],
    ids=["price", "recorded answer"],
)
def test_a_changed_fact_turns_the_notebook_check_red(tmp_path, files, old, new, lesson, sign):
    """The change is made to a scratch copy of the package, which the kernel then imports."""
    shutil.copytree(PACKAGE, tmp_path / "ctxlab")
    shutil.copy(PACKAGE.parent / "notebooks" / f"{lesson}.ipynb", tmp_path)
    for path in (tmp_path / "ctxlab").glob(files):
        path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "--nbval", "-x", f"{lesson}.ipynb"]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "Cell outputs differ" in result.stdout and sign in result.stdout
