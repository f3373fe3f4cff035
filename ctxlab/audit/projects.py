"""Which project a working folder belongs to. It may be on another machine, so only its path is used."""

import re
from functools import lru_cache
from pathlib import PureWindowsPath

# Where people and tools put a project's git worktrees. The first that fits is taken.
_WORKTREES = [
    pattern.replace("NAME", "[^/]+").replace("PROJECT", "([^/]+)")
    for pattern in (
        r"/PROJECT/\.claude/worktrees/NAME",
        r"/\.codex/worktrees/NAME/PROJECT",
        r"/(?:\.NAME|(?:home|Users)/NAME)/\.?worktrees/PROJECT/NAME",  # One folder for every project's.
        r"/(?!NAME[-._]worktrees/|\.?(?:worktrees?|trees|wt)/)PROJECT/\d+$",  # Numbered copies.
        r"/conductor/workspaces/PROJECT/NAME",
        r"/PROJECT[-._]worktrees/NAME",
        r"/(?:home|Users)/NAME/\.?(?:worktrees?|trees|wt)/PROJECT",  # A home folder is no project.
        r"/PROJECT/\.?(?:worktrees?|trees|wt)/NAME",
    )
]


@lru_cache(maxsize=1_024)
def project_of(folder: str) -> str:
    path = PureWindowsPath(folder)  # It takes either kind of slash.
    found = (re.search(pattern, path.as_posix()) for pattern in _WORKTREES)
    return next((each[1] for each in found if each), path.name)
