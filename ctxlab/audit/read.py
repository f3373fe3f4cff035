"""From the paths that the user names to a bill, and from a bill to its threads."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctxlab.accounting.content import is_omitted, plain
from ctxlab.audit.bill import Bill, grouped
from ctxlab.audit.exchange import Depth, Exchange, Ledger, LoggedBlock
from ctxlab.audit.readers.lines import MAX_LINE, Lines, NotALog, Skipped
from ctxlab.audit.repeats import counted_once, overlapping, without_wrappers
from ctxlab.audit.workers import read_all, reader_of, shares_of, with_progress

if TYPE_CHECKING:
    from ctxlab.audit.threads import Thread

type Logs = Path | str | Iterable[Path | str] | Iterable[Mapping[str, Any]]

LOGS = {".jsonl", ".ndjson", ".gz"}
MAYBE_LOGS = {".json", ".log"}
COUNTS = (
    b'input_tokens"',
    b"input_tokens'",
    b"input_tokens=",
    b'inputTokens"',
    b'prompt_tokens"',
    b"TokenCount",
)


@contextmanager
def opened(logs: Logs) -> Iterator[Bill]:
    """The bill of a path, of several, or of dicts of `timestamp`, `request` and `response`.

    Dicts are read from a temporary file, so read the bill's threads before leaving the block.
    """
    items: list[Any] = [logs] if isinstance(logs, Path | str | Mapping) else list(logs)
    if paths := [item for item in items if isinstance(item, Path | str)]:
        if len(paths) < len(items):
            raise ValueError("Give either paths or dicts of `timestamp`, `request` and `response`, not both.")
        yield read_bill(*paths)
        return
    from tempfile import TemporaryDirectory

    with TemporaryDirectory() as folder:
        path = Path(folder, "traffic", "traffic.jsonl")
        path.parent.mkdir()
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(item, default=_as_json) + "\n" for item in items)
        yield read_bill(path) if b'"usage"' in path.read_bytes() else Bill()


def _as_json(value: object) -> Any:
    if is_omitted(value):
        return None
    return str(value) if (sent := plain(value)) is value else sent


def read_bill(*paths: Path | str, workers: int = 1) -> Bill:
    """Read files, and the logs under folders. Each path must hold a log or a recording."""
    bill = Bill()
    sightings: list[Exchange] = []
    ledgers: list[Ledger] = []
    parents: dict[str, str] = {}
    files = {Path(path).expanduser(): _files(Path(path).expanduser(), bill.skipped) for path in paths}
    sizes = {file: file.stat().st_size for found in files.values() for file in found}
    shares = [
        share for file in sorted(sizes, key=sizes.__getitem__) for share in shares_of(file, sizes[file])
    ]
    lines_before: Counter[Path] = Counter()
    refused: dict[Path, str] = {}
    results = with_progress("Reading logs", read_all(shares, sizes, workers), len(shares))
    for share, found in zip(shares, results, strict=True):
        if isinstance(found.exchanges, str):
            refused[share.path] = found.exchanges
        elif share.path not in refused:
            bill.skipped += [s._replace(line=s.line + lines_before[share.path]) for s in found.skipped]
            lines_before[share.path] += found.count
            bill.compactions |= found.compactions
            parents |= found.parents
            for ledger in found.ledgers:
                ledger.position += len(sightings)
            ledgers += found.ledgers
            sightings += found.exchanges
    for path, within in files.items():
        if all(file in refused for file in within):
            raise NotALog(refused.get(path) or f"{path} holds no Claude Code log, API log or recording.")
    if not sightings and (damaged := next((each for each in bill.skipped if each.line), None)):
        raise NotALog(f"No response could be read. {damaged.file}, line {damaged.line}: {damaged.why}")
    for file, why in refused.items():
        if sizes[file] and _may_hide_cost(file):
            bill.skipped.append(Skipped(str(file), 0, why.removeprefix(f"{file} ")))
    folders = {folder for file in sizes for folder in file.parents} if files.keys() & sizes.keys() else set()
    for beside in (file.parent / Lines(file).name / "subagents" for file in files if file in sizes):
        if beside.is_dir() and beside not in folders:
            bill.skipped.append(Skipped(str(beside), 0, "this session's subagents; name the folder too"))
    _date_ledgers(ledgers, sightings)
    if parents or any(map(attrgetter("is_sum"), sightings)):
        sightings = without_wrappers(sightings, parents)
    bill.exchanges = counted_once(sightings)
    if len(bill.exchanges) < len(sightings):
        bill.overlapping = overlapping(sightings)
    if ledgers:
        from ctxlab.audit.ledger import reconcile

        reconcile(bill, ledgers, sightings)
    bill.skipped.sort()
    _name_projects(bill.exchanges)
    return bill


def _date_ledgers(ledgers: Sequence[Ledger], sightings: Sequence[Exchange]) -> None:
    """A ledger has no time. The responses on either side of it may have been read by different workers."""
    for ledger in ledgers:
        for before in sightings[max(ledger.position - 1, 0) : ledger.position]:
            ledger.at = before.at if before.file == ledger.file else None
        for after in sightings[ledger.position : ledger.position + 1]:
            if ledger.kind == "cost-state" and after.file == ledger.file and after.at:
                ledger.until = after.at


def _may_hide_cost(file: Path) -> bool:
    """Of a file that could not be read as a log. Claude Code leaves journals and other JSON among its own."""
    if _suffixes(file) & LOGS:
        return not file.name.startswith("journal.jsonl")
    try:
        with file.open("rb") as opened:
            start = opened.read(MAX_LINE).replace(b"\0", b"")  # PowerShell saves output as UTF-16.
    except OSError:
        return True
    return any(word in start for word in COUNTS)


def _suffixes(file: Path) -> set[str]:
    """All of them, since a log that was rotated or packed has its own in the middle: calls.jsonl.1."""
    return {suffix.lower() for suffix in file.suffixes}


def _name_projects(exchanges: Sequence[Exchange]) -> None:
    """Claude Code changes folder as it works, so its project is where the session started."""
    alike = grouped(
        exchanges, lambda each: (each.claude_code, each.session, each.file, each.project)
    ).values()
    by_owner = grouped(alike, lambda same: same[0].session if same[0].claude_code else same[0].file)
    for groups in by_owner.values():
        first = groups[0][0] if len(groups) == 1 else min(chain(*groups), key=lambda each: each.at or 0)
        project = (first.claude_code and first.project) or Path(first.file).absolute().parent.name
        for same in groups:
            if same[0].project != project and (first.claude_code or not same[0].project):
                for exchange in same:
                    exchange.project = project


def read_threads(bill: Bill, text: bool = False) -> list["Thread"]:
    """The threads of every session in the bill, `in_order`."""
    from ctxlab.audit.causes import diagnose
    from ctxlab.audit.first_change import with_changed_blocks
    from ctxlab.audit.prefix import Itemiser
    from ctxlab.audit.threads import thread_of

    itemiser, threads, to_compare, their_exchanges = Itemiser(), [], [], []
    for exchanges in exchanges_by_thread(bill, "text" if text else "blocks"):
        details = [each.detail for each in exchanges if each.detail]
        thread = itemiser.itemised(thread_of(exchanges, text), details)
        if not any(detail.sent for detail in details):
            threads.append(thread)
        elif thread.claude_code:
            threads.append(with_changed_blocks(thread, details, text))
        else:
            to_compare.append(thread)
            their_exchanges.append(exchanges)
    return in_order(threads + diagnose(to_compare, their_exchanges, text))


def in_order(threads: Iterable["Thread"]) -> list["Thread"]:
    """The main ones first, and then the most expensive."""
    return sorted(threads, key=lambda t: (t.name != "main", -t.usd, -len(t.requests), t.full_name))


def exchanges_by_thread(bill: Bill, depth: Depth) -> Iterator[list[Exchange]]:
    """Read the bill's files again, a few at a time. No two threads of a session get the same name.

    A resumed conversation's file repeats the earlier ones. The file that ends last is read first and takes
    every response that it holds, so the conversation is one thread however many files it is in.
    """
    from ctxlab.audit.spread import read_together, related

    names = Counter[tuple[str, str]]()
    files, reported = grouped(bill.exchanges, attrgetter("file")), {each[:2] for each in bill.skipped}
    readers = {file: reader_of(Path(file)) for file in files}
    unexplained = grouped(bill.exchanges, lambda each: (readers[each.file], each.id, each.mark))

    def take(sighting: Exchange) -> Exchange | None:
        """The bill's entry for this response, the first time that it is seen."""
        same = unexplained.get((readers[sighting.file], sighting.id, sighting.mark), [])
        for index, each in enumerate(same):
            if each.file == sighting.file or each.usage.prompt == sighting.usage.prompt:
                return same.pop(index)
        return None

    groups = related(files, readers)
    for paths in with_progress("Explaining", groups, len(groups)):
        group = [Lines(Path(path)) for path in paths]
        logs = read_together(group, readers[paths[0]], depth, files)
        for whole in (conversation for log in logs for conversation in _conversations(log)):
            if exchanges := _paid_part(whole, take):
                first = exchanges[0]
                names[first.session, first.thread] += 1
                if (repeat := names[first.session, first.thread]) > 1:
                    first.thread += f"-{repeat}"
                yield exchanges
        # Adding up passes over the inside of a long tool result, so damage there shows only now.
        bill.skipped += [each for lines in group for each in lines.skipped if each[:2] not in reported]
    bill.skipped.sort()


