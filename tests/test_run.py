"""`ctxlab run` and `ctxlab lab`, on small notebooks."""

import json
import signal
import subprocess
import sys
import threading
import time

import ipywidgets
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from ctxlab.cli import main
from ctxlab.commands import run as run_command
from ctxlab.commands.notebooks import find, shipped
from ctxlab.commands.run import assign
from ctxlab.commands.stills import keep_stills
from ctxlab.views.controls import Panel

PARAMETERS = """\
live = True
name = "a"
count: int = 3
budget_usd = None
lengths = None
recordings = None
tasks = ["a"]"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def notebook(name, *cells):
        first = new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})
        kernel = {"kernelspec": {"name": "someone-elses", "display_name": "x", "language": "python"}}
        nbformat.write(new_notebook(cells=[first, *map(new_code_cell, cells)], metadata=kernel), name)
        return tmp_path / name

    return notebook


def test_parameters_arrive_with_their_types(write):
    given = {"live": "false", "name": "007", "count": "1_000", "budget_usd": "0.5", "lengths": "1000,2000"}
    lesson = write("a.ipynb")
    expected = {"live": False, "name": "007", "count": 1_000, "budget_usd": 0.5, "lengths": [1_000, 2_000]}
    assert assign([lesson], given) == {lesson: expected}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.ipynb", "-p", "liev", "true"], "unknown parameter liev"),
        (["a.ipynb", "-p", "live", "nope"], "true or false"),
        (["a.ipynb", "-p", "budget_usd", "$5"], "must be a number"),
        (["a.ipynb", "--out", "."], "would overwrite"),
        (["99_nothing"], "02_context_rot"),
        ([__file__], "not a notebook"),
    ],
)
def test_bad_arguments_fail_before_anything_runs(write, capsys, arguments, cause):
    before = write("a.ipynb").read_bytes()
    assert main(["run", *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert find("a.ipynb").read_bytes() == before


def test_lessons_share_one_budget(write):
    assigned = assign([write("a.ipynb"), write("b.ipynb")], {"budget_usd": "3"})
    assert [values["budget_usd"] for values in assigned.values()] == [1.5, 1.5]


def test_every_kind_of_failure_fails_and_the_rest_still_run(write, capsys, tmp_path):
    write("raises.ipynb", "1 / 0")
    write("hangs.ipynb", "import time; time.sleep(600)")
    write("exits.ipynb", "raise SystemExit(0)", "print('never reached')")
    write("hides.ipynb", "import ipywidgets\nwith (out := ipywidgets.Output()): [][0]")
    write("fine.ipynb", "import sys; print('<b>', sys.executable)")
    names = [f"{name}.ipynb" for name in ("raises", "hangs", "exits", "hides", "fine")]
    assert main(["run", *names, "--timeout", "8"]) == 1
    output = capsys.readouterr()
    assert [line.split()[0] for line in output.out.splitlines()] == ["FAILED"] * 4 + ["ok"]
    assert output.err.splitlines() == [
        "Cell 2 raised ZeroDivisionError: division by zero",
        "A cell timed out after 8 s; --timeout allows more.",
        "SystemExit: 0",
        "IndexError: list index out of range",
    ]
    assert f"&lt;b&gt; {sys.executable}" in (tmp_path / "ctxlab-out" / "fine.html").read_text()


def test_an_output_is_replaced_unless_someone_edited_it(write, tmp_path):
    write("a.ipynb", "count")
    assert main(["run", "a.ipynb"]) == main(["run", "a.ipynb", "-p", "count", "4"]) == 0
    output = tmp_path / "ctxlab-out" / "a.ipynb"
    edited = json.loads(output.read_text())
    edited["cells"][-1]["source"] = "my own notes"
    output.write_text(json.dumps(edited))
    assert main(["run", "a.ipynb"]) == 1
    assert "my own notes" in output.read_text()


@pytest.mark.parametrize(
    ("make", "metadata", "kinds"),
    [(lambda: Panel([], {"text/plain": "a still"}), {}, 1), (ipywidgets.IntSlider, {}, 2),
     (lambda: Panel([], {"text/plain": "a still"}), {"widgets": {"state": {}}}, 2)],
)  # fmt: skip
def test_only_our_own_widget_is_saved_as_its_still_unless_its_state_is_saved_too(make, metadata, kinds):
    data = make()._repr_mimebundle_()
    keep_stills(
        {"type": "notebook", "content": {"metadata": metadata, "cells": [{"outputs": [{"data": data}]}]}}
    )
    assert len(data) == kinds and "text/plain" in data


def test_a_lesson_is_found_by_number_or_name():
    assert find("02") == find("context_rot") == find("02_context_rot.ipynb") == shipped()[2]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("recordings", "2027", "2027"),
        ("tasks", "a, b", ["a", "b"]),
        ("tasks", "a", ["a"]),
        ("tasks", "5", [5]),
    ],
)
def test_a_folder_stays_text_and_a_list_stays_a_list(write, name, text, value):
    lesson = write("a.ipynb")
    assert assign([lesson], {name: text})[lesson] == {name: value}


def test_a_page_is_replaced_only_if_it_is_ours_and_is_never_left_stale(write, tmp_path):
    lesson = write("a{b}.ipynb", "import time; time.sleep(count - 3)")
    lesson.write_bytes(b"\xef\xbb\xbf" + lesson.read_bytes())
    page = tmp_path / "ctxlab-out" / "a{b}.html"
    page.parent.mkdir()
    page.write_text("mine")
    assert main(["run", lesson.name]) == 1 and page.read_text() == "mine"
    page.unlink()
    assert main(["run", lesson.name]) == 0
    page.with_suffix(".ipynb").unlink()
    assert main(["run", lesson.name, "-p", "count", "600", "--timeout", "1"]) == 1
    assert not page.exists()


MEET = """
import os, time
open("{}", "w").close()
while not os.path.exists("{}"):
    time.sleep(0.01)
