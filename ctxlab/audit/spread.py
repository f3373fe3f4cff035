"""A session may lie in several files: a log is rotated, or each worker or each run writes its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import merge
from itertools import chain
from pathlib import Path

from ctxlab.audit.exchange import Depth, Exchange
from ctxlab.audit.readers import claude_code
from ctxlab.audit.readers.conversations import Conversations
from ctxlab.audit.readers.lines import Lines
from ctxlab.audit.workers import Reader

type _Files = Mapping[str, Sequence[Exchange]]  # The bill's entries, by their file.


def related(files: _Files, readers: Mapping[str, Reader]) -> list[list[str]]:
    """The files in groups that share no thread. What ends last comes first, within a group as well."""
    groups = {file: [file] for file in files}
    first_with: dict[object, str] = {}
    for file, exchanges in files.items():
        lines = Lines(Path(file))
        for session, thread in {(each.session, each.thread) for each in exchanges}:
            # Two services may each have a calls.jsonl, whose name stands in for a session.
            folder = lines.path.parent if session == lines.name else None
            other = first_with.setdefault((readers[file], folder, session, thread), file)
            if groups[other] is not groups[file]:
                small, large = sorted((groups[file], groups[other]), key=len)
                large += small
                groups |= dict.fromkeys(small, large)
    ordered: dict[int, list[str]] = {}
    for file in sorted(files, key=lambda file: _end(files[file]), reverse=True):
        ordered.setdefault(id(groups[file]), []).append(file)
    return list(ordered.values())


def read_together(
    group: Sequence[Lines], reader: Reader, depth: Depth, files: _Files
) -> list[list[Exchange]]:
    """One group of `related`, as it would be had it not been cut, with its threads named."""
    if reader is claude_code.exchanges:
        return _end_to_end(list(reader(lines, depth)) for lines in group)
    # Only files that overlap in time are open at once, since a log may have thousands.
    lanes: list[list[Lines]] = []
    for lines in reversed(group):
        start = _start(files[str(lines.path)])
        lane = next((each for each in lanes if _end(files[str(each[-1].path)])[0] <= start), None)
        if lane is None:
            lanes.append(lane := [])
        lane.append(lines)
    streams = (chain.from_iterable(reader(lines, depth) for lines in lane) for lane in lanes)
    return [list(_placed(merge(*streams, key=lambda each: each.at or 0), depth))]


def _placed(exchanges: Iterable[Exchange], depth: Depth) -> Iterator[Exchange]:
    conversations = Conversations(depth)
    first_in: dict[tuple[str, str], str] = {}
    for each in exchanges:
        if each.detail and first_in.setdefault((each.id, each.mark), each.file) == each.file:
            request, each.detail.request = each.detail.request, None
            conversations.place(each, each.detail, request)
            yield each


def _end_to_end(latest_first: Iterable[list[Exchange]]) -> list[list[Exchange]]:
    """A Claude Code file that repeats another is a resumed session or a fork, and is whole as it is."""
    logs: list[list[Exchange]] = []
    seen: set[tuple[str, str]] = set()
    for exchanges in filter(None, latest_first):
        marks = {(each.id, each.mark) for each in exchanges}
        if logs and seen.isdisjoint(marks) and _end(exchanges)[0] <= _start(logs[0]):
            logs[0][:0] = exchanges
        else:
            logs.append(exchanges)
        seen |= marks
    return logs


def _start(exchanges: Sequence[Exchange]) -> float:
    return min(each.at or 0 for each in exchanges)


def _end(exchanges: Sequence[Exchange]) -> tuple[float, int]:
    """Where there are no times, as in a stream, the longer prompt is taken to be the later."""
    return max((each.at or 0, each.usage.prompt) for each in exchanges)
