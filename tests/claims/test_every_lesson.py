"""What holds for every lesson. One execution under papermill serves these tests and the lesson's own."""

import pytest

from ctxlab.commands.notebooks import shipped

pytestmark = pytest.mark.parametrize("lesson", [path.stem[:2] for path in shipped()], indirect=True)


def test_it_runs_with_every_control_at_its_ends_and_leaves_only_its_page(lesson):
    assert "<h1" in lesson.html_file.read_text(encoding="utf-8")
    assert [path.name for path in (lesson.run_folder / "work").iterdir()] == ["ctxlab-out"]


def test_its_outputs_are_the_saved_ones(lesson):
    for source, saved, new in lesson.changed_cells():
        assert new == saved, f"Run `make lessons` if this change is meant. The cell:\n{source}"
