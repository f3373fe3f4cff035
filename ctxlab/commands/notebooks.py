"""The shipped notebooks, and the kernel that runs them."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ctxlab.paths import PACKAGE

KERNEL = "python3"


def shipped() -> list[Path]:
    """In a wheel the lessons are inside the package; in a checkout they are beside it."""
    folder = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"
    return sorted(folder.glob("*.ipynb"))


def find(name: str) -> Path:
    """A notebook by its path, or a lesson by its name or number."""
    if (path := Path(name).expanduser()).is_file():
        return path
    for lesson in shipped():
        if name in (lesson.stem, lesson.name, *lesson.stem.split("_", 1)):
            return lesson
    raise ValueError(
        f"{name} is not a file or a lesson. The lessons: {', '.join(p.stem for p in shipped())}."
    )


@contextmanager
def own_kernel() -> Iterator[None]:
    """Make Jupyter's default kernel this interpreter, whatever kernels the user has installed."""
    before = os.environ.get("JUPYTER_PATH")
    with tempfile.TemporaryDirectory(prefix="ctxlab-kernel-") as folder:
        spec = Path(folder, "kernels", KERNEL, "kernel.json")
        spec.parent.mkdir(parents=True)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        command.append("--log-level=CRITICAL")  # Or an ordinary shutdown is often logged as an error.
        spec.write_text(
            json.dumps({"argv": command, "display_name": "Python (ctxlab)", "language": "python"})
        )
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, (folder, before)))
        try:
            yield
        finally:
            del os.environ["JUPYTER_PATH"]
            if before is not None:
                os.environ["JUPYTER_PATH"] = before
