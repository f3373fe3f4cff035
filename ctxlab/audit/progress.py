"""Progress, for a person who is waiting."""

import sys
import time
from collections.abc import Iterable, Iterator

PROGRESS_AFTER = 1  # Seconds.


def with_progress[T](doing: str, items: Iterable[T], total: int) -> Iterator[T]:
    """On a terminal, show how far a long job has come."""
    started, shown = time.monotonic(), None
    for done, item in enumerate(items, start=1):
        yield item
        late = time.monotonic() - started >= PROGRESS_AFTER
        if late and shown != 100 * done // total and sys.stderr.isatty():
            shown = 100 * done // total
            print(f"\r{doing}: {shown}%", end="\n" * (shown == 100), file=sys.stderr, flush=True)
