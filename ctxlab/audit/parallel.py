"""Shares the sessions of a large audit among processes. Each keeps those that it read, to replay them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from operator import attrgetter
from signal import SIG_DFL, SIGINT, signal
from threading import active_count
from typing import Any

import msgspec

from ctxlab.audit.bill import Bill, grouped
from ctxlab.audit.exchange import Exchange
from ctxlab.audit.read import in_order, read_threads
from ctxlab.audit.readers.lines import Skipped
from ctxlab.audit.replayed import Replayed
from ctxlab.audit.threads import Thread
from ctxlab.audit.workers import with_progress

PARTS = 4  # However many processes there are, so that every machine gives the same report.
FEWEST_REQUESTS = 2_000  # Below this, starting a process takes longer than it saves.

_kept: dict[tuple[type, str], Thread | Replayed] = {}  # In a worker, by type and full name.


class Workers(ExitStack):
    """This process and up to `count - 1` others, which end with the `with` block."""

    def __init__(self, count: int = 1) -> None:
        super().__init__()
        self._count = count
        self._homes: dict[int, Executor] = {}  # By the id of a thread that another process read.
        self._theirs: list[Thread] = []  # Held here, so that no new thread gets one of their ids.

    def read_threads(self, bill: Bill, text: bool) -> list[Thread]:
        """As `read.read_threads`."""
        parts = _parts(bill)
        count = min(self._count, len(parts))
        pools = (self.enter_context(_process()) for _ in range(1, count))
        jobs = {pool: pool.submit(_read_and_keep, parts[n::count], text) for n, pool in enumerate(pools, 1)}
        threads, skipped = _read(parts[::count], text)
        for pool, job in jobs.items():
            theirs, more = msgspec.msgpack.decode(job.result(), type=tuple[list[Thread], list[Skipped]])
            self._homes |= dict.fromkeys(map(id, theirs), pool)
            self._theirs += theirs
            skipped += more
        bill.skipped = sorted(bill.skipped + skipped)
        return in_order(threads + self._theirs)

    def map[T](
        self, function: Callable[..., T], threads: Sequence[Thread | Replayed], *columns: Sequence[Any]
    ) -> list[T]:
        """As the built-in `map`, with each call made in the process that keeps its thread."""
        rows = list(zip(threads, *columns, strict=True))
        logged = [each.thread if isinstance(each, Replayed) else each for each in threads]
        names = [each.full_name for each in logged]
        places = grouped(range(len(rows)), lambda index: self._homes.get(id(logged[index])))
        own = places.pop(None, [])
        jobs = [
            pool.submit(_call, function, [((type(threads[i]), names[i]), *rows[i][1:]) for i in indexes])
            for pool, indexes in places.items()
            if pool
        ]
        found = {index: function(*rows[index]) for index in with_progress("Pricing", own, len(own))}
        for indexes, job in zip(places.values(), jobs, strict=True):
            found |= zip(indexes, job.result(), strict=True)
        return [found[index] for index in range(len(rows))]


def _process() -> Executor:
    """The platform's default may fork, which is unsafe with other threads. Ctrl-C gives no traceback."""
    context = get_context("spawn" if active_count() > 1 else None)
    return ProcessPoolExecutor(1, context, signal, (SIGINT, SIG_DFL))


def _parts(bill: Bill) -> list[Bill]:
    """Bills of about the same size that can be explained apart.

    A Claude Code session stands alone if its files hold nothing of another. All other traffic stays
    together, since one conversation may read what another cached, or repeat its responses.
    """
    if len(bill.exchanges) < FEWEST_REQUESTS:
        return [Bill(bill.exchanges, list(bill.skipped))]
    tied: set[str] = set()
    for file, within in grouped(bill.exchanges, attrgetter("file")).items():
        names = {each.session for each in within}
        if file in bill.overlapping or len(names) > 1 or not all(map(_is_session_log, within)):
            tied |= names
    sessions = grouped(bill.exchanges, lambda each: None if each.session in tied else each.session)
    parts: list[list[Exchange]] = [sessions.pop(None, []), *([] for _ in range(1, PARTS))]
    for session in sorted(sessions.values(), key=len, reverse=True):
        min(parts, key=len).extend(session)
    return [Bill(part, list(bill.skipped)) for part in parts if part]


def _is_session_log(exchange: Exchange) -> bool:
    return exchange.claude_code and exchange.format == "session log"


def _read(parts: Sequence[Bill], text: bool) -> tuple[list[Thread], list[Skipped]]:
    """The threads, and the damage that shows only now."""
    known = set(parts[0].skipped)
    threads = [thread for part in parts for thread in read_threads(part, text)]
    return threads, [each for part in parts for each in part.skipped if each not in known]


def _read_and_keep(parts: Sequence[Bill], text: bool) -> bytes:
    """Pickling the threads would take five times as long."""
    threads, skipped = _read(parts, text)
    for thread in threads:
        _kept[Thread, thread.full_name], _kept[Replayed, thread.full_name] = thread, Replayed(thread)
    return msgspec.msgpack.encode((threads, skipped))


def _call[T](function: Callable[..., T], rows: Sequence[Sequence[Any]]) -> list[T]:
    return [function(_kept[key], *arguments) for key, *arguments in rows]
