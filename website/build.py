"""Run Sphinx over the pages, and check what it wrote."""

import io
import shutil
import tempfile
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

from ctxlab.commands.page import uncoloured
from website.check import problems_in
from website.pages import write_sources
from website.search import add_words

HERE = Path(__file__).parent


def build(root: Path, folder: Path) -> list[str]:
    """Build the site of the checkout at `root`, replacing an earlier one in `folder`. Returns its faults."""
    if folder.exists() and any(folder.iterdir()):
        if not (folder / "_static" / "ctxlab.css").exists():
            return [f"{folder} holds something other than this site; name another folder."]
        shutil.rmtree(folder)
    warnings = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, docutils_namespace():
        sources = Path(scratch, "sources").resolve()
        write_sources(root.resolve(), sources)
        Sphinx(sources, HERE, folder, Path(scratch, "trees"), "html", status=None, warning=warnings).build()
    add_words(folder)
    complaints = uncoloured(warnings.getvalue()).replace(f"{sources}/", "").splitlines()
    return complaints + problems_in(folder)
