"""`ctxlab lab` over the copies that an earlier version left."""

import json
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from ctxlab.cli import main
from ctxlab.commands.copies import LEDGER, update
from ctxlab.commands.notebooks import shipped

# notebooks/ at ab7ea8e, less the figures' pixels. It is kept here since a shallow clone has no history.
RELEASED = Path(__file__).parent / "data" / "lessons-0.1.0.zip"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "mine"


@pytest.fixture
def start(tmp_path, folder):
    """Start a version of ctxlab whose one lesson says `text`."""

    def version(text):
        nbformat.write(new_notebook(cells=[new_code_cell(text)]), tmp_path / "a.ipynb")
        return list(update(folder, [tmp_path / "a.ipynb"]))

    return version


def edit(path, change=lambda cells: cells.append(new_markdown_cell("my note"))):
    notebook = nbformat.read(path, 4)
    change(notebook.cells)
    nbformat.write(notebook, path)


def texts(folder):
    return {path.name: [c.source for c in nbformat.read(path, 4).cells] for path in folder.glob("*.ipynb")}


def run_and_save(path):
    """What JupyterLab and Windows do to a notebook that nobody types in."""
    notebook = json.loads(path.read_bytes())
    notebook["metadata"] = {"kernelspec": {"name": "python3", "display_name": "Mine"}, "widgets": {}}
    for number, cell in enumerate(notebook["cells"]):
        cell.update(id=f"new-{number}", metadata={"scrolled": True}, source="".join(cell["source"]))
        if cell["cell_type"] == "code":
            cell.update(execution_count=99, outputs=[new_output("stream", text="mine")])
    notebook["cells"].append(new_code_cell())
    path.write_text(json.dumps(notebook, indent=2), encoding="utf-8-sig", newline="\r\n")


def test_the_command_upgrades_a_folder_of_the_released_lessons(folder, monkeypatch, capsys):
    with zipfile.ZipFile(RELEASED) as archive:
        archive.extractall(folder)
    old = sorted(folder.iterdir())
    changed = folder / "03_caching_economics.ipynb"
    edit(changed)
    mine = changed.read_bytes()
    run_and_save(old[2])
    monkeypatch.setattr(sys, "executable", "true")  # In place of JupyterLab.
    monkeypatch.setattr("signal.signal", lambda *_: None)

    assert main(["lab", str(folder)]) == 0
    said = capsys.readouterr().out
    assert len(old) == 11 and changed.read_bytes() == mine
    assert "Kept 03_caching_economics.ipynb" in said and "03_caching_economics.new.ipynb" in said
    assert all(f"Updated {path.name}" in said for path in old if path != changed)
    for lesson in shipped():
        name = f"{lesson.stem}.new.ipynb" if lesson.name == changed.name else lesson.name
        assert (folder / name).read_bytes() == lesson.read_bytes()
    assert len(list(folder.glob("*.ipynb"))) == len(shipped()) + 1

    assert main(["lab", str(folder)]) == 0 and capsys.readouterr().out == ""


def test_a_copy_that_was_only_run_never_loses_its_outputs(start, folder):
    assert start("one") == []
    run_and_save(folder / "a.ipynb")
    saved = (folder / "a.ipynb").read_bytes()
    assert start("one") == [] and (folder / "a.ipynb").read_bytes() == saved
    for number, text in enumerate(("two", "three"), start=1):
        (said,) = start(text)
        assert said.startswith("Updated a.ipynb") and said.endswith(f"earlier-versions/a.{number}.ipynb.")
        assert texts(folder) == {"a.ipynb": [text]}
    assert (folder / "earlier-versions" / "a.1.ipynb").read_bytes() == saved


@pytest.mark.parametrize(
    "change",
    [
        lambda cells: cells[0].update(source="one "),
        lambda cells: cells.append(new_code_cell("mine")),
        lambda cells: cells.clear(),
        lambda cells: cells.insert(0, new_markdown_cell(cells.pop().source)),
    ],
    ids=["typed", "added", "deleted", "retyped"],
)
def test_the_new_version_goes_beside_a_changed_copy_once(start, folder, change):
    start("one")
    edit(folder / "a.ipynb", change)
    mine = texts(folder)
    assert start("one") == [] and texts(folder) == mine
    assert len(start("two")) == 1 and texts(folder) == mine | {"a.new.ipynb": ["two"]}
    (folder / "a.new.ipynb").unlink()
    assert start("two") == [] and texts(folder) == mine


def test_the_version_beside_is_updated_too_unless_it_was_changed(start, folder):
    start("one")
    edit(folder / "a.ipynb")
    start("two")
    run_and_save(folder / "a.new.ipynb")
    assert "earlier-versions/a.new.1.ipynb" in start("three")[0]
    assert b"mine" in (folder / "earlier-versions" / "a.new.1.ipynb").read_bytes()
    edit(folder / "a.new.ipynb")
    assert "a.new2.ipynb" in start("four")[0]
    expected = {"a.ipynb": ["one", "my note"], "a.new.ipynb": ["three", "my note"], "a.new2.ipynb": ["four"]}
    assert texts(folder) == expected


def test_without_the_ledger_nothing_is_lost_or_doubled(start, folder):
    start("one")
    for _ in range(2):
        (folder / LEDGER).unlink()
        start("two")
        assert texts(folder) == {"a.ipynb": ["one"], "a.new.ipynb": ["two"]}


def test_a_deleted_copy_comes_back(start, folder):
    start("one")
    (folder / "a.ipynb").unlink()
    assert start("one") == [] and texts(folder) == {"a.ipynb": ["one"]}


@pytest.mark.parametrize("content", [b"", b"my work", b"[]", b'{"cells": [1]}', b"\xff\xfe\xfd"])
def test_a_file_that_is_no_notebook_is_kept(start, folder, content):
    start("one")
    (folder / "a.ipynb").write_bytes(content)
    assert "Kept" in start("two")[0] and (folder / "a.ipynb").read_bytes() == content
