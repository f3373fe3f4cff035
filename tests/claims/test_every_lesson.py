"""What holds for every lesson. One execution under papermill serves these tests and the lesson's own."""

import nbformat
import pytest
from executed import comparable

from ctxlab.commands.notebooks import shipped

pytestmark = pytest.mark.parametrize("lesson", [path.stem[:2] for path in shipped()], indirect=True)


def test_it_runs_with_every_control_at_its_ends_and_leaves_only_its_page(lesson):
    assert "<h1" in lesson.page.read_text(encoding="utf-8")
    assert [path.name for path in (lesson.folder / "work").iterdir()] == ["ctxlab-out"]


def test_its_outputs_are_the_saved_ones(lesson):
    """The comparison that strict nbval makes, without executing the lesson again."""
    for saved, fresh in zip(nbformat.read(lesson.path, 4).cells, lesson.notebook.cells, strict=True):
        assert comparable(fresh) == comparable(saved), f"Run `make lessons` if this is meant:\n{saved.source}"
