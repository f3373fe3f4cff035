"""The learner's copies of the lessons, kept up to date without losing their work."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

# In the learner's folder: a line for each version of a lesson that was ever copied there.
LEDGER = ".ctxlab-copies"
EARLIER = "earlier-versions"  # A copy with no edits may still hold the outputs of a run.
_HEADER = "# ctxlab lab tells your changes from its own copies by these fingerprints. Format version 1.\n"

# The lessons of ctxlab 0.1.0, which kept no ledger. Later versions need no entry here.
_BEFORE_THE_LEDGER = """
2ddec5b2af79b841 45c7522ef0925089 b225310c6c91d019 5f0dd85f8ddaef5d 79f2a5ca878259d9 0d42ae42c9be15ec
9e559afc812b720a 4fb78ef20dc07fae b44945eca59b1042 f46befc7a96a021a 0bbda7fb87ce4272
"""


def fingerprint(path: Path) -> str | None:
    """Of the cells' kinds and text. Running the last cell adds an empty one, so those do not count."""
    try:
        cells = [
            (cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_bytes())["cells"]
        ]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    written = [(kind, text) for kind, text in cells if text.strip()]
    return hashlib.sha256(json.dumps(written).encode()).hexdigest()[:16]


def update(folder: Path, lessons: Sequence[Path]) -> Iterator[str]:
    """Bring `folder` up to date, yielding a sentence for each earlier copy that this concerns."""
    folder.mkdir(parents=True, exist_ok=True)
    ledger = folder / LEDGER
    listed = ledger.read_text(encoding="utf-8", errors="replace") if ledger.exists() else _HEADER
    ours = set(f"{listed} {_BEFORE_THE_LEDGER}".split())

    def untouched(path: Path) -> bool:
        return not path.is_symlink() and fingerprint(path) in ours

    for lesson in lessons:
        copy, current = folder / lesson.name, fingerprint(lesson)
        if not os.path.lexists(copy):
            _write(copy, lesson.read_bytes())
        elif fingerprint(copy) == current:
            pass
        elif untouched(copy):
            yield f"Updated {copy.name}, which you had not changed.{_replace(copy, lesson)}"
        elif current not in ours:  # Otherwise they have had this version already.
            places = (copy.with_suffix(f".new{n if n > 1 else ''}.ipynb") for n in count(1))
            beside = next(
                path
                for path in places
                if not os.path.lexists(path) or untouched(path) or fingerprint(path) == current
            )
            moved = "" if fingerprint(beside) == current else _replace(beside, lesson)
            where = f"The new version is beside it: {beside.name}.{moved}"
            yield f"Kept {copy.name}, which you have changed. {where}"
        if f"{current} {lesson.name}" not in listed:
            listed += f"{current} {lesson.name}\n"
            _write(ledger, listed.encode())


def _replace(copy: Path, lesson: Path) -> str:
    """Returns a sentence on where the old copy went, if there was one."""
    moved = ""
    if copy.exists():
        places = (copy.parent / EARLIER / f"{copy.stem}.{number}.ipynb" for number in count(1))
        kept = next(path for path in places if not os.path.lexists(path))
        kept.parent.mkdir(exist_ok=True)
        copy.rename(kept)
        moved = f" The old one, with its saved outputs, is now {EARLIER}/{kept.name}."
    _write(copy, lesson.read_bytes())
    return moved


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all: half a notebook would count as the learner's work."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(path)
