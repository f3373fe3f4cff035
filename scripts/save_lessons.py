"""Run lessons and save their outputs in place: `python scripts/save_lessons.py [NOTEBOOK...]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from ctxlab.commands.notebooks import KERNEL, own_kernel, shipped
from ctxlab.commands.stills import freeze_widgets

METADATA = {
    "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def save(source: Path, target: Path) -> None:
    notebook = nbformat.read(source, as_version=4)
    with tempfile.TemporaryDirectory() as empty, own_kernel():
        # The saved outputs must not depend on the maintainer's own recordings or progress.
        runner = NotebookClient(
            notebook, timeout=300, kernel_name=KERNEL, record_timing=False, coalesce_streams=True
        )
        runner.execute(cwd=empty, env={**os.environ, "CTXLAB_HOME": empty})
    freeze_widgets(notebook)
    notebook.metadata = nbformat.from_dict(METADATA)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
    nbformat.write(notebook, target)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]) if sys.argv[1:] else shipped():
        save(path, path)
        print(path)
