"""ctxlab's own recordings. Each file is a session."""

from collections.abc import Iterator

from ctxlab.accounting.content import Json
from ctxlab.audit.exchange import Depth, Detail, Exchange, billed, checked
from ctxlab.audit.readers.lines import Lines, NotALog, Skipped


def recognises(record: Json) -> bool:
    return record.get("format") == "ctxlab-recording"


def exchanges(lines: Lines, depth: Depth) -> Iterator[Exchange]:
    """A call's line holds its whole response, so damage elsewhere loses nothing of the bill."""
    from ctxlab.sources.recording_file import DamagedRecording
    from ctxlab.sources.recordings import Recordings

    def damaged(_: object, line: int, why: object) -> None:
        lines.skipped.append(Skipped(str(lines.path), line, str(why)))

    try:
        calls = Recordings(lines.path, on_damage=damaged).calls()
    except DamagedRecording as error:
        raise NotALog(str(error)) from None
    for call in calls:
        if call.status != 200 or "usage" not in call.response:
            continue
        at = call.time.timestamp()
        try:
            mark, response = f"{call.key} {call.repeat} {at}", checked(call.response)
            exchange = Exchange(
                str(response.get("id") or mark), mark, str(lines.path), lines.name, at, *billed(response)
            )
        except ValueError as error:
            lines.skip(f"a response with no usable counts: {error}")
            continue
        exchange.format, exchange.said = "recording", mark  # Each was paid for: a replay is not recorded.
        if depth != "totals":
            exchange.detail = Detail(response, at, sent=call.request if call.has_request else None)
        yield exchange
