"""Reads logs of any format in shares, with several processes when there is enough to read."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from ctxlab.audit.exchange import Depth, Exchange, Ledger
from ctxlab.audit.readers.lines import MAX_LINE, Lines, NotALog, Skipped

SHARE = 16 * 2**20  # Bytes of a Claude Code log that one worker reads at a time.
LONG_READ = 96 * 2**20  # Bytes. Below this, starting workers takes longer than it saves.
GZIP_WORK = 3  # A gzipped byte takes at least this many times as long to read.
BATCH = 8 * 2**20  # Bytes of small files that a worker is given at once.
MAX_LEADING_JUNK = 1_000  # Lines. A file that has shown no record by then is not a log.
READERS = (
    "claude_code",
    "recordings",
    "messages",
    "telemetry",
)  # Each is loaded only if it is needed.
PROGRESS_AFTER = 1  # Seconds.

type Mapper = Callable[..., Iterable[Any]]  # The built-in `map`, or one that uses other processes.
type Reader = Callable[[Lines, Depth], Iterator[Exchange]]


class _Found(msgspec.Struct, array_like=True):
    """What a share holds, in a form that is quick to send from a worker."""

    exchanges: list[Exchange] | str  # Or the reason why its file is refused.
    count: int
    skipped: list[Skipped]
    compactions: dict[str, tuple[str, float | None]]
    ledgers: list[Ledger]
    parents: dict[str, str]


def with_progress[T](doing: str, items: Iterable[T], total: int) -> Iterable[T]:
    """On a terminal, show how far a long job has come in the main process."""
    if not sys.stderr.isatty():
        return items
    from multiprocessing import parent_process

    from tqdm import tqdm  # Loading it takes a tenth of the time that a small total does.

    return items if parent_process() else tqdm(items, doing, total, leave=False, delay=PROGRESS_AFTER)


def reader_of(path: Path) -> Reader:
    lines = Lines(path)
    for line in islice(lines, MAX_LEADING_JUNK):
        record = lines.second_try(line, dict[str, Any]) or {}
        for module in (import_module(f"ctxlab.audit.readers.{name}") for name in READERS):
            if module.recognises(record):
                reader: Reader = module.exchanges
                return reader
    if not lines.count and not lines.skipped:
        raise NotALog(f"{path} is not a log or a recording: it is empty.")
    why = f"it holds no record of a known format in UTF-8 JSON, or is one array of over {MAX_LINE >> 20} MB"
    raise NotALog(f"{path} is not a log or a recording: {why}.")


def shares_of(file: Path, size: int) -> list[Lines]:
    """Only a session log can be read from the middle. The other formats refer back to earlier lines."""
    large = size > SHARE and file.suffix == ".jsonl" and os.access(file, os.R_OK)
    if large and any(b'"parentUuid"' in line for line in islice(Lines(file), 20)):
        return [Lines(file, at, at + SHARE) for at in range(0, size, SHARE)]
    return [Lines(file)]


def _read(share: Lines) -> _Found:
    exchanges: list[Exchange] | str
    try:
        exchanges = list(reader_of(share.path)(share, "totals"))
    except NotALog as error:
        exchanges = str(error)
    except OSError as error:
        exchanges = f"{share.path} cannot be read: {error.strerror}."
    return _Found(exchanges, share.count, share.skipped, share.compactions, share.ledgers, share.parents)


def read_all(shares: Sequence[Lines], sizes: dict[Path, int], workers: int) -> Iterator[_Found]:
    work = sum(size * GZIP_WORK if file.suffix == ".gz" else size for file, size in sizes.items())
    if work < LONG_READ or workers == 1:
        yield from map(_read, shares)
        return
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(workers) as pool:
        for packed in pool.map(_packed, _batches(shares, sizes)):
            yield from map(_sharing_names, msgspec.msgpack.decode(packed, type=list[_Found]))


def _batches(shares: Sequence[Lines], sizes: dict[Path, int]) -> Iterator[list[Lines]]:
    """Handing a worker a task takes as long as reading a small file."""
    batch, size = [], 0
    for share in shares:
        batch.append(share)
        size += min(share.end, sizes[share.path]) - share.start
        if size >= BATCH or share is shares[-1]:
            yield batch
            batch, size = [], 0


def _packed(batch: list[Lines]) -> bytes:
    """Pickling the exchanges would add a tenth to the time."""
    return msgspec.msgpack.encode([_read(share) for share in batch])


def _sharing_names(found: _Found) -> _Found:
    """Unpacking gives each exchange its own copy of every name. One copy is smaller, and quicker to group."""
    one = sys.intern
    for each in () if isinstance(found.exchanges, str) else found.exchanges:
        each.file, each.session, each.project = one(each.file), one(each.session), one(each.project)
        each.model, each.thread, each.format = one(each.model), one(each.thread), one(each.format)
    return found
