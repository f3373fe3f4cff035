"""What can be checked of the lessons as they are saved. tests/claims/ executes them."""

import ast
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from executed import Lesson, execute

from ctxlab import course as exercises
from ctxlab.cli import main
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
    assert all(part in code for part in ("predict(", ".reveal(", '.check("")'))
    assert not re.search(r"widget-view|NBVAL_|nbval-|\"stderr\"|/(home|root|tmp|Users)/", text)
    for output in (
        output for cell in cells for output in cell.outputs if "image/png" in output.get("data", {})
    ):
        assert re.search(
            r"(?i)recorded|simulated|calculated|counted|published|logged|measured|invented",
            output.data["text/plain"],
        )


@each_lesson
def test_it_keeps_the_conventions(lesson):
    cells = [cell for cell in nbformat.read(lesson, 4).cells if cell.cell_type == "code"]
    code = "\n".join(cell.source for cell in cells)
    assert not any("parameters" in cell.metadata.get("tags", []) for cell in cells[1:])
    assert "views.short_errors()" in code
    nodes = list(ast.walk(ast.parse(code)))
    assert not any(isinstance(node, ast.Assert) for node in nodes)
    assert "shipped" not in [node.id for node in nodes if isinstance(node, ast.Name)]
    assert len(re.findall(r"^(?:from|import) ctxlab", code, re.MULTILINE)) <= 5
    assert sum(len(cell.source.splitlines()) <= 12 for cell in cells) >= 0.75 * len(cells)
    images = [output.get("data", {}).get("image/png") for cell in cells for output in cell.outputs]
    assert len(list(filter(None, images))) == len(set(filter(None, images)))


@each_lesson
def test_two_prices_are_not_typeset_as_a_formula(lesson):
    """JupyterLab pairs even escaped dollar signs, unless each is inside an element of its own."""
    for cell in nbformat.read(lesson, 4).cells:
        if cell.cell_type == "markdown":
            assert cell.source.replace(r"<span>\$</span>", "").count(r"\$") < 2


@pytest.mark.parametrize("exercise", EXERCISES.values(), ids=EXERCISES)
def test_an_exercise_accepts_its_answer_and_explains_each_miss(exercise):
    expected = exercise.expected()
    typed = (
        expected if isinstance(expected, str) else f"{expected:,}" if expected % 1 == 0 else f"{expected:.5f}"
    )
    assert exercise.feedback(expected).startswith("Right")
    assert exercise.feedback(typed).startswith("Right")
    assert exercise.feedback("").startswith("Not tried")
    for miss, cause in exercise.misses().items():
        assert exercise.feedback(miss) == f"Not {miss!r}. {cause}"


@pytest.fixture
def changed_facts(tmp_path, monkeypatch):
    """Lesson 00 beside a scratch copy of the package, in which a price and a recorded answer differ."""
    shutil.copytree(PACKAGE, tmp_path / "ctxlab")
    changes = {
        "accounting/models.toml": ("output = 40", "output = 41"),
        "recordings/rot/*.jsonl": ('"The pilot lives in Lisbon."', '"The pilot lives in Oslo."'),
    }
    for files, (old, new) in changes.items():
        for path in (tmp_path / "ctxlab").glob(files):
            path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return Path(shutil.copy(shipped()[0], tmp_path))


def test_a_changed_fact_turns_nbval_red_in_just_the_cells_that_show_it(changed_facts):
    command = [sys.executable, "-m", "pytest", "--nbval", changed_facts.name]
    result = subprocess.run(command, cwd=changed_facts.parent, capture_output=True, text=True)
    assert re.search(r"\b3 failed, \d+ passed", result.stdout), result.stdout
    assert "$41.000" in result.stdout and "Oslo" in result.stdout


def test_a_changed_fact_shows_in_the_comparison_that_the_claims_make(changed_facts):
    execute(changed_facts, changed_facts.parent / "run", try_controls=False)
    changed = Lesson(changed_facts, changed_facts.parent / "run").changed_cells()
    assert len(changed) == 3 and "$41.000" in str(changed) and "Oslo" in str(changed)


@pytest.mark.system
@each_lesson
def test_running_every_cell_twice_is_harmless(lesson, tmp_path):
    notebook = nbformat.read(lesson, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(cell.source) for cell in cells for _ in range(2)]
    nbformat.write(notebook, tmp_path / lesson.name)
    assert main(["run", str(tmp_path / lesson.name), "--out", str(tmp_path / "out")]) == 0


def test_an_answer_typed_with_a_comma_is_asked_for_again(capsys):
    EXERCISES["rot.sonnet_effective_length"].check(32, 768)
    assert "Python reads a comma" in capsys.readouterr().out