def _conversations(exchanges: Iterable[Exchange]) -> list[list[Exchange]]:
    """A session that is resumed within a file opens with the very blocks that the one before it had sent."""
    found: list[list[Exchange]] = []
    by_last_block: dict[int, list[Exchange]] = {}
    for thread in grouped(exchanges, attrgetter("session", "thread")).values():
        opening, last = thread[0].detail, thread[-1].detail
        assert opening and last
        sent = next((n for n, block in enumerate(opening.arrived, 1) if id(block) in by_last_block), 0)
        if sent:
            whole = by_last_block.pop(id(opening.arrived[sent - 1]))
            opening.arrived = opening.arrived[sent:]
        else:
            found.append(whole := [])
        whole += thread
        by_last_block |= {id(block): whole for block in last.arrived[-1:]}
    return found


def _paid_part(thread: Sequence[Exchange], take: Callable[[Exchange], Exchange | None]) -> list[Exchange]:
    """Responses that belong to another thread or period are only history, and show the size of the prefix."""
    kept: list[Exchange] = []
    history: list[LoggedBlock] = []
    prefix: list[LoggedBlock] = []
    compacted, before = False, None
    for exchange in thread:
        detail = exchange.detail
        assert detail
        if detail.compacted:
            history, compacted = [], True
        history += detail.arrived
        # A failed call is logged with counts of zero, which say nothing about the context.
        if (charge := take(exchange)) and any(charge.usage):
            exchange.take_counts(charge)
            detail.arrived = history if kept else prefix + history
            detail.compacted, detail.before = compacted, before
            kept.append(exchange)
            history, compacted = [], False
        elif any(exchange.usage):
            if not before:
                prefix = [
                    LoggedBlock("system", max(exchange.usage.prompt - sum(b.tokens for b in history), 0))
                ]
            before = detail.sent_at, exchange.usage
    return kept


def _files(path: Path, skipped: list[Skipped]) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise NotALog(f"{path} {'is not a regular file or a folder' if path.exists() else 'does not exist'}.")
    walk = path.walk(on_error=lambda error: skipped.append(Skipped(error.filename, 0, str(error.strerror))))
    found = sorted((folder / name for folder, _, names in walk for name in names), key=attrgetter("parts"))
    for link in filter(os.path.isdir, found):  # The walk lists a link to a folder among the files.
        if not link.resolve().is_relative_to(path.resolve()):
            skipped.append(Skipped(str(link), 0, "a link to a folder elsewhere; name it too"))
    return [file for file in found if _suffixes(file) & (LOGS | MAYBE_LOGS) and file.is_file()]