"""


def test_offline_lessons_run_side_by_side(write, monkeypatch):
    """Each waits for the other to have started."""
    lessons = [write("a.ipynb", MEET.format("a", "b")), write("b.ipynb", MEET.format("b", "a"))]
    monkeypatch.setattr(run_command, "shipped", lambda: lessons)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    assert main(["run", "--timeout", "60"]) == 0


@pytest.mark.parametrize("arguments", [["00", "02", "-p", "source", "live"], ["00", "a.ipynb"]])
def test_live_lessons_and_your_own_notebooks_take_turns(write, monkeypatch, arguments):
    write("a.ipynb")
    threads = []
    monkeypatch.setattr(run_command, "execute", lambda *_: threads.append(threading.current_thread()))
    assert main(["run", *arguments]) == 0
    assert threads == [threading.main_thread()] * 2


@pytest.mark.parametrize("arguments", [["a.ipynb", "b.ipynb"], []], ids=["in turn", "in the pool"])
def test_ctrl_c_does_not_move_on_to_the_next_lesson(write, tmp_path, arguments):
    write("a.ipynb", "import time; open('started', 'w'); time.sleep(600)")
    write("b.ipynb", "open('went-on', 'w')")
    code = """
import os, pathlib, signal, sys, ctxlab.cli, ctxlab.commands.run as run
signal.signal(signal.SIGINT, signal.default_int_handler)  # Tests run in the background inherit it ignored.
run.shipped, os.cpu_count = lambda: sorted(pathlib.Path.cwd().glob("*.ipynb")), lambda: 1
sys.exit(ctxlab.cli.main())"""
    with subprocess.Popen([sys.executable, "-c", code, "run", *arguments]) as run:
        while not (tmp_path / "started").exists() and run.poll() is None:
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
    assert run.returncode and (tmp_path / "started").exists() and not (tmp_path / "went-on").exists()


def test_the_value_of_a_jupyter_option_is_not_taken_for_the_folder(write, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["lab", "--browser", "firefox"])
    assert "--browser=firefox" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "value"), [("1e0", "1e0"), ("2027", "2027"), ("none", None)])
def test_a_parameter_annotated_as_text_is_never_read_as_a_number(text, value, tmp_path):
    cell = nbformat.v4.new_code_cell("session: str | None = None", metadata={"tags": ["parameters"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path := tmp_path / "a.ipynb")
    assert assign([path], {"session": text}) == {path: {"session": value}}
    assert assign([find("09")], {"session": text}) == {find("09"): {"session": value}}
